"""The papers' random views and colour changes, on uint8 RGB arrays.

Every function draws only from the generator it is given, so a sample can be made again.
"""

import math
from random import Random

import cv2
import numpy as np

Box = tuple[int, int, int, int]  # top, left, height, width
Size = tuple[int, int]  # height, width

INTERPOLATIONS = (cv2.INTER_LINEAR, cv2.INTER_AREA, cv2.INTER_NEAREST_EXACT, cv2.INTER_CUBIC)
_MAX_ASPECT = 4 / 3
_ATTEMPTS = 10
_LUMA = np.array([0.299, 0.587, 0.114])
# Rows are ImageNet's principal colour directions times their eigenvalues, for 0-255.
_COLOUR_COMPONENTS = (255 * np.array([[0.2175], [0.0188], [0.0045]])) * np.array(
    [[-0.5675, -0.5808, -0.5836], [0.7192, -0.0045, -0.6948], [0.4009, -0.8140, 0.4203]]
)
_COLOUR_SHIFT_STD = 0.1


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
    pixels: np.ndarray, box: Box, size: Size, interpolation: int | None = None
) -> np.ndarray:
    top, left, height, width = box
    if interpolation is None:
        interpolation = cv2.INTER_AREA if height > size[0] else cv2.INTER_LINEAR
    patch = pixels[top : top + height, left : left + width]
    return cv2.resize(patch, size[::-1], interpolation=interpolation)


def reduced(pixels: np.ndarray, short_side: int) -> np.ndarray:
    """Shrink the image, if its short side is longer than that."""
    ratio = short_side / min(pixels.shape[:2])
    if ratio >= 1:
        return pixels
    size = round(pixels.shape[1] * ratio), round(pixels.shape[0] * ratio)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def shifted(pixels: np.ndarray, limit: int, rng: Random) -> np.ndarray:
    """Move the image by up to `limit` pixels each way, over black."""
    height, width = pixels.shape[:2]
    padded = cv2.copyMakeBorder(pixels, limit, limit, limit, limit, cv2.BORDER_CONSTANT, value=0)
    top, left = rng.randint(0, 2 * limit), rng.randint(0, 2 * limit)
    return padded[top : top + height, left : left + width]


def mirrored(pixels: np.ndarray) -> np.ndarray:
    return cv2.flip(pixels, 1)


def turned(pixels: np.ndarray) -> np.ndarray:
    """A quarter turn, or a half turn where a quarter would change the shape."""
    is_square = pixels.shape[0] == pixels.shape[1]
    return cv2.rotate(pixels, cv2.ROTATE_90_COUNTERCLOCKWISE if is_square else cv2.ROTATE_180)


def _affine(pixels: np.ndarray, matrix: np.ndarray, offset: float | np.ndarray) -> np.ndarray:
    transform = np.empty((3, 4), np.float32)
    transform[:, :3], transform[:, 3] = matrix, offset
    return cv2.transform(pixels, transform)


# Pillow truncates where OpenCV rounds.
_TRUNCATE = -0.499


def brightness(pixels: np.ndarray, factor: float) -> np.ndarray:
    return _affine(pixels, factor * np.eye(3), _TRUNCATE)


def contrast(pixels: np.ndarray, factor: float) -> np.ndarray:
    grey = round(float(_LUMA @ cv2.mean(pixels)[:3]))
    return _affine(pixels, factor * np.eye(3), (1 - factor) * grey + _TRUNCATE)


def colour(pixels: np.ndarray, factor: float) -> np.ndarray:
    return _affine(pixels, factor * np.eye(3) + (1 - factor) * _LUMA, _TRUNCATE)


def photometric(pixels: np.ndarray, strength: float, rng: Random) -> np.ndarray:
    """Howard's distortions: Pillow's three enhancements, in random order."""
    for enhance in rng.sample((contrast, brightness, colour), 3):
        pixels = enhance(pixels, rng.uniform(1 - strength, 1 + strength))
    return pixels


def colour_shifted(pixels: np.ndarray, rng: Random) -> np.ndarray:
    """AlexNet's shift along ImageNet's principal colour components."""
    amounts = [rng.gauss(0, _COLOUR_SHIFT_STD) for _ in range(3)]
    return _affine(pixels, np.eye(3), amounts @ _COLOUR_COMPONENTS)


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
