"""DINOv2-small's forward pass: Oquab et al., arXiv 2304.07193.

It only ever teaches, so it is a plain function and no Keras model. keras-hub has one, but does
not import beside today's Keras.
"""

from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from keras_convnets.core.specs import ImageSpec

SPEC = ImageSpec(resize=224, protocol="whole")
WIDTH = 384

_PATCH, _HEADS, _BLOCKS, _EPSILON = 14, 6, 12, 1e-6
_CUBIC = -0.75  # PyTorch's parameter; TensorFlow's and Pillow's bicubic have -0.5


def _bicubic(source: int, target: int) -> np.ndarray:
    """The (target, source) matrix that resamples one axis, without antialiasing."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    d = abs(taps - centres[:, None])
    near, far = ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1, _CUBIC * (d - 1) * (d - 2) ** 2
    one_hot = np.eye(source)[taps.clip(0, source - 1)]
    return np.einsum("tk,tks->ts", np.where(d <= 1, near, far), one_hot)


def _positions(trained: np.ndarray) -> np.ndarray:
    """From (1 + 37 * 37, width) position embeddings to those for our smaller input."""
    side = round((len(trained) - 1) ** 0.5)
    matrix = _bicubic(side, SPEC.crop[0] // _PATCH)
    grid = np.einsum(
        "ya,xb,abc->yxc", matrix, matrix, trained[1:].reshape(side, side, -1), optimize=True
    )
    return np.vstack([trained[:1], grid.reshape(-1, WIDTH)]).astype(np.float32)


def embedder(state: Mapping[str, np.ndarray], precision: str) -> Callable[[tf.Tensor], tf.Tensor]:
    """From (batch, 224, 224, 3) uint8 to (batch, 2 * WIDTH): the class token and the mean patch.

    Args:
        state: The tensors of `facebook/dinov2-small`, by their names there.
        precision: Of the matrix products. The tokens themselves stay in float32.
    """

    def dense(*names: str) -> Callable[[tf.Tensor], tf.Tensor]:
        weight, bias = (
            np.concatenate([state[f"{n}.{x}"] for n in names]) for x in ("weight", "bias")
        )
        kernel, bias = (tf.cast(x, precision) for x in (weight.reshape(len(bias), -1).T, bias))
        return lambda x: tf.nn.bias_add(tf.cast(x, precision) @ kernel, bias)

    def norm(name: str, x: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, -1, keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + _EPSILON) * state[f"{name}.weight"] + state[
            f"{name}.bias"
        ]

    def block(name: str) -> Callable[[tf.Tensor], tf.Tensor]:
        attention = f"{name}.attention"
        qkv = dense(*(f"{attention}.attention.{x}" for x in ("query", "key", "value")))
        mixed, up, down = map(
            dense, (f"{attention}.output.dense", f"{name}.mlp.fc1", f"{name}.mlp.fc2")
        )

        def run(x: tf.Tensor) -> tf.Tensor:
            """`x` is (batch * tokens, width)."""
            parts = tf.reshape(
                qkv(norm(f"{name}.norm1", x)), (-1, len(positions), 3, _HEADS, WIDTH // _HEADS)
            )
            query, key, value = tf.unstack(tf.transpose(parts, (2, 0, 3, 1, 4)))
            scores = tf.matmul(query * (WIDTH // _HEADS) ** -0.5, key, transpose_b=True)
            y = tf.reshape(tf.transpose(tf.nn.softmax(scores) @ value, (0, 2, 1, 3)), (-1, WIDTH))
            x += tf.cast(mixed(y), tf.float32) * state[f"{name}.layer_scale1.lambda1"]
            y = down(tf.nn.gelu(up(norm(f"{name}.norm2", x))))
            return x + tf.cast(y, tf.float32) * state[f"{name}.layer_scale2.lambda1"]

        return run

    positions = _positions(state["embeddings.position_embeddings"][0])
    project = dense("embeddings.patch_embeddings.projection")
    blocks = [block(f"encoder.layer.{number}") for number in range(_BLOCKS)]

    def embed(images: tf.Tensor) -> tf.Tensor:
        pixels, side = (tf.cast(images, tf.float32) - SPEC.mean) / SPEC.std, SPEC.crop[0] // _PATCH
        patches = tf.transpose(
            tf.reshape(pixels, (-1, side, _PATCH, side, _PATCH, 3)), (0, 1, 3, 5, 2, 4)
        )
        x = tf.cast(project(tf.reshape(patches, (-1, 3 * _PATCH**2))), tf.float32)
        x = tf.reshape(x, (-1, side**2, WIDTH))
        x = tf.concat([0 * x[:, :1] + state["embeddings.cls_token"], x], 1) + positions
        x = tf.reshape(x, (-1, WIDTH))
        for run in blocks:
            x = run(x)
        x = tf.reshape(norm("layernorm", x), (-1, len(positions), WIDTH))
        return tf.concat([x[:, 0], tf.reduce_mean(x[:, 1:], 1)], 1)

    return embed
