"""Labelling a pool of unlabelled images, for a head to learn from.

A ridge regression on the labelled images makes the first guesses. In each further round, an
image's guess is what all the other images' guesses predict for it.
"""

import numpy as np
from scipy import special

from keras_convnets.data.bursts import whiten
from keras_convnets.data.classes import Targets, indicators
from keras_convnets.data.near_duplicates import unit_rows
from keras_convnets.heads import ridge
from keras_convnets.heads.novelty import fit_novelty_detector

PENALTY = 0.08  # beside rows of length 1

_SHARPNESS = 10  # from a regression's scores to logits
_ROUNDS = 3
_SAMPLED_IMAGES = 1500
_FOREIGN_SHARE = 0.04  # of the images that do belong, which may be taken for foreign ones


class PseudoLabeller:
    """`vectors` are (images, features) of length 1, and the first have these `targets`."""

    def __init__(self, vectors: np.ndarray, targets: Targets, classes: int) -> None:
        self._vectors, self._truth = vectors, indicators(targets, classes).astype(np.float32)
        self._has_several_labels = targets.ndim == 2
        labelled = vectors[None, : len(targets)]
        self._ridge = ridge.solver_for(labelled, lambda _: self._truth, np.zeros(len(targets)))
        self._whitened = whiten(np.pad(vectors, [(0, 0), (0, 1)], constant_values=1), PENALTY)
        self._leverages = np.einsum("ij,ij->i", self._whitened, self._whitened)[:, None]
        self._known: dict[bytes, np.ndarray] = {}

    def targets_without(self, left_out: np.ndarray) -> np.ndarray:
        """(unlabelled, classes) probabilities, in which the labels in this mask have no part."""
        if (key := left_out.tobytes()) not in self._known:
            self._known[key] = self._guess(~left_out)[len(left_out) :]
        return self._known[key]

    def _guess(self, known: np.ndarray) -> np.ndarray:
        if not known.any():
            return np.zeros((len(self._vectors), self._truth.shape[1]), np.float32)
        weights, intercept = self._ridge.fit((0,), PENALTY, known)
        scores = self._vectors @ weights + intercept
        if self._has_several_labels:
            return special.expit(_SHARPNESS * (scores - 0.5))
        rows = np.flatnonzero(known)
        for _ in range(_ROUNDS):
            guesses = special.softmax(_SHARPNESS * scores, 1)
            guesses[rows] = self._truth[rows]
            # Without this, each round would let the common classes swallow more of the rare ones.
            sizes = np.maximum(guesses.sum(0), 1)
            guesses *= np.sqrt(sizes.mean() / sizes)
            fitted = self._whitened @ (self._whitened.T @ guesses)
            scores = (fitted - self._leverages * guesses) / (1 - self._leverages)
        return special.softmax(_SHARPNESS * scores, 1)


def find_foreign(
    labelled: np.ndarray, groups: np.ndarray, rejected: np.ndarray, pool: np.ndarray
) -> np.ndarray:
    """A mask of the pool's images that seem to belong to no class. No class's label has a part.

    Args:
        labelled: (images, features), like `rejected` and `pool`.
        groups: (labelled images,) numbers.
        rejected: Images that someone marked as none of the classes. There may be none.
    """
    one_class, is_foreign = np.zeros(len(labelled), int), np.zeros(len(pool), bool)
    rows = slice(None, None, 1 + len(labelled) // _SAMPLED_IMAGES)
    detector, _ = fit_novelty_detector(
        labelled[rows], one_class[rows], groups[rows], np.ones(1), _FOREIGN_SHARE
    )
    if detector:
        is_foreign |= detector.distances(pool)[:, 0] > detector.limits[0]
    if len(rejected):
        known = unit_rows(np.vstack([labelled, rejected]))[None]
        marks = (np.arange(known.shape[1]) >= len(labelled)).astype(np.float32)[:, None]
        solver = ridge.solver_for(known, lambda _: marks, np.zeros(len(marks)))
        weights, intercept = solver.fit((0,), PENALTY, np.ones(len(marks), bool))
        is_foreign |= (unit_rows(pool.copy()) @ weights + intercept)[:, 0] > 0.5
    return is_foreign
