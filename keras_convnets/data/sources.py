"""From whatever a user passes as DATA to a `DataSet`."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import tensorflow as tf

from keras_convnets.data import in_memory, tfds
from keras_convnets.data.examples import TRAIN, VALIDATION, DataSet
from keras_convnets.data.folders import read_folder
from keras_convnets.data.label_file import read_label_file
from keras_convnets.errors import UserError
from keras_convnets.files import PathLike

Data: TypeAlias = PathLike | tuple[Any, Any] | tf.data.Dataset

_TFDS_MARKER = "dataset_info.json"
_KINDS = "a folder of class folders, a CSV file of path and label, or tfds:NAME"


def open_data(data: Data, validation: Data | None = None) -> DataSet:
    """List the examples. `validation` replaces the validation split that `data` may have."""
    dataset = _open(data)
    if validation is not None:
        other = _open(validation)
        dataset.splits[VALIDATION] = other.splits[other.validation_split or TRAIN]
        dataset.folders += other.folders
        dataset.strays += other.strays
    return dataset


def _open(data: Data) -> DataSet:
    if isinstance(data, tf.data.Dataset):
        return in_memory.read_tf_dataset(data)
    if isinstance(data, tuple) and len(data) == 2:
        return in_memory.read_arrays(*data)
    if not isinstance(data, str | os.PathLike):
        raise UserError(f"The data must be (images, labels), a tf.data.Dataset, {_KINDS}.")
    if isinstance(data, str) and data.startswith(tfds.PREFIX):
        return tfds.read_named(data.removeprefix(tfds.PREFIX))
    path = Path(data)
    if path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return read_label_file(path)
    if not path.is_dir():
        problem = "is not a data set" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. The data must be {_KINDS}.")
    # The prepared folder itself, or the one above it that holds its versions.
    markers = [*path.glob(_TFDS_MARKER), *path.glob(f"*.*.*/{_TFDS_MARKER}")]
    prepared = [marker.parent for marker in markers if marker.with_name("features.json").exists()]
    if len(prepared) > 1:
        raise UserError(f"{path} holds several versions. Name one, such as {max(prepared)}.")
    return tfds.read_prepared(prepared[0]) if prepared else read_folder(path)
