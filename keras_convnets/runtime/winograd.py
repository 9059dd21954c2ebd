"""3x3 convolutions with a quarter of the multiplications: Winograd's F(4x4, 3x3).

Lavin and Gray, arXiv 1509.09308. Each 4x4 tile of the output depends on a 6x6 window of the
input. In another basis, the convolution of that window is 36 independent products:

    gather windows -> input transform -> 36 matrix products -> output transform
    (36, tiles, in)   (36, tiles, in)    (36, tiles, out)      (16, tiles, out)

The tiles go through in chunks, since the gain is lost once these arrays outgrow the cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

TILE, _KERNEL = 4, 3
_WINDOW = TILE + _KERNEL - 1
# With infinity, where the polynomials are evaluated. These round less than the paper's 2 and -2.
_POINTS = (0, 1, -1, 2, -0.5)
_CHUNKS_AT_ONCE = 2


def _evaluation(coefficients: int) -> np.ndarray:
    """(6, coefficients): from a polynomial to its values at the points."""
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _on_both_axes(matrix: np.ndarray) -> np.ndarray:
    return np.kron(matrix, matrix).astype(np.float32)


_FROM_WINDOW = _on_both_axes(np.linalg.inv(_evaluation(_WINDOW)).T)  # (36, 36)
_FROM_KERNEL = _on_both_axes(_evaluation(_KERNEL))  # (36, 9)
_FROM_TILE = _on_both_axes(_evaluation(TILE))  # (36, 16); its transpose is the output transform


class Pixels(NamedTuple):
    """A batch of maps whose pixels lie in any order, so that a layer need not sort its output."""

    rows: tf.Tensor  # (rows, channels); the last is all zeros, and stands for the padding
    places: tf.Tensor  # (batch, height, width): each pixel's row

    @classmethod
    def of(cls, maps: tf.Tensor) -> Self:
        rows = tf.reshape(maps, (-1, maps.shape[-1]))
        places = tf.reshape(tf.range(tf.shape(rows)[0]), tf.shape(maps)[:3])
        return cls(tf.concat([rows, tf.zeros((1, maps.shape[-1]))], 0), places)

    def maps(self) -> tf.Tensor:
        """(batch, height, width, channels)."""
        return tf.gather(self.rows, self.places)


class _Tiling:
    """The tiles that cover a batch of maps, dealt into equal chunks with one or more to spare."""

    def __init__(self, places: tf.Tensor, chunk: int) -> None:
        self._batch, self._height, self._width = tf.unstack(tf.shape(places), 3)
        self._down, self._across = -(-self._height // TILE), -(-self._width // TILE)
        self._tiles = self._batch * self._down * self._across
        self.chunks = -(-self._tiles // chunk)
        self._size = self._tiles // self.chunks + 1

    def squares(self, pixels: Pixels, side: int) -> tf.Tensor:
        """(chunks, side * side, tiles): the rows of each tile's own square, or of its window."""
        margin, zeros = (side - TILE) // 2, tf.shape(pixels.rows)[0] - 1
        padding = [(0, 0), (margin, TILE + margin), (margin, TILE + margin)]
        places = tf.pad(pixels.places, padding, constant_values=zeros)
        for axis, count in ((2, self._across), (1, self._down)):
            places = tf.gather(places, TILE * tf.range(count)[:, None] + tf.range(side), axis=axis)
        by_tile = tf.reshape(tf.transpose(places, (0, 1, 3, 2, 4)), (-1, side * side))
        spare = self.chunks * self._size - self._tiles
        by_tile = tf.pad(by_tile, [(0, spare), (0, 0)], constant_values=zeros)
        return tf.transpose(tf.reshape(by_tile, (self.chunks, -1, side * side)), (0, 2, 1))

    def pixels(self, outputs: tf.Tensor, channels: int) -> Pixels:
        """From (chunks, 16, tiles, channels). The last row belongs to a spare tile."""
        rows = tf.reshape(outputs, (-1, channels))
        rows = tf.tensor_scatter_nd_update(rows, [[tf.shape(rows)[0] - 1]], tf.zeros((1, channels)))
        image, y, x = tf.range(self._batch), tf.range(self._height), tf.range(self._width)
        tile = (image[:, None, None] * self._down + y[:, None] // TILE) * self._across + x // TILE
        within = y[:, None] % TILE * TILE + x % TILE
        size = self._size
        return Pixels(rows, (tile // size * TILE**2 + within) * size + tile % size)


def _transformed(matrix: np.ndarray, values: tf.Tensor) -> tf.Tensor:
    """Apply the matrix along the first of three axes."""
    # A batch of one, since oneDNN has its better kernels for batched products.
    product = tf.matmul(matrix[None], tf.reshape(values, (1, matrix.shape[1], -1)))
    return tf.reshape(product, (len(matrix), -1, values.shape[-1]))


def transformed_kernel(kernel: tf.Tensor) -> tf.Tensor:
    """From (3, 3, in, out) to (36, in, out)."""
    return _transformed(_FROM_KERNEL, tf.reshape(kernel, (-1, *kernel.shape[2:])))


def _tiling_for(pixels: Pixels, kernel: tf.Tensor) -> _Tiling:
    """Wide layers take more tiles at once, or reading their kernel would take the longest."""
    return _Tiling(pixels.places, 64 if max(kernel.shape[1:]) <= 128 else 256)


def convolve(pixels: Pixels, kernel: tf.Tensor, finish: Callable[[tf.Tensor], tf.Tensor]) -> Pixels:
    """A convolution with "same" padding, for inference.

    Args:
        kernel: From `transformed_kernel`.
        finish: Adds the bias and applies the activation, while a chunk is still in the cache.
    """
    tiling = _tiling_for(pixels, kernel)

    def chunk(windows: tf.Tensor) -> tf.Tensor:
        inputs = _transformed(_FROM_WINDOW, tf.gather(pixels.rows, windows))
        return finish(_transformed(_FROM_TILE.T, tf.matmul(inputs, kernel)))

    outputs = tf.map_fn(
        chunk,
        tiling.squares(pixels, _WINDOW),
        fn_output_signature=tf.float32,
        parallel_iterations=_CHUNKS_AT_ONCE,
    )
    return tiling.pixels(outputs, kernel.shape[-1])


def _gradients(inputs: Pixels, upstream: Pixels, kernel: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """By the input maps, and by the (3, 3, in, out) kernel.

    The first is the upstream gradient, convolved with the reversed kernel. The second needs the
    same transformed windows, so one loop gives both.
    """
    backwards = transformed_kernel(tf.transpose(kernel[::-1, ::-1], (0, 1, 3, 2)))
    tiling = _tiling_for(upstream, backwards)
    windows, tiles = tiling.squares(upstream, _WINDOW), tiling.squares(inputs, TILE)

    def chunk(number: tf.Tensor, outputs: tf.TensorArray, total: tf.Tensor) -> tuple[Any, ...]:
        above = _transformed(_FROM_WINDOW, tf.gather(upstream.rows, windows[number]))
        below = _transformed(_FROM_TILE, tf.gather(inputs.rows, tiles[number]))
        outputs = outputs.write(number, _transformed(_FROM_TILE.T, tf.matmul(above, backwards)))
        return number + 1, outputs, total + tf.matmul(below, above, transpose_a=True)

    _, outputs, total = tf.while_loop(
        lambda number, *_: number < tiling.chunks,
        chunk,
        (0, tf.TensorArray(tf.float32, tiling.chunks), tf.zeros((_WINDOW**2, *kernel.shape[2:]))),
        parallel_iterations=_CHUNKS_AT_ONCE,
    )
    by_kernel = _transformed(_FROM_KERNEL.T[::-1], total)  # these rows reverse it back
    by_inputs = tiling.pixels(outputs.stack(), kernel.shape[2]).maps()
    return by_inputs, tf.reshape(by_kernel, kernel.shape)


# TensorFlow keeps a custom gradient's graph for ever. A function of its own holds no weights.
@tf.function(autograph=False)
@tf.custom_gradient
def trainable_convolution(maps: tf.Tensor, kernel: tf.Tensor) -> Any:
    """`tf.nn.conv2d(maps, kernel, 1, "SAME")`. The tape's own gradient would keep every window."""
    inputs = Pixels.of(maps)
    outputs = convolve(inputs, transformed_kernel(kernel), lambda y: y).maps()

    def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        by_inputs, by_kernel = _gradients(inputs, Pixels.of(upstream), kernel)
        return tf.ensure_shape(by_inputs, maps.shape), by_kernel

    return tf.ensure_shape(outputs, (*maps.shape[:3], kernel.shape[-1])), gradients
