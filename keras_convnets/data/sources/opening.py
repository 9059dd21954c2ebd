"""From whatever a user passes as DATA to a `DataSet`."""

import mimetypes
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_convnets.core.console import note
from keras_convnets.core.errors import UserError, some_of
from keras_convnets.core.files import PathLike
from keras_convnets.data.classes import labels_in
from keras_convnets.data.examples import TFDS_PREFIX, TRAIN, VALIDATION, DataSet, Example, LabelHint
from keras_convnets.data.sources.folders import files_in
from keras_convnets.data.sources.in_memory import read_arrays
from keras_convnets.data.sources.layout import CLASSES_PREFIX, read_folder
from keras_convnets.data.sources.tables.columns import (
    ROLES,
    Columns,
    ColumnsLike,
    matching_headings,
    parse_columns,
)
from keras_convnets.data.sources.tables.label_file import TEXT_SUFFIXES, WORKBOOK_SUFFIXES
from keras_convnets.data.sources.tables.table import read_label_table

# A path, "tfds:NAME", (images, labels), a tf.data.Dataset, or a DataFrame.
type Data = Any

_TFDS_MARKER = "dataset_info.json"
_KINDS = "a folder of class folders, a CSV or Excel file of path and label, or tfds:NAME"
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_OTHER_VIDEO_SUFFIXES = (".mkv", ".m4v", ".mts", ".wmv")  # which Python's own list lacks


def open_data(
    data: Data,
    validation: Data | None = None,
    images: PathLike | None = None,
    hint: LabelHint | None = None,
    columns: ColumnsLike | None = None,
    remembered: ColumnsLike | None = None,
) -> DataSet:
    """List the examples.

    Args:
        validation: Replaces the validation split that `data` may have.
        images: The folder of a table's images.
        hint: What is known about the labels.
        columns: The roles of a table's columns, as "ROLE:NAME,..." or a dict.
        remembered: An earlier `DataSet.columns`. It counts for the roles that `columns` leaves
            open, and only where the data has those columns.
    """
    folder = None if images is None else Path(images)
    if folder and not folder.is_dir():
        raise UserError(f"The images' folder {folder} does not exist.")
    if folder and not _is_table(data):
        raise UserError("A folder of images goes with a label table, and this data is none.")
    stated, defaults = parse_columns(columns), parse_columns(remembered)
    tables = _is_table(data) + _is_table(validation)
    if stated and not tables:
        raise UserError("--columns goes with a label table, and this data is none.")
    # Of two tables, either may be the one that has a stated column.
    required, optional = ({}, defaults | stated) if tables > 1 else (stated, defaults)
    dataset = _open(data, folder, hint or LabelHint(), required, optional)
    if validation is not None:
        names = labels_in(example for split in dataset.splits.values() for example in split)
        hint = LabelHint(dataset.several_labels, tuple(names))
        _add_validation(dataset, _open(validation, folder, hint, required, optional))
    for role in ROLES:
        used = dataset.columns.get(role, ())
        if absent := [name for name in stated.get(role, ()) if not matching_headings(name, used)]:
            raise UserError(f"Neither table has a column {some_of(absent)}.")
    dataset.reading += _notes_on_labels(dataset)
    return dataset


def _add_validation(dataset: DataSet, other: DataSet) -> None:
    examples = other.splits[other.validation_split or TRAIN]
    dataset.splits[VALIDATION] = examples
    dataset.folders += other.folders
    dataset.strays += other.strays
    dataset.reading += other.reading
    used = {example.name for example in examples}
    dataset.unused = [p for p in dataset.unused + other.unused if p.file not in used]
    unlabelled = {example.name: example for example in dataset.unlabelled + other.unlabelled}
    dataset.unlabelled = [example for name, example in unlabelled.items() if name not in used]
    for key, names in other.columns.items():
        dataset.columns[key] = list(dict.fromkeys([*dataset.columns.get(key, ()), *names]))


def _notes_on_labels(dataset: DataSet) -> list[str]:
    notes = []
    if dataset.several_labels:
        empty = sum(not example.labels for split in dataset.splits.values() for example in split)
        notes.append(f"An image may have several labels. Images that have none: {empty:,}.")
    if dataset.unlabelled:
        count, first = len(dataset.unlabelled), dataset.unlabelled[0].name
        notes.append(f"Unlabelled images, which are not scored: {count:,}, such as {first}.")
    if dataset.foreign:
        notes.append(f"Images marked as none of the classes: {len(dataset.foreign):,}.")
    return notes


