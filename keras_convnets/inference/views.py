"""Cutting a protocol's views out of a decoded image."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from keras_convnets.core.errors import ImageError
from keras_convnets.core.specs import ImageSpec
from keras_convnets.data.images.augmentation import mirrored
from keras_convnets.data.images.geometry import ScaledImage, cover_box, stretched
from keras_convnets.inference.protocols import Protocol

MAX_DENSE_ASPECT = 100
# A larger image goes through the network in strips: about 400 MB for VGG's first layer.
MAX_DENSE_PIXELS = 1_500_000
TOO_LONG = "too long and thin for this export's dense protocol"
_STRIDE = 32


@dataclass
class Views:
    """One image's views, as uint8 arrays."""

    crops: list[np.ndarray] = field(default_factory=list)  # each of the model's input size
    # How many of the protocol's views each crop is. A first crop with 0 only measures novelty.
    repeats: list[int] = field(default_factory=list)
    dense_views: list[list[np.ndarray]] = field(default_factory=list)  # each as its strips

    def __len__(self) -> int:
        return sum(map(bool, self.repeats)) + len(self.dense_views)


def cut_views(image: Image.Image, spec: ImageSpec, protocol: Protocol) -> Views:
    if protocol.is_dense and max(image.size) > MAX_DENSE_ASPECT * min(image.size):
        raise ImageError(
            f"over {MAX_DENSE_ASPECT} times as long as it is wide; use a crop protocol"
        )
    if protocol.name == "whole":
        return Views([stretched(image, spec.crop)], [1])
    views = Views()
    for scale in protocol.scales_for(spec):
        scaled = ScaledImage(image, cover_box(spec.crop, scale))
        if protocol.is_dense:
            views.dense_views += [
                _strips(pixels, spec.crop) for pixels in (scaled.pixels, mirrored(scaled.pixels))
            ]
        if not protocol.has_crops:
            continue
        windows = protocol.windows(spec, scale, np.int64(scaled.height), np.int64(scaled.width))
        for window, repeats in Counter(map(tuple, windows.tolist())).items():
            crop = scaled.cut(*window)
            if crop.shape[:2] != spec.crop:
                crop = stretched(Image.fromarray(crop), spec.crop)
            sides = [crop, mirrored(crop)] if protocol.mirrors else [crop]
            views.crops += sides
            views.repeats += [repeats] * len(sides)
    return views


def _strips(pixels: np.ndarray, crop: tuple[int, int]) -> list[np.ndarray]:
    """Strips that overlap so that each position of the score map lies in exactly one."""
    if pixels.shape[0] * pixels.shape[1] <= MAX_DENSE_PIXELS:
        return [pixels]
    axis = int(pixels.shape[1] > pixels.shape[0])
    overlap = max(0, crop[axis] - _STRIDE)
    step = max(1, (MAX_DENSE_PIXELS // pixels.shape[1 - axis] - overlap) // _STRIDE) * _STRIDE
    along = pixels.swapaxes(0, axis)
    starts = range(0, len(along) - crop[axis] + 1, step)
    return [along[start : start + step + overlap].swapaxes(0, axis) for start in starts]
