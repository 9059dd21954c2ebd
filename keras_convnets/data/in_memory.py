"""Users' own arrays and `tf.data` datasets."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_convnets.data.examples import TRAIN, DataSet, Example
from keras_convnets.data.store import ArrayStore
from keras_convnets.errors import UserError
from keras_convnets.files import cache_folder


def read_arrays(images: Sequence[Any], labels: Sequence[Any]) -> DataSet:
    if len(images) != len(labels):
        raise UserError(f"There are {len(images)} images but {len(labels)} labels.")
    return _data_set([partial(images.__getitem__, i) for i in range(len(images))], labels, None)


def read_tf_dataset(dataset: tf.data.Dataset) -> DataSet:
    """Read it once onto disk, which gives the random access that an exact resume needs."""
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UserError("The dataset never ends. Remove its repeat(); `epochs` sets the length.")
    if not (isinstance(dataset.element_spec, tuple) and len(dataset.element_spec) == 2):
        raise UserError("The dataset must yield (image, label) pairs, batched or not.")
    store, labels = ArrayStore(0, math.inf), []
    fetchers: list[Any] = []
    for index, (image, label) in enumerate(_pairs(dataset)):
        encoded = isinstance(image, bytes)
        if not store.put(index, np.frombuffer(image, np.uint8) if encoded else image):
            raise UserError(f"The dataset does not fit in half the free space of {cache_folder()}.")
        fetchers.append(partial(_stored, store, index, encoded))
        labels.append(label)
    return _data_set(fetchers, labels, getattr(dataset, "class_names", None))


def _pairs(dataset: tf.data.Dataset) -> Iterator[tuple[Any, Any]]:
    for images, labels in dataset.as_numpy_iterator():
        grey_batch = np.ndim(images) == 3 and np.ndim(labels) > 0 and images.shape[-1] > 4
        batched = np.ndim(images) in (1, 4) or grey_batch  # a vector holds encoded images
        yield from zip(images, labels, strict=True) if batched else [(images, labels)]


def _stored(store: ArrayStore, index: int, encoded: bool) -> Any:
    array: Any = store.get(index)
    return array.tobytes() if encoded else array


def _plain_label(label: Any) -> int | str:
    if isinstance(label, bytes | str):
        return label.decode() if isinstance(label, bytes) else str(label)
    values = np.asarray(label).ravel()
    if values.size > 1 and values.max() == values.sum() == 1:
        return int(values.argmax())
    if values.size != 1 or values[0] < 0 or values[0] % 1:
        raise UserError(f"A label must be a name, a class number or one-hot; got {label!r}.")
    return int(values[0])


def _data_set(fetchers: list[Any], labels: Sequence[Any], names: list[str] | None) -> DataSet:
    if not fetchers:
        raise UserError("The given data has no images.")
    plain: list[Any] = [_plain_label(label) for label in labels]
    if all(isinstance(label, int) for label in plain):  # output i must then mean label i
        names = names or [str(number) for number in range(max(plain) + 1)]
        plain = [names[label] for label in plain]
    examples = [
        Example(f"image {index}", str(label), fetch)
        for index, (label, fetch) in enumerate(zip(plain, fetchers, strict=True))
    ]
    return DataSet(None, {TRAIN: examples}, names)
