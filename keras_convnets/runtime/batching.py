"""Running a network over many inputs, with each replica taking its share of a batch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_convnets.core.console import progress
from keras_convnets.core.parallel import parallel_map
from keras_convnets.models.rewrites import in_float32
from keras_convnets.runtime.replicas import Replicas
from keras_convnets.runtime.runner import Runner

Inputs = Any  # one image's array, or a list of them for a network with several inputs
# From the local replicas' batches to named outputs for the whole batch.
Forward = Callable[[Sequence[Inputs]], dict[str, np.ndarray]]

FROZEN_BATCH = 16  # for each replica


def stacked(inputs: Sequence[Inputs]) -> Inputs:
    if isinstance(inputs[0], list):
        return [np.stack(column) for column in zip(*inputs, strict=True)]
    return np.stack(inputs)


def frozen_forward(
    model: keras.Model, layers: Sequence[str], precision: str, replicas: Replicas
) -> Forward:
    """For these layers' output, while the model's weights stay as they are."""
    with replicas.strategy.scope():
        part = keras.Model(model.inputs[0], [model.get_layer(name).output for name in layers])
        if precision == "float32" and replicas.count == 1:  # this needs no copy
            runner = Runner(in_float32(part), layers, frozen=True)
        else:
            runner = Runner(part, layers, precision)
    return replicas.gathering(runner.in_float32)


def outputs_in_order(
    forward: Forward,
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
