"""The roles given to a table's columns so far, and the doubts that they leave."""

from collections.abc import Collection, Sequence

from keras_convnets.core.errors import UserError, some_of, suggest
from keras_convnets.data.sources.tables.columns import ROLES, Columns, as_option, matching_headings
from keras_convnets.data.sources.tables.headings import letters
from keras_convnets.data.sources.tables.label_file import Column, Table

_NAMED_COLUMNS = 50


def named(columns: Sequence[Column]) -> str:
    return some_of([column.heading for column in columns], _NAMED_COLUMNS)


class Roles:
    """Each doubt is noted with its likeliest answer, so that all are asked in one message.

    Attributes:
        stated: What the user has said that applies to this table.
        assumed: That, with the likeliest answer to each doubt.
        free: The columns that have no role yet.
    """

    def __init__(self, table: Table, stated: Columns, defaults: Columns) -> None:
        """The columns in `stated` must exist. Those in `defaults` count where they do."""
        self.table, self.free = table, list(table.columns)
        self.stated = {key: names for key, names in (defaults | stated).items() if key not in ROLES}
        self._columns: dict[str, list[Column]] = {role: [] for role in ROLES}
        self._doubts: list[str] = []
        for role in filter(stated.__contains__, ROLES):
            for name in stated[role]:
                self.give(role, self._stated_columns(name, role))
        for role in (role for role in ROLES if role not in stated):
            for name in defaults.get(role, ()):
                wanted = matching_headings(name, [column.heading for column in self.free])
                self.give(role, [column for column in self.free if column.heading in wanted])
        self.stated = {role: self.headings(role) for role in ROLES if self[role]} | self.stated
        self.assumed = {key: list(names) for key, names in self.stated.items()}

    def _stated_columns(self, name: str, role: str) -> list[Column]:
        headings = [column.heading for column in self.table.columns]
        if not (wanted := matching_headings(name, headings)):
            raise UserError(
                f"{self.table.source} has no column {name!r}.{suggest(name, headings)} "
                f"It has {named(self.table.columns)}."
            )
        columns = [c for c in self.table.columns if c.heading in wanted and c not in self[role]]
        if taken := [column for column in columns if column not in self.free]:
            raise UserError(f"--columns gives {named(taken)} two roles.")
        return columns

    def __getitem__(self, role: str) -> list[Column]:
        return self._columns[role]

    def headings(self, role: str) -> list[str]:
        return [column.heading for column in self[role]]

    def cells(self, role: str) -> Sequence[str]:
        """Each row's text for a role. That of several columns is joined by slashes."""
        if len(self[role]) < 2:
            return self[role][0].cells if self[role] else [""] * len(self.table.lines)
        rows = zip(*(column.cells for column in self[role]), strict=True)
        return ["/".join(filter(None, row)) for row in rows]

    def headed(self, known: Sequence[str]) -> list[Column]:
        """The free columns that have one of these headings, best first."""
        columns = [column for column in self.free if letters(column.heading) in known]
        return sorted(columns, key=lambda column: known.index(letters(column.heading)))

    def give(self, role: str, columns: Collection[Column]) -> None:
        self._columns[role] += columns
        given = set(columns)
        self.free = [column for column in self.free if column not in given]

    def doubt(self, question: str, key: str, answer: Sequence[Column] | Sequence[str]) -> None:
        """Go on as if the user had stated `key:answer`."""
        self._doubts.append(question)
        names = [each.heading if isinstance(each, Column) else each for each in answer]
        self.assumed.setdefault(key, []).extend(names)
        if key in ROLES:
            self.give(key, [each for each in answer if isinstance(each, Column)])

    def require_no_doubt(self) -> None:
        if self._doubts:
            raise UserError(
                f"{self.table.source}: {' '.join(self._doubts)}\n"
                f"If this is right, add it, or else adapt it: {as_option(self.assumed)}"
            )
