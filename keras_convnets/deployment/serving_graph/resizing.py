"""Pillow's bilinear resize in TensorFlow operations, to the same grey level.

TensorFlow's own resize places its filter in float32, so some pixels round the other way. One
grey level in a fifth of the pixels is enough to move a real network's probabilities by a hundredth.
"""

import tensorflow as tf

_WEIGHT_UNIT = 2**22  # Pillow's weights are whole multiples of one over this


def cut(image: tf.Tensor, size: tuple[tf.Tensor | int, ...], window: tf.Tensor) -> tf.Tensor:
    """A (top, left, height, width) window of the image as if resized to `size`, in float32.

    One pass runs along the rows and one down the columns. Each rounds, so their order matters.
    """
    new = tf.stack(size)
    fewer_rows, fewer_columns = tf.unstack(tf.shape(image)[:2] - new, 2)
    columns_first = fewer_rows > tf.maximum(0, 2 * fewer_columns)  # as Pillow chooses

    def turned(pixels: tf.Tensor) -> tf.Tensor:
        return tf.cond(columns_first, lambda: tf.transpose(pixels, (1, 0, 2)), lambda: pixels)

    by_axis = tf.stack([new, window[:2], window[:2] + window[2:]], 1)
    by_axis, image = tf.where(columns_first, tf.reverse(by_axis, [0]), by_axis), turned(image)
    for axis in (1, 0):
        side, start, end = tf.unstack(by_axis[axis], 3)
        image = _resized_along(image, axis, side, tf.range(start, end))
    return turned(image)


def _taps(old: tf.Tensor, new: tf.Tensor, places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Two (taps, places) arrays: which old pixels make each new one, and their weights."""
    scale = tf.cast(old, tf.float64) / tf.cast(new, tf.float64)
    reach = tf.maximum(scale, 1)
    centres = (tf.cast(places, tf.float64) + 0.5) * scale
    first = tf.maximum(tf.floor(centres - reach + 0.5), 0)
    sources = first + tf.range(2 * tf.math.ceil(reach) + 1)[:, None]
    weights = tf.maximum(1 - abs(sources - centres + 0.5) / reach, 0)
    sources = tf.cast(sources, tf.int32)
    weights *= tf.cast(sources < old, tf.float64)
    weights = tf.floor(weights / tf.reduce_sum(weights, 0) * _WEIGHT_UNIT + 0.5) / _WEIGHT_UNIT
    return tf.minimum(sources, old - 1), weights


def _resized_along(image: tf.Tensor, axis: int, new: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    sources, weights = _taps(tf.shape(image)[axis], new, places)

    def term(tap: tf.Tensor | int) -> tf.Tensor:
        pixels = tf.cast(tf.gather(image, sources[tap], axis=axis), tf.float64)
        return pixels * tf.reshape(weights[tap], (-1, 1) if axis else (-1, 1, 1))

    # A tap at a time, so that memory stays that of the result however large the image is.
    _, total = tf.while_loop(
        lambda tap, _: tap < tf.shape(sources)[0],
        lambda tap, total: (tap + 1, total + term(tap)),
        (1, term(0)),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, None, 3])),
        parallel_iterations=1,
    )
    return tf.cast(tf.floor(total + 0.5), tf.float32)
