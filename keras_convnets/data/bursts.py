"""Finding shots of one thing by their embeddings: tilted or cropped copies, and bursts.

Plain cosines mostly tell that two images share a class, or a black border. Whitening removes
what many images share. After it, an image's nearest stranger lies near 0.15 whatever the number
of images, and its copies from 0.3 up. Those figures held for GoogLeNet and VGG16 alike.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.cluster import hierarchy

from keras_convnets.data.classes import Targets
from keras_convnets.data.near_duplicates import (
    EXACT_UP_TO,
    connected,
    pairs_sharing,
    tree_leaves,
    unit_rows,
)

_SKETCH_WIDTH = 2048
_COPY_COSINE = 0.27
# The data comes in bursts if, with its copies joined, the median nearest cosine is still this.
_BURSTY_FROM = 0.21
_BURST_COSINE = 0.06
# Joined copies stand out more, so a second round finds those that the first missed.
_ROUNDS = 2
_SAMPLED_IMAGES = 500
_LEAF_SIZE, _TREES = 1024, 3


class Shots(NamedTuple):
    """(pairs, 2) indices that link images."""

    copies: np.ndarray
    bursts: np.ndarray  # none, unless the data as a whole comes in bursts


def sketch(features: np.ndarray) -> np.ndarray:
    """From (images, features) to shorter rows with nearly the same cosines: a count sketch."""
    count, width = features.shape[1], min(features.shape[1], _SKETCH_WIDTH)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)
    padded = np.pad(features * signs, [(0, 0), (0, -count % width)])
    return padded.reshape(len(features), padded.shape[1] // width, width).sum(1)


def find_shots(embeddings: np.ndarray, targets: Targets, known: np.ndarray) -> Shots:
    """Link the images that show the same thing.

    Args:
        embeddings: (images, features), each the sketched mean of an image's views.
        targets: A copy has its original's label, while a burst may cross classes.
        known: (pairs, 2) indices of images that are linked already.
    """
    count, copies = len(embeddings), np.empty((0, 2), int)
    embeddings = unit_rows(embeddings - embeddings.mean(0))

    def group_vectors() -> tuple[np.ndarray, np.ndarray]:
        groups = connected(count, known, copies)
        members = sparse.csr_array((np.ones(count, np.float32), (groups, np.arange(count))))
        return groups, _whitened(members @ embeddings)

    groups, vectors = group_vectors()
    for _ in range(_ROUNDS):
        clusters = _clusters(vectors, _COPY_COSINE, _LEAF_SIZE, _TREES)[groups]
        copies = np.concatenate([copies, pairs_sharing(np.column_stack([clusters, targets]))])
        groups, vectors = group_vectors()
        if _median_nearest(vectors) < _BURSTY_FROM:
            return Shots(copies, copies[:0])
    vectors = _whitened(embeddings)
    if _median_nearest(vectors) < _median_nearest(_unclustered_like(vectors)):
        return Shots(copies, copies[:0])  # near only because the images vary in few ways
    # One tree, since at so low a cosine the clusters of several would chain into one.
    bursts = _clusters(vectors, _BURST_COSINE, EXACT_UP_TO, trees=1)
    return Shots(copies, pairs_sharing(bursts))


def whiten(vectors: np.ndarray, penalty: float) -> np.ndarray:
    """Rows in which each direction counts the less, the more rows share it. It may overwrite.

    Their products are the hat matrix of a ridge regression with this penalty.
    """
    if len(vectors) < vectors.shape[1]:  # the same cosines in fewer columns
        vectors = linalg.qr(vectors.T, mode="r")[0][: len(vectors)].T
    scatter = vectors.T @ vectors + penalty * np.eye(vectors.shape[1], dtype=np.float32)
    factor = linalg.cholesky(scatter, lower=True, check_finite=False)
    return linalg.solve_triangular(factor, vectors.T, lower=True, overwrite_b=True).T


def _whitened(vectors: np.ndarray) -> np.ndarray:
    return unit_rows(whiten(unit_rows(vectors - vectors.mean(0)), 1.0), min_length=1e-6)


def _unclustered_like(vectors: np.ndarray) -> np.ndarray:
    """As many random unit rows, with the same spread along the principal directions."""
    spreads = np.sqrt(np.maximum(np.linalg.eigvalsh(vectors.T @ vectors), 0))
    return unit_rows(np.random.default_rng(0).standard_normal(vectors.shape, np.float32) * spreads)


def _median_nearest(vectors: np.ndarray) -> float:
    rows = np.arange(0, len(vectors), 1 + len(vectors) // _SAMPLED_IMAGES)
    cosines = vectors[rows] @ vectors.T
    cosines[np.arange(len(rows)), rows] = -1
    return float(np.median(cosines.max(1)))


def _clusters(vectors: np.ndarray, min_cosine: float, leaf_size: int, trees: int) -> np.ndarray:
    """A cluster number for each unit row, by average linkage."""
    everything, pairs = [np.arange(len(vectors))], [np.empty((0, 2), int)]
    is_large = len(vectors) > EXACT_UP_TO
    for rows in tree_leaves(vectors, leaf_size, trees) if is_large else everything:
        cosines = vectors[rows] @ vectors[rows].T
        np.fill_diagonal(cosines, 0)
        near = np.flatnonzero(cosines.max(1) > min_cosine)
        if len(near) > 1:
            distances = 1 - cosines[np.ix_(near, near)][np.triu_indices(len(near), 1)]
            tree = hierarchy.linkage(np.maximum(distances, 0), "average")
            pairs.append(
                rows[near][pairs_sharing(hierarchy.fcluster(tree, 1 - min_cosine, "distance"))]
            )
    return connected(len(vectors), *pairs)
