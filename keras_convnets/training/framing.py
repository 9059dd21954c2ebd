"""Step 1 of every recipe: read the images, and fit the input's shape and the recipe to them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from keras_convnets.core.errors import UserError
from keras_convnets.data.examples import TRAIN, DataSet
from keras_convnets.data.images.image_set import Framing
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.models.parts import default_spec
from keras_convnets.recipes.schema import Recipe

_MAX_DETAIL = 2  # patches are cut from a copy at most this many times the network's input size


def frame(
    dataset: DataSet, recipe: Recipe, class_order: Sequence[str] | None = None
) -> tuple[TrainingSet, Recipe]:
    """The images, and the recipe with its `image_size`, `views`, `freeze` and `epochs` settled."""
    framing = framing_for(recipe, len(dataset.splits.get(TRAIN, ())))
    data = TrainingSet(dataset, framing, recipe.cache_gb, recipe.group, class_order)
    return data, recipe.sized_for(len(data.train), data.spec.crop)


def framing_for(recipe: Recipe, images: int) -> Framing:
    size = recipe.input_size
    spec, side = default_spec(*size), min(size)
    if recipe.crop == "whole":
        spec = replace(spec, resize=side, protocol="whole")
        is_free = not isinstance(recipe.image_size, tuple)
        return Framing(spec, free_shape=is_free, larger_side=recipe.larger_side(images))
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
