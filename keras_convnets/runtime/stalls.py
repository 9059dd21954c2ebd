"""Keeping convolutions away from oneDNN's reference kernel, which is hundreds of times slower.

Without AVX-512, TensorFlow 2.22's build of oneDNN has no other kernel for two cases: a batch of
one image with weights that are no constants, and the gradient of a kernel larger than its map.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_convnets.runtime import hardware, onednn


def _can_stall() -> bool:
    return hardware.vector_bits() == 256 and onednn.runs_our_graphs()


def with_min_batch(run: Callable[[Any], Any], inputs: Any) -> Any:
    """Return `run(inputs)`. Where a batch of one would stall, its image is run twice.

    Args:
        run: Takes and returns a structure of tensors with a row for each image.
    """
    first = tf.nest.flatten(inputs)[0]
    if first.shape[0] not in (1, None) or not _can_stall():
        return run(inputs)
    rows = first.shape[0] or tf.shape(first)[0]
    extra = first.shape[0] or tf.maximum(2 - rows, 0)
    outputs = run(tf.nest.map_structure(lambda x: tf.concat([x, x[:extra]], 0), inputs))
    return tf.nest.map_structure(lambda y: y[:rows], outputs)


def convolve(
    maps: tf.Tensor,
    kernel: tf.Tensor,
    strides: tuple[int, int] = (1, 1),
    padding: str = "valid",
    finish: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
) -> tf.Tensor:
    """`tf.nn.conv2d`, which never stalls and so needs no second copy of a single image.

    A constant kernel is not enough: TensorFlow reuses what it first built for a shape, even if
    that was for the user's own `model(image)`. A 3-D convolution of depth 1 is spared both.
    `finish` adds a bias and an activation, which fuse only if they follow it directly.
    """
    if not _can_stall():
        return finish(tf.nn.conv2d(maps, kernel, strides, padding.upper()))
    volumes = tf.nn.conv3d(maps[:, None], kernel[None], (1, 1, *strides, 1), padding.upper())
    return tf.squeeze(finish(volumes), 1)


def gradient_would_stall(maps: tf.Tensor, layer: keras.layers.Conv2D) -> bool:
    sides = zip(maps.shape[1:3], layer.kernel_size, strict=True)
    is_small = any(side is not None and side < kernel for side, kernel in sides)
    return is_small and layer.compute_dtype == "float32" and _can_stall()


def convolve_padded(maps: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """`tf.nn.conv2d(maps, kernel, 1, "SAME")`, on maps that already hold their padding."""
    margins = [((side - 1) // 2, side // 2) for side in kernel.shape[:2]]
    return tf.nn.conv2d(tf.pad(maps, [(0, 0), *margins, (0, 0)]), kernel, 1, "VALID")
