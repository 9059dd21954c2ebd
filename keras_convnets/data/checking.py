"""What `keras-convnets check` finds in a data set."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from keras_convnets.data.examples import TRAIN, Problem, class_key, class_names_in
from keras_convnets.data.sources import Data, open_data
from keras_convnets.data.survey import Checked, survey, white_level
from keras_convnets.errors import UserError


@dataclass(frozen=True)
class DataCheck:
    """Each of the three kinds of duplicate is a list of groups of identical files."""

    counts: dict[str, dict[str, int]]  # by class, then by split
    sizes: dict[str, tuple[int, int]]  # the smallest, median and largest (width, height)
    white_level: int | None  # the scale that 16-bit images would get
    unusable: list[Problem]
    class_problems: list[str]
    leaks: list[list[str]]  # in training and in another split
    conflicts: list[list[str]]  # under different labels
    duplicates: list[list[str]]  # all groups, the above included

    @property
    def ok(self) -> bool:
        return not (self.unusable or self.class_problems or self.leaks or self.conflicts)


def check(data: Data) -> DataCheck:
    """Read every image, and report counts, sizes, unusable files and duplicates."""
    dataset = open_data(data)
    unusable, class_problems = list(dataset.strays), []
    images: list[Checked] = []
    copies: dict[bytes, list[tuple[str, Checked]]] = defaultdict(list)
    spelling: dict[str, str] = {}
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for split in sorted(dataset.splits, key=lambda split: split != TRAIN):
        usable, problems = survey(dataset.splits[split])
        unusable += problems
        images += usable
        try:
            class_names_in(dataset.splits[split])
        except UserError as error:
            class_problems.append(str(error))
        for image in usable:
            label = image.example.label
            counts[spelling.setdefault(class_key(label), label)][split] += 1
            copies[image.digest].append((split, image))
    if TRAIN in dataset.splits:
        untrained = (name for name, by_split in counts.items() if TRAIN not in by_split)
        class_problems += [f"Class {name!r} has no training images." for name in untrained]

    duplicates, leaks, conflicts = [], [], []
    for group in (group for group in copies.values() if len(group) > 1):
        names = [image.example.name for _, image in group]
        duplicates.append(names)
        if TRAIN in (splits := {split for split, _ in group}) and len(splits) > 1:
            leaks.append(names)
        if len({class_key(image.example.label) for _, image in group}) > 1:
            conflicts.append(names)
    return DataCheck(
        counts={name: dict(counts[name]) for name in sorted(counts, key=class_key)},
        sizes=_sizes(images),
        white_level=white_level(images) if any(i.peak is not None for i in images) else None,
        unusable=unusable,
        class_problems=class_problems,
        leaks=leaks,
        conflicts=conflicts,
        duplicates=duplicates,
    )


def _sizes(images: list[Checked]) -> dict[str, tuple[int, int]]:
    sizes = sorted((image.size for image in images), key=lambda size: size[0] * size[1])
    places = {"smallest": 0, "median": len(sizes) // 2, "largest": -1}
    return {name: sizes[place] for name, place in places.items() if sizes}
