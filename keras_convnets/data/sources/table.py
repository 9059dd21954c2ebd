"""From a label table, in a CSV file or a DataFrame, to a data set."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from keras_convnets.core.errors import ImageError, UserError
from keras_convnets.data.classes import class_key, in_class_order, plain_number
from keras_convnets.data.examples import SPLIT_NAMES, TRAIN, DataSet, Example, LabelHint
from keras_convnets.data.sources.image_paths import MissingFile, locate
from keras_convnets.data.sources.joined_labels import HOW_TO_STATE, read_cells
from keras_convnets.data.sources.label_file import (
    Table,
    indicator_value,
    is_role_heading,
    parse_table,
    read_text,
)

Labels = tuple[str, ...]

# Below this share of the images, second labels may well be slips in a table of one class each.
_LEAST_SHARE_WITH_SEVERAL = 0.05
_MOSTLY = 0.8


def read_label_file(path: Path, images: Path | None, hint: LabelHint) -> DataSet:
    folder = images or path.parent
    data = _data_set(parse_table(read_text(path), str(path), folder), folder, hint)
    return replace(data, location=str(path), images_folder=str(images) if images else None)


def read_frame(frame: Any, images: Path | None, hint: LabelHint) -> DataSet:
    """A pandas or Polars DataFrame, read as its CSV would be."""
    if hasattr(frame, "write_csv"):
        text = frame.write_csv()
    else:
        text = frame.to_csv(index=frame.index.name not in (None, *frame.columns))
    folder = images or Path()
    return _data_set(parse_table(text, "the DataFrame", folder), folder, hint)


def labels_from_indicators(
    marks: np.ndarray, names: Sequence[str], hint: LabelHint, where: Callable[[int], str]
) -> tuple[list[Labels], bool]:
    """Each row's labels from (rows, classes) booleans, and whether there may be several.

    `where(row)` names a row for a message.
    """
    counts = marks.sum(1)
    several = _has_several(counts, hint, where)
    return [
        tuple(names[column] for column in np.flatnonzero(row).tolist()) for row in marks
    ], several


def _has_several(counts: np.ndarray, hint: LabelHint, where: Callable[[int], str]) -> bool:
    """Whether images with these numbers of labels make a data set with several labels."""
    if hint.several or (counts == 1).all():
        return bool(hint.several)
    if hint.several is None and (counts > 1).mean() >= _LEAST_SHARE_WITH_SEVERAL:
        return True
    row = int(np.argmax(counts > 1) if (counts > 1).any() else np.argmin(counts))
    problem = f"it has {counts[row]} labels" if counts[row] else "the label is empty"
    advice = " If an image may have several labels or none, set multi_label to true."
    raise UserError(f"{where(row)}: {problem}.{advice if hint.several is None else ''}")


def _data_set(table: Table, folder: Path, hint: LabelHint) -> DataSet:
    for role in ("path", "split"):
        _require_filled(table, role)
    read = _label_column if "label" in table.columns else _indicator_columns
    labels, several = read(table, hint)
    data = DataSet(None, {}, several_labels=several)
    groups = _column(table, "group")
    for split, rows in _rows_by_split(table).items():
        cells = [table.rows[row][1][table.columns["path"]] for row in rows]
        words = [name for name, meant in SPLIT_NAMES.items() if meant == split]
        if "split" not in table.columns:  # train.csv's images are in train/
            words = re.findall("[a-z]+", Path(table.source).stem.lower())
        data.splits[split] = [
            _example(path, labels[row], plain_number(groups[row]) or None)
            for row, path in zip(rows, locate(cells, folder, words, table.source), strict=True)
        ]
    if hint.several is not False:
        _join_rows_of_one_image(data, table.source)
    return data


def _column(table: Table, role: str) -> list[str]:
    index = table.columns.get(role)
    return ["" if index is None else cells[index] for _, cells in table.rows]


def _require_filled(table: Table, role: str) -> None:
    if role in table.columns and "" in (cells := _column(table, role)):
        raise UserError(f"{table.where(table.rows[cells.index('')])}: the {role} is empty.")


def _rows_by_split(table: Table) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for number, cell in enumerate(_column(table, "split")):
        if (split := SPLIT_NAMES.get(cell.lower() or TRAIN)) is None:
            where = table.where(table.rows[number])
            raise UserError(f"{where}: split {cell!r} is not train, val or test.")
        rows[split].append(number)
    return rows


def _label_column(table: Table, hint: LabelHint) -> tuple[list[Labels], bool]:
    cells = _column(table, "label")
    reading = {
        cell: tuple(in_class_order(set(map(plain_number, labels))))
        for cell, labels in read_cells(set(cells), hint, table.source).items()
    }
    labels = [reading[cell] for cell in cells]
    counts = np.array(list(map(len, labels)))
    if hint.several is None and counts.max() > 1:  # the separators have been weighed already
        return labels, True
    return labels, _has_several(counts, hint, lambda row: table.where(table.rows[row]))


def _indicator_columns(table: Table, hint: LabelHint) -> tuple[list[Labels], bool]:
    """A column of 0 and 1 for each class. A lone such column is itself the label."""
    marks = {}
    for index, heading in enumerate(table.header):
        if not heading or heading.startswith("Unnamed: ") or is_role_heading(heading):
            continue
        cells = [row[index] for _, row in table.rows]
        values = [indicator_value(cell or "0") for cell in cells]
        if None not in values and any(cells):
            if heading in marks:
                raise UserError(f"{table.source}: two columns are called {heading!r}.")
            marks[heading] = values
        elif 0 < values.count(None) <= (1 - _MOSTLY) * sum(map(bool, cells)):
            row = table.rows[values.index(None)]
            raise UserError(f"{table.where(row)}: {heading} is {row[1][index]!r}, not 0 or 1.")
    if not marks:
        raise UserError(
            f"{table.source} needs a column called label, or a 0/1 column for each class."
        )
    if len(marks) == 1 and not hint.several:
        return [(str(int(bool(value))),) for value in marks.popitem()[1]], False
    matrix = np.array(list(marks.values())).T
    return labels_from_indicators(
        matrix, list(marks), hint, lambda row: table.where(table.rows[row])
    )


def _example(path: str, labels: Labels, group: str | None) -> Example:
    fetch = partial(_report_missing, path) if isinstance(path, MissingFile) else None
    return Example(str(path), labels, fetch, group)


def _report_missing(path: MissingFile) -> NoReturn:
    nearly = f", but there is {path.nearly}" if path.nearly else ""
    raise ImageError(f"no such file or directory{nearly}")


def _join_rows_of_one_image(data: DataSet, source: str) -> None:
    """A table may have a row for each of an image's labels."""
    joined: dict[str, dict[str, Example]] = {split: {} for split in data.splits}
    with_several = set()
    for split, examples in data.splits.items():
        for example in examples:
            first = joined[split].setdefault(example.name, example)
            if first is example:
                continue
            known = set(map(class_key, first.labels))
            if more := [label for label in example.labels if class_key(label) not in known]:
                with_several.add(example.name)
                labels = tuple(in_class_order([*first.labels, *more]))
                joined[split][example.name] = replace(first, labels=labels)
    if with_several and not data.several_labels:
        if len(with_several) < max(2, _LEAST_SHARE_WITH_SEVERAL * sum(map(len, joined.values()))):
            raise UserError(
                f"In {source}, {min(with_several)} has rows with different labels. Is that a "
                f"slip, or may images have several? {HOW_TO_STATE}"
            )
        data.several_labels = True
    if data.several_labels:
        data.splits = {split: list(by_name.values()) for split, by_name in joined.items()}
