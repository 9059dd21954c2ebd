"""What the learning layers are fed: views of decoded images, or frozen layers' output for them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_convnets.core.console import progress
from keras_convnets.core.parallel import parallel_map
from keras_convnets.data.classes import Targets
from keras_convnets.data.images.image_set import ImageSet
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runtime.replicas import Replicas
from keras_convnets.training.framing import random_view

Inputs = Any  # one image's array, or a list of them for a network with several inputs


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


def stacked(inputs: Sequence[Inputs]) -> Inputs:
    if isinstance(inputs[0], list):
        return [np.stack(column) for column in zip(*inputs, strict=True)]
    return np.stack(inputs)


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


def outputs_in_order(
    forward: Callable[[Sequence[Inputs]], dict[str, np.ndarray]],
    get: Callable[[int], Inputs],
    count: int,
    batch_size: int,
    replicas: Replicas,
    title: str,
) -> Iterator[dict[str, np.ndarray]]:
    """Run items 0 to `count` through the network. The last batch is padded, then cut back."""

    def load(start: int) -> list[Inputs]:
        indices = [min(index, count - 1) for index in range(start, start + batch_size)]
        return [stacked([get(index) for index in part]) for part in replicas.local_parts(indices)]

    starts = range(0, count, batch_size)
    with progress(title, count) as advance:
        batches = parallel_map(load, starts, threads=replicas.input_threads)
        for start, parts in zip(starts, batches, strict=True):
            yield {name: values[: count - start] for name, values in forward(parts).items()}
            advance(min(batch_size, count - start))
