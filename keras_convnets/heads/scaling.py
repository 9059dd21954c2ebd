"""Putting pooled features on one scale, so that no layer drowns the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np


class Segment(NamedTuple):
    """Neighbouring features that are scaled together, such as one layer's channel means."""

    width: int
    share: float  # of a scaled row's squared length


@dataclass(frozen=True, eq=False)
class FeatureScaler:
    """Centres features, and scales them so that a row is about 1 long. It knows no labels."""

    mean: np.ndarray  # (features,)
    factor: np.ndarray  # (features,)

    @classmethod
    def fit(cls, features: np.ndarray, segments: Sequence[Segment]) -> Self:
        """From (images, features) float32, whose columns are these segments in order."""
        ends = np.cumsum([segment.width for segment in segments])
        factors = []
        for segment, spread in zip(segments, np.split(features.std(0), ends[:-1]), strict=True):
            # Halfway to unit variance. Going all the way raises the noise of nearly dead features.
            factor = 1 / np.sqrt(spread + 0.1 * spread.mean() + 1e-4)
            length = max(np.linalg.norm(spread * factor), 1e-2)
            factors.append(factor * np.sqrt(segment.share) / length)
        return cls(features.mean(0), np.concatenate(factors, dtype=np.float32))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (features - self.mean) * self.factor
