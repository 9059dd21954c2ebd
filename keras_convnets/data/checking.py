"""What `keras-convnets check` finds in a data set."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from keras_convnets.core.errors import UserError
from keras_convnets.data.classes import class_key, class_names_in, in_class_order
from keras_convnets.data.examples import TRAIN, DataSet, Problem
from keras_convnets.data.images.survey import Checked, as_numbers, survey, white_level
from keras_convnets.data.near_duplicates import connected, pairs_sharing, similar_thumbnails


class SplitImage(NamedTuple):
    split: str
    image: Checked


@dataclass(frozen=True)
class Suspect:
    file: str
    label: str
    suggested: str
    confidence: float  # that the suggestion is right, if one of the two is


@dataclass(frozen=True)
class DataCheck:
    """Each kind of duplicate is a list of groups of files."""

    counts: dict[str, dict[str, int]]  # by class, then by split
    sizes: dict[str, tuple[int, int]]  # the smallest, median and largest (width, height)
    white_level: int | None  # the scale that 16-bit images would get
    unusable: list[Problem]
    unused: list[Problem]  # images in no split, and masks
    unlabelled: list[str]
    reading: list[str]  # sentences that say how the data was read
    columns: dict[str, list[str]]  # a table's headings, by role
    class_problems: list[str]
    leaks: list[list[str]]  # identical, in training and in another split
    conflicts: list[list[str]]  # identical, under different labels
    duplicates: list[list[str]]  # all groups of identical files, the above included
    near_leaks: list[list[str]]  # alike, in training and in another split
    near_duplicates: list[list[str]]  # all groups of images that are alike, the above included
    group_leaks: list[str]  # a table's groups that are in training and in another split
    # These two are filled by a check of the labels.
    suspects: list[Suspect] | None = field(default=None, repr=False)  # the likeliest mistake first
    outliers: list[str] | None = None

    @property
    def ok(self) -> bool:
        """Whether nothing is certainly wrong. What is only judged by looks does not count."""
        return not (
            self.unusable or self.class_problems or self.leaks or self.conflicts or self.group_leaks
        )

    @property
    def likely_mistakes(self) -> list[Suspect]:
        return [suspect for suspect in self.suspects or () if suspect.confidence > 0.5]

    def duplicate_sections(self) -> dict[str, list[list[str]]]:
        """Each group once, under the heading that matters most."""
        serious = set(map(tuple, self.leaks + self.conflicts + self.near_leaks))
        return {
            "Duplicates that leak from training into another split": self.leaks,
            "Duplicates with different labels": self.conflicts,
            "Near-duplicates that leak from training into another split": self.near_leaks,
            "Other duplicates": [g for g in self.duplicates if tuple(g) not in serious],
            "Other near-duplicates": [g for g in self.near_duplicates if tuple(g) not in serious],
        }


def check_data(dataset: DataSet) -> tuple[DataCheck, list[Checked]]:
    """Read every image. Return what was found, and the usable images."""
    unusable, class_problems = list(dataset.strays), []
    images: list[SplitImage] = []
    for split in sorted(dataset.splits, key=lambda split: split != TRAIN):
        usable, problems = survey(dataset.splits[split])
        unusable += problems
        images += [SplitImage(split, image) for image in usable]
        try:
            class_names_in(dataset.splits[split])
        except UserError as error:
            class_problems.append(str(error))
    counts = _counts(images)
    if TRAIN in dataset.splits:
        untrained = (name for name, by_split in counts.items() if TRAIN not in by_split)
        class_problems += [f"Class {name!r} has no training images." for name in untrained]

    checked = [image for _, image in images]
    identical = pairs_sharing(as_numbers([image.digest for image in checked]))
    copies = _groups(images, connected(len(images), identical).tolist())
    similar = similar_thumbnails([image.thumbnail for image in checked])
    alike = _groups(images, connected(len(images), identical, similar).tolist())
    alike = [group for group in alike if len({image.digest for _, image in group}) > 1]
    stated = _groups(images, [image.example.group for image in checked])
    found = DataCheck(
        counts=counts,
        sizes=_sizes(checked),
        white_level=white_level(checked) if any(i.peak is not None for i in checked) else None,
        unusable=unusable,
        unused=dataset.unused,
        unlabelled=[example.name for example in dataset.unlabelled],
        reading=dataset.reading,
        columns=dataset.roles,
        class_problems=class_problems,
        leaks=_names(filter(_leaks, copies)),
        conflicts=_names(filter(_has_two_labels, copies)),
        duplicates=_names(copies),
        near_leaks=_names(filter(_leaks, alike)),
        near_duplicates=_names(alike),
        group_leaks=[str(group[0].image.example.group) for group in filter(_leaks, stated)],
    )
    return found, checked


def _counts(images: list[SplitImage]) -> dict[str, dict[str, int]]:
    spelling: dict[str, str] = {}
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for (split, labels), count in Counter((split, i.example.labels) for split, i in images).items():
        for label in labels:
            counts[spelling.setdefault(class_key(label), label)][split] += count
    return {name: dict(counts[name]) for name in in_class_order(counts)}


def _groups(images: list[SplitImage], keys: Iterable[object]) -> list[list[SplitImage]]:
    """The images that share a key with another, by that key."""
    by_key = defaultdict(list)
    for key, image in zip(keys, images, strict=True):
        by_key[key].append(image)
    return [group for key, group in by_key.items() if key is not None and len(group) > 1]


def _leaks(group: list[SplitImage]) -> bool:
    splits = {split for split, _ in group}
    return TRAIN in splits and len(splits) > 1


def _has_two_labels(group: list[SplitImage]) -> bool:
    return len({class_key(image.example.label) for _, image in group}) > 1


def _names(groups: Iterable[list[SplitImage]]) -> list[list[str]]:
    return [[image.example.name for _, image in group] for group in groups]


def _sizes(images: list[Checked]) -> dict[str, tuple[int, int]]:
    sizes = sorted((image.size for image in images), key=lambda size: size[0] * size[1])
    places = {"smallest": 0, "median": len(sizes) // 2, "largest": -1}
    return {name: sizes[place] for name, place in places.items() if sizes}
