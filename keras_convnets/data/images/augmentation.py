"""The papers' random views and colour changes, on (height, width, 3) uint8 arrays.

Every function draws only from the generator it is given, so a sample can be made again.
"""

import math
from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.Image import Resampling

from keras_convnets.data.images.geometry import stretched

Box = tuple[int, int, int, int]  # top, left, height, width
Size = tuple[int, int]  # height, width

INTERPOLATIONS = (Resampling.BILINEAR, Resampling.BOX, Resampling.NEAREST, Resampling.BICUBIC)
_MAX_ASPECT = 4 / 3
_ATTEMPTS = 10
_LUMA = np.array([0.299, 0.587, 0.114])
# Rows are ImageNet's principal colour directions times their eigenvalues, for 0-255.
_COLOUR_COMPONENTS = (255 * np.array([[0.2175], [0.0188], [0.0045]])) * np.array(
    [[-0.5675, -0.5808, -0.5836], [0.7192, -0.0045, -0.6948], [0.4009, -0.8140, 0.4203]]
)
_COLOUR_SHIFT_STD = 0.1
_TRUNCATE = -0.499  # `ImageEnhance` truncates where `Image.convert` rounds


def _placed(height: int, width: int, box_height: int, box_width: int, rng: Random) -> Box:
    return (
        rng.randint(0, height - box_height),
        rng.randint(0, width - box_width),
        box_height,
        box_width,
    )


def _random_box(
    height: int, width: int, areas: tuple[float, float], max_aspect: float, rng: Random
) -> Box | None:
    for _ in range(_ATTEMPTS):
        area = height * width * rng.uniform(*areas)
        aspect = max_aspect ** rng.uniform(-1, 1)
        box_height, box_width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < box_height <= height and 0 < box_width <= width:
            return _placed(height, width, box_height, box_width, rng)
    return None


def inception_box(height: int, width: int, min_area: float, rng: Random) -> Box:
    """GoogLeNet's patch: `min_area` to all of the image, at an aspect from 3/4 to 4/3."""
    longest = round(min(height, width) * _MAX_ASPECT)
    return _random_box(height, width, (min_area, 1), _MAX_ASPECT, rng) or _placed(
        height, width, min(height, longest), min(width, longest), rng
    )


def scale_box(height: int, width: int, size: Size, scales: tuple[int, int], rng: Random) -> Box:
    """VGG's crop: what the input covers once the short side is S, drawn from `scales`."""
    scale, short = rng.randint(*scales), min(size)
    room = min(height * short / size[0], width * short / size[1])
    box_height, box_width = (max(1, round(room * side / scale)) for side in size)
    return _placed(height, width, box_height, box_width, rng)


def resized_patch(
    pixels: np.ndarray, box: Box, size: Size, interpolation: Resampling = Resampling.BILINEAR
) -> np.ndarray:
    top, left, height, width = box
    patch = Image.fromarray(pixels[top : top + height, left : left + width])
    return np.asarray(patch.resize(size[::-1], interpolation))


def zoomed(image: Image.Image, size: Size, rng: Random) -> np.ndarray:
    """A random part of the image with 30% to 80% of its area, in its own proportions."""
    share = math.sqrt(rng.uniform(0.3, 0.8))
    left, top = (rng.uniform(0, (1 - share) * side) for side in image.size)
    return stretched(
        image, size, (left, top, left + share * image.width, top + share * image.height)
    )


def reduced(pixels: np.ndarray, short_side: int) -> np.ndarray:
    """Shrink the image, if its short side is longer than that."""
    height, width = pixels.shape[:2]
    ratio = short_side / min(height, width)
    size = round(height * ratio), round(width * ratio)
    return pixels if ratio >= 1 else resized_patch(pixels, (0, 0, height, width), size)


def shifted(pixels: np.ndarray, limit: int, rng: Random) -> np.ndarray:
    """Move the image by up to `limit` pixels each way, over black."""
    height, width = pixels.shape[:2]
    padded = np.zeros((height + 2 * limit, width + 2 * limit, 3), np.uint8)  # np.pad is slow
    padded[limit : limit + height, limit : limit + width] = pixels
    top, left = rng.randint(0, 2 * limit), rng.randint(0, 2 * limit)
    return padded[top : top + height, left : left + width]


def mirrored(pixels: np.ndarray) -> np.ndarray:
    """Flip left and right. `take` moves whole pixels, where a slice is copied byte by byte."""
    return pixels.take(np.arange(pixels.shape[1])[::-1], 1)


def turned(pixels: np.ndarray) -> np.ndarray:
    """A quarter turn, or a half turn where a quarter would change the shape."""
    return np.rot90(pixels, 1 if pixels.shape[0] == pixels.shape[1] else 2).copy()


def _affine(image: Image.Image, matrix: np.ndarray, offset: float | np.ndarray) -> Image.Image:
    """Map each colour. Unlike `ImageEnhance`, `convert` lets other threads run meanwhile."""
    transform = np.empty((3, 4))
    transform[:, :3], transform[:, 3] = matrix, offset
    return image.convert("RGB", tuple(transform.ravel().tolist()))


def brightness(image: Image.Image, factor: float) -> Image.Image:
    return _affine(image, factor * np.eye(3), _TRUNCATE)


def contrast(image: Image.Image, factor: float) -> Image.Image:
    grey = round(np.asarray(image.convert("L")).mean())
    return _affine(image, factor * np.eye(3), (1 - factor) * grey + _TRUNCATE)


def colour(image: Image.Image, factor: float) -> Image.Image:
    return _affine(image, factor * np.eye(3) + (1 - factor) * _LUMA, _TRUNCATE)


def photometric(pixels: np.ndarray, strength: float, rng: Random) -> np.ndarray:
    """Howard's distortions: Pillow's three enhancements, in random order."""
    image = Image.fromarray(pixels)
    for enhance in rng.sample((contrast, brightness, colour), 3):
        image = enhance(image, rng.uniform(1 - strength, 1 + strength))
    return np.asarray(image)


def colour_shifted(pixels: np.ndarray, rng: Random) -> np.ndarray:
    """AlexNet's shift along ImageNet's principal colour components."""
    amounts = [rng.gauss(0, _COLOUR_SHIFT_STD) for _ in range(3)]
    return np.asarray(_affine(Image.fromarray(pixels), np.eye(3), amounts @ _COLOUR_COMPONENTS))


def erased(pixels: np.ndarray, rng: Random) -> np.ndarray:
    """Random erasing: noise over 2% to 33% of the image."""
    box = _random_box(pixels.shape[0], pixels.shape[1], (0.02, 1 / 3), 3.3, rng)
    if box is None:
        return pixels
    top, left, height, width = box
    noise = np.frombuffer(rng.randbytes(height * width * 3), np.uint8)
    pixels = pixels.copy()
    pixels[top : top + height, left : left + width] = noise.reshape(height, width, 3)
    return pixels


class Distortions(NamedTuple):
    """The recipe keys of these names."""

    photometric: float
    color_shift: bool
    erasing: float

    def apply(self, pixels: np.ndarray, rng: Random) -> np.ndarray:
        if self.photometric:
            pixels = photometric(pixels, self.photometric, rng)
        if self.color_shift:
            pixels = colour_shifted(pixels, rng)
        return erased(pixels, rng) if rng.random() < self.erasing else pixels
