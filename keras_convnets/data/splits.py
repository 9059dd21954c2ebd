"""Folds and held-out parts, by class and by group, from the images' contents and a seed."""

from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from keras_convnets.core.files import read_arrays, write_arrays
from keras_convnets.data.classes import Targets, class_counts, rarest_classes


class Role(IntEnum):
    TRAIN = 0
    TUNING = 1  # not learned from, but every choice is made on these
    HELD_OUT = 2  # only scored, where the user gave no validation split


@dataclass(frozen=True, eq=False)
class Split:
    """How a run divided its training images. The first four arrays have an entry for each."""

    digests: np.ndarray
    groups: np.ndarray
    roles: np.ndarray  # for training by steps
    folds: np.ndarray  # for a solved head; otherwise all 0
    # The digests of all the images that the starting weights had learned from.
    inherited: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    # And of the unlabelled images that the head learned from.
    pool: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @property
    def fold_count(self) -> int:
        return len(np.unique(self.folds))

    @property
    def memorised(self) -> np.ndarray:
        """A mask of the inherited images, and of the others in their groups."""
        return np.isin(self.groups, self.groups[np.isin(self.digests, self.inherited)])

    def rows(self, role: Role) -> np.ndarray:
        return np.flatnonzero(self.roles == role)

    def save(self, path: Path) -> None:
        write_arrays(path, vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**read_arrays(path, ["digests", "groups", "roles", "folds"]))


class _Order(NamedTuple):
    """The groups, shuffled within their rarest class. Each array has an entry for each image."""

    stratum: np.ndarray  # its group's rarest class
    start: np.ndarray  # how many of that class's images lie before its group
    size: np.ndarray  # of its group
    total: np.ndarray  # of its stratum


def _shuffle(
    targets: Targets, groups: np.ndarray, digests: np.ndarray, seed: int, last: np.ndarray
) -> _Order:
    """The groups of the images in the mask `last` go to the end."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    # An odd multiplier permutes the digests, which are random already.
    scrambled = digests * (np.random.default_rng(seed).integers(2**63, dtype=np.uint64) | 1)
    rank = np.full(len(sizes), np.iinfo(np.uint64).max, np.uint64)
    stratum = np.full(len(sizes), np.iinfo(np.int64).max)
    np.minimum.at(rank, groups, scrambled)
    np.minimum.at(stratum, groups, rarest_classes(targets))
    order = np.lexsort((rank, np.bincount(groups, last) > 0, stratum))
    totals, start = np.bincount(stratum, sizes).astype(int), np.empty_like(sizes)
    start[order] = np.cumsum(sizes[order]) - sizes[order]
    start -= (np.cumsum(totals) - totals)[stratum]
    return _Order(*(values[groups] for values in (stratum, start, sizes, totals[stratum])))


def group_holdout(
    targets: Targets,
    groups: np.ndarray,
    digests: np.ndarray,
    seed: int,
    fraction: float,
    at_least_one: bool = False,
    barred: np.ndarray | None = None,
) -> np.ndarray:
    """A mask of about this share of each class, in whole groups, that leaves some of every class.

    No image in the mask `barred` is taken.
    """
    barred = np.zeros(len(groups), bool) if barred is None else barred
    order = _shuffle(targets, groups, digests, seed, barred)
    # One large group would fill a class's share with a single thing.
    too_large = order.size > np.maximum(1, fraction * order.total)
    order = _shuffle(targets, groups, digests, seed, barred | too_large)
    taken = order.start + order.size / 2 <= fraction * order.total
    if at_least_one:
        taken |= order.start == 0
    taken &= (order.start + order.size < order.total) & ~np.isin(groups, groups[barred])
    # A class may occur only in groups that a rarer class placed.
    lost = class_counts(targets[~taken], len(class_counts(targets))) == 0
    has_lost = lost[targets] if targets.ndim == 1 else targets[:, lost].any(1)
    return taken & ~np.isin(groups, groups[has_lost])


def stratified_group_folds(
    targets: Targets, groups: np.ndarray, digests: np.ndarray, seed: int, max_folds: int
) -> np.ndarray:
    """A fold number for each image, so that each fold takes the same share of every class.

    A fold that thinned only some classes would score those too low. So there are no more folds
    than the median class has groups.
    """
    order = _shuffle(targets, groups, digests, seed, np.zeros(len(groups), bool))
    by_stratum = np.bincount(order.stratum, 1 / order.size).round()
    typical = np.median(by_stratum[by_stratum > 1]) if (by_stratum > 1).any() else 2
    count = max_folds if targets.ndim == 2 else min(int(typical), max_folds)
    return (count * (order.start + order.size / 2) / order.total).astype(np.uint8)
