"""Users' own `tf.data` datasets."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_convnets.core.array_store import ArrayStore
from keras_convnets.core.errors import UserError
from keras_convnets.data.classes import are_numbers
from keras_convnets.data.examples import DataSet, Example, LabelHint
from keras_convnets.data.sources.in_memory import labelled

# The transformations that cannot change a label, by a word in their class's name.
_KEEP_LABELS = (
    *("Prefetch", "Cache", "Shuffle", "Batch", "Unbatch", "Rebatch", "Take", "Skip", "Filter"),
    *("Shard", "Repeat", "Options", "IgnoreErrors", "AssertCardinality"),
)


def read_tf_dataset(dataset: tf.data.Dataset, hint: LabelHint) -> DataSet:
    """Read it once onto disk, which gives the random access that an exact resume needs."""
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UserError("The dataset never ends. Remove its repeat(); `epochs` sets the length.")
    if not (isinstance(dataset.element_spec, tuple) and len(dataset.element_spec) == 2):
        raise UserError("The dataset must yield (image, label) pairs, batched or not.")
    names = _class_names(dataset)
    store, images, labels = ArrayStore(0, math.inf), [], []
    for index, (image, label) in enumerate(_pairs(dataset)):
        encoded = isinstance(image, bytes)
        store.add(index, np.frombuffer(image, np.uint8) if encoded else image, "The dataset")
        images.append(
            partial(Example, f"image {index}", fetch=partial(_stored, store, index, encoded))
        )
        labels.append(label)
    return labelled(images, labels, names, hint)


def _class_names(dataset: tf.data.Dataset, labels_kept: bool = True) -> list[str] | None:
    """The names from `image_dataset_from_directory`, which each transformation drops.

    Keras numbers the folders 0, 1, 10, 11, 2..., so without them a label 2 would be taken for
    the class "2", and not for "10".
    """
    names = getattr(dataset, "class_names", None)
    if names is None:
        labels_kept &= any(word in type(dataset).__name__ for word in _KEEP_LABELS)
        sources = dataset._inputs()
        if "Unbatch" in type(dataset).__name__:  # below it lie a restructuring and a map of its own
            sources = sources[0]._inputs()[0]._inputs()
        found = (_class_names(source, labels_kept) for source in sources)
        return next(filter(None, found), None)
    names = list(map(str, names))
    if labels_kept:
        return names
    if are_numbers(names) and names != list(map(str, range(len(names)))):
        raise UserError(
            "The dataset's folders are numbers, and after map() its labels could be those or "
            "their positions. Name them: dataset.class_names = original.class_names"
        )
    return None


def _pairs(dataset: tf.data.Dataset) -> Iterator[tuple[Any, Any]]:
    for images, labels in dataset.as_numpy_iterator():
        grey_batch = np.ndim(images) == 3 and np.ndim(labels) > 0 and images.shape[-1] > 4
        batched = np.ndim(images) in (1, 4) or grey_batch  # a vector holds encoded images
        yield from zip(images, labels, strict=True) if batched else [(images, labels)]


def _stored(store: ArrayStore, index: int, encoded: bool) -> Any:
    return store[index].tobytes() if encoded else store[index]
