"""Images for an export: some to fit it on, and others to check it with."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from keras_convnets.core.errors import ImageError, UserError
from keras_convnets.core.parallel import parallel_map
from keras_convnets.core.specs import Classes, ImageSpec
from keras_convnets.data.classes import labels_in, outputs_for, targets_of
from keras_convnets.data.examples import TRAIN, DataSet, Example
from keras_convnets.data.images.geometry import decode_for, own_view
from keras_convnets.data.images.survey import content_digest

FITTED_IMAGES = 100
CHECKED_IMAGES = 400
_MIN_IMAGES = 4
_SYNTHETIC_IMAGES = 4


@dataclass(frozen=True)
class Sample:
    """The model's own views, as (images, height, width, 3) uint8. No image is in both parts."""

    fitted: np.ndarray
    checked: np.ndarray
    truth: np.ndarray | None = None  # (checked images, classes), if they have the model's classes


def synthetic_images(height: int, width: int) -> np.ndarray:
    """Seeded, smooth patterns from coarse to fine."""
    rng = np.random.default_rng(0)
    grids = (
        rng.integers(0, 256, (side, side, 3), np.uint8)
        for side in 3 * 2 ** np.arange(_SYNTHETIC_IMAGES)
    )
    return np.stack([np.asarray(Image.fromarray(grid).resize((width, height))) for grid in grids])


def real_sample(dataset: DataSet, spec: ImageSpec, classes: Classes) -> Sample:
    """Fit on the training split; check on the validation split, or else on other images."""
    splits, validation = dataset.splits, dataset.validation_split
    others = splits[validation] if validation and TRAIN in splits else []
    seen: set[bytes] = set()
    first = _crops(
        splits.get(TRAIN) or next(iter(splits.values())),
        spec,
        FITTED_IMAGES if others else FITTED_IMAGES + CHECKED_IMAGES,
        seen,
    )
    count = len(first) if others else min(FITTED_IMAGES, len(first) // 2)
    fitted, checked = first[:count], first[count:] + _crops(others, spec, CHECKED_IMAGES, seen)
    if not checked or len(fitted) + len(checked) < _MIN_IMAGES:
        raise UserError(
            f"Calibration needs at least {_MIN_IMAGES} different images, and better 500."
        )
    return Sample(
        np.stack([crop for crop, _ in fitted]),
        np.stack([crop for crop, _ in checked]),
        _truth([example for _, example in checked], dataset, classes),
    )


def _truth(examples: Sequence[Example], dataset: DataSet, classes: Classes) -> np.ndarray | None:
    labels = labels_in(examples)
    try:
        outputs = outputs_for(labels, dataset, classes)
    except UserError:  # labels that could mean two things are not needed here
        return None
    if not labels or labels - outputs.keys():
        return None
    return targets_of(examples, outputs, len(classes), True)


def _crops(
    examples: Sequence[Example], spec: ImageSpec, count: int, seen: set[bytes]
) -> list[tuple[np.ndarray, Example]]:
    def crop(example: Example) -> np.ndarray | None:
        try:
            return own_view(decode_for(example.source(), spec).image, spec).copy()
        except ImageError:
            return None

    crops, shuffled = [], random.Random(0).sample(examples, len(examples))
    for view, example in zip(parallel_map(crop, shuffled), shuffled, strict=True):
        if view is not None and (digest := content_digest(view)) not in seen:
            seen.add(digest)
            crops.append((view, example))
        if len(crops) == count:
            break
    return crops
