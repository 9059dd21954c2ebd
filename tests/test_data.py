import os
import shutil
import unicodedata

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_convnets as kc
from keras_convnets.core.array_store import ArrayStore
from keras_convnets.data.classes import match_classes
from keras_convnets.data.sources.opening import open_data
from keras_convnets.models.description import image_spec
from keras_convnets.models.pretrained.catalog import imagenet_classes
from tests.support import CLASSES, TINY, history_of, pattern, prepared, write_shapes


def test_a_messy_copy_trains_exactly_like_the_clean_folder(shapes, copy, tmp_path, capsys):
    for litter in (
        ".DS_Store",
        "__MACOSX/upright/._0.png",
        "train/.cache/1.png",
        "train/upright/deep/Thumbs.db",
        "val/__MACOSX/x",
    ):
        (copy / litter).parent.mkdir(parents=True, exist_ok=True)
        (copy / litter).write_bytes(b"litter")
    (copy / "train/upright/0.png").rename(copy / "train/upright/deep/größe (1).JPG")
    (copy / "train/upright/deep/loop").symlink_to(copy)
    (copy / "train/top").rename(tmp_path / "elsewhere")
    (copy / "train/top").symlink_to(tmp_path / "elsewhere")
    (copy / "train/bottom/empty.jpg").touch()
    (copy / "train/bottom/notes.txt").write_text("notes")
    (copy / "train/no images").mkdir()
    (copy / "val/upright").rename(copy / "val/UPRIGHT")
    (copy / "val").rename(copy / "Valid")
    before = sorted(copy.rglob("*"))
    for data, name in ((shapes, "clean"), (copy, "messy")):
        assert kc.class_names(kc.train(data, tmp_path / name, **TINY)) == CLASSES
    assert history_of(tmp_path / "messy") == history_of(tmp_path / "clean")
    assert "empty.jpg: the file is empty" in capsys.readouterr().err
    assert sorted(copy.rglob("*")) == before


def test_validation_without_a_class_keeps_its_labels(copy, trained):
    shutil.rmtree(copy / "val/bottom")
    assert set(prepared(copy).validation.targets) == {1, 2}
    assert kc.evaluate(trained, copy).top1 == 1


def test_unicode_forms_match(copy):
    (copy / "train/upright").rename(copy / "train" / unicodedata.normalize("NFD", "rosé"))
    (copy / "val/upright").rename(copy / "val/ROSÉ")
    data = prepared(copy)
    assert data.classes.names == ("bottom", "rosé", "top")
    assert np.bincount(data.validation.targets).tolist() == [7, 7, 7]


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("val/upright", "val/uprights", "no class 'uprights'.*Did you mean 'upright'"),
        ("train/upright", "train/Upright", "'Upright' and 'upright'"),
        ("val", "validation", "could be the validation split"),
    ],
)
def test_ambiguous_folders_are_named(copy, source, target, message):
    shutil.copytree(copy / source, copy / target)
    with pytest.raises(kc.UserError, match=message):
        prepared(copy)


def test_a_class_may_be_called_train(tmp_path):
    write_shapes(tmp_path, 3, 0, ["bus", "car", "train"])
    assert prepared(tmp_path).classes.names == ("bus", "car", "train")


def test_a_run_folder_inside_the_data_is_refused(copy):
    with pytest.raises(kc.UserError, match="inside the data folder"):
        kc.train(copy, copy / "runs", **TINY)
    assert not (copy / "runs").exists()


def test_too_many_bad_files_stop_the_run_but_evaluation_reports_them(copy, trained):
    for index in range(4):
        (copy / f"train/upright/{index}.png").write_text("<html>")
    with pytest.raises(kc.UserError, match=r"44 of the 48.*0\.png"):
        prepared(copy)
    result = kc.evaluate(trained, copy, split="train")
    assert (result.images, len(result.skipped)) == (44, 4)


def test_imagenet_classes_match_by_synset_or_unique_name():
    found = match_classes(["N01443537", "Tench"], imagenet_classes(), "vgg16")
    assert found == {"N01443537": 1, "Tench": 0}
    with pytest.raises(kc.UserError, match="could be any of"):
        match_classes(["crane"], imagenet_classes(), "vgg16")


