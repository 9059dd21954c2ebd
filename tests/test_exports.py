import json
import os
import zipfile

import keras
import numpy as np
import onnx
import pytest

import keras_convnets as kc
from keras_convnets.core.files import replacing
from keras_convnets.core.specs import ImageSpec
from keras_convnets.data.images.survey import content_digest
from keras_convnets.data.sources.opening import open_data
from keras_convnets.deployment import exporting, tflite_writer
from keras_convnets.deployment.bias_correction import round_kernels
from keras_convnets.deployment.calibration_images import real_sample
from keras_convnets.deployment.verification import Comparison
from keras_convnets.models.description import image_spec, output_spec
from keras_convnets.models.layers.inputs import Preprocessing
from keras_convnets.models.registry import BUILDERS
from tests.support import (
    CLASSES,
    TINY,
    interpreter_for,
    onnx_session,
    pattern,
    patterns,
    probabilities,
    run_python,
    shape_image,
    small,
)

SUFFIXES = ["", ".tflite", ".onnx"]
slow = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=[
        "vgg11-bn",
        *(pytest.param(n, marks=slow) for n in ("vgg11-lrn", "googlenet", "googlenet-bn-4c")),
    ],
)
def mixed_run(request, shapes, tmp_path_factory):
    """Trained in mixed precision on two replicas."""
    folder = tmp_path_factory.mktemp("mixed")
    settings = {
        **TINY,
        "model": request.param,
        "precision": "bfloat16",
        "head": "dense",
        "epochs": 14,
    }
    kc.train(shapes, folder, **settings, devices=2)
    return folder


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_float_exports_match_keras(mixed_run, suffix, shapes, tmp_path):
    result = kc.export(mixed_run, tmp_path / f"model{suffix}")
    ours, expected = (
        kc.predict(m, shapes / "val", protocol="10-crop") for m in (result.path, mixed_run)
    )
    np.testing.assert_allclose(probabilities(ours), probabilities(expected), atol=1e-4)
    assert [p.label for p in ours] == [p.label for p in expected]
    assert list(tmp_path.iterdir()) == [tmp_path / f"model{suffix}"]


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_int8_calibrates_on_the_runs_own_data_and_reports_what_stays_float(
    mixed_run, suffix, shapes, tmp_path
):
    result = kc.export(mixed_run, tmp_path / f"model{suffix}", quantize="int8")
    assert result.images == 21 and result.agreement >= 0.9
    left = {name.upper() for name in result.float_operations}
    has_lrn = any("lrn" in layer.name for layer in kc.load_model(mixed_run).layers)
    assert "SOFTMAX" in left and bool(left & {"CONV", "CONV_2D"}) == has_lrn
    assert kc.evaluate(result.path, shapes).top1 == pytest.approx(
        kc.evaluate(mixed_run, shapes).top1, abs=0.1
    )


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_float16_halves_the_file(trained, suffix, tmp_path):
    half = kc.export(trained, tmp_path / f"half{suffix}", quantize="float16")
    assert half.bytes < 0.6 * 4 * trained.count_params() and half.max_difference < 0.01


def test_an_int8_tflite_file_as_an_app_sees_it(run, trained, tmp_path):
    path = kc.export(run, tmp_path / "m.tflite", quantize="int8").path
    interpreter = interpreter_for(path)
    (source,) = interpreter.get_input_details()
    assert (source["name"], source["dtype"], source["quantization"]) == ("image", np.uint8, (1, 0))
    images = np.stack([shape_image(kind, np.random.default_rng(0), (32, 32)) for kind in range(3)])
    found = interpreter.get_signature_runner()(image=images)["probabilities"]
    np.testing.assert_allclose(found, trained(images), atol=0.05)
    assert zipfile.ZipFile(path).read("labels.txt").decode().split() == CLASSES


def test_a_layer_that_never_fires_does_not_break_int8(shapes, tmp_path):
    model = small(kc.VGG11)
    model.get_layer("block3_conv1").bias.assign(np.full(32, -1e3))
    assert (
        kc.export(model, tmp_path / "m.tflite", quantize="int8", calibration=shapes).agreement == 1
    )


MEDIAPIPE = """
import sys, mediapipe as mp
from mediapipe.tasks.python import vision
for path in sys.argv[2:]:
    with vision.ImageClassifier.create_from_model_path(path) as classifier:
        print(classifier.classify(mp.Image.create_from_file(sys.argv[1])).classifications[0].categories[0].category_name)
    options = vision.ImageClassifierOptions(mp.tasks.BaseOptions(path))
    options.category_allowlist = ["upright", "novelty"]
    with vision.ImageClassifier.create_from_options(options) as classifier:
        heads = classifier.classify(mp.Image.create_from_file(sys.argv[1])).classifications
    assert [x.category_name for x in heads[0].categories] == ["upright"]
    assert [x.category_name for x in heads[-1].categories] == ["novelty"]
"""


