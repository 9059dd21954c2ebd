"""Local response norm, batch norm, and fixed standardisation."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_convnets.models.layers.backend import (
    ON_TENSORFLOW,
    Shape,
    Tensor,
    register,
    replica_count,
    tf,
)


@register
class LocalResponseNorm(keras.layers.Layer):
    """x / (k + alpha * the sum of squares over `size` neighbouring channels) ** 0.75.

    `alpha` is not divided by `size`. The sum is a banded 1x1 convolution, which unlike
    TensorFlow's own operation has bfloat16 kernels and is quick in every export format.
    """

    def __init__(self, k: float, alpha: float, size: int = 5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.k, self.alpha, self.size = k, alpha, size

    def call(self, x: Tensor) -> Tensor:
        return self._normalised(x, reach=0)

    def in_blocks(self, x: Tensor, block: int) -> Tensor:
        """The same with fewer multiplications: each block of channels reads its two neighbours."""
        blocks = tf.reshape(x, (1, -1, x.shape[-1] // block, block))
        y = tf.reshape(self._normalised(blocks, reach=1), tf.shape(x))
        return tf.ensure_shape(y, x.shape)

    def _normalised(self, x: Tensor, reach: int) -> Tensor:
        """The channels run on through `reach` columns on either side."""
        width = x.shape[-1]
        distance = np.arange(-reach * width, (reach + 1) * width)[:, None] - np.arange(width)
        band = (abs(distance) <= self.size // 2).reshape(1, -1, width, width)
        kernel = ops.cast(band.astype("float32"), x.dtype)
        # A vector, because a scalar would not fuse into the convolution.
        bias = ops.cast(np.full(width, self.k, "float32"), x.dtype)
        # Scaled first: real activations pass 256, whose square overflows a phone GPU's float16.
        squares = ops.square(x * math.sqrt(self.alpha))
        root = ops.rsqrt(ops.conv(squares, kernel, padding="same" if reach else "valid") + bias)
        return x * (root * ops.sqrt(root))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "k": self.k, "alpha": self.alpha, "size": self.size}


@register
class BatchNorm(keras.layers.BatchNormalization):
    """Batch norm that is one fused kernel on a single replica, and synchronised on several."""

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        if not ON_TENSORFLOW:
            return super().call(x, training=training)
        if not (training and self.trainable):
            return self._fused(x, self.moving_mean.value, self.moving_variance.value, False)[0]
        y, mean, variance = self._synchronised(x) if replica_count() > 1 else self._alone(x)
        for moving, batch in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(moving.value * self.momentum + batch * (1 - self.momentum))
        return y

    def _fused(self, x: Tensor, mean: Tensor, variance: Tensor, training: bool) -> Tensor:
        return tf.raw_ops.FusedBatchNormV3(
            x=x,
            scale=self.gamma.value,
            offset=self.beta.value,
            mean=mean,
            variance=variance,
            epsilon=self.epsilon,
            is_training=training,
        )

    def _alone(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y, mean, unbiased, *_ = self._fused(x, [], [], True)
        return y, mean, unbiased * (1 - 1 / _values_per_channel(x))  # Keras tracks the biased one

    def _synchronised(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One exchange where Keras makes three, and no cancellation between large sums."""
        values, count = tf.cast(x, tf.float32), _values_per_channel(x)
        own_mean = tf.math.divide_no_nan(tf.reduce_sum(values, (0, 1, 2)), count)
        own_squares = tf.reduce_sum(tf.square(values - tf.stop_gradient(own_mean)), (0, 1, 2))
        own = tf.stack([tf.fill([x.shape[-1]], count), own_mean, own_squares])
        context = tf.distribute.get_replica_context()
        row = tf.one_hot(context.replica_id_in_sync_group, replica_count())[:, None, None]
        counts, means, squares = tf.unstack(context.all_reduce("sum", row * own), 3, axis=1)
        total = tf.reduce_sum(counts, 0)
        mean = tf.reduce_sum(counts * means, 0) / total
        variance = tf.reduce_sum(squares + counts * tf.square(means - mean), 0) / total
        factor = self.gamma.value * tf.math.rsqrt(variance + self.epsilon)
        return tf.cast((values - mean) * factor + self.beta.value, x.dtype), mean, variance


def _values_per_channel(x: Tensor) -> Tensor:
    return tf.cast(tf.size(x, tf.int64) // x.shape[-1], tf.float32)


@register
class Standardize(keras.layers.Layer):
    """Joins a list of vectors, and gives (x - mean) * factor. Training changes neither."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})

    def build(self, input_shapes: list[Shape]) -> None:
        shape = self.compute_output_shape(input_shapes)[1:]
        self.mean = self.add_weight(shape, "zeros", trainable=False, name="mean")
        self.factor = self.add_weight(shape, "ones", trainable=False, name="factor")

    def call(self, vectors: list[Tensor]) -> Tensor:
        return (ops.concatenate(vectors, 1) - self.mean) * self.factor

    def compute_output_shape(self, input_shapes: list[Shape]) -> Shape:
        return input_shapes[0][0], sum(shape[1] or 0 for shape in input_shapes)
