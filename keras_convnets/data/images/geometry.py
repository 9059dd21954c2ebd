"""Where views lie in a scaled image, and cutting them out.

    +------+-----------+------+   The image is scaled until it just covers the box, which is
    |      |  +-----+  |      |   the crop's shape with `scale` as its short side. A crop is
    |      |  | crop|  |      |   then placed by shares of the slack: 0 is the top or left
    |      |  +-----+  |      |   edge, one half the centre, and 1 the other edge.
    +------+--- box ---+------+

The arithmetic uses only operators, so the serving graph runs the same code on tensors.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from keras_convnets.core.specs import ImageSpec
from keras_convnets.data.images.decoding import Decoded, ImageLike, decode

MAX_INPUT_SIDE = 2048

_STRIDE = 32  # both networks halve their input five times
# Reduced JPEG decoding is cruder than the resize, so it stops at this many times the size needed.
_OVERSAMPLING = 2
# Past this, only the parts that are needed are resized, so that a thin strip stays cheap.
_WHOLE_RESIZE_PIXELS = 4_000_000


def cover_box(crop: tuple[int, int], scale: int) -> tuple[int, int]:
    """The crop's (height, width), enlarged until its short side is `scale`."""
    return crop[0] * scale // min(crop), crop[1] * scale // min(crop)


def scaled_size(
    height: Any, width: Any, box: tuple[int, int], maximum: Callable[..., Any] = max
) -> tuple[Any, Any]:
    """The smallest size in the image's proportions that covers `box`."""
    return maximum(box[0], height * box[1] // width), maximum(box[1], width * box[0] // height)


def share(slack: Any, part: Any, parts: int) -> Any:
    """`slack * part / parts`, with halves rounded to even as in torchvision's centre crop."""
    amount = slack * part
    return (2 * amount + parts - 1 + amount // parts % 2) // (2 * parts)


class ScaledImage:
    """An image as if resized to cover a box: bilinear with antialiasing, like torchvision."""

    def __init__(self, image: Image.Image, box: tuple[int, int]) -> None:
        self._image = image
        self.height, self.width = scaled_size(image.height, image.width, box)

    @cached_property
    def pixels(self) -> np.ndarray:
        return np.asarray(self._image.resize((self.width, self.height), Image.Resampling.BILINEAR))

    def cut(self, top: int, left: int, height: int, width: int) -> np.ndarray:
        if self.height * self.width <= _WHOLE_RESIZE_PIXELS:
            return self.pixels[top : top + height, left : left + width]
        w, h = self._image.size
        box = (
            left * w / self.width,
            top * h / self.height,
            (left + width) * w / self.width,
            (top + height) * h / self.height,
        )
        return np.asarray(self._image.resize((width, height), Image.Resampling.BILINEAR, box))


def shape_for(aspect: float, side: int) -> tuple[int, int]:
    """The (height, width) nearest to this width over height, with about `side` squared pixels.

    The choices are few and far apart, so that a few more images seldom change it. For 224 they
    are 224x224, 192x256, 160x320, 128x384, 96x512, 64x768 and 32x1568, lying or standing.
    """
    shapes = [(side, side)]
    for short in range(_STRIDE, side - _STRIDE // 2, _STRIDE):
        long = min(MAX_INPUT_SIDE, round(side**2 / short / _STRIDE) * _STRIDE)
        shapes += [(short, long), (long, short)]
    return min(shapes, key=lambda shape: abs(math.log(shape[1] / shape[0] / aspect)))


def decoding_side(spec: ImageSpec, scale: int) -> int:
    """How small a decoder may make an image for views at this scale."""
    return _OVERSAMPLING * max(cover_box(spec.crop, scale))


def decode_for(source: ImageLike, spec: ImageSpec, scale: int | None = None) -> Decoded:
    return decode(source, decoding_side(spec, scale or spec.resize), spec.white_level)


def stretched(
    image: Image.Image, size: tuple[int, int], box: tuple[float, ...] | None = None
) -> np.ndarray:
    """All of the image, or of a (left, top, right, bottom) `box`, at (height, width) `size`."""
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR, box))  # type: ignore[arg-type]


def own_view(image: Image.Image, spec: ImageSpec) -> np.ndarray:
    """The one view that a model was made for: the whole image, or its centre crop."""
    if spec.protocol == "whole":
        return stretched(image, spec.crop)
    scaled = ScaledImage(image, cover_box(spec.crop, spec.resize))
    height, width = spec.crop
    return scaled.cut(
        share(scaled.height - height, 1, 2), share(scaled.width - width, 1, 2), height, width
    )
