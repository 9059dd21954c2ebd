"""Labelled images before decoding."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from keras_convnets.data.images.decoding import ImageLike

TFDS_PREFIX = "tfds:"
NONE_OF_THESE = "_none_of_these"  # in a table, the label of an image that is of no class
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
    labels: tuple[str, ...]  # exactly one, unless the data set has several labels
    fetch: Callable[[], ImageLike] | None = None
    group: str | None = None  # images of one group stay on one side of every split

    @property
    def label(self) -> str:
        """The label, or all of them, as people read it."""
        return ", ".join(self.labels)

    def source(self) -> ImageLike:
        return self.fetch() if self.fetch else self.name


@dataclass(frozen=True, slots=True)
class Problem:
    file: str
    reason: str

    def __str__(self) -> str:
        return f"{self.file}: {self.reason}"

    def to_dict(self) -> dict[str, str]:
        return {"file": self.file, "error": self.reason}


@dataclass(frozen=True)
class LabelHint:
    """What the caller knows, for a source whose labels could be read in two ways."""

    several: bool | None = None  # whether an image may have several labels, or none
    names: tuple[str, ...] = ()  # a model's classes


@dataclass
class DataSet:
    location: str | None  # what would open it again, unless it lives in memory
    splits: dict[str, list[Example]]
    class_order: list[str] | None = None  # where the source numbers its classes
    folders: list[Path] = field(default_factory=list)  # nothing may be written in these
    strays: list[Problem] = field(default_factory=list)  # images that seem to be misplaced
    unused: list[Problem] = field(default_factory=list)  # images in no split, and masks
    several_labels: bool = False
    bare_numbers: bool = False  # whether the labels are numbers, which may be names or positions
    images_folder: str | None = None  # where a table's images were said to be
    unlabelled: list[Example] = field(default_factory=list)  # in no split, and without labels
    foreign: list[Example] = field(default_factory=list)  # marked as none of the classes
    pool: list[Example] = field(default_factory=list)  # unlabelled, and to be learned from
    reading: list[str] = field(default_factory=list)  # sentences that say how it was read
    roles: dict[str, list[str]] = field(default_factory=dict)  # a table's headings, by role
    columns: dict[str, list[str]] = field(default_factory=dict)  # what was stated, to remember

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
