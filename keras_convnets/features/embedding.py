"""The one pass of a pretrained network over the images, for a head on every stage."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from random import Random

import numpy as np
import tensorflow as tf

from keras_convnets.core.array_store import ArrayStore
from keras_convnets.core.console import note
from keras_convnets.core.specs import FORMAT_VERSION
from keras_convnets.data.images.image_set import ImageSet
from keras_convnets.features.cache import EmbeddingCache
from keras_convnets.models import stage_head
from keras_convnets.models.description import image_spec
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runtime.replicas import Replicas
from keras_convnets.training.framing import View, fixed_view, fixed_views
from keras_convnets.training.network import Network
from keras_convnets.training.sgd.samples import Inputs, outputs_in_order

_POOLED = "pooled"
_FEATURE_TYPE = np.dtype(np.float16)  # the features are at most 1


class Embeddings:
    """The pooled features of each training image's fixed views, and of each validation image.

    Images are numbered through both sets, training first. If later stages are to be fine-tuned,
    the map that they start from is kept too.
    """

    def __init__(
        self,
        network: Network,
        train: ImageSet,
        validation: ImageSet,
        recipe: Recipe,
        replicas: Replicas,
    ) -> None:
        self.views: list[View] = fixed_views(recipe)
        self._network, self._recipe, self._replicas = network, recipe, replicas
        self._images, self._pixels = [*train.images, *validation.images], train.cache
        self._store = ArrayStore(recipe.feature_memory_gb, math.inf)

        names = list(stage_head.pool_names(network.architecture))
        widths = [self._shape_of(name)[0] for name in names]
        ends = zip(names, widths, accumulate(widths), strict=True)
        self.columns = {name: slice(end - width, end) for name, width, end in ends}  # by pool
        # What is kept of each view, with its shape and type.
        self._kept: dict[str, tuple[tuple[int, ...], np.dtype]] = {
            _POOLED: ((sum(widths),), _FEATURE_TYPE)
        }
        for cut in network.train_model_inputs[:1]:
            self._kept[cut] = (
                self._shape_of(cut),
                np.dtype(tf.as_dtype(recipe.precision).as_numpy_dtype),
            )

        wanted = [(image, view) for image in range(len(train)) for view in range(len(self.views))]
        self._fill(wanted + [(len(train) + image, 0) for image in range(len(validation))])

    def _shape_of(self, layer: str) -> tuple[int, ...]:
        return self._network.inference_model.get_layer(layer).output.shape[1:]

    def _place(self, image: int, view: int, name: str) -> int:
        return 2 * (image * len(self.views) + view) + (0 if name == _POOLED else 1)

    def pooled(self, view: int, images: Sequence[int] | np.ndarray, first: int = 0) -> np.ndarray:
        """(images, features) in float32, from the feature `first` on."""
        rows = np.empty((len(images), self._kept[_POOLED][0][0] - first), np.float32)
        for row, image in zip(rows, images, strict=True):
            row[:] = self._store[self._place(int(image), view, _POOLED)][first:]
        return rows

    def train_model_inputs(self, image: int, view: int) -> Inputs:
        cut, *pools = self._network.train_model_inputs
        (pooled,) = self.pooled(view, [image])
        return [
            self._store[self._place(image, view, cut)],
            *(pooled[self.columns[p]] for p in pools),
        ]

    def _view_name(self, image: int, view: int) -> str:
        """The image's contents, and all that decides this view of it."""
        name, recipe = self._images[image].digest.hex(), self._recipe
        if not view:
            return name
        distortions = recipe.photometric, recipe.color_shift, recipe.erasing
        return f"{name} {view} {sorted(self.views[view])} {recipe.seed} {distortions}"

    def _fill(self, wanted: list[tuple[int, int]]) -> None:
        network, cache = self._network, EmbeddingCache(self._recipe.embedding_cache_gb)
        model = (
            FORMAT_VERSION,
            network.fingerprint,
            image_spec(network.inference_model),
            self._recipe.precision,
        )
        context = repr((*model, self.columns))

        def key(image: int, view: int, name: str) -> str:
            own = self._images[image]
            # An array's digest is of its bytes alone, which other shapes and types may share.
            looks = f"{own.size} {own.thumbnail.hex()}" if own.example.fetch else ""
            return f"{context} {name} {self._view_name(image, view)} {looks}"

        missing = []
        for item in wanted:
            for name, (shape, dtype) in self._kept.items():
                if (array := cache.get(key(*item, name), shape, dtype)) is None:
                    missing.append(item)
                    break
                self._store.add(self._place(*item, name), array, "The frozen layers' output")
        if not self._replicas.agree_on(repr(missing)):  # workers must run the same batches
            missing = wanted
        note(f"Embedding {len(missing):,} views; {len(wanted) - len(missing):,} were in the cache.")
        for item, arrays in zip(missing, self._computed(missing), strict=True):
            for name, array in arrays.items():
                self._store.add(self._place(*item, name), array, "The frozen layers' output")
                cache.put(key(*item, name), array)

    def _computed(self, items: list[tuple[int, int]]) -> Iterator[dict[str, np.ndarray]]:
        if not items:
            return
        # An image's views follow each other, so it is decoded once.
        decoded = lru_cache(2 * self._replicas.input_threads)(
            lambda image: self._pixels.decoded(self._images[image])
        )

        def pixels(index: int) -> np.ndarray:
            image, view = items[index]
            rng = Random(self._view_name(image, view))
            return fixed_view(*decoded(image), self.views[view], self._recipe, rng)

        network, cuts = self._network, [name for name in self._kept if name != _POOLED]
        forward = network.frozen_part([*self.columns, *cuts])
        size = network.frozen_batch_size
        for batch in outputs_in_order(
            forward, pixels, len(items), size, self._replicas, "Embedding"
        ):
            batch[_POOLED] = np.hstack([batch[name] for name in self.columns])
            typed = {name: batch[name].astype(dtype) for name, (_, dtype) in self._kept.items()}
            yield from (
                dict(zip(typed, rows, strict=True)) for rows in zip(*typed.values(), strict=True)
            )
