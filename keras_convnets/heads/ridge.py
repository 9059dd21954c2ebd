"""Ridge regression from embeddings to 0/1 targets, with out-of-fold scores.

Nothing is stepped towards: each solution is one Cholesky factorisation.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from keras_convnets.heads.scaling import in_chunks

# From a view's number and images' rows to their (images, features) float32 embeddings.
Features = Callable[[int, np.ndarray], np.ndarray]
Views = tuple[int, ...]  # the first is 0, the image as it is, which is the one that is scored

# Past this many embeddings, a matrix of features by features is the cheaper one to factorise.
MOST_ROWS_FOR_KERNEL = 8000


def _factor(matrix: np.ndarray, penalty: float) -> tuple[np.ndarray, bool]:
    """The Cholesky factor of a symmetric matrix plus the penalty. It overwrites the matrix."""
    from scipy import linalg

    matrix[np.diag_indices_from(matrix)] += penalty
    return linalg.cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)


def _solve(factor: tuple[np.ndarray, bool], right: np.ndarray) -> np.ndarray:
    from scipy import linalg

    return linalg.cho_solve(factor, right, check_finite=False)


class KernelRidge:
    """For fewer embeddings than features. One inverse gives every fold's scores.

    With A the inverse of (X X' + penalty), leaving a fold f out changes its targets' fit by
    exactly -inverse(A[f, f]) (A Y)[f].
    """

    def __init__(
        self, features: Features, views: int, targets: np.ndarray, folds: np.ndarray
    ) -> None:
        self._targets, self._folds, rows = targets, folds, np.arange(len(targets))
        width = features(0, rows[:1]).shape[1]
        self._features = np.empty((views * len(rows), width), np.float32)
        for view in range(views):
            for chunk in in_chunks(rows):
                self._features[view * len(rows) + chunk] = features(view, chunk)
        self._kernel = self._features @ self._features.T

    def _system(self, views: Views, images: np.ndarray, penalty: float) -> tuple[np.ndarray, tuple]:
        rows = np.concatenate([view * len(self._targets) + images for view in views])
        # Each image counts once, however many views it has.
        return rows, _factor(self._kernel[np.ix_(rows, rows)], penalty * len(views))

    def out_of_fold(self, views: Views, penalties: Sequence[float]) -> list[np.ndarray]:
        """For each penalty, (images, classes) scores by a solution without the image's fold."""
        return [self._out_of_fold(views, penalty) for penalty in penalties]

    def _out_of_fold(self, views: Views, penalty: float) -> np.ndarray:
        from scipy.linalg import lapack

        _, factor = self._system(views, np.arange(len(self._targets)), penalty)
        coefficients = _solve(factor, np.tile(self._targets, (len(views), 1)))
        inverse, _ = lapack.spotri(factor[0], lower=True, overwrite_c=True)  # its lower half
        scores = self._targets.copy()
        for fold in np.unique(self._folds):
            images = np.flatnonzero(self._folds == fold)
            rows = np.flatnonzero(np.tile(self._folds == fold, len(views)))
            block = _factor(inverse[np.ix_(rows, rows)].T, 0)
            scores[images] -= _solve(block, coefficients[rows])[: len(images)]
        return scores

    def weights(self, views: Views, penalty: float, images: np.ndarray) -> np.ndarray:
        """The (features, classes) solution on the images in this mask."""
        rows, factor = self._system(views, np.flatnonzero(images), penalty)
        coefficients = np.zeros((len(self._features), self._targets.shape[1]), np.float32)
        coefficients[rows] = _solve(factor, np.tile(self._targets[images], (len(views), 1)))
        return self._features.T @ coefficients


class StreamingRidge:
    """For any number of embeddings, read a chunk at a time. Time grows linearly, and memory not."""

    def __init__(self, features: Features, targets: np.ndarray, folds: np.ndarray) -> None:
        self._features, self._targets, self._folds = features, targets, folds
        self._totals = lru_cache(1)(lambda views: self._sums(views, np.ones(len(targets), bool)))

    def _sums(self, views: Views, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The upper half of X'X, and X'Y."""
        from scipy.linalg import blas

        width = self._features(0, np.arange(1)).shape[1]
        gram = np.zeros((width, width), np.float32)
        moments = np.zeros((width, self._targets.shape[1]), np.float32)
        for view in views:
            for rows in filter(len, in_chunks(np.flatnonzero(images))):
                x = self._features(view, rows)
                blas.ssyrk(1.0, x.T, 1.0, gram.T, lower=True, overwrite_c=True)
                moments += x.T @ self._targets[rows]
        return gram, moments

    def _solutions(
        self, views: Views, penalties: Sequence[float], left_out: np.ndarray
    ) -> list[np.ndarray]:
        gram, moments = self._sums(views, left_out)
        total_gram, total_moments = self._totals(views)
        np.subtract(total_gram, gram, out=gram)
        return [
            _solve(_factor(gram.copy(), p * len(views)), total_moments - moments) for p in penalties
        ]

    def out_of_fold(self, views: Views, penalties: Sequence[float]) -> list[np.ndarray]:
        """For each penalty, (images, classes) scores by a solution without the image's fold."""
        scores = [np.empty_like(self._targets) for _ in penalties]
        for fold in np.unique(self._folds):
            solutions = self._solutions(views, penalties, self._folds == fold)
            for rows in in_chunks(np.flatnonzero(self._folds == fold)):
                x = self._features(0, rows)
                for own, weights in zip(scores, solutions, strict=True):
                    own[rows] = x @ weights
        return scores

    def weights(self, views: Views, penalty: float, images: np.ndarray) -> np.ndarray:
        """The (features, classes) solution on the images in this mask."""
        return self._solutions(views, [penalty], ~images)[0]
