"""The table that `label` writes. Each of its labels is one class's name, whatever it looks like."""

from dataclasses import replace

from keras_convnets.data.examples import LabelHint
from keras_convnets.data.sources.tables.label_file import Table
from keras_convnets.data.sources.tables.roles import Roles

PATH, LABEL, LABELLED_AT = "path", "label", "labelled_at"


def is_own(table: Table) -> bool:
    return {PATH, LABEL, LABELLED_AT} <= {column.heading for column in table.columns}


def give_roles(roles: Roles, hint: LabelHint) -> LabelHint:
    columns = {column.heading: column for column in roles.free}
    if LABELLED_AT in columns:
        roles.give("ignore", [columns[LABELLED_AT]])
    names = columns[LABEL].values if LABEL in columns else ()
    return replace(hint, several=bool(hint.several), names=(*hint.names, *names))
