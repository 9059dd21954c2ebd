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
from keras_convnets.data.images.survey import content_digest, survey
from keras_convnets.data.splits import Role
from keras_convnets.runs.provenance import Provenance

FITTED_IMAGES = 100
CHECKED_IMAGES = 400
_MIN_IMAGES = 4
_SEARCHED_IMAGES = 3000  # of a training split, for those that were held out
_SYNTHETIC_IMAGES = 4


@dataclass(frozen=True)
class Sample:
    """The model's own views, as (images, height, width, 3) uint8. No image is in both parts."""

    fitted: np.ndarray
    checked: np.ndarray
    truth: np.ndarray | None = None  # (checked images, classes), if they have the model's classes
    # The same shape: probabilities from training, if the model learned from the checked images.
    out_of_fold: np.ndarray | None = None


def synthetic_images(height: int, width: int) -> np.ndarray:
    """Seeded, smooth patterns from coarse to fine."""
    rng = np.random.default_rng(0)
    grids = (
        rng.integers(0, 256, (side, side, 3), np.uint8)
        for side in 3 * 2 ** np.arange(_SYNTHETIC_IMAGES)
    )
    return np.stack([np.asarray(Image.fromarray(grid).resize((width, height))) for grid in grids])


def real_sample(
    dataset: DataSet, spec: ImageSpec, classes: Classes, origin: Provenance | None = None
) -> Sample:
    """Check on the validation split, or else on other images than the fitted ones.

    With an `origin`, no checked image counts that the model has memorised.
    """
    splits, validation = dataset.splits, dataset.validation_split
    train = _shuffled(splits.get(TRAIN) or next(iter(splits.values())))
    candidates = _shuffled(splits[validation]) if validation and TRAIN in splits else train
    limit = _SEARCHED_IMAGES if candidates is train else FITTED_IMAGES + CHECKED_IMAGES
    fair, estimates = _fair_examples(candidates[:limit], origin) if origin else (candidates, None)
    # Where the images are few, half are left to fit on.
    count = CHECKED_IMAGES
    if candidates is train:
        count = min(count, len(train) - min(FITTED_IMAGES, len(train) // 2))
    seen: set[bytes] = set()
    checked, fitted = _crops(fair, spec, count, seen), _crops(train, spec, FITTED_IMAGES, seen)
    if not (checked and fitted) or len(fitted) + len(checked) < _MIN_IMAGES:
        raise UserError(
            f"Calibration needs at least {_MIN_IMAGES} different images, and better 500."
        )
    rows = list(checked)
    return Sample(
        np.stack(list(fitted.values())),
        np.stack(list(checked.values())),
        _truth([fair[row] for row in rows], dataset, classes),
        None if estimates is None else estimates[rows],
    )


def _shuffled(examples: Sequence[Example]) -> list[Example]:
    return random.Random(0).sample(examples, len(examples))


def _fair_examples(
    examples: Sequence[Example], origin: Provenance
) -> tuple[list[Example], np.ndarray | None]:
    """Those that the model did not learn; or else those with out-of-fold scores, and the scores."""
    images, _ = survey(examples)
    is_new, places = origin.roles_of(images) != Role.TRAIN, origin.estimates_of(images)
    if origin.scores and (places >= 0).sum() > is_new.sum() < FITTED_IMAGES:
        kept, estimates = places >= 0, origin.scores.estimate.probabilities[places[places >= 0]]
    elif is_new.any() or not images:
        kept, estimates = is_new, None
    else:
        raise UserError(
            "The model learned from all these images, so they cannot show what the export loses. "
            "Give new ones: --calibration DATA."
        )
    return [images[row].example for row in np.flatnonzero(kept)], estimates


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
) -> dict[int, np.ndarray]:
    """The first `count` views that are not yet `seen`, by the example's place."""

    def crop(example: Example) -> np.ndarray | None:
        try:
            return own_view(decode_for(example.source(), spec).image, spec).copy()
        except ImageError:
            return None

    crops = {}
    for row, view in enumerate(parallel_map(crop, examples)):
        if view is not None and (digest := content_digest(view)) not in seen:
            seen.add(digest)
            crops[row] = view
        if len(crops) == count:
            break
    return crops
