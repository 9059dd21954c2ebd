"""What the learning layers are fed: views of decoded images, or frozen layers' output for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf
from PIL import Image

from keras_convnets.core.array_store import ArrayStore
from keras_convnets.data.classes import Targets
from keras_convnets.data.images import augmentation
from keras_convnets.data.images.image_set import ImageSet
from keras_convnets.data.splits import Role, Split
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runtime.batching import FROZEN_BATCH, Inputs, outputs_in_order
from keras_convnets.training.network import Network


class Samples(Protocol):
    @property
    def targets(self) -> Targets: ...

    @property
    def classes(self) -> int: ...

    def get(self, index: int, rng: Random | None = None) -> Inputs:
        """A random view of the image or, without `rng`, the one that `evaluate` would take."""


class Parts(NamedTuple):
    """The samples of a run's three roles. Either of the last two may be empty."""

    train: Samples
    tuning: Samples  # every choice is made on these
    validation: Samples  # only watched, and reported


def sample_rng(seed: int, epoch: int, position: int) -> Random:
    """A sample's randomness depends on its place in the run, not on thread or replica."""
    return Random(seed << 80 | epoch << 40 | position)


def random_view(pixels: np.ndarray, recipe: Recipe, rng: Random, mirror: bool) -> np.ndarray:
    """One augmented view of the pixels that framing keeps."""
    height, width, size = pixels.shape[0], pixels.shape[1], recipe.input_size
    if recipe.crop == "inception":
        box = augmentation.inception_box(height, width, recipe.min_area, rng)
        interpolation = rng.choice(augmentation.INTERPOLATIONS)
        pixels = augmentation.resized_patch(pixels, box, size, interpolation)
    elif recipe.crop == "scale":
        box = augmentation.scale_box(height, width, size, recipe.scales, rng)
        pixels = augmentation.resized_patch(pixels, box, size)
    elif recipe.crop == "shift":
        pixels = augmentation.shifted(pixels, recipe.shift, rng)
    elif recipe.zoom and rng.random() < 0.5:
        pixels = augmentation.zoomed(Image.fromarray(pixels), (height, width), rng)
    if recipe.turn and rng.random() < 0.5:
        pixels = augmentation.turned(pixels)
    if recipe.flip and mirror:
        pixels = augmentation.mirrored(pixels)
    return recipe.distortions.apply(pixels, rng)


@dataclass(frozen=True)
class ImageSamples:
    images: ImageSet
    classes: int
    recipe: Recipe

    @property
    def targets(self) -> Targets:
        return self.images.targets

    def get(self, index: int, rng: Random | None = None, mirror: bool | None = None) -> np.ndarray:
        if rng is None:
            return self.images.pixels(index)
        mirror = rng.random() < 0.5 if mirror is None else mirror
        return random_view(self.images.pixels(index, for_patches=True), self.recipe, rng, mirror)


@dataclass(frozen=True, eq=False)
class FeatureSamples:
    """The frozen layers' output for a fixed number of views of each image."""

    targets: Targets
    classes: int
    views: int
    read: Callable[[int, int], Inputs]  # by the image's index and the view's

    def get(self, index: int, rng: Random | None = None) -> Inputs:
        return self.read(index, rng.randrange(self.views) if rng else 0)


def images_by_role(data: TrainingSet, split: Split) -> list[ImageSet]:
    """In the order of `Parts`."""
    train, tuning, held_out = (data.train.subset(split.rows(role)) for role in Role)
    return [train, tuning, data.validation if len(data.validation) else held_out]


def image_parts(data: TrainingSet, split: Split, recipe: Recipe) -> Parts:
    return Parts(*(ImageSamples(x, len(data.classes), recipe) for x in images_by_role(data, split)))


def stepped_parts(data: TrainingSet, split: Split, network: Network) -> Parts:
    """The samples that the learning layers take. Frozen layers are run here, once."""
    recipe, replicas = network.recipe, network.replicas
    if not network.train_model_inputs:
        return image_parts(data, split, recipe)
    (cut,), dtype = network.train_model_inputs, tf.as_dtype(recipe.precision).as_numpy_dtype
    store, forward = ArrayStore(recipe.feature_memory_gb, math.inf), network.frozen_forward([cut])

    def frozen(role: Role, images: ImageSet) -> FeatureSamples:
        samples = ImageSamples(images, len(data.classes), recipe)
        views = int(recipe.views) if role is Role.TRAIN else 1

        def view(number: int) -> np.ndarray:
            index, turn = divmod(number, views)
            rng = sample_rng(recipe.seed, turn, index) if role is Role.TRAIN else None
            # An image's views are mirrored in turn, so two of them cover both sides.
            return samples.get(index, rng, mirror=turn % 2 == 1)

        size = min(recipe.pass_size, FROZEN_BATCH * replicas.count)
        batches = outputs_in_order(
            forward, view, len(images) * views, size, replicas, "Frozen layers"
        )
        for number, maps in enumerate(
            maps for batch in batches for maps in batch[cut].astype(dtype)
        ):
            store.add((role, *divmod(number, views)), maps)
        return FeatureSamples(images.targets, samples.classes, views, lambda *at: store[role, *at])

    return Parts(*map(frozen, Role, images_by_role(data, split), strict=True))
