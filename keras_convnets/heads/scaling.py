"""Putting a head's pooled features on one scale, so that no layer drowns the others."""

from dataclasses import dataclass

import numpy as np

from keras_convnets.core.architectures import Architecture
from keras_convnets.features.embedding import Embeddings
from keras_convnets.models import stage_head

# Each statistic's share of an embedding's squared length, spread evenly over its layers.
_SHARES = {"mean": 0.4, "max": 0.2, "covariance": 0.4}
_SAMPLED_IMAGES = 2000
_CHUNK_ROWS = 1000


def in_chunks(rows: np.ndarray) -> list[np.ndarray]:
    """One chunk at least, each few enough rows that their embeddings take about 100 MB."""
    return np.split(rows, range(_CHUNK_ROWS, len(rows), _CHUNK_ROWS))


@dataclass(frozen=True)
class Standardized:
    """Embeddings as the head's `Standardize` layer gives them: centred, about 1 long."""

    embeddings: Embeddings
    mean: np.ndarray  # (features,)
    factor: np.ndarray  # (features,)
    first_mean: int  # the features before this are covariances
    first_of_last_stage: int

    def __call__(self, view: int, images: np.ndarray, first: int = 0) -> np.ndarray:
        """(images, features) from the feature `first` on."""
        rows = self.embeddings.pooled(view, images, first)
        rows -= self.mean[first:]
        rows *= self.factor[first:]
        return rows


def standardize(embeddings: Embeddings, images: int, architecture: Architecture) -> Standardized:
    """Fit on the first `images`, which are the training ones. No label is looked at."""
    columns = embeddings.columns
    pools = [columns[stage_head.pool_name(tap)] for tap in architecture.taps]
    blocks = {
        "mean": [slice(pool.start, (pool.start + pool.stop) // 2) for pool in pools],
        "max": [slice((pool.start + pool.stop) // 2, pool.stop) for pool in pools],
        "covariance": [
            columns[stage_head.covariance_name(tap)] for tap in architecture.covariances
        ],
    }
    sample = embeddings.pooled(0, range(0, images, 1 + images // _SAMPLED_IMAGES))
    mean, spread = sample.mean(0), sample.std(0)
    factor = np.empty_like(mean)
    for statistic, own_blocks in blocks.items():
        for block in own_blocks:
            # Halfway to unit variance. Going all the way raises the noise of nearly dead features.
            factor[block] = 1 / np.sqrt(spread[block] + 0.1 * spread[block].mean() + 1e-4)
            length = max(np.linalg.norm(spread[block] * factor[block]), 1e-2)
            factor[block] *= np.sqrt(_SHARES[statistic] / len(own_blocks)) / length
    last_stage = columns[stage_head.pool_name(architecture.novelty_from)]
    return Standardized(embeddings, mean, factor, pools[0].start, last_stage.start)
