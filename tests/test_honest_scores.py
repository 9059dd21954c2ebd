"""No score is taken on an image, or on another shot of it, that the model learned from."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import keras_convnets as kc
from keras_convnets.data import near_duplicates
from keras_convnets.data.examples import Example
from keras_convnets.data.groups import named_copies
from keras_convnets.data.images.survey import as_numbers, content_digest
from keras_convnets.data.splits import Role, Split, group_holdout, stratified_group_folds
from tests.support import CLASSES, TINY, history_of, shape_image, write_csv, write_shapes


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 15)), min_size=1), st.integers(0, 9))
def test_splits_keep_groups_whole_and_every_class_in_training_in_any_order(images, seed):
    targets, groups = np.transpose(images)
    digests = np.random.default_rng(0).integers(2**64, size=len(images), dtype=np.uint64)
    held = group_holdout(targets, groups, digests, seed, 0.3, at_least_one=True)
    folds = stratified_group_folds(targets, groups, digests, seed, 5)
    assert not set(groups[held]) & set(groups[~held]) and set(targets[~held]) == set(targets)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    backwards = group_holdout(targets[::-1], groups[::-1], digests[::-1], seed, 0.3, True)
    assert backwards[::-1].tolist() == held.tolist()


@pytest.mark.parametrize(
    ("first", "second", "are_copies"),
    [
        (f"a_jpg.rf.{'0' * 32}.jpg", f"a_jpg.rf.{'f' * 32}.jpg", True),
        (f"a_jpg.rf.{'0' * 32}.jpg", f"b_jpg.rf.{'0' * 32}.jpg", False),
        ("IMG_7.jpg", "IMG_7 - Copy (2).JPG", True),
        ("leaf.png", "leaf_flipLR.png", True),
        ("leaf.png", "leaf_rot90.png", True),
        ("IMG_7.jpg", "IMG_8.jpg", False),
        ("scan (1).png", "scan (2).png", False),
        ("a/1.png", "b/1.png", False),
    ],
)
def test_names_that_declare_a_copy(first, second, are_copies):
    assert len(named_copies([Example(name, ("x",)) for name in (first, second)])) == are_copies


def shots(seed, count):
    """One object, moved by a pixel, in other light and with noise."""
    rng = np.random.default_rng(seed)
    scene = shape_image(seed % 2, rng, (66, 66)) // 2
    scene += np.kron(rng.integers(0, 120, (11, 11, 1), np.uint8), np.ones((6, 6, 1), np.uint8))
    for top, left in rng.integers(0, 2, (count, 2)):
        pixels = scene[top : top + 64, left : left + 64] * rng.uniform(0.9, 1)
        yield (pixels + rng.uniform(0, 4, pixels.shape)).astype(np.uint8)


@pytest.fixture(scope="module")
def bursts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bursts")
    for part in range(24):
        (folder / CLASSES[part % 2]).mkdir(exist_ok=True)
        for number, pixels in enumerate(shots(part, 3)):
            Image.fromarray(pixels).save(folder / CLASSES[part % 2] / f"part{part}_{number}.jpg")
    return folder


def sides_of_each(run, files, key):
    """How many different (role, fold) pairs the files of each key have."""
    split = Split.load(run / "split.npz")
    rows = {digest: row for row, digest in enumerate(split.digests)}
    sides = {}
    for file, digest in zip(files, as_numbers(list(map(content_digest, files))), strict=True):
        sides.setdefault(key(file), set()).add(
            (split.roles[rows[digest]], split.folds[rows[digest]])
        )
    assert Role.HELD_OUT in split.roles
    return set(map(len, sides.values()))


@pytest.mark.parametrize("solved", [False, True])
def test_shots_of_one_object_stay_on_one_side_without_being_told(
    solved, bursts, transfer, tmp_path
):
    kc.train(bursts, tmp_path, **(transfer if solved else {**TINY, "epochs": 1}))
    assert sides_of_each(tmp_path, list(bursts.glob("*/*")), lambda f: f.name.split("_")[0]) == {1}


def test_stated_groups_stay_on_one_side_even_across_classes(shapes, transfer, tmp_path):
    files = sorted(shapes.glob("train/*/*"))
    kc.train(shapes / "train", tmp_path / "a", **transfer, group=r"/(\d+)\.png")
    rows = [("path", "label", "group"), *((file, file.parent.name, file.stem) for file in files)]
    kc.train(write_csv(tmp_path / "t.csv", rows), tmp_path / "b", **{**TINY, "epochs": 1})
    assert [sides_of_each(tmp_path / run, files, lambda f: f.stem) for run in "ab"] == [{1}, {1}]
    with pytest.raises(kc.UserError, match="both in training and in validation"):
        kc.train(shapes, tmp_path / "c", **TINY, group=r"/(\d+)\.png")


def test_check_shows_near_duplicates_that_cross_the_users_split(bursts, tmp_path, cli):
    shutil.copytree(bursts, tmp_path / "train")
    (tmp_path / "val/bottom").mkdir(parents=True)
    (tmp_path / "train/bottom/part4_1.jpg").rename(tmp_path / "val/bottom/part4_1.jpg")
    result = kc.check(tmp_path)
    assert [len(group) for group in result.near_leaks] == [3] and len(result.near_duplicates) == 24
    assert (
        "val/bottom/part4_1.jpg"
        in cli("check", tmp_path)[1].partition("Near-duplicates that leak")[2]
    )


def test_the_search_in_trees_finds_nearly_all_the_pairs():
    rng = np.random.default_rng(0)
    originals = rng.integers(0, 240, (3000, 16, 16), np.uint8)
    copies = np.rot90(originals, axes=(1, 2)) + rng.integers(0, 16, originals.shape, np.uint8)
    thumbnails = [
        pixels.tobytes() for pair in zip(originals, copies, strict=True) for pixels in pair
    ]
    groups = near_duplicates.connected(6000, near_duplicates.similar_thumbnails(thumbnails))
    assert np.mean(groups[::2] == groups[1::2]) > 0.99 and np.bincount(groups).max() == 2


@pytest.fixture(scope="module")
def held_out_run(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("held")
    kc.train(shapes / "train", folder, **TINY, validation_fraction=0.25)
    return folder


def test_the_training_folder_is_scored_on_its_held_out_part_by_copies_and_exports_too(
    held_out_run, copy, tmp_path
):
    result = kc.evaluate(held_out_run, copy / "train")
    assert np.bincount(result.labels).tolist() == [4, 4, 4]
    assert result.left_out == {"used in training": 36}
    assert result.top1 == history_of(held_out_run)[-1]["val_accuracy"]
    moved = shutil.copy(held_out_run / "model.keras", tmp_path / "moved.keras")
    for model in (moved, kc.export(held_out_run, tmp_path / "m.onnx").path):
        assert kc.evaluate(model, copy / "train").examples == result.examples
    assert kc.evaluate(held_out_run, copy / "train", split="train").images == 48


def test_a_model_whose_run_is_gone_says_that_it_cannot_tell(
    held_out_run, shapes, tmp_path, monkeypatch
):
    monkeypatch.setenv("KERAS_CONVNETS_CACHE", str(tmp_path))
    moved = shutil.copy(held_out_run / "model.keras", tmp_path / "moved.keras")
    assert "may be among these" in kc.evaluate(moved, shapes / "train").notes[0]


def test_a_mix_of_trained_and_new_images_is_decided_image_by_image(solved_run, copy):
    shutil.copy(copy / "train/top/0.png", copy / "val/top/old.png")
    result = kc.evaluate(solved_run, copy / "val")
    assert (result.images, result.left_out) == (21, {"used in training": 1})


def test_a_class_added_since_is_reported(held_out_run, copy, cli):
    write_shapes(copy / "train", 5, 9, ["frame"])
    _, output, errors = cli("evaluate", copy / "train", "-m", held_out_run, "--json")
    result = json.loads(output)
    assert (result["images"], len(result["skipped"])) == (12, 5) and "Left out 5 images" in errors
    assert result["left_out"] == {"used in training": 36, "no model has the class 'frame'": 5}


def test_without_validation_the_estimate_is_out_of_fold_so_random_labels_score_as_chance(
    transfer, tmp_path
):
    rng = np.random.default_rng(0)
    data = np.stack([shape_image(0, rng, (32, 32)) for _ in range(90)]), np.arange(90) % 3
    model = kc.train(data, tmp_path, recipe="linear-probe", **transfer)
    estimate = kc.evaluate(model, data).to_dict()
    assert estimate["images"] == 90 and estimate["top1"] < 0.5
    assert estimate["top1"] == json.loads((tmp_path / "run.json").read_text())["result"]["top1"]
    assert estimate["baseline"] == pytest.approx(1 / 3) and estimate["balanced"] < 0.5
