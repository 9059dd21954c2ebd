import os
import shutil
from importlib.util import find_spec

import pytest
import tensorflow as tf
from hypothesis import settings

import keras_convnets as kc
from tests.support import SHARED, TINY, small, write_shapes

EXTRAS = ("ai_edge_litert", "keras_tuner", "onnxruntime", "tensorflow_datasets", "tf2onnx")
MISSING_EXTRAS = [name for name in EXTRAS if not find_spec(name)]

# The peers download too, and fail on a timeout of years.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"
# Commands in processes of their own must round as this one does. Empty is TensorFlow's default.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "")
# JAX compiles an initialiser for each shape of weight, and is four times as long optimising them.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# Must come before TensorFlow's first operation.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def skip_for_a_missing_extra(message):
    for name in MISSING_EXTRAS:
        if f"This needs {name}" in message:
            pytest.skip(f"needs {name}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Without an extra, the tests that come to need it are skipped."""
    try:
        return (yield)
    except (kc.UserError, AssertionError) as error:  # the second, from an unmatched `raises`
        skip_for_a_missing_extra(str(error))
        raise


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["KERAS_CONVNETS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"needs the real photos and tools in {SHARED}")
    return SHARED


@pytest.fixture(scope="session")
def photos(shared):
    return sorted((shared / "data/imagenet-sample").glob("*/*"))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """train/ and val/ of three classes that differ only in where a bar lies. Do not change it."""
    root = tmp_path_factory.mktemp("shapes")
    write_shapes(root / "train", 16, seed=0)
    write_shapes(root / "val", 7, seed=1)
    return root


@pytest.fixture
def copy(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


@pytest.fixture(scope="session")
def run(shapes, tmp_path_factory):
    """The folder of a small VGG that has learnt the shapes."""
    folder = tmp_path_factory.mktemp("run")
    kc.train(shapes, folder, **{**TINY, "epochs": 8})
    return folder


@pytest.fixture(scope="session")
def trained(run):
    return kc.load_model(run)


@pytest.fixture(scope="session")
def transfer(tmp_path_factory):
    """Settings for a small network whose random weights stand for pretrained ones."""
    path = tmp_path_factory.mktemp("source") / "source.keras"
    small(kc.VGG11, classes=5).save(path)
    return {"weights": path, "image_size": 32, "precision": "float32"}


@pytest.fixture(scope="session")
def solved_run(shapes, transfer, tmp_path_factory):
    """A solved head on shapes/train, with no validation split."""
    folder = tmp_path_factory.mktemp("solved")
    kc.train(shapes / "train", folder, recipe="linear-probe", **transfer)
    return folder


@pytest.fixture(scope="session")
def googlenet_weights(shared):
    return shared / "data/bvlc-googlenet.onnx"


@pytest.fixture(scope="session")
def vgg16():
    return kc.VGG16(weights="imagenet")


@pytest.fixture
def cli(capsys):
    """Run a command in this process; return its status, output and errors."""
    from keras_convnets_cli.main import main

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        output, errors = capsys.readouterr()
        skip_for_a_missing_extra(errors)
        return stop.value.code, output, errors

    return call
