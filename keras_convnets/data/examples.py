"""Labelled images before decoding, and the matching of their class names."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from keras_convnets.data.decoding import ImageLike
from keras_convnets.errors import UserError, some_of, suggest
from keras_convnets.specs import Classes

TRAIN, VALIDATION, TEST = "train", "validation", "test"
SPLIT_NAMES = {
    "train": TRAIN,
    "training": TRAIN,
    "val": VALIDATION,
    "valid": VALIDATION,
    "validation": VALIDATION,
    "test": TEST,
    "testing": TEST,
}


@dataclass(frozen=True, slots=True)
class Example:
    name: str  # for people; also the path to read, unless there is a `fetch`
    label: str
    fetch: Callable[[], ImageLike] | None = None

    def source(self) -> ImageLike:
        return self.fetch() if self.fetch else self.name


@dataclass(frozen=True, slots=True)
class Problem:
    file: str
    reason: str

    def __str__(self) -> str:
        return f"{self.file}: {self.reason}"


@dataclass
class DataSet:
    location: str | None  # what would open it again, unless it lives in memory
    splits: dict[str, list[Example]]
    class_order: list[str] | None = None  # where the source numbers its classes
    folders: list[Path] = field(default_factory=list)  # nothing may be written in these
    strays: list[Problem] = field(default_factory=list)

    @property
    def title(self) -> str:
        return self.location or "the given data"

    def split_title(self, split: str) -> str:
        return f"the {split} split of {self.title}"

    @property
    def held_out_title(self) -> str:
        return f"the held-out part of {self.title}"

    @property
    def validation_split(self) -> str | None:
        return next((split for split in (VALIDATION, TEST) if split in self.splits), None)


def class_key(name: str) -> str:
    """Equal for names that differ only in letter case, Unicode form or outer spaces."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).casefold())


def class_names_in(examples: Iterable[Example]) -> list[str]:
    """The distinct labels, sorted. Two spellings of one name in a split are ambiguous."""
    spellings = defaultdict(set)
    for label in {example.label for example in examples}:
        spellings[class_key(label)].add(label)
    for names in spellings.values():
        if len(names) > 1:
            raise UserError(
                f"The classes {' and '.join(map(ascii, sorted(names)))} differ only in letter "
                "case, spacing or Unicode form. Merge them, or rename one."
            )
    return [spellings[key].pop() for key in sorted(spellings)]


def match_classes(labels: Iterable[str], classes: Classes, owner: str) -> dict[str, int]:
    """Each label's output index: by exact name, else loosely by name, else by readable label."""
    exact = {name: index for index, name in enumerate(classes.names)}
    by_name, by_label = defaultdict(list), defaultdict(list)
    for index, (name, readable) in enumerate(zip(classes.names, classes.labels, strict=True)):
        by_name[class_key(name)].append(index)
        by_label[class_key(readable)].append(index)
    matched, unknown = {}, []
    for label in sorted(set(labels)):
        key = class_key(label)
        found = [exact[label]] if label in exact else by_name.get(key) or by_label.get(key)
        if not found:
            unknown.append(label)
        elif len(found) > 1:
            options = some_of([classes.names[index] for index in found])
            raise UserError(f"Class {label!r} could be any of {options}. Name it as one of them.")
        else:
            matched[label] = found[0]
    if unknown:
        hint = suggest(unknown[0], classes.names) or f" It has {some_of(classes.names)}."
        raise UserError(f"There is no class {some_of(unknown)} in {owner}.{hint}")
    return matched
