"""The few custom layers that saved models refer to.

Their registered names and config keys are part of the saved format.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_convnets.errors import UserError
from keras_convnets.specs import Classes, ImageSpec

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
if ON_TENSORFLOW:
    import tensorflow as tf

Tensor = Any  # a symbolic or back-end tensor
Shape = tuple[int | None, ...]


register = keras.saving.register_keras_serializable(package="keras_convnets")
_skip_random = ContextVar("skip_random", default=False)


def require_tensorflow() -> None:
    if not ON_TENSORFLOW:
        raise UserError(
            "Only the builders and rewrites run on other Keras back ends. For training, "
            "prediction and export, set KERAS_BACKEND=tensorflow."
        )


@contextmanager
def blank_kernels(blank: bool = True) -> Iterator[None]:
    """Build layers without drawing random kernels, for weights about to be overwritten."""
    token = _skip_random.set(blank or _skip_random.get())
    try:
        yield
    finally:
        _skip_random.reset(token)


@register
class KernelInitializer(keras.initializers.VarianceScaling):
    """Variance scaling that `blank_kernels` can switch off."""

    def __init__(self, scale: float = 2.0, distribution: str = "uniform", **kwargs: Any) -> None:
        super().__init__(scale=scale, distribution=distribution, **kwargs)

    def __call__(self, shape: Shape, dtype: str | None = None) -> Tensor:
        if not _skip_random.get():
            return super().__call__(shape, dtype)
        if ON_TENSORFLOW:  # memory that is never touched costs nothing
            return tf.raw_ops.Empty(shape=shape, dtype=dtype or keras.config.floatx())
        return ops.zeros(shape, dtype)


@register
class Preprocessing(keras.layers.Layer):
    """Normalises RGB pixels in 0-255, and carries the model's `ImageSpec`."""

    def __init__(self, spec: ImageSpec | dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.spec = spec if isinstance(spec, ImageSpec) else ImageSpec.from_config(spec)

    def call(self, pixels: Tensor) -> Tensor:
        x = ops.cast(pixels, "float32")
        if self.spec.bgr:
            # A convolution, because every export format can quantise one.
            x = ops.conv(x, ops.array(np.eye(3, dtype="float32")[None, None, ::-1].copy()))
        x = ops.subtract(x, np.array(self.spec.mean, "float32"))
        return ops.cast(ops.multiply(x, 1 / np.array(self.spec.std, "float32")), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "spec": self.spec.to_config()}

    # `save_weights` writes no config, and weights are wrong without their normalisation.
    def save_own_variables(self, store: Any) -> None:
        store["spec"] = np.frombuffer(json.dumps(self.spec.to_config()).encode(), "uint8")

    def load_own_variables(self, store: Any) -> None:
        self.spec = self.spec_from_store(store)

    @staticmethod
    def spec_from_store(store: Any) -> ImageSpec:
        return ImageSpec.from_config(json.loads(np.asarray(store["spec"]).tobytes()))


class NamedOutput(keras.layers.Layer):
    """An output layer. It holds the class names, and computes in float32."""

    def __init__(
        self,
        *args: Any,
        class_names: Sequence[str],
        class_labels: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **{**kwargs, "dtype": "float32"})
        self.classes = Classes.named(class_names, class_labels)

    def get_config(self) -> dict[str, Any]:
        names = {"class_names": list(self.classes.names), "class_labels": list(self.classes.labels)}
        return {**super().get_config(), **names}


@register
class ClassScores(NamedOutput, keras.layers.Dense):
    """One score for each class."""


@register
class ClassScoreMap(NamedOutput, keras.layers.Conv2D):
    """One score for each class at each position."""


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
        if self.compute_dtype == "float16":  # squares overflow from 256 up
            x = ops.cast(x, "float32")
        channel = np.arange(x.shape[-1])
        band = self.alpha * (abs(channel[:, None] - channel) <= self.size // 2)
        kernel = ops.cast(band[None, None].astype("float32"), x.dtype)
        bias = ops.cast(
            np.full(len(channel), self.k, "float32"), x.dtype
        )  # a scalar would not fuse
        root = ops.rsqrt(ops.conv(ops.square(x), kernel) + bias)
        return ops.cast(x * (root * ops.sqrt(root)), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "k": self.k, "alpha": self.alpha, "size": self.size}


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


def _replica_count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync if ON_TENSORFLOW else 1


@register
class BatchNorm(keras.layers.BatchNormalization):
    """Batch norm that is one fused kernel on a single replica, and synchronised on several."""

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        if not ON_TENSORFLOW:
            return super().call(x, training=training)
        if not (training and self.trainable):
            return self._fused(x, self.moving_mean.value, self.moving_variance.value, False)[0]
        y, mean, variance = self._synchronised(x) if _replica_count() > 1 else self._alone(x)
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
        row = tf.one_hot(context.replica_id_in_sync_group, _replica_count())[:, None, None]
        counts, means, squares = tf.unstack(context.all_reduce("sum", row * own), 3, axis=1)
        total = tf.reduce_sum(counts, 0)
        mean = tf.reduce_sum(counts * means, 0) / total
        variance = tf.reduce_sum(squares + counts * tf.square(means - mean), 0) / total
        factor = self.gamma.value * tf.math.rsqrt(variance + self.epsilon)
        return tf.cast((values - mean) * factor + self.beta.value, x.dtype), mean, variance


def _values_per_channel(x: Tensor) -> Tensor:
    return tf.cast(tf.size(x, tf.int64) // x.shape[-1], tf.float32)


@register
class ReplicaDropout(keras.layers.Dropout):
    """Dropout that draws another mask on each replica; Keras' own draws the same."""

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        if not (training and self.rate > 0 and _replica_count() > 1):
            return super().call(x, training=training)
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        seed = tf.random.fold_in(self.seed_generator.next(), replica)
        return tf.nn.experimental.stateless_dropout(x, self.rate, seed)
