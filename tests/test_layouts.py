"""Folders as people lay them out."""

import builtins
import shutil
from collections import Counter

import pytest

import keras_convnets as kc
from keras_convnets.data.sources.opening import open_data
from tests.support import CLASSES, prepared, run_python, write_shapes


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


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("scan ({}).png", ["scan ({})_mask.png", "scan ({})_mask_1.png"]),
        ("ISIC_{}.jpg", ["ISIC_{}_Segmentation.png", "ISIC_{}_superpixels.png"]),
        ("images/COVID-{}.png", ["masks/COVID-{}.png"]),
        ("{}_rgb.png", ["{}-GT.png", "mask_{}.png"]),
        ("IMD{}.bmp", ["IMD{}_lesion_mask.bmp", "IMD{}.bmp.mask.png"]),
        ("{}/image.png", ["{}/mask.png"]),
    ],
)
def test_masks_are_left_out_and_counted(image, masks, tmp_path):
    for name in ("benign", "malignant"):
        for file in (
            form.format(f"{name[0]}{number}") for form in (image, *masks) for number in range(3)
        ):
            (tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / file).touch()
    (tmp_path / "benign" / image.format("b2")).unlink()
    data = open_data(tmp_path)
    assert len(data.splits["train"]) == 5 and len(data.unused) == 6 * len(masks)
    assert f"left out: {6 * len(masks)}" in data.reading[0]


def test_photos_of_masks_are_no_companions(tmp_path):
    for file in ("with_mask/1.png", "with_mask/1_mask.png", "plain/1.png", "plain/no mask 2.png"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    assert counts(tmp_path) == {"train": 4}


def test_files_named_after_others_by_an_unknown_word_are_used_and_named(copy):
    for number in range(3):
        shutil.copy(copy / "train/top/0.png", copy / f"train/top/{number}_flip.png")
    (sentence,) = open_data(copy).reading
    assert "3 files" in sentence and "'_flip'" in sentence and counts(copy)["train"] == 51


@pytest.mark.parametrize("names", [("images", "masks"), ("benign", "benign_mask", "normal")])
def test_a_folder_that_may_hold_masks_is_asked_about(names, tmp_path):
    write_shapes(tmp_path, 2, 0, names)
    with pytest.raises(kc.UserError, match=f"'{names[1]}' could be a class or the masks"):
        open_data(tmp_path)
    assert counts(f"classes:{tmp_path}") == {"train": 2 * len(names)}


def test_images_that_were_not_sorted_are_unlabelled(tmp_path, cli):
    write_shapes(tmp_path, 2, 0, ["cat", "dog", "_not_sure"])
    result = kc.check(tmp_path)
    assert list(result.counts) == ["cat", "dog"] and len(result.unlabelled) == 2 and result.ok
    assert "Unlabelled images, which are not scored: 2" in cli("check", tmp_path)[1]


def test_unlabelled_images_may_lie_beside_the_splits(copy):
    write_shapes(copy, 2, 0, ["unlabeled"])
    data = open_data(copy)
    assert len(data.unlabelled) == 2 and not data.unused


@pytest.mark.parametrize(
    ("name", "advice"), [("a.zip", "Unpack"), ("a.tar.gz", "Unpack"), ("a.MP4", "frames")]
)
def test_an_archive_or_a_video_is_told_what_to_do(name, advice, tmp_path):
    (tmp_path / name).touch()
    with pytest.raises(kc.UserError, match=advice):
        open_data(tmp_path / name)


def test_listing_a_folder_imports_no_tensorflow(shapes):
    # The package's own __init__ imports Keras, so it is kept from running.
    code = (
        "import sys, types; package = sys.modules['keras_convnets'] = types.ModuleType('p');"
        "package.__path__ = ['keras_convnets'];"
        "from keras_convnets.data.sources.opening import open_data;"
        "open_data(sys.argv[1]); print('tensorflow' in sys.modules)"
    )
    assert run_python(code, shapes) == "False\n"
