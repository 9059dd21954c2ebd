"""From whatever a user passes as DATA to a `DataSet`."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from keras_convnets.core.errors import UserError
from keras_convnets.core.files import PathLike
from keras_convnets.data.classes import labels_in
from keras_convnets.data.examples import TFDS_PREFIX, TRAIN, VALIDATION, DataSet, LabelHint
from keras_convnets.data.sources.in_memory import read_arrays
from keras_convnets.data.sources.layout import CLASSES_PREFIX, read_folder
from keras_convnets.data.sources.table import read_frame, read_label_file

# A path, "tfds:NAME", (images, labels), a tf.data.Dataset, or a DataFrame.
Data: TypeAlias = Any

_TFDS_MARKER = "dataset_info.json"
_KINDS = "a folder of class folders, a CSV file of path and label, or tfds:NAME"


def open_data(
    data: Data,
    validation: Data | None = None,
    images: PathLike | None = None,
    hint: LabelHint | None = None,
) -> DataSet:
    """List the examples.

    Args:
        validation: Replaces the validation split that `data` may have.
        images: The folder of a table's images.
        hint: What is known about the labels.
    """
    folder = None if images is None else Path(images)
    if folder and not folder.is_dir():
        raise UserError(f"The images' folder {folder} does not exist.")
    if folder and not _is_table(data):
        raise UserError("A folder of images goes with a label table, and this data is none.")
    dataset = _open(data, folder, hint or LabelHint())
    if validation is not None:
        names = labels_in(example for split in dataset.splits.values() for example in split)
        other = _open(validation, folder, LabelHint(dataset.several_labels, tuple(names)))
        examples = other.splits[other.validation_split or TRAIN]
        dataset.splits[VALIDATION] = examples
        dataset.folders += other.folders
        dataset.strays += other.strays
        used = {example.name for example in examples}
        dataset.unused = [p for p in dataset.unused + other.unused if p.file not in used]
    return dataset


def _is_frame(data: Data) -> bool:
    return hasattr(data, "columns") and (hasattr(data, "to_csv") or hasattr(data, "write_csv"))


def _is_table(data: Data) -> bool:
    if not isinstance(data, str | os.PathLike):
        return _is_frame(data)
    return Path(data).suffix.lower() in (".csv", ".tsv", ".txt") and not Path(data).is_dir()


def _open(data: Data, images: Path | None, hint: LabelHint) -> DataSet:
    # TensorFlow takes seconds to import, and whoever has a tf.data.Dataset has done so.
    if (tf := sys.modules.get("tensorflow")) and isinstance(data, tf.data.Dataset):
        from keras_convnets.data.sources.tf_dataset import read_tf_dataset

        return read_tf_dataset(data, hint)
    if isinstance(data, tuple) and len(data) == 2:
        return read_arrays(data[0], data[1], hint)
    if _is_frame(data):
        return read_frame(data, images, hint)
    if not isinstance(data, str | os.PathLike):
        raise UserError(
            f"The data must be (images, labels), a DataFrame, a tf.data.Dataset, {_KINDS}."
        )
    text = os.fspath(data)
    if text.startswith(TFDS_PREFIX):
        from keras_convnets.data.sources.tfds import read_named

        dataset = read_named(text.removeprefix(TFDS_PREFIX))
    elif _is_table(data) and Path(data).is_file():
        return read_label_file(Path(data), images, hint)
    else:
        path = Path(text.removeprefix(CLASSES_PREFIX)).expanduser()
        dataset = _open_folder(path, text.startswith(CLASSES_PREFIX))
    return replace(dataset, several_labels=bool(hint.several))


def _open_folder(path: Path, stated_as_classes: bool) -> DataSet:
    if not path.is_dir():
        problem = "is not a data set" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. The data must be {_KINDS}.")
    # The prepared folder itself, or the one above it that holds its versions.
    markers = [*path.glob(_TFDS_MARKER), *path.glob(f"*.*.*/{_TFDS_MARKER}")]
    prepared = [marker.parent for marker in markers if marker.with_name("features.json").exists()]
    if len(prepared) > 1:
        raise UserError(f"{path} holds several versions. Name one, such as {max(prepared)}.")
    if prepared:
        from keras_convnets.data.sources.tfds import read_prepared

        return read_prepared(prepared[0])
    return read_folder(path, stated_as_classes)


def absolute_location(dataset: DataSet) -> str | None:
    """What would open the data set again from another working folder."""
    if dataset.location is None or dataset.location.startswith(TFDS_PREFIX):
        return dataset.location
    prefix = CLASSES_PREFIX if dataset.location.startswith(CLASSES_PREFIX) else ""
    return prefix + str(Path(dataset.location.removeprefix(prefix)).resolve())
