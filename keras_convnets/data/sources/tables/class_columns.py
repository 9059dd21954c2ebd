"""Tables that have a column of yes and no for each class."""

import math
from collections.abc import Sequence

import numpy as np

from keras_convnets.core.errors import some_of
from keras_convnets.data.sources.tables.columns import Columns, stated_cells
from keras_convnets.data.sources.tables.headings import letters, says_id, words
from keras_convnets.data.sources.tables.label_file import Column
from keras_convnets.data.sources.tables.roles import Roles, named

_WORDS = {"true": 1, "yes": 1, "y": 1, "false": 0, "no": 0, "n": 0}
_FEW_ODD_VALUES = 2
_FLAGS = {"sex", "gender", "checked", "verified", "reviewed", "difficult", "occluded", "truncated"}


def number(cell: str) -> float:
    """1 for yes and 0 for no, any other number as it is, and NaN for other text."""
    try:  # a spreadsheet may write 1.00, 1,0 or 1E+00
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return _WORDS.get(cell.lower(), math.nan)


def _meanings(column: Column, stated: Columns) -> dict[str, float]:
    """Each distinct cell's number, after what the user has said of it."""
    said: dict[str | float, float] = {}
    for meaning, value in (("no", 0), ("yes", 1)):
        for cell in stated_cells(stated, meaning):
            said[cell] = said[number(cell)] = value
    said.pop(math.nan, None)
    numbers = {cell: number(cell) for cell in column.values}
    return {cell: said.get(cell.lower(), said.get(n, n)) for cell, n in numbers.items()}


def is_yes_no(column: Column, stated: Columns) -> bool:
    """Whether it holds only yes, no and -1, and is not empty."""
    return bool(column.values) and set(_meanings(column, stated).values()) <= {-1, 0, 1}


def is_nearly_yes_no(column: Column, stated: Columns) -> bool:
    """Whether it could be a class with slips or soft labels, as a count or an age could not."""
    meanings = _meanings(column, stated)
    odd = {cell: value for cell, value in meanings.items() if value not in (-1, 0, 1)}
    return 0 < len(odd) < len(meanings) and (
        len(odd) <= _FEW_ODD_VALUES
        or all(0 < value < 1 or math.isnan(value) for value in odd.values())
        or 2 * sum(cell in odd for cell in column.cells) < sum(map(bool, column.cells))
    )


def marks(columns: Sequence[Column], stated: Columns) -> np.ndarray:
    """(rows, columns) of 1, 0 and any other number, with NaN for an empty cell."""
    numbers = [np.array([*_meanings(c, stated).values(), math.nan], np.float32) for c in columns]
    return np.array([own[c.codes] for own, c in zip(numbers, columns, strict=True)]).T


def are_one_hot(columns: Sequence[Column], stated: Columns) -> bool:
    """Whether every row that is filled in has exactly one yes."""
    matrix = marks(columns, stated)
    return bool((((matrix == 1).sum(1) == 1) | np.isnan(matrix).all(1)).all())


def _style(column: Column) -> tuple[bool, bool, bool]:
    """What tends to set a flag, such as `is_blurry` or `checked`, apart from the classes."""
    is_flag = words(column.heading)[:1] in (["is"], ["has"]) or letters(column.heading) in _FLAGS
    always_yes = all(column.cells) and all(number(cell) == 1 for cell in column.values)
    return is_flag or says_id(column.heading), column.values[0].isalpha(), always_yes


def without_flags(columns: list[Column], roles: Roles) -> list[Column]:
    """The class columns, less any that are written in another way than most."""
    styles = list(map(_style, columns))
    usual = max(sorted(set(styles)), key=styles.count)
    flags = [column for column, style in zip(columns, styles, strict=True) if style != usual]
    if not flags or are_one_hot(columns, roles.assumed):
        return columns
    question = f"Unlike the other yes/no columns, {named(flags)} may be no class."
    roles.doubt(f"{question} To keep it, give every class as label:NAME.", "ignore", flags)
    return [column for column in columns if column not in flags]


def odd_cells(columns: Sequence[Column], roles: Roles) -> tuple[str, list[str]]:
    """A sentence on each column's first cell that is neither yes nor no, and all such cells."""
    places, cells = [], []
    for column in columns:
        odd = [c for c, n in _meanings(column, roles.assumed).items() if n not in (-1, 0, 1)]
        line = roles.table.lines[column.cells.index(odd[0])]
        places.append(f"On line {line}, {column.heading} is {odd[0]!r}, not 0 or 1.")
        cells += odd
    advice = f"Correct that, or say what {some_of(cells, 1)} means with yes:CELL or no:CELL."
    return " ".join([*places, advice]), list(dict.fromkeys(cells))


def settle_minus_one(columns: Sequence[Column], roles: Roles) -> None:
    """-1 is no where nothing else says no. Beside 0 or an empty cell, it may be "uncertain"."""
    matrix = marks(columns, roles.assumed)
    matrix = matrix[~np.isnan(matrix).all(1)]
    having = [column for column, own in zip(columns, matrix.T, strict=True) if -1 in own]
    if having and not (abs(matrix) == 1).all():
        roles.doubt(
            f"Beside 0 or empty cells, -1 in {named(having)} could mean no, yes or uncertain. "
            "Say no:-1 or yes:-1, or leave a column out with ignore:NAME.",
            "no",
            ["-1"],
        )
