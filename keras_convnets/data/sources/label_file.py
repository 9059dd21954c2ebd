"""The text of a CSV file, as a spreadsheet saves it, divided into a header and rows."""

import csv
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from keras_convnets.core.errors import UserError

# For each role, the headings that give it, best first, without spaces or punctuation.
_HEADINGS = {
    "path": (
        *("path", "filepath", "imagepath", "file", "filename", "image", "imagefile", "imagename"),
        *("imgpath", "img", "fname", "imageid", "imgid", "id"),
    ),
    "label": (
        *("label", "class", "classname", "category"),
        *("labels", "classes", "categories", "tags", "target"),
    ),
    "split": ("split", "set", "subset"),
    "group": ("group",),
}
_DELIMITERS = ",;\t"
_HEADER_SEARCH_ROWS = 20
_INDICATORS = {"0": False, "false": False, "1": True, "true": True}

Row = tuple[int, list[str]]  # a line number, and its cells


@dataclass(frozen=True)
class Table:
    source: str  # for messages
    header: list[str]
    columns: dict[str, int]  # by role
    rows: list[Row]  # each as wide as the header

    def where(self, row: Row) -> str:
        return f"{self.source}, line {row[0]}"


def indicator_value(cell: str) -> bool | None:
    if (plain := _INDICATORS.get(cell.lower())) is not None:
        return plain
    try:  # a spreadsheet may write 1.00, 1,0 or 1E+00
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return None


def is_role_heading(cell: str) -> bool:
    return any(_letters(cell) in names for names in _HEADINGS.values())


def _letters(cell: str) -> str:
    return "".join(filter(str.isalnum, cell.lower()))


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _columns(cells: list[str], where: str) -> dict[str, int]:
    headings = list(map(_letters, cells))
    columns = {}
    for role, names in _HEADINGS.items():
        if name := next((name for name in names if name in headings), None):
            if headings.count(name) > 1:
                raise UserError(f"{where}: two columns are called {name!r}.")
            columns[role] = headings.index(name)
    return columns


def _layout(text: str, source: str, folder: Path) -> tuple[str, dict[str, int], Row]:
    """The delimiter, the columns, and the header. Without a header, its line number is 0."""
    tops = {d: list(islice(_rows(text, d), _HEADER_SEARCH_ROWS)) for d in _DELIMITERS}
    headers = [
        (delimiter, _columns(cells, f"{source}, line {line}"), (line, cells), rows[place + 1 :])
        for delimiter, rows in tops.items()
        for place, (line, cells) in enumerate(rows)
    ]
    for delimiter, columns, header, _ in headers:
        if {"path", "label"} <= columns.keys():
            return delimiter, columns, header
    for delimiter, columns, header, below in headers:  # a column of 0 and 1 for each class
        values = (cell for _, row in below for cell in row)
        if (
            "path" in columns
            and sum(map(bool, header[1])) > 1
            and any(map(indicator_value, values))
        ):
            return delimiter, columns, header
    for delimiter, rows in tops.items():
        cells = rows[0][1] if rows else []
        if len(cells) in (2, 3) and os.path.isfile(folder / cells[0].replace("\\", "/")):  # noqa: PTH113
            return delimiter, dict(zip(_HEADINGS, range(len(cells)), strict=False)), (0, cells)
    raise UserError(
        f"{source} needs a header row that names the columns path and label, or path and a 0/1 "
        "column for each class, separated by commas, semicolons or tabs."
    )


def parse_table(text: str, source: str, folder: Path) -> Table:
    """`folder` is where the images would be, which shows whether a first row is a header."""
    try:
        delimiter, columns, (header_line, header) = _layout(text, source, folder)
        rows = [row for row in _rows(text, delimiter) if row[0] > header_line]
    except csv.Error as error:
        raise UserError(f"{source} is not a readable CSV file: {error}") from error
    if header_line:  # joined files repeat their header
        rows = [row for row in rows if row[1] != header]
    width = max(index for index, cell in enumerate(header, 1) if cell)
    table = Table(source, header[:width], columns, rows)
    for row in rows:
        cells = row[1]
        if any(cells[width:]):
            raise UserError(
                f"{table.where(row)}: more cells than columns. "
                f"Quote values that hold {delimiter!r}."
            )
        cells += [""] * (width - len(cells))
        for role, index in columns.items():
            if "\n" in cells[index] or "\r" in cells[index]:
                raise UserError(
                    f"{table.where(row)}: the {role} spans lines. Is a quote left open above?"
                )
    if not rows:
        raise UserError(f"{source} lists no images.")
    return table


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
