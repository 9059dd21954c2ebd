"""Kernel initialisation that can be skipped when weights are about to be loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
from keras import ops

from keras_convnets.models.layers.backend import ON_TENSORFLOW, Shape, Tensor, register, tf

_skip_random = ContextVar("skip_random", default=False)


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

    def __init__(self, scale: float = 2.0) -> None:
        super().__init__(scale=scale, distribution="uniform")

    def get_config(self) -> dict[str, Any]:
        """Only our own argument, since the parent's keys differ between versions of Keras."""
        return {"scale": self.scale}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> KernelInitializer:
        return cls(config["scale"])

    def __call__(self, shape: Shape, dtype: str | None = None) -> Tensor:
        if not _skip_random.get():
            return super().__call__(shape, dtype)
        if ON_TENSORFLOW:  # memory that is never touched costs nothing
            return tf.raw_ops.Empty(shape=shape, dtype=dtype or keras.config.floatx())
        return ops.zeros(shape, dtype)
