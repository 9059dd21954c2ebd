"""Keeping convolutions away from oneDNN's reference kernel, which is hundreds of times slower.

Without AVX-512, TensorFlow 2.22's build of oneDNN has no other kernel for two cases: a batch of
one image with weights that are no constants, and the gradient of a kernel larger than its map.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_convnets.runtime import hardware


def _can_stall() -> bool:
    return hardware.vector_bits() == 256 and hardware.uses_onednn()


def _may_be_alone(batch: Any) -> bool:
    return batch.shape[0] in (1, None) and _can_stall()


def accompanied(batch: Any) -> Any:
    """The batch, with its image twice if it has only one and that would stall."""
    if not _may_be_alone(batch):
        return batch
    extra = batch.shape[0] or tf.maximum(2 - tf.shape(batch)[0], 0)
    return tf.concat([batch, batch[:extra]], 0)


def never_alone(run: Callable[[Any], Any], inputs: Any) -> Any:
    """`run(inputs)`, where both are structures of tensors with a row for each image."""
    first = tf.nest.flatten(inputs)[0]
    if not _may_be_alone(first):
        return run(inputs)
    outputs = run(tf.nest.map_structure(accompanied, inputs))
    return tf.nest.map_structure(lambda y: y[: tf.shape(first)[0]], outputs)


def gradient_would_stall(maps: tf.Tensor, layer: keras.layers.Conv2D) -> bool:
    sides = zip(maps.shape[1:3], layer.kernel_size, strict=True)
    is_small = any(side is not None and side < kernel for side, kernel in sides)
    return is_small and layer.compute_dtype == "float32" and _can_stall()


def convolve_padded(maps: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """`tf.nn.conv2d(maps, kernel, 1, "SAME")`, on maps that already hold their padding."""
    margins = [((side - 1) // 2, side // 2) for side in kernel.shape[:2]]
    return tf.nn.conv2d(tf.pad(maps, [(0, 0), *margins, (0, 0)]), kernel, 1, "VALID")