def test_a_12_bit_data_set_gets_one_recorded_scale(tmp_path):
    for name, peak in (("dim", 1000), ("bright", 4000)):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(4):
            values = np.full((32, 32), peak - index, np.uint16)
            Image.fromarray(values).save(tmp_path / "data" / name / f"{index}.png")
    images = prepared(tmp_path / "data").train
    assert {int(images.pixels(i).max()) for i in range(8)} == {62, 249}
    model = kc.train(tmp_path / "data", tmp_path / "run", **TINY)
    assert image_spec(model).white_level == 4095
    deep, plain = kc.predict(model, [tmp_path / "data/dim/0.png", np.full((32, 32), 62, np.uint8)])
    np.testing.assert_allclose(deep.probabilities, plain.probabilities, atol=1e-6)


def label_rows(root):
    return [
        (p.relative_to(root).as_posix(), p.parent.name, p.parts[-3])
        for p in sorted(root.glob("*/*/*"))
    ]


@pytest.mark.parametrize(
    "habit",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", " , "),
        lambda text: text.replace("\n", "\n,,\n\n"),
        lambda text: "Shapes, spring batch\n\n" + text.replace(",", ";"),
        lambda text: text.replace("/", "\\"),
        lambda text: text.replace("path,label,split", "File Name,Class,Split"),
        lambda text: text.split("\n", 1)[1],
    ],
)
def test_label_files_as_spreadsheets_save_them(copy, habit):
    text = "path,label,split\n" + "".join(",".join(row) + "\n" for row in label_rows(copy))
    (copy / "labels.csv").write_bytes(habit(text).encode())
    assert prepared(copy / "labels.csv").identity() == prepared(copy).identity()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\na.png,\n", "line 2: the label is empty"),
        (b"path,label,split\na.png,x,dev\n", "line 2: split 'dev'"),
        (b"path,label\na.png,x,y\n", "line 2: more cells"),
        (b'path,label\na.png,"x\nb.png,y\n', "quote left open"),
        (b"one,two\na.png,x\n", "header row"),
        ("path,label\na.png,rosé\n".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_unclear_label_files_name_the_cause(tmp_path, content, message):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(kc.UserError, match=message):
        open_data(tmp_path / "labels.csv")


@pytest.mark.parametrize("form", ["single", "batched", "one-hot", "shuffled", "grey batches"])
def test_tf_data_gives_the_same_as_arrays(form):
    images, labels = np.stack([pattern(32, 32, seed) for seed in range(24)]), np.arange(24) % 12
    images = images[..., 0] if form == "grey batches" else images
    dataset = tf.data.Dataset.from_tensor_slices(
        (images, np.eye(12)[labels] if form == "one-hot" else labels)
    )
    dataset = {"single": dataset, "shuffled": dataset.shuffle(24)}.get(form, dataset.batch(5))
    data = prepared(dataset)
    assert data.identity() == prepared((images, labels)).identity()
    assert data.classes.names == tuple(map(str, range(12)))


def test_an_endless_dataset_is_refused():
    with pytest.raises(kc.UserError, match="never ends"):
        open_data(tf.data.Dataset.from_tensors((pattern(8, 8), 0)).repeat())


def test_check_finds_leaks_conflicts_and_unusable_files(copy, cli):
    assert kc.check(copy).ok
    shutil.copy(copy / "train/upright/0.png", copy / "val/upright/leak.png")
    shutil.copy(copy / "train/upright/1.png", copy / "train/bottom/wrong.png")
    (copy / "train/upright/gone.png").symlink_to("nowhere")
    result = kc.check(copy)
    assert result.counts["upright"] == {"train": 16, "validation": 8}
    assert result.leaks == [[str(copy / "train/upright/0.png"), str(copy / "val/upright/leak.png")]]
    assert len(result.conflicts) == len(result.unusable) == 1
    status, output, _ = cli("check", copy)
    assert status == 1 and "leak.png" in output and "gone.png" in output


def test_the_store_keeps_to_its_budgets_and_leaves_no_file():
    store = ArrayStore(memory_gb=200e-9, disk_gb=300e-9)
    assert [store.put(key, np.full((10, 10), key, np.uint8)) for key in range(6)] == [True] * 5 + [
        False
    ]
    assert [int(store.get(key).max()) for key in range(5)] == [0, 1, 2, 3, 4]
    assert store.get(5) is None
    assert not any(entry.is_file() for entry in os.scandir(os.environ["KERAS_CONVNETS_CACHE"]))


def test_pixels_are_the_same_with_and_without_the_cache(shapes):
    cached, uncached = (prepared(shapes, cache_gb=gb, crop="inception").train for gb in (1, 0))
    for index in range(0, 48, 7):
        np.testing.assert_array_equal(cached.pixels(index, True), uncached.pixels(index, True))
