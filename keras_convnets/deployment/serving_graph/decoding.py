"""The decoding rule of `data.images.decoding`, in operations that TensorFlow 2.20 has."""

from functools import partial

import tensorflow as tf

from keras_convnets.core.specs import FULL_16_BIT
from keras_convnets.data.images.decoding import MAX_PIXELS
from keras_convnets.deployment.serving_graph import headers
from keras_convnets.deployment.serving_graph.headers import Bytes, Header

# After JPEG's reduced decoding. A server holds many images at once.
MAX_DECODED_PIXELS = 64_000_000
MAX_SIDE = 65_535

_RATIOS = (1, 2, 4, 8)
_JPEG, _PNG, _WEBP, _GIF, _BMP, _UNKNOWN = range(6)
_HEADER_READERS = (
    headers.jpeg,
    headers.png,
    headers.webp,
    headers.gif,
    headers.bmp,
    headers.unknown,
)
_UNSUPPORTED = "unsupported format: send JPEG, PNG, still WebP, opaque GIF or 24-bit BMP"


def decode_in_graph(
    data: tf.Tensor, min_side: int, white_level: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Upright uint8 RGB and an empty string; or one black pixel and why the image is refused."""
    file = Bytes(data)
    signatures = [
        file.has(0, b"\xff\xd8\xff"),
        file.has(0, b"\x89PNG\r\n\x1a\n"),
        file.has(0, b"RIFF") & file.has(8, b"WEBPVP8"),
        file.has(0, b"GIF8"),
        file.has(0, b"BM"),
        True,
    ]
    kind = tf.cast(tf.where(signatures)[0, 0], tf.int32)
    header = Header(*tf.switch_case(kind, [partial(read, file) for read in _HEADER_READERS]))
    short, long = tf.minimum(header.height, header.width), tf.maximum(header.height, header.width)
    reductions = tf.reduce_sum(tf.cast(short // min_side >= _RATIOS[1:], tf.int32))
    reductions = tf.where(kind == _JPEG, reductions, 0)
    pixels = short * tf.minimum(long, MAX_SIDE)
    too_large = (
        (long > MAX_SIDE)
        | (pixels > MAX_PIXELS)
        | (pixels > MAX_DECODED_PIXELS * tf.cast(4**reductions, tf.int64))
    )
    error = tf.where(too_large, "the image is too large", "")
    error = tf.where(header.supported & (short > 0), error, _UNSUPPORTED)
    error = tf.where(header.whole, error, "the file is truncated or damaged")

    def decode() -> tf.Tensor:
        jpeg = [
            partial(tf.io.decode_jpeg, data, 3, ratio, dct_method="INTEGER_ACCURATE")
            for ratio in _RATIOS
        ]
        decoders = {
            _JPEG: lambda: tf.switch_case(reductions, jpeg),
            _PNG: lambda: _png(file, header, white_level),
            _WEBP: lambda: _over_white(_first_frame(data, 0)),
            _GIF: lambda: _gif(data, header),
            _BMP: lambda: _first_frame(data, 3),
        }
        return _upright(tf.switch_case(kind, decoders), headers.orientation(file, header.exif))

    # Only a branch that is not taken keeps a decoder from running; an assertion does not.
    image = tf.cond(error == "", decode, lambda: tf.zeros((1, 1, 3), tf.uint8))
    return tf.ensure_shape(image, (None, None, 3)), error


def _first_frame(data: tf.Tensor, channels: int) -> tf.Tensor:
    return tf.io.decode_image(data, channels, expand_animations=False)


def _gif(data: tf.Tensor, header: Header) -> tf.Tensor:
    """The decoder unpacks every frame that it is given, so the file ends after the first."""
    start = tf.strings.substr(data, tf.constant(0, tf.int64), header.first_frame_end)
    return _first_frame(start + b";", 3)


def _png(file: Bytes, header: Header, white_level: int) -> tf.Tensor:
    def decode(channels: int) -> tf.Tensor:
        def deep() -> tf.Tensor:
            values = tf.cast(tf.io.decode_png(file.data, channels, tf.uint16), tf.float32)
            factors = [255 / level for level in (*[white_level] * 3, FULL_16_BIT)[:channels]]
            return tf.saturate_cast(tf.round(values * factors), tf.uint8)

        return tf.cond(file.number(24) == 16, deep, lambda: tf.io.decode_png(file.data, channels))

    # Asked for four channels, the decoder invents a wrong alpha for low bit depths.
    return tf.cond(header.alpha, lambda: _over_white(decode(4)), lambda: decode(3))


def _over_white(image: tf.Tensor) -> tf.Tensor:
    def blend() -> tf.Tensor:
        colour, alpha = tf.cast(image[..., :3], tf.int32), tf.cast(image[..., 3:], tf.int32)
        return tf.cast(255 - ((255 - colour) * alpha + 127) // 255, tf.uint8)

    return tf.cond(tf.shape(image)[-1] == 4, blend, lambda: image)


def _upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    turned = tf.cond(orientation >= 5, lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
    # Whether each orientation, once transposed, still has its rows and its columns reversed.
    flips = tf.gather(
        [[0, 0], [0, 1], [1, 1], [1, 0], [0, 0], [0, 1], [1, 1], [1, 0]], orientation - 1
    )
    axes = tf.where(flips == 1)[:, 0]
    return tf.cond(tf.size(axes) > 0, lambda: tf.reverse(turned, axes), lambda: turned)
