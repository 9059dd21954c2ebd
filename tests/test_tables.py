"""Labels as people have them: tables, DataFrames, arrays and tf.data."""

import keras
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_convnets as kc
from keras_convnets.data.examples import LabelHint
from keras_convnets.data.sources.opening import open_data
from keras_convnets.data.sources.tables.joined_labels import read_cells
from tests.support import CLASSES, TINY, patterns, prepared, small, write_csv, write_shapes


@pytest.fixture(scope="module")
def frame(shapes):
    files = sorted(shapes.glob("train/*/*"))
    return pd.DataFrame(
        {"path": list(map(str, files)), "label": [file.parent.name for file in files]}
    )


def labels_of(data, **options):
    return [example.labels for example in open_data(data, **options).splits["train"]]


@pytest.mark.parametrize(
    "form",
    [
        lambda df: df,
        lambda df: df.set_index("path"),
        lambda df: (df.path, df.label),
        lambda df: (df[["path"]], df[["label"]]),
        lambda df: (df.path, df.label.astype("category")),
        lambda df: (df.path, pd.get_dummies(df.label)),
        lambda df: pd.concat([df.path, pd.get_dummies(df.label)], axis=1),
    ],
)
def test_a_shuffled_frame_in_any_form_equals_the_folder(form, frame, shapes):
    shuffled = frame.sample(frac=1, random_state=0)
    assert prepared(form(shuffled)).identity() == prepared(shapes / "train").identity()


def test_a_subset_of_a_frame_is_read_by_position_and_a_reordered_column_is_refused(frame):
    subset = frame[frame.label != "bottom"]
    assert prepared((subset.path, subset.label)).classes.names == ("top", "upright")
    with pytest.raises(kc.UserError, match="different orders"):
        open_data((frame.path, frame.label.iloc[::-1]))


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ([1, 1.0, 10, 2.0], ("1", "2", "10")),
        (["1", "1.0", "10", "2"], ("1", "2", "10")),
        ([1001, 204500, 1001, 204500], ("1001", "204500")),
        ([0, 2, 3, 3], ("0", "1", "2", "3")),
    ],
)
def test_numbers_are_one_class_each_in_numerical_order(labels, names, frame, tmp_path):
    assert prepared((frame.path[:4], labels)).classes.names == names
    if names[0] != "0":
        table = write_csv(
            tmp_path / "t.csv", [("path", "label"), *zip(frame.path, labels, strict=False)]
        )
        assert prepared(table).classes.names == names


def test_numbered_folders_keep_their_names_through_tf_data_or_are_asked_about(tmp_path):
    write_shapes(tmp_path, 1, 0, list(map(str, range(12))))
    original = keras.utils.image_dataset_from_directory(
        tmp_path, image_size=(32, 32), shuffle=False
    )
    expected = [(name,) for name in original.class_names]
    assert labels_of(original.cache().unbatch().batch(5).prefetch(1)) == expected
    mapped = original.map(lambda x, y: (x, y))
    with pytest.raises(kc.UserError, match="class_names"):
        open_data(mapped)
    mapped.class_names = original.class_names
    assert labels_of(mapped.prefetch(1)) == expected


def test_a_number_that_may_be_a_position_is_not_taken_for_a_name():
    model = small(kc.VGG11, classes=["0", "1", "10", "2"])
    with pytest.raises(kc.UserError, match="class at that position, '10'"):
        kc.evaluate(model, (patterns(3, 32), [0, 1, 2]))
    assert kc.evaluate(model, (patterns(3, 32), ["0", "1", "2"])).labels.tolist() == [0, 1, 3]


@pytest.fixture
def competition(tmp_path):
    """train/ and test/ hold different images under the same names."""
    write_shapes(tmp_path, 4, 0, ["train", "test"])
    return tmp_path


@pytest.mark.parametrize(
    "header", [("id", "target"), ("image_id", "labels"), ("Image Name", "Class")]
)
def test_ids_find_their_files_one_folder_down_or_in_a_stated_folder(header, competition):
    rows = [header, *((number, number % 2) for number in range(4))]
    expected = [str(competition / f"train/{number}.png") for number in range(4)]
    (competition / "tables").mkdir()
    for table, images in (("train.csv", None), ("tables/x.csv", competition / "train")):
        data = open_data(write_csv(competition / table, rows), images=images)
        assert [example.name for example in data.splits["train"]] == expected
    with pytest.raises(kc.UserError, match="Say which with --images"):
        open_data(write_csv(competition / "labels.csv", rows))


def test_an_image_that_its_own_folder_lacks_is_not_taken_from_another(competition):
    write_shapes(competition, 12, 0, ["train", "test"])
    (competition / "train/3.png").unlink()
    table = write_csv(
        competition / "train.csv", [("id", "label"), *((n, n % 2) for n in range(12))]
    )
    (problem,) = kc.check(table).unusable
    assert problem.reason.startswith("no such file")


@pytest.mark.parametrize("cell", ["train/0.jpg", "train/0.PNG", "train/00.png"])
def test_a_near_miss_names_the_file_that_does_exist(cell, competition):
    rows = [("path", "label"), (cell, "a"), ("train/1.png", "a"), ("train/2.png", "b")]
    (problem,) = kc.check(write_csv(competition / "t.csv", rows)).unusable
    assert problem.reason.endswith(f"but there is {competition / 'train/0.png'}")


