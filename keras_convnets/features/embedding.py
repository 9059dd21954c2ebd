"""The one pass of a frozen network over the images. What is in the cache is not computed again."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from keras_convnets.core.array_store import ArrayStore
from keras_convnets.core.console import note
from keras_convnets.core.parallel import chunks
from keras_convnets.data.images.image_set import PixelCache
from keras_convnets.data.images.survey import Checked
from keras_convnets.features.blocks import MAPS, Block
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


class Embedder:
    """Fills a store: from this worker's cache, or from another worker's, or else by the network.

    `make_forward` gives the function for some layers' output. It is called only if needed.
    """

    def __init__(
        self,
        store: FeatureStore,
        make_forward: Callable[[list[str]], Forward],
        pixels: PixelCache,
        cache: EmbeddingCache,
        replicas: Replicas,
    ) -> None:
        self.store, self._make_forward = store, make_forward
        self._pixels, self._cache, self._replicas = pixels, cache, replicas

    def add(
        self, items: Sequence[ImageView], what: str | None = "views", maps: bool = True
    ) -> None:
        """`what` names the items in a note. Without `maps`, only the pooled blocks are stored."""
        blocks = {name: x for name, x in self.store.blocks.items() if maps or name != MAPS}
        is_cached = np.array([self._load(item, blocks) for item in items], np.int32)
        holders = self._replicas.gather(is_cached)  # (replicas, items)
        uneven = np.flatnonzero(holders.min(0) < holders.max(0)).tolist()
        for rows in chunks(uneven, _SHARED_AT_ONCE):
            shared = [items[row] for row in rows]
            self._share(shared, blocks, is_cached[rows], holders[:, rows].argmax(0))
        missing = [items[row] for row in np.flatnonzero(holders.max(0) == 0).tolist()]
        if what:
            cached = len(items) - len(missing)
            note(f"Embedding {len(missing):,} {what}; {cached:,} were in the cache.")
        if missing:
            self._compute(missing, blocks)

    def _key(self, block: str, item: ImageView) -> str:
        image, store = item.image, self.store
        # An array's digest is of its bytes alone, which other shapes and types may share.
        looks = f"{image.size} {image.thumbnail.hex()}" if image.example.fetch else ""
        return f"{store.blocks[block].layers} {store.plan.name(image.digest, item.view)} {looks}"

    def _load(self, item: ImageView, blocks: dict[str, Block]) -> bool:
        for name, block in blocks.items():
            if (array := self._cache.get(self._key(name, item), block.shape, block.dtype)) is None:
                return False
            self.store.add(name, item, array)
        return True

    def _keep(self, block: str, items: Sequence[ImageView], arrays: np.ndarray) -> None:
        for item, array in zip(items, arrays.astype(self.store.blocks[block].dtype), strict=True):
            self.store.add(block, item, array)
            self._cache.put(self._key(block, item), array)

    def _share(
        self,
        items: list[ImageView],
        blocks: dict[str, Block],
        is_cached: np.ndarray,
        holders: np.ndarray,
    ) -> None:
        """Give every worker these views, each from the replica in `holders`."""
        for name, block in blocks.items():
            own = np.zeros((len(items), *block.shape), np.float32)
            for row in np.flatnonzero(is_cached):
                own[row] = self.store.get(name, items[row])
            self._keep(name, items, self._replicas.gather(own)[holders, range(len(items))])

    @cached_property
    def _forward(self) -> Forward:
        blocks = self.store.blocks.values()
        return self._make_forward([layer for block in blocks for layer in block.layers])

    def _compute(self, items: list[ImageView], blocks: dict[str, Block]) -> None:
        replicas, size = self._replicas, FROZEN_BATCH * self._replicas.count
        # An image's views follow each other, so it is decoded once.
        decoded = lru_cache(2 * replicas.input_threads)(self._pixels.decoded)

        def view_of(index: int) -> np.ndarray:
            image, view = items[index]
            return self.store.plan.pixels(image.digest, view, *decoded(image))

        batches = outputs_in_order(self._forward, view_of, len(items), size, replicas, "Embedding")
        for batch, part in zip(batches, chunks(items, size), strict=True):
            for name, block in blocks.items():
                self._keep(name, part, np.concatenate([batch[x] for x in block.layers], -1))
