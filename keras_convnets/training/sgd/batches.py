"""An epoch's batches, as a function of the seed and the epoch alone."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from keras_convnets.core.errors import UserError
from keras_convnets.core.parallel import parallel_map
from keras_convnets.data.classes import indicators, rarest_classes
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runtime.batching import stacked
from keras_convnets.runtime.replicas import Replicas
from keras_convnets.training.sgd.objective import Batch
from keras_convnets.training.sgd.samples import Samples, sample_rng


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


def epoch_order(targets: np.ndarray, recipe: Recipe, epoch: int) -> np.ndarray:
    """Every image once, then the first ones again to fill the last batch.

    With `balance_classes`, each class fills an equal share, cycling through its images.
    """
    rng = np.random.default_rng((recipe.seed, epoch))
    length = steps_per_epoch(len(targets), recipe) * recipe.batch_size
    order = rng.permutation(len(targets))
    if recipe.balance_classes:
        labels = targets if targets.ndim == 1 else rarest_classes(targets)
        by_class = order[np.argsort(labels[order], kind="stable")]
        groups = np.split(by_class, np.unique(labels[by_class], return_index=True)[1][1:])
        each = math.ceil(length / len(groups))
        order = rng.permutation(np.concatenate([np.resize(group, each) for group in groups]))
    return np.resize(order, length)


def epoch_batches(
    samples: Samples, recipe: Recipe, replicas: Replicas, epoch: int, first_step: int = 0
) -> Iterator[list[list[Batch]]]:
    """For each step, for each accumulation step, this process's replicas' batches."""
    order = epoch_order(samples.targets, recipe, epoch)
    size = recipe.pass_size

    def replica_batch(positions: Sequence[int]) -> Batch:
        rngs = [sample_rng(recipe.seed, epoch, position) for position in positions]
        indices = order[positions]
        inputs = [samples.get(i, rng) for i, rng in zip(indices.tolist(), rngs, strict=True)]
        targets = indicators(samples.targets[indices], samples.classes).astype(np.float32)
        weights = [
            rng.betavariate(recipe.mixup, recipe.mixup) if recipe.mixup else 1 for rng in rngs
        ]
        return Batch(stacked(inputs), targets, indices, np.array(weights, np.float32))

    def step_batches(step: int) -> list[list[Batch]]:
        starts = range(step * recipe.batch_size, (step + 1) * recipe.batch_size, size)
        return [list(map(replica_batch, replicas.local_parts(range(s, s + size)))) for s in starts]

    steps = range(first_step, len(order) // recipe.batch_size)
    return parallel_map(step_batches, steps, threads=replicas.input_threads)
