"""Fitting a `NoveltyDetector`, so that a model can tell an image unlike its training images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from keras_convnets.core.outputs import NoveltyDetector
from keras_convnets.data.classes import Targets, indicators, rarest_classes
from keras_convnets.heads.scaling import FeatureScaler, Segment

MAX_RANK = 64

_SAMPLED_IMAGES = 1500
_MIN_IMAGES = 12
_IMAGES_PER_DIRECTION = 4  # fewer would let the directions give single images away
_FOLDS = 5
_COUNTED_FROM = 100  # with this many distances a quantile is counted, and with fewer, inferred
# A class with less than this much of an equal share is rare. Its images hardly shape the
# subspace, so they lie far from it, and must not be taken for strangers.
_RARE = 0.25
_RARE_UNSURE = 0.002


def sample_rows(targets: Targets) -> np.ndarray:
    """The images to fit on: all of them, or as many of each class as can be."""
    strata = rarest_classes(targets)
    order = np.argsort(strata, kind="stable")
    place_in_class = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
    return np.sort(order[np.argsort(place_in_class, kind="stable")[:_SAMPLED_IMAGES]])


def fit_novelty_detector(
    embeddings: np.ndarray,
    targets: Targets,
    groups: np.ndarray,
    class_sizes: np.ndarray,
    unsure: float,
    normalize: bool = False,
    scaling: tuple[FeatureScaler, Sequence[Segment]] | None = None,
) -> tuple[NoveltyDetector | None, np.ndarray]:
    """Return the detector, and each image's distance from one fitted without its group.

    Args:
        embeddings: (images, features) of `sample_rows`.
        class_sizes: (classes,) images in the whole training split.
        unsure: The share of familiar images that may be taken for unfamiliar ones.
        normalize: Whether the embeddings are a plain layer's, which vary in length.
        scaling: For embeddings that are yet to be scaled: the model's scaler, and their segments.
            A scaler suits the images that it was fitted on, so each fold gets its own.
    """
    folds = np.unique(groups, return_inverse=True)[1] % _FOLDS
    distances = np.zeros(len(embeddings), np.float32)
    if not unsure or len(embeddings) < _MIN_IMAGES or len(set(folds)) < _FOLDS:
        return None, distances
    for held in (folds == fold for fold in range(_FOLDS)):
        x = FeatureScaler.fit(embeddings[~held], scaling[1])(embeddings) if scaling else embeddings
        distances[held] = _subspace(x[~held], normalize).distances(x[held])[:, 0]
    limits = np.full(len(class_sizes), _limit(distances, groups, unsure), np.float32)
    truth, is_rare = indicators(targets, len(limits)), class_sizes < _RARE * class_sizes.mean()
    for number in np.flatnonzero(is_rare) if targets.ndim == 1 else ():
        if (own := truth[:, number]).sum() > 1:
            limits[number] = max(limits[number], _limit(distances[own], groups[own], _RARE_UNSURE))
    detector = _subspace(scaling[0](embeddings) if scaling else embeddings, normalize)
    return replace(detector, limits=limits), distances


def widen_limits(
    detector: NoveltyDetector, held_out: np.ndarray, groups: np.ndarray, unsure: float
) -> NoveltyDetector:
    """Allow for held-out embeddings, which lie further out than those a network was trained on."""
    if len(held_out) < 2:
        return detector
    limit = np.float32(_limit(detector.distances(held_out)[:, 0], groups, unsure))
    return replace(detector, limits=np.maximum(detector.limits, limit))


def _subspace(embeddings: np.ndarray, normalize: bool) -> NoveltyDetector:
    """The mean and the first principal directions, rounded as a saved model will have them."""
    from sklearn.utils.extmath import randomized_svd

    unfitted = NoveltyDetector(0, normalize, *[np.empty(0, np.float32)] * 3)
    features = unfitted.features(embeddings)
    rank = max(1, min(MAX_RANK, min(features.shape) // _IMAGES_PER_DIRECTION))
    directions = randomized_svd(features - features.mean(0), rank, n_iter=3, random_state=0)[2].T
    mean, directions = (
        values.astype(np.float16).astype(np.float32) for values in (features.mean(0), directions)
    )
    return replace(unfitted, mean=mean, directions=directions)


def _limit(distances: np.ndarray, groups: np.ndarray, unsure: float) -> float:
    """What this share of new images like these would exceed."""
    independent = len(set(groups))
    if independent >= _COUNTED_FROM and unsure * independent >= 2:
        return max(1e-3, float(np.quantile(distances, 1 - unsure)))
    logs = np.log(np.maximum(distances, 1e-3))
    spread = logs.std(ddof=1) * np.sqrt(1 + 1 / independent)
    return float(np.exp(logs.mean() + spread * stats.t.isf(unsure, max(4, independent - 1))))
