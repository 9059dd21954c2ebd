"""The views of an image that a recipe trains on: random ones, or a fixed few."""

import math
from dataclasses import replace
from random import Random

import numpy as np
from PIL import Image

from keras_convnets.core.errors import UserError
from keras_convnets.data.images import augmentation
from keras_convnets.data.images.geometry import stretched
from keras_convnets.data.images.image_set import Framing
from keras_convnets.models.parts import default_spec
from keras_convnets.recipes.schema import Recipe

# A fixed view, as the recipe keys of the changes that make it. The first is the image as it is.
View = frozenset[str]
CHANGES = ("flip", "zoom", "turn")
_FIXED_VIEWS = [
    frozenset(changes.split())
    for changes in (
        "",
        "flip",
        "zoom",
        "turn",
        "zoom flip",
        "turn flip",
        "zoom turn",
        "zoom turn flip",
    )
]

_MAX_DETAIL = 2  # patches are cut from a copy at most this many times the network's input size
_ZOOMED_AREAS = (0.3, 0.8)


def framing_for(recipe: Recipe) -> Framing:
    size = recipe.input_size
    spec, side = default_spec(*size), min(size)
    if recipe.crop == "whole":
        spec = replace(spec, resize=side, protocol="whole")
        return Framing(spec, free_shape=isinstance(recipe.image_size, int))
    if recipe.crop == "shift":
        return Framing(replace(spec, resize=side))
    if recipe.crop == "inception":
        detail = min(_MAX_DETAIL, 1 / math.sqrt(recipe.min_area))
        return Framing(spec, patch_side=round(side * detail))
    if recipe.crop == "scale":
        if recipe.scales[0] < side:
            raise UserError(f"scale = {list(recipe.scales)} is smaller than image_size = {side}.")
        spec = replace(spec, resize=sum(recipe.scales) // 2, train_scales=recipe.scales)
        return Framing(spec, patch_side=recipe.scales[1])
    return Framing(spec)


def random_view(pixels: np.ndarray, recipe: Recipe, rng: Random, mirror: bool) -> np.ndarray:
    """One augmented view of the pixels that `framing_for` keeps."""
    height, width, size = pixels.shape[0], pixels.shape[1], recipe.input_size
    if recipe.crop == "inception":
        box = augmentation.inception_box(height, width, recipe.min_area, rng)
        interpolation = rng.choice(augmentation.INTERPOLATIONS)
        pixels = augmentation.resized_patch(pixels, box, size, interpolation)
    elif recipe.crop == "scale":
        box = augmentation.scale_box(height, width, size, recipe.scales, rng)
        pixels = augmentation.resized_patch(pixels, box, size)
    elif recipe.crop == "shift":
        pixels = augmentation.shifted(pixels, recipe.shift, rng)
    elif recipe.zoom and rng.random() < 0.5:
        pixels = _zoomed(Image.fromarray(pixels), (height, width), rng)
    if recipe.turn and rng.random() < 0.5:
        pixels = augmentation.turned(pixels)
    if recipe.flip and mirror:
        pixels = augmentation.mirrored(pixels)
    return _distorted(pixels, recipe, rng)


def fixed_views(recipe: Recipe) -> list[View]:
    """The first `views` of the list that the recipe allows. Only zooms are worth repeating."""
    allowed = [view for view in _FIXED_VIEWS if all(getattr(recipe, key) for key in view)]
    zooms = [view for view in allowed if "zoom" in view]
    return (allowed + zooms * int(recipe.views))[: int(recipe.views)]


def fixed_view(
    image: Image.Image, own_view: np.ndarray, view: View, recipe: Recipe, rng: Random
) -> np.ndarray:
    if not view:
        return own_view
    pixels = (
        _zoomed(image, (own_view.shape[0], own_view.shape[1]), rng) if "zoom" in view else own_view
    )
    if "turn" in view:
        pixels = augmentation.turned(pixels)
    if "flip" in view:
        pixels = augmentation.mirrored(pixels)
    return _distorted(pixels, recipe, rng)


def _zoomed(image: Image.Image, size: tuple[int, int], rng: Random) -> np.ndarray:
    """A random part of the image, in the image's own proportions."""
    share = math.sqrt(rng.uniform(*_ZOOMED_AREAS))
    left, top = (rng.uniform(0, (1 - share) * side) for side in image.size)
    return stretched(
        image, size, (left, top, left + share * image.width, top + share * image.height)
    )


def _distorted(pixels: np.ndarray, recipe: Recipe, rng: Random) -> np.ndarray:
    if recipe.photometric:
        pixels = augmentation.photometric(pixels, recipe.photometric, rng)
    if recipe.color_shift:
        pixels = augmentation.colour_shifted(pixels, rng)
    if rng.random() < recipe.erasing:
        pixels = augmentation.erased(pixels, rng)
    return pixels
