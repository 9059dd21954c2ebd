"""What the network is fed: views of decoded images, or frozen layers' output for them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol

import keras
import numpy as np

from keras_convnets.console import progress
from keras_convnets.data import augmentation
from keras_convnets.data.decoding import Decoded, ImageLike, decode
from keras_convnets.data.geometry import center_view, decode_for
from keras_convnets.data.parallel import parallel_map
from keras_convnets.data.store import ArrayStore
from keras_convnets.errors import UserError
from keras_convnets.files import cache_folder
from keras_convnets.specs import ImageSpec
from keras_convnets.training.recipe import Recipe
from keras_convnets.training.replicas import Replicas

# Patches are cut from a copy at most this many times the network's input size.
_MAX_DETAIL = 2
_TRUNK_BATCH = 16


class Samples(Protocol):
    labels: np.ndarray

    def get(self, index: int, rng: Random) -> np.ndarray: ...


def sample_rng(seed: int, epoch: int, position: int) -> Random:
    """A sample's randomness depends on its place in the run, not on thread or replica."""
    return Random(seed << 80 | epoch << 40 | position)


def base_pixels(
    source: ImageLike, spec: ImageSpec, recipe: Recipe | None
) -> tuple[Decoded, np.ndarray]:
    """The pixels worth keeping: enough for the recipe's random crops, or else the centre view."""
    if recipe is None or recipe.crop in ("center", "shift"):
        decoded = decode_for(source, spec)
        return decoded, center_view(decoded.image, spec)
    side = recipe.scales[1]
    if recipe.crop == "inception":
        side = round(recipe.image_size * min(_MAX_DETAIL, 1 / math.sqrt(recipe.min_area)))
    decoded = decode(source, side, spec.white_level)
    return decoded, augmentation.reduced(np.asarray(decoded.image), side)


def augmented(pixels: np.ndarray, recipe: Recipe, rng: Random, mirror: bool) -> np.ndarray:
    height, width, size = pixels.shape[0], pixels.shape[1], recipe.image_size
    if recipe.crop == "inception":
        box = augmentation.inception_box(height, width, recipe.min_area, rng)
        pixels = augmentation.resized_patch(
            pixels, box, size, rng.choice(augmentation.INTERPOLATIONS)
        )
    elif recipe.crop == "scale":
        box = augmentation.scale_box(height, width, size, recipe.scales, rng)
        pixels = augmentation.resized_patch(pixels, box, size)
    elif recipe.crop == "shift":
        pixels = augmentation.shifted(pixels, recipe.shift, rng)
    if recipe.flip and mirror:
        pixels = augmentation.mirrored(pixels)
    if recipe.photometric:
        pixels = augmentation.photometric(pixels, recipe.photometric, rng)
    if recipe.color_shift:
        pixels = augmentation.colour_shifted(pixels, rng)
    if rng.random() < recipe.erasing:
        pixels = augmentation.erased(pixels, rng)
    return pixels


@dataclass
class ImageSamples:
    """Augmented by `recipe`, or without one the centre view that `evaluate` takes."""

    labels: np.ndarray
    pixels: Callable[[int], np.ndarray]
    recipe: Recipe | None = None

    def get(self, index: int, rng: Random, mirror: bool | None = None) -> np.ndarray:
        if self.recipe is None:
            return self.pixels(index)
        mirror = rng.random() < 0.5 if mirror is None else mirror
        return augmented(self.pixels(index), self.recipe, rng, mirror)


def outputs_in_order(
    forward: Callable[[Sequence[np.ndarray]], np.ndarray],
    get: Callable[[int], np.ndarray],
    count: int,
    batch_size: int,
    replicas: Replicas,
    title: str,
) -> Iterator[np.ndarray]:
    """Run items 0 to `count` through the network. The last batch is padded, then cut back."""

    def load(start: int) -> list[np.ndarray]:
        indices = [min(index, count - 1) for index in range(start, start + batch_size)]
        return [np.stack([get(index) for index in part]) for part in replicas.local_parts(indices)]

    starts = range(0, count, batch_size)
    with progress(title, count) as advance:
        for start, parts in zip(starts, parallel_map(load, starts), strict=True):
            outputs = forward(parts)[: count - start]
            advance(len(outputs))
            yield outputs


@dataclass
class FeatureSamples:
    """The frozen layers' output for a fixed number of views of each image."""

    labels: np.ndarray
    views: int
    store: ArrayStore
    first_key: int

    def get(self, index: int, rng: Random) -> np.ndarray:
        features = self.store.get(self.first_key + index * self.views + rng.randrange(self.views))
        assert features is not None
        return features


def frozen_features(
    trunk: keras.Model, splits: Sequence[ImageSamples], recipe: Recipe, replicas: Replicas
) -> list[FeatureSamples]:
    store, forward = ArrayStore(recipe.feature_memory_gb, math.inf), replicas.gathering(trunk)
    batch_size = min(recipe.pass_size, _TRUNK_BATCH * replicas.count)
    results, key = [], 0
    for images in splits:
        views = recipe.views if images.recipe else 1
        results.append(FeatureSamples(images.labels, views, store, key))

        def view(number: int, images: ImageSamples = images, views: int = views) -> np.ndarray:
            # An image's views are mirrored in turn, so two of them cover both sides.
            index, turn = divmod(number, views)
            return images.get(index, sample_rng(recipe.seed, turn, index), mirror=bool(turn % 2))

        count = len(images.labels) * views
        for batch in outputs_in_order(forward, view, count, batch_size, replicas, "Frozen layers"):
            for features in batch.astype(trunk.outputs[0].dtype):
                if not store.put(key, features):
                    raise UserError(
                        f"The frozen layers' output does not fit in half the free space of "
                        f"{cache_folder()}. Set KERAS_CONVNETS_CACHE, lower views, or freeze more."
                    )
                key += 1
    return results
