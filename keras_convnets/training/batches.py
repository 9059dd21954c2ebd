"""An epoch's batches, as a function of the seed and the epoch alone."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_convnets.data.parallel import parallel_map
from keras_convnets.errors import UserError
from keras_convnets.training.recipe import Recipe
from keras_convnets.training.replicas import Replicas
from keras_convnets.training.samples import Samples, sample_rng


class Part(NamedTuple):
    """One replica's share of one accumulation step."""

    inputs: np.ndarray
    labels: np.ndarray
    own_share: np.ndarray  # mixup: how much of each sample is itself, and not its neighbour


def require_even_batches(recipe: Recipe, replicas: int) -> None:
    parts = replicas * recipe.accumulate
    if recipe.batch_size % parts:
        raise UserError(
            f"batch_size = {recipe.batch_size} does not divide among {replicas} replicas x "
            f"accumulate = {recipe.accumulate}. Use {math.ceil(recipe.batch_size / parts) * parts}."
        )
    if recipe.mixup and recipe.batch_size < 2 * parts:
        raise UserError(f"mixup needs two images per replica: a batch_size of {2 * parts} or more.")


def steps_per_epoch(images: int, recipe: Recipe) -> int:
    return math.ceil(images / recipe.batch_size)


def epoch_order(labels: np.ndarray, recipe: Recipe, epoch: int) -> np.ndarray:
    """Every image once, then the first ones again to fill the last batch.

    With `balance_classes`, each class fills an equal share, cycling through its images.
    """
    rng = np.random.default_rng((recipe.seed, epoch))
    length = steps_per_epoch(len(labels), recipe) * recipe.batch_size
    order = rng.permutation(len(labels))
    if recipe.balance_classes:
        by_class = order[np.argsort(labels[order], kind="stable")]
        groups = np.split(by_class, np.unique(labels[by_class], return_index=True)[1][1:])
        each = math.ceil(length / len(groups))
        order = rng.permutation(np.concatenate([np.resize(group, each) for group in groups]))
    return np.resize(order, length)


def epoch_batches(
    samples: Samples, recipe: Recipe, replicas: Replicas, epoch: int, first_step: int = 0
) -> Iterator[list[list[Part]]]:
    """For each step, for each accumulation step, this process's replicas' parts."""
    order = epoch_order(samples.labels, recipe, epoch)
    size = recipe.pass_size

    def part(positions: Sequence[int]) -> Part:
        rngs = [sample_rng(recipe.seed, epoch, position) for position in positions]
        indices = order[positions]
        inputs = [samples.get(i, rng) for i, rng in zip(indices.tolist(), rngs, strict=True)]
        shares = [
            rng.betavariate(recipe.mixup, recipe.mixup) if recipe.mixup else 1 for rng in rngs
        ]
        return Part(np.stack(inputs), samples.labels[indices], np.array(shares, np.float32))

    def batch(step: int) -> list[list[Part]]:
        starts = range(step * recipe.batch_size, (step + 1) * recipe.batch_size, size)
        return [list(map(part, replicas.local_parts(range(s, s + size)))) for s in starts]

    return parallel_map(batch, range(first_step, len(order) // recipe.batch_size))