def _is_frame(data: Data) -> bool:
    return hasattr(data, "columns") and (hasattr(data, "to_csv") or hasattr(data, "write_csv"))


def _is_table(data: Data) -> bool:
    if not isinstance(data, str | os.PathLike):
        return _is_frame(data)
    path = Path(data)
    return path.suffix.lower() in TEXT_SUFFIXES + WORKBOOK_SUFFIXES and not path.is_dir()


def _open(
    data: Data, images: Path | None, hint: LabelHint, stated: Columns, defaults: Columns
) -> DataSet:
    # TensorFlow takes seconds to import, and whoever has a tf.data.Dataset has done so.
    if (tf := sys.modules.get("tensorflow")) and isinstance(data, tf.data.Dataset):
        from keras_convnets.data.sources.tf_dataset import read_tf_dataset

        return read_tf_dataset(data, hint)
    if isinstance(data, tuple) and len(data) == 2:
        return read_arrays(data[0], data[1], hint)
    if _is_frame(data):
        return read_label_table(data, images, hint, stated, defaults)
    if not isinstance(data, str | os.PathLike):
        raise UserError(
            f"The data must be (images, labels), a DataFrame, a tf.data.Dataset, {_KINDS}."
        )
    text = os.fspath(data)
    if text.startswith(TFDS_PREFIX):
        from keras_convnets.data.sources.tfds import read_named

        dataset = read_named(text.removeprefix(TFDS_PREFIX))
        return replace(dataset, several_labels=bool(hint.several))
    path = Path(text.removeprefix(CLASSES_PREFIX)).expanduser()
    if _is_table(path) and path.is_file():
        return read_label_table(path, images, hint, stated, defaults)
    if not path.is_dir():
        raise UserError(f"{path} {_why_no_data(path)}")
    return _open_folder(path, hint, text.startswith(CLASSES_PREFIX))


def _why_no_data(path: Path) -> str:
    if not path.exists():
        return f"does not exist. The data must be {_KINDS}."
    suffix, kind = path.suffix.lower(), mimetypes.guess_type(path.name)[0] or ""
    if suffix in _ARCHIVE_SUFFIXES:
        return "is an archive. Unpack it, and pass the folder or the table that it holds."
    if kind.startswith("video/") or suffix in _OTHER_VIDEO_SUFFIXES:
        return (
            "is a video. Save its frames as images in a folder for each class, as with: "
            "ffmpeg -i VIDEO -vf fps=1 CLASS/NAME_%04d.jpg"
        )
    return f"is not a data set. The data must be {_KINDS}."


def _open_folder(path: Path, hint: LabelHint, stated_as_classes: bool) -> DataSet:
    # The prepared folder itself, or the one above it that holds its versions.
    markers = [*path.glob(_TFDS_MARKER), *path.glob(f"*.*.*/{_TFDS_MARKER}")]
    prepared = [marker.parent for marker in markers if marker.with_name("features.json").exists()]
    if len(prepared) > 1:
        raise UserError(f"{path} holds several versions. Name one, such as {max(prepared)}.")
    if prepared:
        from keras_convnets.data.sources.tfds import read_prepared

        return replace(read_prepared(prepared[0]), several_labels=bool(hint.several))
    return read_folder(path, hint, stated_as_classes)


def unlabelled_in(folder: PathLike, dataset: DataSet | None = None) -> list[Example]:
    """The files at any depth below a folder, less those that `dataset` has a label for."""
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise UserError(f"{path} is not a folder of images.")
    if not (files := files_in(path)):
        raise UserError(f"There are no images in {path}.")
    parts = [*dataset.splits.values(), dataset.foreign] if dataset else []
    labelled = {os.path.realpath(example.name) for part in parts for example in part}
    return [Example(file, ()) for file in files if os.path.realpath(file) not in labelled]


def announced(dataset: DataSet) -> DataSet:
    """Say how the data was read."""
    for sentence in dataset.reading:
        note(sentence)
    return dataset


def absolute_location(dataset: DataSet) -> str | None:
    """What would open the data set again from another working folder."""
    if dataset.location is None or dataset.location.startswith(TFDS_PREFIX):
        return dataset.location
    prefix = CLASSES_PREFIX if dataset.location.startswith(CLASSES_PREFIX) else ""
    return prefix + str(Path(dataset.location.removeprefix(prefix)).resolve())
