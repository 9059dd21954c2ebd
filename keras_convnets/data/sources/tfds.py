"""TensorFlow Datasets, by name or from a prepared folder, read in place."""

import contextlib
import struct
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_convnets.core.errors import UserError, import_extra
from keras_convnets.data.examples import SPLIT_NAMES, TFDS_PREFIX, DataSet, Example

# A TFRecord is a 64-bit length and its checksum, the data, and the data's checksum.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4


def read_named(name: str) -> DataSet:
    tfds = import_extra("tensorflow_datasets", "tfds")
    if name.split(":")[0].split("/")[0] not in tfds.list_builders(with_community_datasets=False):
        prepared = Path(tfds.core.constants.DATA_DIR, name.replace(":", "/"))
        if not prepared.exists():
            raise UserError(f"TensorFlow Datasets has no data set {name!r}.")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder = tfds.builder(name)
            builder.download_and_prepare()
    except Exception as error:  # downloads and each data set's own code fail in many ways
        raise UserError(f"Could not prepare {TFDS_PREFIX}{name}: {error}") from error
    return _read(tfds, builder, TFDS_PREFIX + name)


def read_prepared(folder: Path) -> DataSet:
    tfds = import_extra("tensorflow_datasets", "tfds")
    return _read(tfds, tfds.builder_from_directory(folder), str(folder))


def _feature_name(info: Any, kind: type, position: int, location: str) -> str:
    names = [name for name, feature in info.features.items() if isinstance(feature, kind)]
    if info.supervised_keys and info.supervised_keys[position] in names:
        return info.supervised_keys[position]
    if len(names) != 1:
        raise UserError(f"{location} needs exactly one {kind.__name__} feature; it has {names}.")
    return names[0]


def _read(tfds: Any, builder: Any, location: str) -> DataSet:
    info = builder.info
    if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise UserError(
            f"{location} is stored as {info.file_format.value}; prepare it as tfrecord."
        )
    image_key = _feature_name(info, tfds.features.Image, 0, location)
    label_key = _feature_name(info, tfds.features.ClassLabel, 1, location)
    names = list(info.features[label_key].names)
    data = DataSet(location, {}, names, [Path(builder.data_dir).resolve()])
    for name in sorted(info.splits.keys() & SPLIT_NAMES.keys()):
        examples: list[Example] = []
        for file in map(str, info.splits[name].filepaths):
            for offset, features in _records(file):
                label = features[label_key].int64_list.value[0]
                if label >= 0:  # unlabelled splits, such as ImageNet's test set, hold -1
                    fetch = partial(_image_at, file, offset, image_key)
                    examples.append(Example(f"{name}[{len(examples)}]", (names[label],), fetch))
        if examples:
            data.splits[SPLIT_NAMES[name]] = examples
    if not data.splits:
        raise UserError(f"{location} has no labelled train, validation or test split.")
    return data


def _records(path: str, offset: int = 0) -> Iterator[tuple[int, Any]]:
    with Path(path).open("rb") as file:
        file.seek(offset)
        while header := file.read(_HEADER.size):
            length = _HEADER.unpack(header)[0] if len(header) == _HEADER.size else 0
            record = file.read(length)
            if len(file.read(_FOOTER_BYTES)) < _FOOTER_BYTES:
                raise UserError(f"{path} is truncated. Prepare the data set again.")
            yield offset, tf.train.Example.FromString(record).features.feature
            offset = file.tell()


def _image_at(path: str, offset: int, key: str) -> bytes:
    return next(_records(path, offset))[1][key].bytes_list.value[0]