@slow
@pytest.mark.skipif("MEDIAPIPE_PYTHON" not in os.environ, reason="needs MEDIAPIPE_PYTHON")
def test_mediapipe_reads_the_metadata(run, solved_run, shapes, tmp_path):
    paths = [
        kc.export(model, tmp_path / f"{model.name}-{kind}.tflite", quantize=kind).path
        for model in (run, solved_run)
        for kind in (None, "int8")
    ]
    output = run_python(
        MEDIAPIPE, shapes / "val/top/0.png", *paths, python=os.environ["MEDIAPIPE_PYTHON"]
    )
    assert output.split() == ["top"] * 4


@pytest.mark.parametrize("network", ["vgg11", pytest.param("googlenet", marks=slow)])
def test_fully_convolutional_onnx_takes_any_size(network, tmp_path):
    model = small(BUILDERS[network], side=96)
    path = kc.export(model, tmp_path / "dense.onnx", protocol="dense").path
    onnx.checker.check_model(path)
    session, images = onnx_session(path), np.stack([pattern(130, 171)] * 2)
    assert session.get_inputs()[0].shape == ["batch", "height", "width", 3]
    (found,) = session.run(["score_map"], {"image": images.astype("float32")})
    np.testing.assert_allclose(found, kc.to_fully_convolutional(model)(images), atol=1e-4)
    ours, expected = kc.predict(path, images), kc.predict(model, images, protocol="dense")
    np.testing.assert_allclose(probabilities(ours), probabilities(expected), atol=1e-4)


@pytest.mark.parametrize("suffix", [pytest.param("", marks=slow), *SUFFIXES[1:]])
def test_a_users_mixed_precision_logits_model_with_bgr_input_and_a_grid_pool(suffix, tmp_path):
    source = small(kc.VGG11, side=64)
    layer = source.get_layer("preprocessing")
    layer.spec = type(layer.spec)(bgr=True).for_input(64, 64)
    source.save(tmp_path / "source.keras")
    options = {"weights": tmp_path / "source.keras", "width": 0.125, "input_shape": (96, 128, 3)}
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = kc.VGG11(**options, classifier_activation=None)
    finally:
        keras.config.set_dtype_policy("float32")
    path = kc.export(model, tmp_path / f"model{suffix}").path
    ours, expected = (kc.predict(m, pattern(100, 200)) for m in (path, kc.VGG11(**options)))
    np.testing.assert_allclose(probabilities(ours), probabilities(expected), atol=1e-4)


@pytest.mark.parametrize("suffix", [pytest.param("", marks=slow), ".onnx"])
def test_a_wrong_export_is_not_kept_and_harms_no_earlier_one(
    trained, suffix, tmp_path, monkeypatch
):
    kc.export(trained, tmp_path / f"model{suffix}")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    monkeypatch.setattr(exporting, "for_inference", lambda model: small(kc.VGG11))
    for target in (f"model{suffix}", f"new/model{suffix}"):
        with pytest.raises(kc.UserError, match="not kept"):
            kc.export(trained, tmp_path / target)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_int8_below_the_floor_is_refused(trained, shapes, tmp_path, monkeypatch):
    def ruin(model, *_):
        kernel = model.get_layer("block3_conv1").kernel
        kernel.assign(np.roll(kernel, 1, -1))

    monkeypatch.setattr(tflite_writer, "round_kernels", ruin)
    with pytest.raises(kc.UserError, match="below the floor"):
        kc.export(trained, tmp_path / "m.tflite", quantize="int8", calibration=shapes, budget=100)
    assert not (tmp_path / "m.tflite").exists()


@pytest.mark.parametrize("labelled", [True, False])
def test_a_real_loss_of_accuracy_is_refused_though_nine_answers_in_ten_agree(labelled):
    truth = np.eye(2)[np.zeros(400, int)]
    model = truth * 0.8 + 0.1

    def comparison(broken):
        found = np.vstack([model[:broken, ::-1], model[broken:]])
        return Comparison.of(model, found, truth if labelled else None)

    comparison(5).require_loss_within(1.0)  # five in 400 could be chance
    comparison(12).require_agreement(0.9)
    low, high = comparison(12).loss_interval
    assert 0 < low < 0.03 < high
    with pytest.raises(kc.UserError, match=r"loses (3.0|2.4) points"):
        comparison(12).require_loss_within(1.25)


