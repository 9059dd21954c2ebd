"""The table that `predict --csv` writes, read back as labels."""

from dataclasses import replace

from keras_convnets.data.examples import LabelHint
from keras_convnets.data.sources.tables.class_columns import number
from keras_convnets.data.sources.tables.headings import LABEL, letters
from keras_convnets.data.sources.tables.label_file import Table
from keras_convnets.data.sources.tables.roles import Roles

HEADINGS = ("file", "answer", "error")
NOVELTY = "novelty"


def is_predictions(table: Table) -> bool:
    return set(HEADINGS) <= {letters(column.heading) for column in table.columns}


def unanswered_rows(table: Table) -> list[int]:
    """The rows whose empty answer is "not sure" or an error, and so never "no label"."""
    cells = {letters(column.heading): column.cells for column in reversed(table.columns)}
    rows = enumerate(zip(cells["error"], cells.get(NOVELTY, cells["error"]), strict=True))
    return [row for row, (error, novelty) in rows if error or number(novelty) >= 1]


def give_roles(roles: Roles, hint: LabelHint) -> LabelHint:
    """Set the probabilities aside, whatever their classes are called, and hint at those classes."""
    shares = [
        column
        for column in roles.free
        if all(0 <= number(cell) <= 1 for cell in column.values)
        and any(not cell.isalnum() for cell in column.values)  # an added flag has no decimals
    ]
    roles.give("ignore", shares)
    if not roles["path"]:
        roles.give("path", roles.headed(["file"])[:1])
    answers, added = roles.headed(["answer"])[:1], roles.headed(LABEL)
    if not roles["label"] and added:
        roles.doubt(f"The label could be in {added[0].heading!r} or 'answer'.", "label", added[:1])
    elif not roles["label"]:
        roles.give("label", answers)
    return replace(hint, names=hint.names or tuple(column.heading for column in shares))
