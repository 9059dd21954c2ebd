"""Ridge regression with an unpenalised intercept, and its out-of-fold scores.

Without the intercept, centred features would let the other folds encode a held-out label.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product
from typing import Protocol

import numpy as np
from scipy import linalg

Views = tuple[int, ...]  # the first is 0, the image as it is, which is the one that is scored
# For targets that were derived from other images' labels: from a mask of the images that are left
# out, to the (images, classes) targets that the others would have without them.
TargetsWithout = Callable[[np.ndarray], np.ndarray]

# Past this many images times views, a matrix of features by features is the cheaper one.
MAX_KERNEL_ROWS = 8000

_CHUNK_ROWS = 1000  # their features take about 100 MB
# As a share of the matrix's trace. Under a smaller penalty, float32 cannot factorise duplicates.
_MIN_PENALTY = 1e-6


class Features(Protocol):
    """A (views, images, features) float32 array, or what reads as one without being in memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, view_and_images: tuple[int, np.ndarray], /) -> np.ndarray: ...


def fits_kernel(features: Features) -> bool:
    return features.shape[0] * features.shape[1] <= MAX_KERNEL_ROWS


def in_chunks(rows: np.ndarray) -> list[np.ndarray]:
    """At least one chunk, even of no rows."""
    return np.split(rows, range(_CHUNK_ROWS, len(rows), _CHUNK_ROWS))


def fold_masks(folds: np.ndarray) -> list[np.ndarray]:
    """An image with a negative number is in no fold: it is always learned, and never scored."""
    return [folds == fold for fold in np.unique(folds[folds >= 0])]


def _cholesky(matrix: np.ndarray, penalty: float) -> tuple[np.ndarray, bool]:
    """The factor of a symmetric matrix's upper half plus the penalty. It overwrites the matrix."""
    matrix[np.diag_indices_from(matrix)] += max(penalty, _MIN_PENALTY * matrix.trace())
    return linalg.cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)


