"""The table that `label` keeps: `train` reads what was written, and nothing is lost."""

import os
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import keras_convnets as kc
from keras_convnets.data.classes import class_key
from keras_convnets.data.examples import NONE_OF_THESE
from keras_convnets.data.sources.opening import open_data
from keras_convnets.labelling.label_table import Change, LabelTable, open_table
from tests.support import read_csv, write_csv

NAMES = st.text("ab1 ,;|'\"=[]<é-", min_size=1, max_size=6).map(str.strip).filter(bool)


def labels_of(table):
    return {Path(file).name: row.label for file, row in table.rows().items()}


@given(st.lists(NAMES, min_size=1, max_size=7, unique_by=class_key))
@example(["NA", "unlabelled", "yes", "train"])
@example(["cat", "dog", "cat, dog", "dog, cat"])
@example(["[a]", "[a, b]"])
@example(["0", "1", "-1"])
def test_any_class_names_are_read_back_as_they_were_given(shapes, tmp_path_factory, names):
    path, files = tmp_path_factory.mktemp("table") / "labels.csv", sorted(shapes.glob("val/top/*"))
    changes = [Change(str(file), None, name) for file, name in zip(files, names, strict=False)]
    LabelTable(path, {}).apply(changes)
    read = open_data(path).splits["train"]
    assert [(e.name, *e.labels) for e in read] == [(x.file, x.label) for x in changes]


def test_stale_changes_are_refused_and_outside_edits_are_kept(copy):
    folder = copy / "val/top"
    (table, files), path = open_table(folder / "labels.csv", folder, False), folder / "labels.csv"
    assert not path.exists() and len(files) == 7
    assert not table.apply([Change(files[0], None, "Cat"), Change(files[1], None, " cat")])
    assert table.apply([Change(files[0], None, "dog"), Change(files[2], None, NONE_OF_THESE)]) == [
        0
    ]
    assert [row["path"] for row in read_csv(path)] == ["0.png", "1.png", "2.png"]
    assert [Path(e.name).name for e in open_data(path).foreign] == ["2.png"]
    with path.open("a", newline="") as file:
        file.write("gone.png,dog,\r\n")
    table.apply([Change(files[1], "Cat", None)])
    again, unlabelled = open_table(path, folder, False)
    assert labels_of(again) == {"0.png": "Cat", "2.png": NONE_OF_THESE, "gone.png": "dog"}
    assert len(unlabelled) == 5 and again.rows()[files[0]].labelled_at
    again.apply([Change(file, row.label, None) for file, row in again.rows().items()])
    assert not table.rows()


def test_a_failed_write_leaves_the_table_as_it_was(copy, monkeypatch):
    table, files = open_table(copy / "labels.csv", copy, True)
    table.apply([Change(files[0], None, "a")])
    for name in ("", "two\nlines", "x" * 201):
        with pytest.raises(kc.UserError, match="one line"):
            table.apply([Change(files[1], None, "b"), Change(files[2], None, name)])
    monkeypatch.setattr(os, "fsync", lambda _: os.stat(copy / "full"))  # noqa: PTH116
    with pytest.raises(FileNotFoundError):
        table.apply([Change(files[1], None, "b")])
    assert (
        list(labels_of(table).values()) == [row["label"] for row in read_csv(table.path)] == ["a"]
    )


def test_class_folders_start_the_table_with_their_splits(copy, capsys):
    (copy / "train/unlabelled").mkdir()
    for number, name in enumerate(("new.png", "line\nbreak.png")):
        (copy / f"train/top/{number}.png").rename(copy / "train/unlabelled" / name)
    table, unlabelled = open_table(copy.parent / "labels.csv", copy, False)
    assert [Path(file).name for file in unlabelled] == ["new.png"]
    assert "rename it" in capsys.readouterr().err
    table.apply([Change(unlabelled[0], None, "top")])
    splits = open_data(table.path).splits
    assert {name: len(examples) for name, examples in splits.items()} == {
        "train": 47,
        "validation": 21,
    }


def test_another_file_is_not_written_over(shapes, tmp_path):
    file = shapes / "val/top/0.png"
    notes = write_csv(tmp_path / "notes.csv", [("path", "label", "remark"), (file, "top", "keep")])
    with pytest.raises(kc.UserError, match="would be lost: 'remark'"):
        open_table(notes, shapes, False)
    with pytest.raises(kc.UserError, match=r"\.csv file"):
        open_table(file, shapes, False)
