"""Summarising the training images, so that a model can tell when an image is unlike them."""

from dataclasses import replace

import numpy as np

from keras_convnets.core.outputs import NoveltyDetector
from keras_convnets.data.classes import Targets, indicators
from keras_convnets.data.splitting import rarest_classes

_SAMPLED_IMAGES = 1500
_LEAST_IMAGES = 12
RANK = 64
_IMAGES_PER_DIRECTION = 4  # fewer would let the directions give single images away
_FOLDS = 5
_COUNTED_FROM = 100  # with this many distances a quantile is counted, and with fewer, inferred
# A class with less than this much of an equal share is rare. Its images hardly shape the
# summary, so they lie far from it, and must not be taken for strangers.
_RARE = 0.25
_RARE_UNSURE = 0.002


def sample_rows(targets: Targets) -> np.ndarray:
    """The images to summarise: all of them, or as many of each class as can be."""
    strata = rarest_classes(targets)
    order = np.argsort(strata, kind="stable")
    place_in_class = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
    return np.sort(order[np.argsort(place_in_class, kind="stable")[:_SAMPLED_IMAGES]])


def _subspace(template: NoveltyDetector, features: np.ndarray) -> NoveltyDetector:
    """The mean and the first principal directions, rounded as a saved model will have them."""
    from scipy import linalg

    count, width = features.shape
    rank = max(1, min(RANK, count // _IMAGES_PER_DIRECTION, width // _IMAGES_PER_DIRECTION))
    centred = features - features.mean(0)
    _, by_image = linalg.eigh(centred @ centred.T, subset_by_index=(count - rank, count - 1))
    directions = np.linalg.qr(centred.T @ by_image)[0]
    mean, directions = (
        x.astype(np.float16).astype(np.float32) for x in (features.mean(0), directions)
    )
    return replace(template, mean=mean, directions=directions)


def _limit(distances: np.ndarray, unsure: float, independent: int) -> float:
    """What this share of new images like these would exceed."""
    from scipy import stats

    if independent >= _COUNTED_FROM and unsure * independent >= 2:
        return float(np.quantile(distances, 1 - unsure))
    logs = np.log(np.maximum(distances, 1e-6))
    spread = logs.std(ddof=1) * np.sqrt(1 + 1 / independent)
    return float(np.exp(logs.mean() + spread * stats.t.isf(unsure, max(4, independent - 1))))


def summarise(
    embeddings: np.ndarray,
    targets: Targets,
    groups: np.ndarray,
    counts: np.ndarray,
    first_feature: int | None,
    unsure: float,
) -> tuple[NoveltyDetector | None, np.ndarray]:
    """Return the summary, and each image's distance from one that was made without its group.

    Args:
        embeddings: (images, features) of `sample_rows`, from `first_feature` on.
        counts: (classes,) images in the whole training split.
        first_feature: Where a head on every stage has its last stage, already standardised.
            None for any other embedding.
        unsure: The share of familiar images that may be taken for unfamiliar ones.
    """
    folds = np.unique(groups, return_inverse=True)[1] % _FOLDS
    if not unsure or len(embeddings) < _LEAST_IMAGES or len(set(folds)) < _FOLDS:
        return None, np.zeros(len(embeddings), np.float32)
    empty = np.empty(0, np.float32)
    template = NoveltyDetector(0, first_feature is None, empty, empty, empty)
    features, distances = (
        np.asarray(template.features(embeddings)),
        np.empty(len(folds), np.float32),
    )
    for held in (folds == fold for fold in range(_FOLDS)):
        distances[held] = _subspace(template, features[~held]).distances(embeddings[held])[:, 0]
    limits = np.full(
        len(counts), max(1e-3, _limit(distances, unsure, len(set(groups)))), np.float32
    )
    truth = indicators(targets, len(counts))
    for number in np.flatnonzero(counts < _RARE * counts.mean()) if targets.ndim == 1 else ():
        if (own := truth[:, number]).sum() > 1:
            own_limit = _limit(distances[own], _RARE_UNSURE, len(set(groups[own])))
            limits[number] = max(limits[number], own_limit)
    summary = _subspace(template, features)
    return replace(summary, first_feature=first_feature or 0, limits=limits), distances


def widened(summary: NoveltyDetector, held_out: np.ndarray, unsure: float) -> NoveltyDetector:
    """Allow for held-out embeddings, which lie further out than those a network was trained on."""
    if len(held_out) < 2:
        return summary
    distances = np.asarray(replace(summary, first_feature=0).distances(held_out))[:, 0]
    limit = np.float32(_limit(distances, unsure, len(distances)))
    return replace(summary, limits=np.maximum(summary.limits, limit))


def novelty_of(
    summary: NoveltyDetector | None, embeddings: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    """(images, 1), for embeddings that already start at the summary's first feature."""
    if summary is None or not len(embeddings):
        return np.zeros((len(probabilities), 1), np.float32)
    return np.asarray(replace(summary, first_feature=0).novelty(embeddings, probabilities))
