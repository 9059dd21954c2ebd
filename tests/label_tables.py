"""Small label tables over one folder of images, and what was read from them."""

import shlex
from itertools import cycle, islice
from pathlib import Path

import pytest

import keras_convnets as kc
from keras_convnets.data.sources.opening import open_data
from tests.support import write_csv, write_shapes

ROWS = 12
FILES = [f"{number}.png" for number in range(ROWS)]
IDS = list(range(ROWS))
PETS = ["cat", "dog"]
QUARTER = [False, False, False, True]
PAIRS = [f"P{number // 4}{number % 2}" for number in range(ROWS)]  # two images of one pet each
SKIN = {"image_id": IDS, "label": ["rosé", 1], "is_valid": QUARTER, "lesion_id": PAIRS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    write_shapes(root, ROWS, 0, ["images"])
    return root


def rows_of(columns):
    """A header and twelve rows, in which each column's cells repeat."""
    return [list(columns), *islice(zip(*map(cycle, columns.values()), strict=False), ROWS)]


@pytest.fixture
def table(folder):
    return lambda columns, name="t.csv": write_csv(folder / name, rows_of(columns))


def summary(data):
    """Each image's split, labels and group, by its number."""
    return {
        int(Path(example.name).stem): (split, example.labels, example.group)
        for split, examples in data.splits.items()
        for example in examples
    }


def asked_about(path):
    with pytest.raises(kc.UserError, match="--columns") as error:
        open_data(path)
    return str(error.value)


def asked(path):
    """The question, and the data as the `--columns` that it ends with reads it."""
    question = asked_about(path)
    (columns,) = shlex.split(question.rpartition("--columns")[2])
    return question, open_data(path, columns=columns)
