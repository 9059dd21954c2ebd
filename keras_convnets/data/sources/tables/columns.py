"""The `--columns` option: what a user states about a table."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from keras_convnets.core.errors import UserError, require_choice
from keras_convnets.data.sources.tables.headings import letters

# "ROLE:NAME,...", or a dict from each role to a name or several.
type ColumnsLike = str | Mapping[str, str | Sequence[str]]
type Columns = dict[str, list[str]]  # the names under each key

ROLES = ("path", "label", "split", "group", "ignore")
# These are followed by a cell's text, as in "no:-1" and "val:0", and not by a heading.
_MEANINGS = ("yes", "no", "train", "val", "test", "unlabelled", "class")
_KEYS = (*ROLES, *_MEANINGS, "sheet")
# Only a key starts a new entry, so that a heading may hold commas and colons.
_NEXT_ENTRY = re.compile(rf",(?=\s*(?:{'|'.join(_KEYS)})\s*:)", re.IGNORECASE)


def parse_columns(given: ColumnsLike | None) -> Columns:
    if isinstance(given, str):
        parts = (entry.partition(":") for entry in _NEXT_ENTRY.split(given) if entry.strip())
        entries = [(key, name) for key, _, name in parts]
    elif isinstance(given, Mapping | None):
        entries = [
            (key, str(name))
            for key, names in (given or {}).items()
            for name in ([names] if isinstance(names, str | int) else names)
        ]
    else:
        raise UserError(f'columns must be a text such as "label:dx", or a dict; got {given!r}.')
    columns: Columns = {}
    for key, name in entries:
        if not name.strip():
            raise UserError(f"--columns takes ROLE:NAME,..., such as label:dx; got {given!r}.")
        require_choice("role in --columns", key.strip().lower(), _KEYS)
        columns.setdefault(key.strip().lower(), []).append(name.strip())
    return columns


def as_option(columns: Columns) -> str:
    """The option to paste into a shell."""
    entries = (f"{key}:{name}" for key, names in columns.items() for name in names)
    return f"--columns {shlex.quote(','.join(entries))}"


def matching_headings(name: str, headings: Collection[str]) -> list[str]:
    """The heading that a name means, or those of a list such as "age,sex". Else nothing."""
    loose = {letters(heading): heading for heading in headings if letters(heading)}
    for parts in ([name], [part.strip() for part in name.split(",")]):
        matches = [part if part in headings else loose.get(letters(part), "") for part in parts]
        if all(matches):
            return matches
    return []


def stated_cells(columns: Columns, meaning: str) -> set[str]:
    """The cells, in lower case, that are stated to have a meaning."""
    names = columns.get(meaning, ())
    return {cell.strip().lower() for name in names for cell in (name, *name.split(","))}
