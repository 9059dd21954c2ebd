"""Dividing images by class and by group, from their contents and a seed alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keras_convnets.core.errors import UserError
from keras_convnets.data.classes import Targets, class_counts
from keras_convnets.data.examples import Example
from keras_convnets.data.near_duplicates import connected, pairs_sharing

# Images that look alike and make up this much of a class are what the class looks like.
_WHOLE_CLASS = 0.8


def stated_groups(examples: Sequence[Example], pattern: str | None) -> list[str | None]:
    """Each example's group: from its path by the regular expression, or else from its table."""
    if pattern is None:
        return [example.group for example in examples]
    groups: list[str | None] = []
    for example in examples:
        if not (match := re.search(pattern, example.name.replace("\\", "/"))):
            raise UserError(f"The group pattern {pattern!r} does not match {example.name}.")
        groups.append("/".join(filter(None, match.groups())) or match[0])
    return groups


def certain_links(digests: np.ndarray, groups: Sequence[str | None]) -> np.ndarray:
    """(pairs, 2) indices that link identical files, and those of one stated group."""
    stated = np.flatnonzero([group is not None for group in groups])
    by_group = stated[pairs_sharing(np.array([groups[index] for index in stated.tolist()], str))]
    return np.concatenate([pairs_sharing(digests), by_group])


def rarest_classes(targets: Targets) -> np.ndarray:
    """Each image's rarest class, as its rank by rarity; past them all for an image with none."""
    counts = class_counts(targets)
    ranks = np.argsort(np.argsort(counts, kind="stable"))
    return ranks[targets] if targets.ndim == 1 else np.where(targets, ranks, len(ranks)).min(1)


def join_groups(certain: np.ndarray, likely: np.ndarray, targets: Targets) -> np.ndarray:
    """A group number for each image. Likely links are ignored where they would swallow a class."""
    groups, strata = connected(len(targets), certain, likely), rarest_classes(targets)
    pairs, sizes = np.unique(np.stack([groups, strata]), axis=1, return_counts=True)
    too_large = pairs[0, (sizes > 1) & (sizes > _WHOLE_CLASS * np.bincount(strata)[pairs[1]])]
    if not len(too_large):
        return groups
    return connected(len(targets), certain, likely[~np.isin(groups[likely[:, 0]], too_large)])


@dataclass(frozen=True)
class Deck:
    """The groups, shuffled within their rarest class. Each array has an entry for each image."""

    targets: Targets
    groups: np.ndarray
    stratum: np.ndarray  # its group's rarest class
    start: np.ndarray  # how many of that class's images lie before its group
    size: np.ndarray  # of its group
    total: np.ndarray  # of its stratum

    @classmethod
    def shuffled(
        cls, targets: Targets, groups: np.ndarray, digests: np.ndarray, seed: int
    ) -> "Deck":
        _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        # An odd multiplier permutes the digests, which are random already.
        scrambled = digests * (np.random.default_rng(seed).integers(2**63, dtype=np.uint64) | 1)
        rank = np.full(len(sizes), np.iinfo(np.uint64).max, np.uint64)
        stratum = np.full(len(sizes), np.iinfo(np.int64).max)
        np.minimum.at(rank, groups, scrambled)
        np.minimum.at(stratum, groups, rarest_classes(targets))
        order, totals = np.lexsort((rank, stratum)), np.bincount(stratum, sizes).astype(int)
        start = np.empty_like(sizes)
        start[order] = np.cumsum(sizes[order]) - sizes[order]
        start -= (np.cumsum(totals) - totals)[stratum]
        by_group = stratum, start, sizes, totals[stratum]
        return cls(targets, groups, *(values[groups] for values in by_group))

    def top(self, fraction: float, at_least_one: bool) -> np.ndarray:
        """A mask of about this share of each class, which leaves some of every class."""
        taken = self.start + self.size / 2 <= fraction * self.total
        if at_least_one:
            taken |= self.start == 0
        taken &= self.start + self.size < self.total
        # A class may occur only in groups that a rarer class placed.
        lost = class_counts(self.targets[~taken], len(class_counts(self.targets))) == 0
        has_lost = lost[self.targets] if self.targets.ndim == 1 else self.targets[:, lost].any(1)
        return taken & ~np.isin(self.groups, self.groups[has_lost])

    def folds(self, count: int) -> np.ndarray:
        """A fold number for each image. Small classes start in different folds, to even them."""
        place = (count * (self.start + self.size / 2) / self.total).astype(int)
        return (place + self.stratum) % count
