"""A table's own split: a column of names or of folds, or flags such as `is_valid`."""

import numpy as np

from keras_convnets.core.errors import UserError, some_of
from keras_convnets.data.classes import are_numbers, plain_number
from keras_convnets.data.examples import SPLIT_NAMES, TEST, TRAIN, VALIDATION
from keras_convnets.data.sources.tables import headings
from keras_convnets.data.sources.tables.class_columns import (
    are_one_hot,
    is_nearly_yes_no,
    is_yes_no,
    marks,
    odd_cells,
    settle_minus_one,
)
from keras_convnets.data.sources.tables.columns import Columns, stated_cells
from keras_convnets.data.sources.tables.label_file import Column
from keras_convnets.data.sources.tables.roles import Roles, named

_STATED = {"train": TRAIN, "val": VALIDATION, "test": TEST}
_FLAGGED = SPLIT_NAMES | dict.fromkeys(
    ("validate", "holdout", "heldout", "dev", "eval", "evaluation"), VALIDATION
)
_ALSO_CLASSES = ("train", "training", "test", "testing", "valid")
_FLAG_WORDS = {"is", "in", "for", "use", "used", "set", "split", "flag", "image", "img", "data"}
_SPLIT_WORDS = {*headings.SPLIT, "dataset", "usage", "phase", "stage", "mode", "fold"}


def _flagged_split(column: Column, stated: Columns) -> str | None:
    """The split that a yes stands for, in a column such as `is_valid` or `test`."""
    name = "".join(word for word in headings.words(column.heading) if word not in _FLAG_WORDS)
    split = _FLAGGED.get(name) or _FLAGGED.get(name.removeprefix("is"))
    if not split or not column.values or _names_splits(column):
        return None
    is_ticked = len(column.values) <= 2 and not _is_plain(column)  # such as by x, or T and F
    return (
        split
        if is_ticked or is_yes_no(column, stated) or is_nearly_yes_no(column, stated)
        else None
    )


def _names_splits(column: Column) -> bool:
    """Whether its cells name splits, even if others are odd. One "train" may be a vehicle."""
    splits = {_FLAGGED.get(cell.lower()) for cell in column.values}
    is_hinted = not _SPLIT_WORDS.isdisjoint(headings.words(column.heading))
    return len(splits - {None}) >= (1 if is_hinted else 2)


def choose_split(roles: Roles) -> None:
    if not roles["split"]:
        _infer(roles)
    columns, stated = roles["split"], roles.assumed
    if columns and all(_flagged_split(column, stated) for column in columns):
        if slips := [column for column in columns if not is_yes_no(column, stated)]:
            question, cells = odd_cells(slips, roles)
            roles.doubt(question, "yes", cells[:1])
        settle_minus_one(columns, roles)
    elif len(columns) > 1:
        raise UserError(
            f"The split is one column, or flags such as is_valid; got {named(columns)}."
        )
    elif columns and (
        odd := [c for c, split in _meanings(columns[0], stated).items() if not split]
    ):
        line = roles.table.lines[columns[0].cells.index(odd[0])]
        question = f"line {line}: split {some_of(odd)} is not train, val or test"
        advice = f"Say which, as in val:CELL,test:CELL, or say ignore:{columns[0].heading}."
        # The smallest part is the likeliest to validate.
        guess = min(odd[:100], key=columns[0].cells.count)
        roles.doubt(f"On {question}, in {named(columns)}. {advice}", "val", [guess])
        for cell in () if are_numbers(odd) else odd[:5]:
            if cell != guess:
                stated.setdefault("test" if "test" in cell.lower() else "train", []).append(cell)


def _infer(roles: Roles) -> None:
    headed = [column for column in roles.headed(headings.SPLIT) if column.values]
    listed = headed + [c for c in roles.free if c not in headed and _names_splits(c)]
    flags = [c for c in roles.free if _flagged_split(c, roles.assumed)]
    flags = [flag for flag in flags if not _is_class(flag, flags, roles)]
    options = [[column] for column in listed] + ([flags] if flags else [])
    if not options:
        return
    splits = row_splits(options[0], roles.assumed)
    rivals = [] if headings.letters(options[0][0].heading) == "split" else options[1:]
    if any(row_splits(other, roles.assumed) != splits for other in rivals):
        roles.doubt(f"The split could be in {named(listed + flags)}.", "split", options[0])
    elif not listed and (question := _doubt_about_flags(flags, splits, roles)):
        roles.doubt(question, "split", flags)
    else:
        roles.give("split", options[0])
    roles.give("ignore", [column for other in options[1:] for column in other])


def _is_plain(flag: Column) -> bool:
    return headings.letters(flag.heading) in _FLAGGED


def _other_classes(flags: list[Column], roles: Roles) -> list[Column]:
    """The class columns that the flags stand among, where no column is the label."""
    others = [c for c in roles.free if c not in flags and is_yes_no(c, roles.assumed)]
    return [] if roles["label"] else others


def _is_class(flag: Column, flags: list[Column], roles: Roles) -> bool:
    """Such as `train` beside `bus` and `car`, or `valid` beside `forged`."""
    if not (_is_plain(flag) and (others := _other_classes(flags, roles))):
        return False
    is_rare = (marks([flag], roles.assumed) == 1).mean() < 0.5
    is_vehicle = flags == [flag] and headings.letters(flag.heading) == "train" and is_rare
    return bool(is_vehicle) or are_one_hot([flag, *others], roles.assumed)


def _doubt_about_flags(flags: list[Column], splits: list[str | None], roles: Roles) -> str | None:
    may_be_class = len(flags) == 1 and headings.letters(flags[0].heading) in _ALSO_CLASSES
    if may_be_class and _other_classes(flags, roles):
        return f"{named(flags)} could be the split or a class."
    # A table of validation images may be all is_valid, but a plain `valid` may mean usable.
    if splits.count(VALIDATION) > len(splits) / 2 and (TRAIN in splits or _is_plain(flags[0])):
        return (
            f"As the split, {named(flags)} would keep most images out of training. If it is "
            f"something else, say ignore:{flags[0].heading}."
        )
    return None


def _meanings(column: Column, stated: Columns) -> dict[str, str | None]:
    said = {
        plain_number(cell): split
        for key, split in _STATED.items()
        for cell in stated_cells(stated, key)
    }
    cells = {cell: plain_number(cell.lower()) for cell in column.values}
    # Once a fold is named, the other folds are for training.
    other = TRAIN if are_numbers(cells) and said.keys() & cells.values() else None
    return {cell: said.get(key) or SPLIT_NAMES.get(key, other) for cell, key in cells.items()}


def row_splits(columns: list[Column], stated: Columns) -> list[str | None]:
    """Each row's split, or None where its cell does not say."""
    flagged = [_flagged_split(column, stated) for column in columns]
    if not all(flagged):
        return list(map(_meanings(columns[0], stated).get, columns[0].cells))
    # A row without any yes belongs to the split that has no column.
    rest = next((split for split in (TRAIN, VALIDATION, TEST) if split not in flagged), None)
    matrix = marks(columns, stated)
    yes = matrix == 1
    splits = np.array([*flagged, rest], object)[np.where(yes.any(1), yes.argmax(1), -1)]
    # Where no is written out, an empty cell is not a no.
    splits[(yes.sum(1) > 1) | (np.isnan(matrix).all(1) & (matrix <= 0).any())] = None
    return splits.tolist()
