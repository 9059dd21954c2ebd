"""Pools that Keras lacks."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_convnets.models.layers.backend import Shape, Tensor, register

_EPSILON = 1e-6  # keeps a square root's gradient finite at zero
_NEWTON_SCHULZ_STEPS = 5


@register
class CeilMaxPool(keras.layers.Layer):
    """Caffe's 3x3/2 max pool, which rounds its output size up. For inputs of zero or more."""

    def call(self, x: Tensor) -> Tensor:
        if all(side is not None and side % 2 == 0 for side in x.shape[1:3]):
            return ops.max_pool(x, 3, 2, "same")  # the same windows, without a padded copy
        return ops.max_pool(ops.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)]), 3, 2, "valid")

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, height, width, channels = input_shape
        return batch, height and height // 2, width and width // 2, channels


@register
class GridAveragePool(keras.layers.Layer):
    """Averages a map of any size, known or not, into PyTorch's adaptive grid of cells."""

    def __init__(self, side: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.side = side

    def _cells(self, length: Tensor) -> Tensor:
        cell, position = ops.arange(self.side)[:, None], ops.arange(length)[None]
        starts_before = cell * length < (position + 1) * self.side
        ends_after = (cell + 1) * length > position * self.side
        inside = ops.cast(ops.logical_and(starts_before, ends_after), "float32")
        return ops.cast(inside / ops.sum(inside, axis=1, keepdims=True), self.compute_dtype)

    def call(self, x: Tensor) -> Tensor:
        _, height, width, _ = ops.shape(x)
        x = ops.matmul(ops.transpose(x, (0, 3, 1, 2)), ops.transpose(self._cells(width)))
        x = ops.matmul(ops.transpose(x, (0, 1, 3, 2)), ops.transpose(self._cells(height)))
        return ops.transpose(x, (0, 3, 2, 1))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], self.side, self.side, input_shape[3]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "side": self.side}


class StagePool(keras.layers.Layer):
    """Summarises maps of activations from zero up, of any size, as a float32 vector."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})


@register
class MeanMaxPool(StagePool):
    """From (batch, height, width, channels) to (batch, 2 * channels).

    The square roots of the channels' means, then of their maxima, each half at unit length.
    The mean describes the whole image, and the maximum notices a detail anywhere in it.
    """

    def call(self, x: Tensor) -> Tensor:
        halves = [ops.mean(x, (1, 2)) + _EPSILON, ops.max(x, (1, 2)) + _EPSILON]
        return ops.concatenate([ops.sqrt(h / ops.sum(h, 1, keepdims=True)) for h in halves], 1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        channels = input_shape[-1]
        return input_shape[0], channels and 2 * channels


@register
class CovariancePool(StagePool):
    """From (batch, height, width, channels) to (batch, rank * (rank + 1) / 2).

    Which features occur together: the upper triangle of the square root of their covariance,
    after a fixed projection to `rank` channels. Li et al., arXiv 1712.01034.
    """

    def __init__(self, rank: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rank = rank

    def build(self, input_shape: Shape) -> None:
        shape = input_shape[-1], self.rank
        self.projection = self.add_weight(shape, "identity", trainable=False, name="projection")

    def call(self, x: Tensor) -> Tensor:
        x = ops.conv(ops.sqrt(x + _EPSILON), self.projection[None, None])
        _, height, width, _ = ops.shape(x)
        x = ops.reshape(x - ops.mean(x, (1, 2), keepdims=True), (-1, height * width, self.rank))
        trace = ops.sum(x * x, (1, 2), keepdims=True) + _EPSILON
        root = self._square_root(ops.matmul(ops.transpose(x, (0, 2, 1)), x) / trace)
        upper = np.flatnonzero(np.tri(self.rank).T).astype("int32")
        return ops.take(ops.reshape(root, (-1, self.rank**2)), upper, axis=1)

    def _square_root(self, matrices: Tensor) -> Tensor:
        """Newton-Schulz iteration, which needs only products and so runs in every export."""
        identity = np.eye(self.rank, dtype="float32")[None]
        inverse = ops.subtract(1.5 * identity, 0.5 * matrices)
        root = ops.matmul(matrices, inverse)
        for _ in range(_NEWTON_SCHULZ_STEPS - 1):
            step = ops.subtract(1.5 * identity, 0.5 * ops.matmul(inverse, root))
            root, inverse = ops.matmul(root, step), ops.matmul(step, inverse)
        return root

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], self.rank * (self.rank + 1) // 2

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rank": self.rank}