class KernelRidge:
    """For fewer rows than features. One inverse gives the scores without any set of images.

    With A the inverse of (X X' + penalty), less the intercept's direction, leaving out the rows s
    changes their fit from Y[s] by exactly -inverse(A[s, s]) (A Y)[s].
    """

    def __init__(self, features: Features, targets: TargetsWithout, folds: np.ndarray) -> None:
        self._targets_without, self._folds = targets, folds
        self._targets = targets(np.zeros(len(folds), bool))
        self._features = np.empty(features.shape, np.float32)
        for view, own in enumerate(self._features):
            for rows in in_chunks(np.arange(len(folds))):
                own[rows] = features[view, rows]
        self._features = self._features.reshape(-1, features.shape[-1])
        self._kernel = self._features @ self._features.T

    def _solve(
        self, views: Views, penalty: float, images: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The kernel's rows, its factor, the dual coefficients and the intercept."""
        rows = np.concatenate([view * len(images) + np.flatnonzero(images) for view in views])
        # Each image counts once, however many views it has.
        factor = _cholesky(self._kernel[np.ix_(rows, rows)], penalty * len(views))
        targets = np.tile(self._targets_without(~images)[images], (len(views), 1))
        by_one = linalg.cho_solve(factor, np.ones(len(rows), np.float32), check_finite=False)
        intercept = by_one @ targets / by_one.sum()
        dual = linalg.cho_solve(factor, targets - intercept, check_finite=False)
        return rows, factor[0], dual, intercept

    def fit(
        self, views: Views, penalty: float, images: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The (features, classes) weights and (classes,) intercept, on the images in this mask."""
        rows, _, dual, intercept = self._solve(views, penalty, images)
        coefficients = np.zeros((len(self._features), dual.shape[1]), np.float32)
        coefficients[rows] = dual
        return self._features.T @ coefficients, intercept

    def out_of_fold(
        self, views: Views, penalties: Sequence[float], holdouts: Sequence[np.ndarray]
    ) -> list[list[np.ndarray]]:
        """For each penalty and each holdout mask, (images, classes) scores.

        Each image is scored by a solution without its own fold and without the holdout.
        """
        return [self._out_of_fold(views, penalty, holdouts) for penalty in penalties]

    def _out_of_fold(
        self, views: Views, penalty: float, holdouts: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        _, factor, dual, _ = self._solve(views, penalty, np.ones(len(self._folds), bool))
        inverse, _ = linalg.lapack.spotri(factor, lower=True, overwrite_c=True)  # its lower half
        by_one = linalg.blas.ssymv(1.0, inverse, np.ones(len(inverse), np.float32), lower=True)
        inverse = linalg.blas.ssyr(-1 / by_one.sum(), by_one, a=inverse, lower=1, overwrite_a=1)
        scores_without: dict[bytes, np.ndarray] = {}  # two folds leave each other out alike

        def scores_of(left_out: np.ndarray) -> np.ndarray:
            if left_out.all():
                return np.zeros_like(self._targets)
            if (key := left_out.tobytes()) not in scores_without:
                rows = np.flatnonzero(np.tile(left_out, len(views)))
                targets, own_dual = self._targets_without(left_out), dual
                if not np.array_equal(targets, self._targets):
                    tiled = np.tile(targets, (len(views), 1))
                    own_dual = linalg.blas.ssymm(1.0, inverse, tiled, lower=True)
                block = np.tril(inverse[np.ix_(rows, rows)])
                change = np.linalg.solve(block + np.tril(block, -1).T, own_dual[rows])
                scores_without[key] = targets[left_out] - change[: left_out.sum()]
            return scores_without[key]

        results = [np.zeros_like(self._targets) for _ in holdouts]
        for scores, holdout in zip(results, holdouts, strict=True):
            for held in fold_masks(self._folds):
                scores[held] = scores_of(held | holdout)[held[held | holdout]]
        return results


class StreamingRidge:
    """`KernelRidge` for any number of rows, read a chunk at a time. Its memory does not grow."""

    def __init__(self, features: Features, targets: TargetsWithout, folds: np.ndarray) -> None:
        self._features, self._targets_without, self._folds = features, targets, folds
        self._targets = targets(np.zeros(len(folds), bool))
        self._totals = lru_cache(1)(lambda views: self._sums(views, np.ones(len(folds), bool)))

    def _sums(self, views: Views, images: np.ndarray) -> list[np.ndarray]:
        """The upper half of X'X, X'Y, and the column sums of X and of Y."""
        width = self._features.shape[-1]
        gram, x_sum = np.zeros((width, width), np.float32), np.zeros(width, np.float32)
        moments = np.zeros((width, self._targets.shape[1]), np.float32)
        for view in views:
            for rows in filter(len, in_chunks(np.flatnonzero(images))):
                x = self._features[view, rows]
                linalg.blas.ssyrk(1.0, x.T, 1.0, gram.T, lower=True, overwrite_c=True)
                moments += x.T @ self._targets[rows]
                x_sum += x.sum(0)
        return [gram, moments, x_sum, len(views) * self._targets[images].sum(0)]

    def _solutions(
        self, views: Views, penalties: Sequence[float], images: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        pairs = zip(self._totals(views), self._sums(views, ~images), strict=True)
        gram, moments, x_sum, y_sum = (np.subtract(total, part, out=part) for total, part in pairs)
        changes = self._targets_without(~images) - self._targets
        for view, rows in product(views, in_chunks(np.flatnonzero(images & changes.any(1)))):
            moments += self._features[view, rows].T @ changes[rows]
            y_sum += changes[rows].sum(0)
        count = np.float32(max(1, len(views) * images.sum()))
        linalg.blas.ssyr(-1 / count, x_sum, a=gram.T, lower=1, overwrite_a=1)  # centres it
        moments -= np.outer(x_sum, y_sum / count)
        solutions = []
        for penalty in penalties:
            factor = _cholesky(gram.copy(), penalty * len(views))
            weights = linalg.cho_solve(factor, moments, check_finite=False)
            solutions.append((weights, (y_sum - x_sum @ weights) / count))
        return solutions

    def fit(
        self, views: Views, penalty: float, images: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._solutions(views, [penalty], images)[0]

    def out_of_fold(
        self, views: Views, penalties: Sequence[float], holdouts: Sequence[np.ndarray]
    ) -> list[list[np.ndarray]]:
        """Every holdout gets the plain out-of-fold scores, since each would cost as much again.

        With so many rows, a holdout hardly moves the few settings that others' scores decide.
        """
        scores = [np.zeros_like(self._targets) for _ in penalties]
        for held in fold_masks(self._folds):
            solutions = self._solutions(views, penalties, ~held)
            for rows in in_chunks(np.flatnonzero(held)):
                x = self._features[0, rows]
                for own, (weights, intercept) in zip(scores, solutions, strict=True):
                    own[rows] = x @ weights + intercept
        return [[own] * len(holdouts) for own in scores]


def solver_for(
    features: Features, targets: TargetsWithout, folds: np.ndarray
) -> KernelRidge | StreamingRidge:
    """The cheaper of the two. `folds` are (images,) numbers."""
    return (KernelRidge if fits_kernel(features) else StreamingRidge)(features, targets, folds)
