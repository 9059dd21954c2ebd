"""The record of how a run divided its training split."""

from dataclasses import dataclass, fields
from enum import IntEnum
from pathlib import Path
from typing import Self

import numpy as np

from keras_convnets.core.files import read_arrays, write_arrays


class Role(IntEnum):
    TRAIN = 0
    TUNING = 1  # not learned from, but every choice is made on these
    HELD_OUT = 2  # only scored, where the user gave no validation split


@dataclass(frozen=True, eq=False)
class Split:
    """Each array has an entry for each image, in the training set's order."""

    digests: np.ndarray
    groups: np.ndarray
    roles: np.ndarray
    folds: np.ndarray  # for a solved head; otherwise all 0

    def rows(self, role: Role) -> np.ndarray:
        return np.flatnonzero(self.roles == role)

    def save(self, path: Path) -> None:
        write_arrays(path, vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**read_arrays(path, [field.name for field in fields(cls)]))
