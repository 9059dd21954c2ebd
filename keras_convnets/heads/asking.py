"""Which images to ask a label for: typical ones first, then close calls that are spread out.

Greedy facility location: each pick most raises the images' cosines to their nearest labelled
one. A class that nobody has named lies far from every label, so it draws a pick too.
"""

import numpy as np

_TYPICAL_LABELS = 20  # with fewer, a margin says little
_CLOSE_CALL = 8.0  # an image weighs exp(-this * margin)
_MAX_IMAGES = 2000  # a larger pool is sampled, which bounds the time


def margins(scores: np.ndarray) -> np.ndarray:
    """(images,) how far the best of a regression's (images, classes) scores leads."""
    if scores.shape[1] < 2:
        return np.zeros(len(scores), np.float32)
    return np.diff(np.partition(scores, -2)[:, -2:])[:, 0]


def next_to_label(
    vectors: np.ndarray,
    groups: np.ndarray,
    labelled: np.ndarray,
    may_ask: np.ndarray,
    margin: np.ndarray,
    count: int,
) -> list[int]:
    """Up to `count` rows, of which no two share a group.

    Args:
        vectors: (images, features) of length 1.
        groups: (images,) numbers. A group with a label is asked about only when all have one.
        labelled: (images,) a mask.
        may_ask: (images,) a mask of the unlabelled images to choose from.
        margin: (images,) from `margins`.
    """
    weights = np.exp(-_CLOSE_CALL * margin * (labelled.sum() >= _TYPICAL_LABELS))
    rows, size = np.flatnonzero(may_ask), max(_MAX_IMAGES, 2 * count)
    if len(rows) > size:  # drawn by weight, so that each then counts the same
        keys = np.random.default_rng(labelled.sum()).exponential(size=len(rows)) / weights[rows]
        cut = np.partition(keys, size)[size]
        rows = rows[keys < cut]
        weights = weights / -np.expm1(-weights * cut)
    own, weights = vectors[rows], weights[rows].astype(np.float32)
    cosines = own @ own.T
    nearest = (own @ vectors[labelled].T).max(1, initial=-1)
    is_new, is_free = ~np.isin(groups[rows], groups[labelled]), np.ones(len(rows), bool)
    gains = np.maximum(cosines - nearest, 0) @ weights
    picks: list[int] = []
    while len(picks) < count and is_free.any():
        allowed = is_free & is_new if (is_free & is_new).any() else is_free
        pick = int(np.where(allowed, gains, -np.inf).argmax())
        nearer = np.flatnonzero(cosines[pick] > nearest)
        # What the pick now covers is no longer anyone else's gain.
        covered = cosines[nearer].T.clip(nearest[nearer], cosines[pick, nearer]) - nearest[nearer]
        gains -= covered @ weights[nearer]
        nearest[nearer] = cosines[pick, nearer]
        is_free &= groups[rows] != groups[rows[pick]]
        picks.append(int(rows[pick]))
    return picks
