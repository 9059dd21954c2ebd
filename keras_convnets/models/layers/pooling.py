"""Pools that Keras lacks."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_convnets.models.layers.backend import Convolve, Shape, Tensor, register

_EPSILON = 1e-6  # keeps a square root's gradient finite at zero
_ROOT_EPSILON = _EPSILON**0.5  # unlike `_EPSILON`, a normal number in float16
_NEWTON_SCHULZ_STEPS = 5
_GAIN = 64.0  # lifts a covariance's entries, and their products, out of float16's subnormals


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
        for _axis in ("width", "height"):
            # As a plain product: one on a batch would ask for its size, which phones' GPUs cannot.
            _, kept, pooled, channels = ops.shape(x)
            rows = ops.reshape(ops.transpose(x, (0, 1, 3, 2)), (-1, pooled))
            cells = ops.matmul(rows, ops.transpose(self._cells(pooled)))
            x = ops.transpose(ops.reshape(cells, (-1, kept, channels, self.side)), (0, 3, 1, 2))
        return x

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], self.side, self.side, input_shape[3]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "side": self.side}


class StagePool(keras.layers.Layer):
    """Summarises maps of activations from zero up, of any size, as a float32 vector.

    A phone's GPU runs the same operations in float16, so each result along the way must stay
    below 65,504, and must not matter if it is below 6e-5.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})


@register
class MeanMaxPool(StagePool):
    """From (batch, height, width, channels) to (batch, 2 * channels).

    The square roots of the channels' means, then of their maxima, each half at unit length.
    The mean describes the whole image, and the maximum notices a detail anywhere in it.
    """

    def call(self, x: Tensor) -> Tensor:
        def root(values: Tensor) -> Tensor:
            return ops.maximum(ops.sqrt(values + _EPSILON), _ROOT_EPSILON)

        # sqrt(h / sum(h)), without the sum, which overflows, or the share, which underflows.
        halves = [ops.mean(x, (1, 2)), ops.max(x, (1, 2))]
        scaled = [root(h) / root(ops.mean(h, 1, keepdims=True)) for h in halves]
        return ops.concatenate(scaled, 1) * x.shape[-1] ** -0.5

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

    def call(self, x: Tensor, convolve: Convolve = ops.conv) -> Tensor:
        x = convolve(ops.sqrt(x + _EPSILON), self.projection[None, None])
        x = x - ops.mean(x, (1, 2), keepdims=True)
        # x / sqrt(trace + epsilon), by way of the largest value, since the trace would overflow.
        peak = ops.max(ops.abs(x), (1, 2, 3), keepdims=True)
        peak = ops.stop_gradient(ops.maximum(peak, _ROOT_EPSILON))
        x = x / peak
        trace = ops.sum(x * x, (1, 2, 3), keepdims=True) + ops.square(_ROOT_EPSILON / peak)
        _, height, width, _ = ops.shape(x)
        x = ops.reshape(x, (-1, height * width, self.rank))
        factor = _GAIN * ops.rsqrt(ops.reshape(trace, (-1, 1, 1)))
        # Scaled after the transpose, or TFLite would make that a flag of the product, `adj_x`,
        # which its GPU delegate ignores.
        covariance = ops.matmul(ops.transpose(x, (0, 2, 1)) * factor, x * factor)
        root = self._square_root(covariance / _GAIN)
        upper = np.flatnonzero(np.tri(self.rank).T).astype("int32")
        return ops.take(ops.reshape(root, (-1, self.rank**2)), upper, axis=1) / _GAIN

    def _square_root(self, matrices: Tensor) -> Tensor:
        """Newton-Schulz iteration, which needs only products and so runs in every export.

        The matrices, the root and its inverse are all `_GAIN` times their true values.
        """
        identity = np.eye(self.rank, dtype="float32")[None]
        step = ops.subtract(1.5 * identity, 0.5 / _GAIN * matrices)
        root, inverse = ops.matmul(matrices, step), _GAIN * step
        for _ in range(_NEWTON_SCHULZ_STEPS - 1):
            step = ops.subtract(1.5 * identity, 0.5 / _GAIN**2 * ops.matmul(inverse, root))
            root, inverse = ops.matmul(root, step), ops.matmul(step, inverse)
        return root

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], self.rank * (self.rank + 1) // 2

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rank": self.rank}
