"""Reading image headers with stock TensorFlow operations, none of which can fail.

A decoder that fails takes the whole merged batch with it, so whatever can be refused is
refused from the header.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

_ORIENTATION_TAG = 0x0112
_MAX_SEGMENTS = 50_000
_NOWHERE = -1


class Bytes:
    """A file's bytes. Reads past its end give its last byte."""

    def __init__(self, data: tf.Tensor) -> None:
        self.data = data
        self.values = tf.io.decode_raw(tf.strings.join([data, b"\0"]), tf.uint8)
        self.size = tf.size(self.values, tf.int64) - 1

    def number(
        self, at: tf.Tensor | int, length: int = 1, big_endian: tf.Tensor | bool = True
    ) -> tf.Tensor:
        places = tf.cast(at, tf.int64)[..., None] + tf.range(length, dtype=tf.int64)
        digits = tf.cast(tf.gather(self.values, tf.clip_by_value(places, 0, self.size)), tf.int64)
        # Reversed as a list: a tensor's `[::-1]` makes TensorFlow's layout optimiser fail.
        powers = [256**i for i in range(length)]
        return tf.reduce_sum(digits * tf.where(big_endian, _int(powers[::-1]), _int(powers)), -1)

    def has(self, at: tf.Tensor | int, text: bytes) -> tf.Tensor:
        at = tf.clip_by_value(tf.cast(at, tf.int64), 0, self.size)
        return tf.strings.substr(self.data, at, tf.constant(len(text), tf.int64)) == text

    def end_of(self, text: bytes, start: tf.Tensor | int = 0) -> tf.Tensor:
        """The place after the first `text` from `start` on, or -1."""
        start = tf.clip_by_value(tf.cast(start, tf.int64), 0, self.size)
        parts = tf.strings.split(tf.strings.substr(self.data, start, self.size), text, maxsplit=1)
        before = tf.cast(tf.strings.length(parts[0]), tf.int64)
        return tf.where(tf.size(parts) > 1, start + before + len(text), _int(_NOWHERE))

    def find_segments(
        self,
        start: tf.Tensor | int,
        following: Callable[[tf.Tensor], tf.Tensor],
        is_last: Callable[[tf.Tensor], tf.Tensor],
        *wanted: Callable[[tf.Tensor], tf.Tensor],
    ) -> list[tf.Tensor]:
        """Walk a chain of segments. Return where it ends, and where each wanted kind first is."""

        def step(at: tf.Tensor, *firsts: tf.Tensor) -> list[tf.Tensor]:
            pairs = zip(firsts, wanted, strict=True)
            return [
                following(at),
                *(tf.where((old < 0) & test(at), at, old) for old, test in pairs),
            ]

        return tf.while_loop(
            lambda at, *_: (at < self.size) & ~is_last(at),
            step,
            [tf.cast(start, tf.int64), *(_int(_NOWHERE) for _ in wanted)],
            maximum_iterations=_MAX_SEGMENTS,
        )


class Header(NamedTuple):
    height: tf.Tensor
    width: tf.Tensor
    whole: tf.Tensor
    supported: tf.Tensor
    exif: tf.Tensor  # where its TIFF structure starts, or -1
    alpha: tf.Tensor
    first_frame_end: tf.Tensor | np.int64 = np.int64(_NOWHERE)  # in a GIF


def _int(value: int | list[int]) -> tf.Tensor:
    return tf.constant(value, tf.int64)


def _after(segment: tf.Tensor, offset: tf.Tensor | int) -> tf.Tensor:
    return tf.where(segment < 0, segment, segment + offset)


def _among(value: tf.Tensor, *options: int) -> tf.Tensor:
    return tf.reduce_any(value == tf.constant(options, tf.int64))


def jpeg(file: Bytes) -> Header:
    def following(at: tf.Tensor) -> tf.Tensor:
        is_marker = (file.number(at) == 0xFF) & ~_among(file.number(at + 1), 0x00, 0xFF)
        return tf.where(is_marker, at + 2 + file.number(at + 2, 2), at + 1)

    scan, frame, exif = file.find_segments(
        2,
        following,
        lambda at: file.has(at, b"\xff\xda"),
        lambda at: _among(file.number(at, 2), 0xFFC0, 0xFFC1, 0xFFC2),  # Huffman-coded DCT
        lambda at: file.has(at, b"\xff\xe1") & file.has(at + 4, b"Exif\0\0"),
    )
    return Header(
        height=file.number(frame + 5, 2),
        width=file.number(frame + 7, 2),
        whole=file.end_of(b"\xff\xd9", scan) >= 0,
        supported=(frame >= 0)
        & (file.number(frame + 4) == 8)
        & _among(file.number(frame + 9), 1, 3, 4),
        exif=_after(exif, 10),
        alpha=tf.constant(False),
    )