def test_ids_and_marks_as_a_spreadsheet_formats_numbers(competition):
    rows = [("id", "a", "b"), ("0.0", "1E+00", "0"), ("1.0", "0,00", "1"), ("2.0", "1.00", "1")]
    examples = open_data(write_csv(competition / "train.csv", rows)).splits["train"]
    assert [example.labels for example in examples] == [("a",), ("b",), ("a", "b")]
    assert [example.name for example in examples] == [
        str(competition / f"train/{number}.png") for number in range(3)
    ]


def test_roboflows_columns_of_0_and_1(competition):
    text = "filename, width, cat, dog\n0.png, 40, 1, 0\n1.png, 41, 0, 1\n2.png, 42, 0, 1\n"
    table = competition / "train/_classes.csv"
    table.write_text(text)
    assert (
        labels_of(table) == [("cat",), ("dog",), ("dog",)] and not open_data(table).several_labels
    )
    table.write_text(text + "3.png, 43, 0, 0\n")
    with pytest.raises(kc.UserError, match=r"line 5: the label is empty.*multi_label"):
        open_data(table)
    assert labels_of(table, hint=LabelHint(several=True))[-1] == ()
    table.write_text(text * 3 + "3.png, 43, 0, 2\n")
    with pytest.raises(kc.UserError, match="dog is '2', not 0 or 1"):
        open_data(table)


SETS = [
    ("daisy",),
    ("roses",),
    ("daisy", "roses"),
    ("roses", "daisy"),
    ("tulips",),
    ("roses", "tulips"),
]
NAMES = ["daisy", "roses", "tulips"]


@pytest.mark.parametrize(
    "rows",
    [
        *([("path", "labels"), *enumerate(map(mark.join, SETS))] for mark in (" ", ", ", ";", "|")),
        [("path", "label"), *((n, list(labels)) for n, labels in enumerate(SETS))],
        [("path", "label"), *((n, label) for n, labels in enumerate(SETS) for label in labels)],
        [("path", *NAMES), *((n, *(int(name in s) for name in NAMES)) for n, s in enumerate(SETS))],
    ],
)
def test_several_labels_in_any_form_need_no_option(rows, tmp_path):
    write_shapes(tmp_path, 6, 0, ["images"])
    table = write_csv(tmp_path / "t.csv", rows)
    assert open_data(table).several_labels
    assert labels_of(table) == [tuple(sorted(labels)) for labels in SETS]


@pytest.mark.parametrize(
    "cells",
    [
        ["ankle boot", "bag", "t-shirt"],
        ["dog", "hot dog", "guide dog"],
        ["red apple", "green apple", "red pepper", "green pepper"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        [
            "joker",
            *(
                f"{rank} of {suit}"
                for rank in ("ace", "two", "king")
                for suit in ("clubs", "hearts")
            ),
        ],
    ],
)
def test_names_of_several_words_stay_one_class(cells):
    assert read_cells(cells, LabelHint(), "t") == {cell: (cell,) for cell in cells}


def test_ankle_boot_stays_whole_among_several_labels():
    cells = ["ankle boot", "bag", "coat", "ankle boot bag", "bag coat"]
    assert read_cells(cells, LabelHint(), "t")["ankle boot bag"] == ("ankle boot", "bag")


def test_what_cannot_be_told_is_asked_and_can_be_stated(competition):
    cells = ["apple", "pie", "apple pie"]
    with pytest.raises(kc.UserError, match="'apple pie' could be one class or several"):
        read_cells(cells, LabelHint(), "t")
    assert [len(read_cells(cells, LabelHint(x), "t")["apple pie"]) for x in (False, True)] == [1, 2]
    rows = [("path", "label"), *((f"train/{n}.png", "a") for n in range(4)), ("train/0.png", "b")]
    with pytest.raises(kc.UserError, match="Is that a slip"):
        open_data(write_csv(competition / "t.csv", rows))


@given(
    st.lists(st.sets(st.sampled_from("abcdef"), min_size=1), max_size=30), st.sampled_from(" ,;|")
)
def test_joined_cells_are_never_silently_read_as_classes_when_each_label_also_stands_alone(
    sets, mark
):
    cells = {mark.join(sorted(labels)): tuple(sorted(labels)) for labels in [*sets, *"abcdef"]}
    try:
        assert read_cells(list(cells), LabelHint(), "t") == cells
    except kc.UserError:
        assert sum(len(labels) > 1 for labels in cells.values()) == 1


def test_a_frame_with_relative_paths_trains_and_its_run_finds_the_images_again(
    frame, shapes, tmp_path, cli
):
    relative = frame.assign(path=frame.path.str.removeprefix(f"{shapes}/train/"))
    settings = {**TINY, "epochs": 1}
    assert (
        kc.class_names(kc.train(relative, tmp_path / "a", images=shapes / "train", **settings))
        == CLASSES
    )
    relative.to_csv(tmp_path / "t.csv")
    kc.train(tmp_path / "t.csv", tmp_path / "b", images=shapes / "train", **settings)
    exported = kc.export(tmp_path / "b", tmp_path / "m.onnx", quantize="int8", min_agreement=0)
    assert exported.images == 3 + 6  # those that were set aside for tuning, and for the score
    assert (
        cli("evaluate", tmp_path / "t.csv", "--images", shapes / "train", "-m", tmp_path / "b")[0]
        == 0
    )
