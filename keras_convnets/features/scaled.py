"""Pooled features as the head's `Standardize` layer gives them: centred, and about 1 long."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from keras_convnets.data.images.survey import Checked
from keras_convnets.features.embedding import FeatureStore
from keras_convnets.heads.scaling import FeatureScaler

_SAMPLED_IMAGES = 2000


@dataclass(frozen=True)
class ScaledFeatures:
    """Reads as a (views, images, features) array, as `features[view, rows]`."""

    store: FeatureStore
    images: Sequence[Checked]
    scalers: dict[str, FeatureScaler]  # of the blocks that are read, in order

    @classmethod
    def fit(cls, store: FeatureStore, images: Sequence[Checked]) -> Self:
        sample = images[:: 1 + len(images) // _SAMPLED_IMAGES]
        scalers = {
            name: FeatureScaler.fit(store.rows([name], 0, sample), block.segments)
            for name, block in store.blocks.items()
            if block.segments
        }
        return cls(store, images, scalers)

    @cached_property
    def scaler(self) -> FeatureScaler:
        means, factors = zip(*((x.mean, x.factor) for x in self.scalers.values()), strict=True)
        return FeatureScaler(np.concatenate(means), np.concatenate(factors))

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.store.plan.views), len(self.images), len(self.scaler.mean)

    def unscaled(self, view: int, rows: np.ndarray) -> np.ndarray:
        return self.store.rows(list(self.scalers), view, [self.images[row] for row in rows])

    def __getitem__(self, view_and_rows: tuple[int, np.ndarray]) -> np.ndarray:
        return self.scaler(self.unscaled(*view_and_rows))

    def of(self, images: Sequence[Checked]) -> Self:
        """Other images in the store, on the same scale."""
        return replace(self, images=images)

    def only(self, *blocks: str) -> Self:
        return replace(self, scalers={name: self.scalers[name] for name in blocks})
