"""The table that `label` keeps. The file is the only state, so a killed server loses nothing."""

import codecs
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from keras_convnets.core.console import note
from keras_convnets.core.errors import UserError, some_of
from keras_convnets.core.spreadsheet import writing_csv
from keras_convnets.data.classes import class_key, plain_number
from keras_convnets.data.examples import NONE_OF_THESE, TRAIN, DataSet, Example, Problem
from keras_convnets.data.images.survey import announce
from keras_convnets.data.sources.folders import is_sidecar
from keras_convnets.data.sources.opening import Data, open_data, unlabelled_in
from keras_convnets.data.sources.tables.image_paths import ImageFinder
from keras_convnets.data.sources.tables.label_file import read_table
from keras_convnets.data.sources.tables.own_labels import LABEL, LABELLED_AT, PATH, is_own

MAX_NAME_LENGTH = 200

_CONTROLS = "\x00-\x1f\x7f\ud800-\udfff"
# A table's reader strips its cells, and takes a backslash for Windows' separator.
_UNWRITABLE_PATH = re.compile(f"[{_CONTROLS}]|\\s$|/\\s" + (r"|\\" if os.sep == "/" else ""))


class Row(NamedTuple):
    label: str
    split: str = TRAIN
    group: str | None = None
    labelled_at: str = ""  # empty unless someone gave or confirmed the label on the page


class Change(NamedTuple):
    file: str
    was: str | None  # the label that the page was showing
    label: str | None  # None takes the label away


def file_key(file: str) -> str:
    """One spelling for a file, however its folder was named. The file itself may be a link."""
    folder, name = os.path.split(file)
    return os.path.join(os.path.realpath(folder), name)  # noqa: PTH118


def open_labels(labels: Data | None, columns: str | None = None) -> DataSet:
    """As `open_data`, but there may be no labels yet, and an image has only one."""
    if labels is None or (isinstance(labels, str | os.PathLike) and _has_no_rows(Path(labels))):
        return DataSet(None, {})
    dataset = open_data(labels, columns=columns)
    if dataset.several_labels:
        raise UserError(f"Images in {dataset.title} have several labels. Labelling gives each one.")
    return dataset


def _has_no_rows(path: Path) -> bool:
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8).strip() if path.is_file() else b"?"
    return bool(re.fullmatch(rb"(path,label[\w,]*)?", content))


def rows_of(dataset: DataSet) -> dict[str, Row]:
    """By `file_key`, in the data's order."""

    def rows(examples: list[Example], split: str) -> dict[str, Row]:
        return {file_key(e.name): Row(e.label, split, e.group) for e in examples}

    parts = [(dataset.foreign, TRAIN), *((own, split) for split, own in dataset.splits.items())]
    return {file: row for part in parts for file, row in rows(*part).items()}


class LabelTable:
    """`first_rows` count only while the file does not exist."""

    def __init__(self, path: Path, first_rows: Mapping[str, Row]) -> None:
        if path.suffix.lower() != ".csv" or path.is_dir():
            raise UserError(f"Name a .csv file for the labels; got {path}.")
        self.path, self._rows = path.resolve(), dict(first_rows)
        self._version: tuple[int, ...] | None = None

    def _version_on_disk(self) -> tuple[int, ...] | None:
        status = self.path.stat() if self.path.exists() else None
        return status and (status.st_mtime_ns, status.st_size, status.st_ino)

    def rows(self) -> dict[str, Row]:
        """By file, oldest first. What a spreadsheet or another server has saved is read again."""
        if (version := self._version_on_disk()) and version != self._version:
            self._rows, self._version = self._read(), version
        return self._rows

    def _read(self) -> dict[str, Row]:
        dataset = open_labels(self.path)
        if extra := [name for name in dataset.roles.get("ignore", ()) if name != LABELLED_AT]:
            raise UserError(
                f"{self.path} has further columns, which would be lost: {some_of(extra)}. "
                "Copy its paths and labels to another file."
            )
        rows, folder = rows_of(dataset), self.path.parent
        if rows and is_own(table := read_table(self.path, {}, ImageFinder(folder, True))):
            cells = {column.heading: column.cells for column in table.columns}
            for path, time in zip(cells[PATH], cells[LABELLED_AT], strict=True):
                if row := rows.pop(file := file_key(str(folder / path)), None):
                    rows[file] = row._replace(labelled_at=time)
        return rows

    def apply(self, changes: Iterable[Change]) -> list[int]:
        """Save the changes. Return the places of those whose label was no longer what it `was`."""
        rows, now = dict(self.rows()), datetime.now(UTC).isoformat(timespec="seconds")
        spellings = {class_key(name): name for name in {row.label for row in rows.values()}}
        refused = []
        for place, (file, was, label) in enumerate(changes):
            if was != (rows[file].label if file in rows else None):
                refused.append(place)
                continue
            row = rows.pop(file, Row(""))
            if label is not None:
                name = spellings.setdefault(class_key(label), _class_name(label))
                rows[file] = row._replace(label=name, labelled_at=now)
        self._write(rows)
        self._rows, self._version = rows, self._version_on_disk()
        return refused

    def _write(self, rows: Mapping[str, Row]) -> None:
        optional = {
            "split": any(row.split != TRAIN for row in rows.values()),
            "group": any(row.group for row in rows.values()),
        }
        columns = [LABEL, *(name for name, is_used in optional.items() if is_used), LABELLED_AT]
        folder = os.path.join(self.path.parent, "")  # noqa: PTH118
        with writing_csv(self.path, [PATH, *columns]) as write:
            for file, row in rows.items():
                write([file.removeprefix(folder), *(getattr(row, name) for name in columns)])


def _class_name(text: str) -> str:
    name = plain_number(text.strip())
    if not name or len(name) > MAX_NAME_LENGTH or re.search(f"[{_CONTROLS}]", name):
        raise UserError(f"A class's name is one line of 1 to {MAX_NAME_LENGTH} characters.")
    return NONE_OF_THESE if class_key(name) == NONE_OF_THESE else name


def open_table(path: Path, folder: Path, ignore_folders: bool) -> tuple[LabelTable, list[str]]:
    """The table, and the folder's files that it lacks. A new table starts from class folders."""
    files = [file_key(example.name) for example in unlabelled_in(folder)]
    first_rows: dict[str, Row] = {}
    if not (path.exists() or ignore_folders):
        with suppress(UserError):  # then it has no class folders
            dataset = open_labels(folder)
            if len({row.label for row in rows_of(dataset).values()}) > 1:
                first_rows = {x: row for x, row in rows_of(dataset).items() if not is_sidecar(x)}
                files = [file_key(example.name) for example in dataset.unlabelled]
                files += [file_key(problem.file) for problem in dataset.strays]
                note("The folders are taken for classes. If they are none, pass --ignore-folders.")
    unwritable = {file for file in (*first_rows, *files) if _UNWRITABLE_PATH.search(file)}
    announce(
        [Problem(file, "a table cannot hold this name; rename it") for file in sorted(unwritable)]
    )
    table = LabelTable(path, {x: row for x, row in first_rows.items() if x not in unwritable})
    taken = unwritable.union(table.rows())
    return table, [file for file in files if file not in taken]