def png(file: Bytes) -> Header:
    end, exif, transparency, text_exif = file.find_segments(
        8,
        lambda at: at + 12 + file.number(at, 4),
        lambda at: file.has(at + 4, b"IEND"),
        lambda at: file.has(at + 4, b"eXIf"),
        lambda at: file.has(at + 4, b"tRNS"),
        lambda at: file.has(at + 8, b"Raw profile type exif"),  # compressed, so unreadable here
    )
    return Header(
        height=file.number(20, 4),
        width=file.number(16, 4),
        whole=file.has(end + 4, b"IEND") & file.has(12, b"IHDR"),
        supported=(text_exif < 0) | (exif >= 0),
        exif=_after(exif, 8),
        alpha=_among(file.number(25), 4, 6) | (transparency >= 0),
    )


def webp(file: Bytes) -> Header:
    def little(at: tf.Tensor | int, length: int) -> tf.Tensor:
        return file.number(at, length, big_endian=False)

    _, exif = file.find_segments(
        12,
        lambda at: at + 8 + (little(at + 4, 4) + 1) // 2 * 2,
        lambda _: tf.constant(False),
        lambda at: file.has(at, b"EXIF"),
    )
    extended, lossless, bits = file.has(12, b"VP8X"), file.has(12, b"VP8L"), little(21, 4)
    lossy_size = tf.stack([little(28, 2), little(26, 2)]) % 2**14
    size = tf.where(lossless, tf.stack([bits // 2**14, bits]) % 2**14 + 1, lossy_size)
    size = tf.where(extended, tf.stack([little(27, 3), little(24, 3)]) + 1, size)
    animated = extended & (file.number(20) // 2 % 2 == 1)
    return Header(
        size[0],
        size[1],
        little(4, 4) + 8 <= file.size,
        ~animated,
        _after(exif, 8),
        tf.constant(True),
    )


def gif(file: Bytes) -> Header:
    def after_blocks(start: tf.Tensor) -> tf.Tensor:
        """Past a chain of blocks that each start with their length, and the 0 that ends it."""
        (last,) = file.find_segments(
            start, lambda at: at + 1 + file.number(at), lambda at: file.number(at) == 0
        )
        return last + 1

    def after_palette(start: tf.Tensor | int, flags: tf.Tensor) -> tf.Tensor:
        return start + flags // 128 * 6 * 2 ** (flags % 8)

    first, control = file.find_segments(
        after_palette(13, file.number(10)),
        lambda at: after_blocks(at + 2),
        lambda at: ~file.has(at, b"!"),
        lambda at: file.has(at, b"!\xf9"),
    )
    end = after_blocks(after_palette(first + 10, file.number(first + 9)) + 1)
    height, width, frame_height, frame_width = (
        file.number(at, 2, False) for at in (8, 6, first + 7, first + 5)
    )
    # The decoder drops transparency, and fills the canvas around a smaller frame its own way.
    opaque = (control < 0) | (file.number(control + 3) % 2 == 0)
    fills_canvas = (frame_height == height) & (frame_width == width)
    return Header(
        height=height,
        width=width,
        whole=file.has(first, b",") & (end <= file.size),
        supported=opaque & fills_canvas & (file.number(end - 1) == 0),  # or it has too many blocks
        exif=_int(_NOWHERE),
        alpha=tf.constant(False),
        first_frame_end=end,
    )


def bmp(file: Bytes) -> Header:
    start, header, width, height, compression = (
        file.number(at, 4, False) for at in (10, 14, 18, 22, 30)
    )
    height = tf.minimum(height, 2**32 - height)  # negative when the top row comes first
    # The decoder would give a palette's indices, and insists on the exact length.
    supported = (header >= 40) & (file.number(28, 2, False) == 24) & (compression == 0)
    spare = file.size - start - (3 * width + 3) // 4 * 4 * height
    return Header(
        height, width, spare >= 0, supported & (spare < 11), _int(_NOWHERE), tf.constant(False)
    )


def unknown(_file: Bytes) -> Header:
    no = tf.constant(False)
    return Header(_int(1), _int(1), tf.constant(True), no, _int(_NOWHERE), no)


def orientation(file: Bytes, exif: tf.Tensor) -> tf.Tensor:
    """The EXIF orientation or, as in Pillow, failing that the XMP one; 1 is upright."""
    start = tf.where(file.has(exif, b"Exif\0\0"), exif + 6, exif)
    big_endian = file.has(start, b"MM")
    directory = start + file.number(start + 4, 4, big_endian)
    entries = (
        directory
        + 2
        + 12 * tf.range(tf.where(exif < 0, _int(0), file.number(directory, 2, big_endian)))
    )
    entries = tf.boolean_mask(entries, file.number(entries, 2, big_endian) == _ORIENTATION_TAG)

    def from_exif() -> tf.Tensor:
        is_long = file.number(entries[0] + 2, 2, big_endian) == 4
        return tf.where(is_long, *(file.number(entries[0] + 8, n, big_endian) for n in (4, 2)))

    def from_xmp() -> tf.Tensor:
        at = file.end_of(b"tiff:Orientation")
        digit = file.number(tf.where(file.has(at, b">"), at + 1, at + 2)) - ord("0")
        return tf.where(at < 0, _int(1), digit)

    value = tf.cond(tf.size(entries) > 0, from_exif, from_xmp)
    return tf.where((value >= 1) & (value <= 8), value, _int(1))
