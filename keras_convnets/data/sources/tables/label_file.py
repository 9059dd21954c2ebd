"""A CSV file or a workbook, as a spreadsheet saves it, divided into named columns."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import median_high

import numpy as np
import webencodings
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from keras_convnets.core.errors import UserError, some_of
from keras_convnets.core.spreadsheet import unescaped
from keras_convnets.data.classes import plain_number
from keras_convnets.data.sources.folders import has_image_suffix
from keras_convnets.data.sources.tables import headings
from keras_convnets.data.sources.tables.columns import Columns, as_option, matching_headings
from keras_convnets.data.sources.tables.image_paths import ImageFinder

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

_DELIMITERS = ",;\t"
_HEADER_SEARCH_ROWS = 20
_END = "end"  # a last line, which a quote that is never closed swallows

Row = tuple[int, list[str]]  # a line number, and its cells


@dataclass(frozen=True, eq=False)
class Column:
    heading: str
    cells: Sequence[str]

    @cached_property
    def values(self) -> list[str]:
        """The distinct cells that are not empty, in order of appearance."""
        return list(filter(None, dict.fromkeys(self.cells)))

    @cached_property
    def codes(self) -> np.ndarray:
        """Each cell's place in `values`, or -1 if it is empty."""
        places = {value: place for place, value in enumerate(self.values)} | {"": -1}
        return np.fromiter(map(places.__getitem__, self.cells), np.int32, len(self.cells))


@dataclass(frozen=True)
class Table:
    source: str  # for messages
    columns: list[Column]
    lines: list[int]  # of each row

    def where(self, row: int) -> str:
        return f"{self.source}, line {self.lines[row]}"


def read_table(path: Path, stated: Columns, finder: ImageFinder) -> Table:
    """`stated` and `finder` help to tell the header from a title, and from a row of data."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _read_workbook(path, stated, finder)
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # as in UTF-16 without its byte-order mark
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".')
    return parse_table(text, str(path), stated, finder)


def parse_table(text: str, source: str, stated: Columns, finder: ImageFinder) -> Table:
    try:
        tops = {d: list(islice(_rows(text, d), _HEADER_SEARCH_ROWS)) for d in _DELIMITERS}
        delimiter, header = _best_header(tops, stated, finder, source)
        *rows, (line, last) = _rows(f"{text}\n{_END}", delimiter)
    except csv.Error as error:
        raise UserError(f"{source} is not a readable CSV file: {error}") from error
    if last != [_END]:
        line = rows[-1][0] + 1 if rows else 1
        raise UserError(f"{source}, line {line}: a cell never ends. Is a quote left open?")
    return _table(source, header, rows, f"Quote values that hold {delimiter!r}.")


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = list(map(str.strip, row))
        if any(cells):
            yield reader.line_num, cells


def _read_workbook(path: Path, stated: Columns, finder: ImageFinder) -> Table:
    try:
        with CalamineWorkbook.from_path(path) as book:
            shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            names = [name for name in stated.get("sheet", ()) if name in book.sheet_names] or shown
            sheets = {name: _sheet_rows(book, name, path.suffix.lower()) for name in names}
    except CalamineError as error:
        raise UserError(f"{path} is not a readable workbook: {error}") from error
    tops = {name: rows[:_HEADER_SEARCH_ROWS] for name, rows in sheets.items()}
    name, header = _best_header(tops, stated, finder, str(path))
    tables = [
        sheet
        for sheet, top in tops.items()
        if sheet == name or any(rank for rank, _ in _headers(top, stated, finder))
    ]
    if len(tables) > 1:
        raise UserError(
            f"In {path}, the sheets {some_of(tables)} could each be the table. Name one: "
            + as_option(stated | {"sheet": [name]})
        )
    return _table(str(path), header, sheets[name], "Give each column a heading.")


def _sheet_rows(book: CalamineWorkbook, name: str, suffix: str) -> list[Row]:
    has_merges = suffix != ".ods"  # that the library can list
    sheet = book.get_sheet_by_name(name, load_merged_cells=has_merges)
    grid = sheet.to_python(skip_empty_area=False)
    # A cell that is merged over several rows is stored only in the first.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
        for row in grid[top + 1 : bottom + 1]:
            row[left : left + 1] = grid[top][left : left + 1]
    texts = ([plain_number(str(cell).strip()) for cell in row] for row in grid)
    return [(line, cells) for line, cells in enumerate(texts, 1) if any(cells)]


def _width(cells: list[str]) -> int:
    return next(place for place in range(len(cells), 0, -1) if cells[place - 1])


def _headers(top: list[Row], stated: Columns, finder: ImageFinder) -> Iterator[tuple[int, Row]]:
    """The rows that could be the header, each with a rank from 0 to 3 for how surely it is.

    A table without a header is given one, at the line before its first row.
    """

    def has(role: str, known: Sequence[str], cells: list[str]) -> bool:
        is_stated = any(matching_headings(name, cells) for name in stated.get(role, ()))
        return is_stated or any(headings.letters(cell) in known for cell in cells)

    def is_data(cells: list[str]) -> bool:
        if any(map(has_image_suffix, cells)):
            return True
        # Looking for an id lists every folder below, so a known heading is spared that.
        return not has("path", headings.PATH, cells) and bool(finder.count(cells[:1]))

    top = [row for row in top if len(row[1]) > 1]
    for line, cells in top:
        if has("path", headings.PATH, cells) and has("label", headings.LABEL, cells):
            yield 3, (line, cells)
            return
    for place, (line, cells) in enumerate(top):
        below = [row for _, row in top[place + 1 :]]
        width = median_high(map(_width, below or [cells]))
        if is_data(cells):
            width = max(map(_width, [cells, *below]))
            in_order = width <= 3 and is_data(cells[:1])
            names = ["path", "label", "split"] if in_order else map(str, range(1, width + 1))
            yield 1, (line - 1, list(names)[:width])
            return
        if _width(cells) >= max(2, width):  # a title is shorter
            is_likely = has("path", headings.PATH, cells) or any(map(is_data, below))
            yield 2 * is_likely, (line, cells)


def _best_header(
    tops: dict[str, list[Row]], stated: Columns, finder: ImageFinder, source: str
) -> tuple[str, Row]:
    """The delimiter or sheet whose first rows hold the surest header, and that header."""
    options = [
        (rank, key, header)
        for key, top in tops.items()
        for rank, header in _headers(top, stated, finder)
    ]
    if not options:
        raise UserError(
            f"{source} needs a header row, within its first {_HEADER_SEARCH_ROWS}, that names a "
            "path and a label column. In a text file, separate them by commas, semicolons or tabs."
        )
    return max(options, key=lambda option: option[0])[1:]


def _table(source: str, header: Row, rows: list[Row], advice: str) -> Table:
    first_line, names = header
    width = _width(names)
    # Files that were joined repeat their header.
    rows = [row for row in rows if row[0] > first_line and row[1] != names]
    if not rows:
        raise UserError(f"{source} lists no images.")
    for line, cells in rows:
        if any(cells[width:]):
            raise UserError(f"{source}, line {line}: more cells than columns. {advice}")
        cells += [""] * (width - len(cells))
    columns = []
    grid = zip(*(cells for _, cells in rows), strict=False)  # a row may end in empty cells
    for place, (name, own) in enumerate(zip(names[:width], grid, strict=False)):
        column = Column(unescaped(name) or f"Unnamed: {place}", own)
        if any(value.startswith("'") for value in column.values):
            column = Column(column.heading, list(map(unescaped, column.cells)))
        if name or column.values:
            columns.append(column)
    return Table(source, columns, [line for line, _ in rows])
