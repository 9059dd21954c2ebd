"""Embeddings as the head's `Standardize` layer gives them: centred, and about 1 long."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from keras_convnets.core.architectures import Architecture
from keras_convnets.features.embedding import Embeddings
from keras_convnets.heads.scaling import FeatureScaler, Segment
from keras_convnets.models import stage_head

# Each statistic's share of an embedding's squared length, spread evenly over its layers.
_MEAN_SHARE, _MAX_SHARE, _COVARIANCE_SHARE = 0.4, 0.2, 0.4
_SAMPLED_IMAGES = 2000


@dataclass(frozen=True)
class ScaledFeatures:
    """Reads as a (views, training images, features) array, from the feature `first` on."""

    embeddings: Embeddings
    images: int
    scaler: FeatureScaler
    segments: list[Segment]
    first_mean: int  # the features before this are covariances
    first_of_last_stage: int
    first: int = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.embeddings.views), self.images, len(self.scaler.mean) - self.first

    def __getitem__(self, view_and_images: tuple[int, np.ndarray]) -> np.ndarray:
        rows = self.embeddings.pooled(*view_and_images, self.first)
        rows -= self.scaler.mean[self.first :]
        rows *= self.scaler.factor[self.first :]
        return rows

    def starting_at(self, first: int) -> Self:
        return replace(self, first=first)

    def scaling_from(self, first: int) -> tuple[FeatureScaler, list[Segment]]:
        """The scaler and the segments of the features from `first` on."""
        ends = np.cumsum([segment.width for segment in self.segments])
        scaler = FeatureScaler(self.scaler.mean[first:], self.scaler.factor[first:])
        return scaler, self.segments[(ends <= first).sum() :]


def scale(embeddings: Embeddings, images: int, architecture: Architecture) -> ScaledFeatures:
    """Fit on the first `images`, which are the training ones. No label is looked at."""
    columns, segments = embeddings.columns, []
    for name, tap in stage_head.pool_names(architecture).items():
        width = columns[name].stop - columns[name].start
        if name == stage_head.pool_name(tap):
            shares = _MEAN_SHARE, _MAX_SHARE
            segments += [Segment(width // 2, share / len(architecture.taps)) for share in shares]
        else:
            segments.append(Segment(width, _COVARIANCE_SHARE / len(architecture.covariances)))
    sample = embeddings.pooled(0, range(0, images, 1 + images // _SAMPLED_IMAGES))
    first_mean, last_stage = (
        columns[stage_head.pool_name(tap)].start
        for tap in (architecture.taps[0], architecture.novelty_from)
    )
    scaler = FeatureScaler.fit(sample, segments)
    return ScaledFeatures(embeddings, images, scaler, segments, first_mean, last_stage)
