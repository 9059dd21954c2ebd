"""The one pass of a frozen network over the images. What is in the cache is not computed again."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from keras_convnets.core.array_store import ArrayStore
from keras_convnets.core.console import note
from keras_convnets.core.parallel import chunks
from keras_convnets.data.images.image_set import PixelCache
from keras_convnets.data.images.survey import Checked
from keras_convnets.features.blocks import Block
from keras_convnets.features.cache import EmbeddingCache
from keras_convnets.features.views import ViewPlan
from keras_convnets.runtime.batching import FROZEN_BATCH, Forward, outputs_in_order
from keras_convnets.runtime.replicas import Replicas

_SHARED_AT_ONCE = 64  # views, between workers


class ImageView(NamedTuple):
    image: Checked
    view: int  # its number in the plan


class FeatureStore:
    """Each block of each embedded view, in memory up to a budget and then on disk."""

    def __init__(self, blocks: dict[str, Block], plan: ViewPlan, memory_gb: float) -> None:
        self.blocks, self.plan, self._arrays = blocks, plan, ArrayStore(memory_gb, math.inf)

    def add(self, block: str, item: ImageView, array: np.ndarray) -> None:
        self._arrays.add((block, item.image.position, item.view), array)

    def get(self, block: str, item: ImageView) -> np.ndarray:
        return self._arrays[block, item.image.position, item.view]

    def layers(self, item: ImageView) -> dict[str, np.ndarray]:
        """The view's features by layer."""
        arrays: dict[str, np.ndarray] = {}
        for name, block in self.blocks.items():
            ends = np.cumsum([shape[-1] for shape in block.layers.values()])
            arrays |= zip(block.layers, np.split(self.get(name, item), ends[:-1], -1), strict=True)
        return arrays

    def rows(self, blocks: Sequence[str], view: int, images: Sequence[Checked]) -> np.ndarray:
        """(images, features) in float32, with these pooled blocks side by side."""
        width = sum(self.blocks[name].shape[0] for name in blocks)
        rows = np.empty((len(images), width), np.float32)
        for row, image in zip(rows, images, strict=True):
            np.concatenate([self.get(name, ImageView(image, view)) for name in blocks], out=row)
        return rows


def fill_store(
    store: FeatureStore,
    items: Sequence[ImageView],
    make_forward: Callable[[list[str]], Forward],
    pixels: PixelCache,
    cache: EmbeddingCache,
    replicas: Replicas,
) -> None:
    """Take each view from this worker's cache, or from another worker's, or else embed it.

    `make_forward` gives the function for some layers' output. It is called only if needed.
    """

    def key(block: str, item: ImageView) -> str:
        image = item.image
        # An array's digest is of its bytes alone, which other shapes and types may share.
        looks = f"{image.size} {image.thumbnail.hex()}" if image.example.fetch else ""
        return f"{store.blocks[block].layers} {store.plan.name(image.digest, item.view)} {looks}"

    def load(item: ImageView) -> bool:
        arrays = {n: cache.get(key(n, item), b.shape, b.dtype) for n, b in store.blocks.items()}
        cached = {name: array for name, array in arrays.items() if array is not None}
        for name, array in cached.items():
            store.add(name, item, array)
        return len(cached) == len(arrays)

    def keep(block: str, part: Sequence[ImageView], arrays: np.ndarray) -> None:
        for item, array in zip(part, arrays.astype(store.blocks[block].dtype), strict=True):
            store.add(block, item, array)
            cache.put(key(block, item), array)

    is_cached = np.array([load(item) for item in items], np.int32)
    holders = replicas.gather(is_cached)  # (replicas, items)
    for rows in chunks(np.flatnonzero(holders.min(0) < holders.max(0)).tolist(), _SHARED_AT_ONCE):
        for name, block in store.blocks.items():
            blank = np.zeros(block.shape, np.float32)
            own = [store.get(name, items[row]) if is_cached[row] else blank for row in rows]
            offered = replicas.gather(np.array(own, np.float32))
            keep(
                name,
                [items[row] for row in rows],
                offered[holders[:, rows].argmax(0), range(len(rows))],
            )

    missing = [items[row] for row in np.flatnonzero(holders.max(0) == 0).tolist()]
    note(f"Embedding {len(missing):,} views; {len(items) - len(missing):,} were in the cache.")
    if not missing:
        return
    # An image's views follow each other, so it is decoded once.
    decoded = lru_cache(2 * replicas.input_threads)(pixels.decoded)

    def view_of(index: int) -> np.ndarray:
        image, view = missing[index]
        return store.plan.pixels(image.digest, view, *decoded(image))

    forward = make_forward([layer for block in store.blocks.values() for layer in block.layers])
    size = FROZEN_BATCH * replicas.count
    batches = outputs_in_order(forward, view_of, len(missing), size, replicas, "Embedding")
    for batch, part in zip(batches, chunks(missing, size), strict=True):
        for name, block in store.blocks.items():
            keep(name, part, np.concatenate([batch[layer] for layer in block.layers], -1))
