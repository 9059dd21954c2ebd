"""Users' own arrays, lists and pandas columns, as (images, labels)."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from keras_convnets.core.errors import UserError
from keras_convnets.data.classes import in_class_order, plain_number
from keras_convnets.data.examples import TRAIN, DataSet, Example, LabelHint
from keras_convnets.data.sources.tables.row_labels import Labels, labels_from_indicators


def read_arrays(images: Any, labels: Any, hint: LabelHint) -> DataSet:
    if len(images) != len(labels):
        raise UserError(f"There are {len(images)} images but {len(labels)} labels.")
    if _is_pandas(images) and _is_pandas(labels):
        _require_same_order(list(images.index), list(labels.index))
    names = list(map(str, labels.columns)) if len(getattr(labels, "columns", ())) > 1 else None
    images, labels = _by_position(images), _by_position(labels)
    return labelled([_example_for(images, i) for i in range(len(images))], labels, names, hint)


def _is_pandas(column: Any) -> bool:
    return hasattr(column, "iloc")


def _require_same_order(images: list[Any], labels: list[Any]) -> None:
    if images != labels and set(images) == set(labels):
        raise UserError(
            "The images and the labels have the same pandas index in different orders. Take "
            "both from one DataFrame, or pass labels.loc[images.index]."
        )


def _by_position(column: Any) -> Any:
    """pandas looks `column[3]` up by its index, which shuffling and filtering change."""
    if not hasattr(column, "to_numpy"):
        return column
    values = column.to_numpy()
    return values[:, 0] if values.shape[1:] == (1,) else values


def _example_for(images: Any, index: int) -> Callable[[Labels], Example]:
    # Other containers may load an image when it is asked for, which must wait until it is needed.
    if isinstance(images, list | tuple | np.ndarray) and isinstance(
        images[index], str | os.PathLike
    ):
        return partial(Example, str(images[index]))
    return partial(Example, f"image {index}", fetch=partial(images.__getitem__, index))


def labelled(
    images: Sequence[Callable[[Labels], Example]],
    labels: Sequence[Any],
    names: list[str] | None,
    hint: LabelHint,
) -> DataSet:
    """A data set from a function for each image that takes its labels.

    `names` are the classes that numbers and 0/1 columns stand for, if the source has them.
    """
    if not images:
        raise UserError("The given data has no images.")
    data = DataSet(None, {}, names)
    values = [_plain(label) for label in labels]
    if all(isinstance(value, int) for value in values):
        read = _from_numbers(values, data)
    elif marks := _as_marks(values):
        data.class_order = names or list(map(str, range(len(marks[0]))))
        read, data.several_labels = labels_from_indicators(
            np.array(marks, bool), data.class_order, hint, lambda row: f"Image {row}"
        )
    else:
        lists = [value if isinstance(value, list) else [value] for value in values]
        read = [tuple(in_class_order({plain_number(str(v)) for v in each})) for each in lists]
        data.several_labels = any(len(each) != 1 for each in read)
    data.several_labels |= bool(hint.several)
    data.splits[TRAIN] = [example(own) for example, own in zip(images, read, strict=True)]
    return data


def _plain(label: Any) -> Any:
    """A name, a class number, or a list of either."""
    if isinstance(label, bytes | str):
        return label.decode() if isinstance(label, bytes) else str(label)
    values = np.asarray(list(label) if isinstance(label, set) else label).ravel().tolist()
    if len(values) != 1:
        return list(map(_plain, values))
    (value,) = values
    if isinstance(value, bytes | str):
        return _plain(value)
    if not isinstance(value, int | float) or not value >= 0 or value % 1:
        raise UserError(f"A label must be a name, a class number or one-hot; got {label!r}.")
    return int(value)


def _as_marks(values: list[Any]) -> list[list[int]] | None:
    """The labels as rows of 0 and 1, if that is what they are."""
    width = len(values[0]) if isinstance(values[0], list) else 0
    rows = (isinstance(v, list) and len(v) == width and set(v) <= {0, 1} for v in values)
    return values if width > 1 and all(rows) else None


def _from_numbers(numbers: list[int], data: DataSet) -> list[Labels]:
    """Numbers that count from 0 keep their places, even past a gap. Others are ids, so names."""
    if data.class_order is None:
        present, data.bare_numbers = set(numbers), True
        count_from_zero = 0 in present and max(present) < 2 * len(present)
        data.class_order = list(
            map(str, range(max(present) + 1) if count_from_zero else sorted(present))
        )
        return [(str(number),) for number in numbers]
    if max(numbers) >= len(data.class_order):
        raise UserError(
            f"The label {max(numbers)} is past the {len(data.class_order)} class names."
        )
    return [(data.class_order[number],) for number in numbers]
