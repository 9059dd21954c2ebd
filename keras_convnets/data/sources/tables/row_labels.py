"""Each row's labels, from a column of names or from a column for each class."""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np

from keras_convnets.core.errors import UserError
from keras_convnets.data.classes import in_class_order, plain_number
from keras_convnets.data.examples import LabelHint
from keras_convnets.data.sources.class_folders import means_unlabelled
from keras_convnets.data.sources.tables.class_columns import marks
from keras_convnets.data.sources.tables.columns import stated_cells
from keras_convnets.data.sources.tables.joined_labels import read_cells
from keras_convnets.data.sources.tables.roles import Roles

Labels = tuple[str, ...]
# For each row: None if it is unlabelled, and () if that depends on whether there may be several.
RowLabels = list[Labels | None]

# Below this share of the images, second labels may well be slips in a table of one class each.
LEAST_SHARE_WITH_SEVERAL = 0.05


def labels_from_indicators(
    marks: np.ndarray, names: Sequence[str], hint: LabelHint, where: Callable[[int], str]
) -> tuple[list[Labels], bool]:
    """Each row's labels from (rows, classes) booleans, and whether there may be several.

    `where(row)` names a row for a message.
    """
    counts = marks.sum(1)
    several = _has_several(counts, hint, where)
    return [tuple(compress(names, row)) for row in marks.tolist()], several


def _has_several(counts: np.ndarray, hint: LabelHint, where: Callable[[int], str]) -> bool:
    """Whether images with these numbers of labels make a data set with several labels."""
    if hint.several or (counts == 1).all():
        return bool(hint.several)
    if hint.several is None and (counts > 1).mean() >= LEAST_SHARE_WITH_SEVERAL:
        return True
    row = int(np.argmax(counts > 1) if (counts > 1).any() else np.argmin(counts))
    problem = f"it has {counts[row]} labels" if counts[row] else "the label is empty"
    advice = " If an image may have several labels or none, set multi_label to true."
    raise UserError(f"{where(row)}: {problem}.{advice if hint.several is None else ''}")


def from_label_column(roles: Roles, hint: LabelHint) -> tuple[RowLabels, bool]:
    table, (column,) = roles.table, roles["label"]
    classes = stated_cells(roles.stated, "class") | {name.lower() for name in hint.names}
    stated = set(map(plain_number, stated_cells(roles.stated, "unlabelled")))
    named_cells = {
        cell
        for cell in column.values
        if plain_number(cell.lower()) not in stated
        and (cell.lower() in classes or not means_unlabelled(cell))
    }
    reading = {
        cell: tuple(in_class_order(set(map(plain_number, labels))))
        for cell, labels in read_cells({"", *named_cells}, hint, table.source).items()
    }
    labels = list(map(reading.get, column.cells))
    counts = np.array([len(own or ()) or 1 for own in labels])
    if hint.several is None:  # the separators have been weighed already
        return labels, bool(counts.max() > 1)
    return labels, _has_several(counts, hint, table.where)


def from_class_columns(roles: Roles, hint: LabelHint) -> tuple[RowLabels, bool]:
    """A column of yes and no for each class. A lone such column is itself the label."""
    matrix, names = marks(roles["label"], roles.stated), roles.headings("label")
    yes, is_empty = matrix == 1, np.isnan(matrix).all(1)
    if len(names) == 1 and not hint.several:
        is_empty &= (matrix <= 0).any()  # a column of ticks has no other way to say no
        yes, names = np.hstack([~yes, yes]), ["0", "1"]
    places = {name: place for place, name in enumerate(names)}
    kept = [places[n] for n in in_class_order(names) if n in hint.names or not means_unlabelled(n)]
    is_unlabelled = np.delete(yes, kept, 1).any(1)
    # A row of zeros may mean "none of these", so it is unlabelled only if that cannot be.
    rows = np.flatnonzero(~is_empty & ~is_unlabelled & (yes.any(1) | (hint.several is not False)))
    counts = yes[rows].sum(1)
    if hint.several is None and len(rows) and counts.max() < 2 and not counts.all():
        raise UserError(
            f"{roles.table.where(rows[counts.argmin()])}: the label is empty. If that means none "
            "of the classes, set multi_label to true; if it means not labelled yet, to false."
        )
    read, several = labels_from_indicators(
        yes[rows][:, kept], [names[i] for i in kept], hint, lambda i: roles.table.where(rows[i])
    )
    labels: RowLabels = [None if flag else () for flag in is_unlabelled.tolist()]
    for row, own in zip(rows.tolist(), read, strict=True):
        labels[row] = own
    return labels, several
