"""Writing CSV files that are safe to open in a spreadsheet, and reading their cells back."""

import codecs
import csv
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from keras_convnets.core.files import PathLike, replacing, require_replaceable

# A text that only looks escaped is escaped too, so that reading can undo exactly one step.
_FORMULA = re.compile(r"'* *[-=+@\t\r\n]")


def as_text(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescaped(cell: str) -> str:
    """A cell without the apostrophe that `writing_csv` puts before a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def require_own_csv(path: PathLike, first_headings: Sequence[str]) -> None:
    require_replaceable(path, ",".join(first_headings).encode(), "CSV file of this command's")


@contextmanager
def writing_csv(
    path: PathLike, header: Sequence[str]
) -> Iterator[Callable[[Sequence[object]], None]]:
    """Yield the function that writes a row. The file appears only when it is whole."""
    with replacing(path) as draft:
        is_ascii, rows = True, draft.with_name(f"{draft.name}.rows")
        with rows.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file)

            def write(row: Sequence[object]) -> None:
                nonlocal is_ascii
                is_ascii &= all(cell.isascii() for cell in row if isinstance(cell, str))
                writer.writerow(map(as_text, row))

            write(header)
            yield write
        with rows.open("rb") as source, draft.open("wb") as target:
            # Excel needs the mark to read UTF-8, while some programs take it for part of a heading.
            target.write(b"" if is_ascii else codecs.BOM_UTF8)
            shutil.copyfileobj(source, target)
