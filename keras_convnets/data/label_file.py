"""A CSV file of path and label, with an optional split, as a spreadsheet saves it."""

import csv
import io
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from keras_convnets.data.examples import SPLIT_NAMES, TRAIN, DataSet, Example
from keras_convnets.errors import UserError

_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": ("label", "class", "classname", "category"),
    "split": ("split", "set", "subset"),
}
_DELIMITERS = ",;\t"
_HEADER_SEARCH_ROWS = 20

Row = tuple[int, list[str]]


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _locate(cell: str, folder: Path) -> str:
    return os.path.join(folder, cell.replace("\\", "/"))  # noqa: PTH118  (far quicker than Path)


def _header_columns(cells: list[str], where: str) -> dict[str, int]:
    headings = ["".join(filter(str.isalpha, cell.lower())) for cell in cells]
    columns = {}
    for role, names in _HEADINGS.items():
        if name := next((name for name in names if name in headings), None):
            if headings.count(name) > 1:
                raise UserError(f"{where}: two columns are called {name!r}.")
            columns[role] = headings.index(name)
    return columns if {"path", "label"} <= columns.keys() else {}


def _layout(text: str, path: Path) -> tuple[str, dict[str, int], Row]:
    """The delimiter, the columns, and the header. Without a header, its line number is 0."""
    for delimiter in _DELIMITERS:
        for line, cells in islice(_rows(text, delimiter), _HEADER_SEARCH_ROWS):
            if columns := _header_columns(cells, f"{path}, line {line}"):
                return delimiter, columns, (line, cells)
    for delimiter in _DELIMITERS:
        _, cells = next(_rows(text, delimiter), (0, []))
        if len(cells) in (2, 3) and os.path.isfile(_locate(cells[0], path.parent)):  # noqa: PTH113
            return delimiter, dict(zip(_HEADINGS, range(len(cells)), strict=False)), (0, cells)
    raise UserError(
        f"{path} needs a header row that names the columns path and label, and optionally split, "
        "separated by commas, semicolons or tabs."
    )


def _examples(text: str, path: Path) -> Iterator[tuple[str, Example]]:
    delimiter, columns, (header_line, header) = _layout(text, path)
    width = max(index for index, cell in enumerate(header, 1) if cell)
    for line, cells in _rows(text, delimiter):
        if header_line and (line <= header_line or cells == header):
            continue
        where = f"{path}, line {line}"
        if any(cells[width:]):
            raise UserError(
                f"{where}: more cells than columns. Quote values that hold {delimiter!r}."
            )
        values = {role: cells[i] if i < len(cells) else "" for role, i in columns.items()}
        for role, value in values.items():
            if not value:
                raise UserError(f"{where}: the {role} is empty.")
            if "\n" in value or "\r" in value:
                raise UserError(f"{where}: the {role} spans lines. Is a quote left open above?")
        split = SPLIT_NAMES.get(values.get("split", TRAIN).lower())
        if split is None:
            raise UserError(f"{where}: split {values['split']!r} is not train, val or test.")
        yield split, Example(_locate(values["path"], path.parent), values["label"])


def read_label_file(path: Path) -> DataSet:
    data = DataSet(str(path), {})
    try:
        for split, example in _examples(path.read_text("utf-8-sig"), path):
            data.splits.setdefault(split, []).append(example)
    except UnicodeDecodeError as error:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    except csv.Error as error:
        raise UserError(f"{path} is not a readable CSV file: {error}") from error
    if not data.splits:
        raise UserError(f"{path} lists no images.")
    return data
