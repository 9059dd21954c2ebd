"""Folders as people lay them out."""

import builtins
import shutil
from collections import Counter

import pytest

import keras_convnets as kc
from keras_convnets.data.sources.opening import open_data
from tests.support import CLASSES, prepared, write_shapes


def counts(data, **options):
    return {split: len(examples) for split, examples in open_data(data, **options).splits.items()}


@pytest.mark.parametrize(
    "names",
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train", "dev"),
        ("a", "b"),
    ],
)
def test_folders_with_the_same_sub_folders_are_asked_about_and_the_advice_works(
    names, tmp_path, cli
):
    for seed, name in enumerate(names):
        write_shapes(tmp_path / name, 2, seed)
        (tmp_path / name / "README.md").write_text("notes")
    status, _, errors = cli("check", tmp_path)
    first, second = (tmp_path / name for name in names)
    assert (
        status == 1
        and f"{first} --validation {second}" in errors
        and f"classes:{tmp_path}" in errors
    )
    assert counts(first, validation=second) == {"train": 6, "validation": 6}
    assert kc.check(f"classes:{tmp_path}").counts.keys() == {name.split("/")[0] for name in names}


def test_a_training_set_beside_an_unlabelled_test_set_is_not_two_classes(tmp_path):
    write_shapes(tmp_path / "TrainImages", 2, 0)
    write_shapes(tmp_path, 2, 0, ["TestImages"])
    with pytest.raises(kc.UserError, match="could be a split or a class"):
        open_data(tmp_path)


@pytest.mark.parametrize("inner", [["images"] * 3, ["2023", "march", "shoot 1"]])
def test_classes_may_keep_their_images_in_sub_folders(inner, tmp_path):
    for name, folder in zip(CLASSES, inner, strict=True):
        write_shapes(tmp_path / name, 2, 0, [folder])
    assert prepared(tmp_path).classes.names == tuple(CLASSES)


def test_every_image_is_used_or_counted_and_named(copy, cli):
    (copy / "val").rename(copy / "dev")
    write_shapes(copy / "test", 2, 2)
    write_shapes(copy, 5, 3, ["val"])
    shutil.copy(copy / "val/0.png", copy / "loose.png")
    result = kc.check(copy)
    used = sum(sum(by_split.values()) for by_split in result.counts.values())
    assert (used, len(result.unused)) == (48 + 6, 21 + 5 + 1) and used + 27 == len(
        list(copy.rglob("*.png"))
    )
    assert "Images that are not used: 27" in cli("check", copy)[1]
    assert len(open_data(copy, validation=copy / "dev").unused) == 6


def test_a_flat_val_is_named_and_the_training_images_are_not_scored_in_its_place(copy, run, capsys):
    shutil.rmtree(copy / "val")
    write_shapes(copy, 5, 3, ["val"])
    result = kc.evaluate(run, copy)
    assert result.left_out["used in training"] + result.images == 48 and result.images < 10
    assert "val has no class folders" in capsys.readouterr().err


def test_a_link_to_one_shoot_does_not_hide_the_others(tmp_path):
    write_shapes(tmp_path / "cat/shoot", 2, 0, ["2023", "2024"])
    write_shapes(tmp_path, 2, 1, ["dog"])
    (tmp_path / "cat/latest").symlink_to("shoot/2024")
    (tmp_path / "cat/shoot/2023/up").symlink_to("..")
    assert kc.check(tmp_path).counts == {"cat": {"train": 4}, "dog": {"train": 2}}


def test_numbered_folders_are_in_numerical_order(tmp_path):
    write_shapes(tmp_path, 1, 0, list(map(str, range(12))))
    assert prepared(tmp_path).classes.names == tuple(map(str, range(12)))


def test_preparing_opens_each_file_once(shapes, monkeypatch):
    opened, plain_open = Counter(), builtins.open
    monkeypatch.setattr(
        builtins, "open", lambda f, *a, **k: opened.update([str(f)]) or plain_open(f, *a, **k)
    )
    data = prepared(shapes)
    for images in (data.train, data.validation):
        assert all(images.pixels(index).shape == (32, 32, 3) for index in range(len(images)))
    assert {opened[str(file)] for file in shapes.glob("*/*/*")} == {1}