@pytest.mark.parametrize("model", ["dense head", "solved head"])
def test_tflite_has_no_operation_that_depends_on_a_shape(model, solved_run, tmp_path):
    path = kc.export(
        small(kc.VGG11, side=64) if model == "dense head" else solved_run, tmp_path / "m.tflite"
    ).path
    operations = {x["op_name"] for x in interpreter_for(path)._get_ops_details()}
    assert "CONV_2D" in operations and not operations & {"SHAPE", "PACK", "BROADCAST_ARGS"}


def test_rounded_kernels_keep_each_channels_mean():
    model = keras.Sequential([keras.Input((32, 32, 3)), Preprocessing(ImageSpec(mean=(0, 0, 0)))])
    model.add(keras.layers.Conv2D(8, 1))
    images = patterns(4, 32)
    before = model(images).numpy()
    round_kernels(model, images, levels=3)
    after = model(images).numpy()
    assert abs(after - before).max() > 0.01 and len(np.unique(model.weights[0][..., 0])) <= 7
    np.testing.assert_allclose(after.mean((0, 1, 2)), before.mean((0, 1, 2)), atol=1e-3)


def test_onnx_int8_weights_cannot_saturate_on_a_processor_without_vnni(run, tmp_path):
    graph = onnx.load(kc.export(run, tmp_path / "m.onnx", quantize="int8").path).graph
    weights = [x for x in graph.initializer if x.data_type == onnx.TensorProto.INT8]
    largest = max(abs(onnx.numpy_helper.to_array(x).astype(int)).max() for x in weights)
    assert 0 < 2 * 255 * largest < 2**15  # AVX2 adds pairs of products in 16 bits


def test_no_calibration_image_is_used_to_check(trained, shapes):
    for data in (shapes, shapes / "train"):
        sample = real_sample(open_data(data), image_spec(trained), output_spec(trained).classes)
        assert sample.truth.shape == (len(sample.checked), 3)
        assert not {x.tobytes() for x in sample.fitted} & {x.tobytes() for x in sample.checked}


def test_compression_finds_a_planted_rank(shapes, tmp_path, cli):
    model, rng = small(kc.VGG11, side=64, classes=20), np.random.default_rng(0)
    for name in ("fc1", "fc2"):
        kernel = model.get_layer(name).kernel
        kernel.assign(rng.normal(size=(kernel.shape[0], 16)) @ rng.normal(size=(16, 512)) / 60)
    model.save(tmp_path / "m.keras")
    arguments = ["-o", tmp_path / "m.tflite", "--compress", "--calibration", shapes, "--json"]
    result = json.loads(cli("export", "-m", tmp_path / "m.keras", *arguments)[1])
    assert result["rank"] == 16 and result["max_difference"] < 1e-3
    assert result["bytes"] < 0.5 * 4 * model.count_params()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("served", {"quantize": "int8"}, "float32"),
        ("m.tflite", {"protocol": "144-crop"}, "Only a SavedModel"),
        ("m.tflite", {"quantize": "int8"}, "--calibration"),
        ("m.keras", {}, "not to"),
    ],
)
def test_impossible_requests_are_refused(name, options, message, tmp_path):
    with pytest.raises(kc.UserError, match=message):
        kc.export(small(kc.VGG11), tmp_path / name, **options)


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
def test_an_export_replaces_only_an_earlier_export(name, trained, tmp_path):
    (tmp_path / name).write_bytes(b"somebody's model")
    with pytest.raises(kc.UserError, match="not an earlier export"):
        kc.export(trained, tmp_path / name)
    assert (tmp_path / name).read_bytes() == b"somebody's model"


def test_a_folder_of_years_is_not_taken_for_a_folder_of_versions(trained, tmp_path):
    (tmp_path / "2024").mkdir()
    with pytest.raises(kc.UserError, match="2024, which is no SavedModel"):
        kc.export(trained, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["2024"]


KILLED_WHILE_WRITING = """
import os, sys
from keras_convnets.core.files import replacing
with replacing(sys.argv[1]) as draft:
    draft.write_text("half")
    os._exit(0)
"""


def test_a_killed_exports_draft_is_cleared_but_a_living_ones_is_not(trained, tmp_path):
    run_python(KILLED_WHILE_WRITING, tmp_path / "m.onnx")
    (dead,) = tmp_path.iterdir()
    with replacing(tmp_path / "other.txt") as living:
        living.write_text("in progress")
        for draft in (dead, living.parent):
            os.utime(draft, (0, 0))
        kc.export(trained, tmp_path / "m.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "other.txt"]


def test_no_export_carries_a_training_images_digest(solved_run, shapes, tmp_path):
    path = kc.export(solved_run, tmp_path / "m.onnx").path
    content = path.read_bytes() + zipfile.ZipFile(solved_run / "model.keras").read("config.json")
    digests = [content_digest(file) for file in shapes.glob("train/*/*")]
    assert not any(digest in content or digest.hex().encode() in content for digest in digests)
