import sys

import numpy as np
import pytest

import keras_convnets as kc
from keras_convnets.data.sources.opening import open_data
from tests.support import FASHION, TINY, history_of, pattern, serving

tfds = pytest.importorskip("tensorflow_datasets")
gcs_utils = pytest.importorskip("tensorflow_datasets.core.utils.gcs_utils")


@pytest.fixture(autouse=True)
def local_only(monkeypatch, tmp_path):
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))


class SmallImagenet(tfds.core.GeneratorBasedBuilder):
    """imagenet2012's own features and splits, over a few images."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        real = tfds.builder_cls("imagenet2012")().info
        return tfds.core.DatasetInfo(
            builder=self, features=real.features, supervised_keys=real.supervised_keys
        )

    def _split_generators(self, manager):
        sizes = {"train": 12, "validation": 5, "test": 2}
        return {split: self._generate_examples(split, size) for split, size in sizes.items()}

    def _generate_examples(self, split, size):
        for index in range(size):
            label = -1 if split == "test" else (0, 1, 999)[index % 3]
            image = pattern(40, 50, seed=size * 100 + index)
            yield index, {"image": image, "label": label, "file_name": f"{index}.JPEG"}


def test_imagenet2012_as_tfds_defines_it(tmp_path):
    builder = SmallImagenet()
    builder.download_and_prepare()
    data = open_data("tfds:small_imagenet")
    assert {split: len(examples) for split, examples in data.splits.items()} == {
        "train": 12,
        "validation": 5,
    }
    theirs = tfds.as_numpy(builder.as_dataset("validation", as_supervised=True))
    for example, (image, label) in zip(data.splits["validation"], theirs, strict=True):
        assert example.label == builder.info.features["label"].names[label]
        assert abs(kc.read_image(example.source()).astype(int) - image).mean() < 2
    model = kc.train(builder.data_dir, tmp_path / "run", **TINY)
    assert kc.class_names(model) == builder.info.features["label"].names
    assert kc.evaluate(model, builder.data_path.parent).classes.labels[0] == "tench"


def test_an_unknown_name_is_refused():
    with pytest.raises(kc.UserError, match="no data set 'fashion'"):
        open_data("tfds:fashion")


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_fashion_mnist_builder_trains(tmp_path, monkeypatch):
    builder = tfds.builder_cls("fashion_mnist")
    # TFDS takes a minute to prepare all 70,000.
    monkeypatch.setattr(sys.modules[builder.__module__], "_TRAIN_EXAMPLES", 8000)
    monkeypatch.setattr(sys.modules[builder.__module__], "_TEST_EXAMPLES", 1000)
    with serving(FASHION) as url:
        monkeypatch.setattr(builder, "URL", url + "/")
        settings = {**TINY, "epochs": 1, "batch_size": 32, "precision": "auto"}
        model = kc.train("tfds:fashion_mnist", tmp_path / "run", **settings)
    assert kc.class_names(model)[0] == "T-shirt/top"
    assert np.max([row["val_accuracy"] for row in history_of(tmp_path / "run")]) > 0.7
