"""A data set made ready for training: checked, ordered, framed and cached."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_convnets.core.errors import UserError, some_of
from keras_convnets.core.outputs import Kind
from keras_convnets.core.specs import Classes, ImageSpec
from keras_convnets.data.classes import (
    class_names_in,
    labels_in,
    outputs_for,
    targets_of,
    unknown_classes,
)
from keras_convnets.data.examples import TRAIN, DataSet, Example, Problem
from keras_convnets.data.groups import certain_links, find_links, stated_groups
from keras_convnets.data.images.image_set import Framing, ImageSet, PixelCache
from keras_convnets.data.images.survey import (
    Checked,
    announce,
    announce_counts,
    require_mostly_usable,
    survey,
)


class TrainingSet:
    """The training split, with the user's validation split and unlabelled images, if any."""

    def __init__(
        self,
        dataset: DataSet,
        framing: Framing,
        cache_gb: float,
        group_pattern: str | None = None,
        class_order: Sequence[str] | None = None,
    ) -> None:
        """`class_order` is that of a run being resumed, and is kept if it has these classes."""
        if TRAIN not in dataset.splits:
            raise UserError(f"{dataset.title} has no train split.")
        self.dataset, self._cache = dataset, PixelCache(framing, cache_gb)
        self.skipped: list[Problem] = list(dataset.strays)
        listed, validation_name = dataset.splits[TRAIN], dataset.validation_split
        given = dataset.splits[validation_name] if validation_name else []
        for examples in (listed, given):
            class_names_in(examples)  # an ambiguous name should not wait for the slow part

        announce(dataset.strays)
        announce_counts(dataset.unused, "Not using")
        train = self._survey(listed, 0, dataset.split_title("training"))
        validation = (
            self._survey(given, len(listed), f"the {validation_name} split") if given else []
        )
        self._cache.settle(train, validation)
        self.classes = _classes(dataset, train, class_order)
        self.train, self.validation = self._ordered(train), self._ordered(validation)
        others = len(listed) + len(given)
        self.foreign = self._unlabelled(dataset.foreign if dataset.pool else [], others, [])
        self.pool = self._unlabelled(dataset.pool, others + len(dataset.foreign), self.foreign)
        self._group_pattern = group_pattern
        self._groups = stated_groups(self.train.examples, group_pattern)
        self._require_groups_apart(stated_groups(self.validation.examples, group_pattern))

    @property
    def spec(self) -> ImageSpec:
        return self._cache.framing.spec

    @property
    def kind(self) -> Kind:
        return Kind.SEVERAL_LABELS if self.dataset.several_labels else Kind.ONE_CLASS

    def _survey(self, examples: list[Example], first_position: int, what: str) -> list[Checked]:
        usable, problems = survey(examples, self._cache.reader(first_position))
        self.skipped += problems
        announce(problems)
        require_mostly_usable(len(usable), problems, what)
        if not first_position:
            return usable
        return [replace(image, position=first_position + image.position) for image in usable]

    def _unlabelled(
        self, examples: list[Example], first_position: int, known: list[Checked]
    ) -> list[Checked]:
        """In the order of their contents, each once, and without any that has a label."""
        usable, problems = survey(examples) if examples else ([], [])
        announce(problems)
        taken = {image.digest for image in (*self.train.images, *self.validation.images, *known)}
        new = {image.digest: image for image in reversed(usable) if image.digest not in taken}
        return [replace(x, position=first_position + x.position) for _, x in sorted(new.items())]

    def _ordered(self, images: list[Checked]) -> ImageSet:
        """By class and content: an order that renaming or moving files does not change."""
        examples = [image.example for image in images]
        labels = labels_in(examples)
        outputs = outputs_for(labels, self.dataset, self.classes)
        if unknown := sorted(labels - outputs.keys()):
            raise unknown_classes(unknown, self.classes, "the training split")
        targets = targets_of(examples, outputs, len(self.classes), self.dataset.several_labels)
        unordered = ImageSet(images, targets, self._cache)
        return unordered.subset(np.lexsort((unordered.digests, *np.atleast_2d(targets.T))))

    def _require_groups_apart(self, validation_groups: list[str | None]) -> None:
        if both := sorted(filter(None, set(self._groups).intersection(validation_groups))):
            raise UserError(
                f"The groups {some_of(both, 3)} have images both in training and in validation. "
                "Move each group to one side, or drop the split and let train make one."
            )

    def links(self) -> list[np.ndarray]:
        """Sets of pairs of training images that belong together, the surest first."""
        return find_links(self.train.images, self._group_pattern)

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        identity = identity_of(self.classes, self.train, self.validation)
        if any(self._groups):
            links = certain_links(self.train.digests, self._groups)
            identity["groups"] = hashlib.sha256(links.astype("<i8").tobytes()).hexdigest()[:16]
        if self.pool:
            digest = hashlib.sha256(b"".join(image.digest for image in self.pool + self.foreign))
            identity["unlabelled images"] = f"{len(self.pool)} ({digest.hexdigest()[:16]})"
        return identity


def identity_of(classes: Classes, train: ImageSet, validation: ImageSet) -> dict[str, Any]:
    digest = hashlib.sha256()
    for images in (train, validation):
        digest.update(images.targets.astype("<i4").tobytes())
        digest.update(b"".join(image.digest for image in images.images))
    return {
        "classes": list(classes.names),
        "training images": len(train),
        "validation images": len(validation),
        "image contents": digest.hexdigest()[:16],
    }


def _classes(dataset: DataSet, images: Sequence[Checked], earlier: Sequence[str] | None) -> Classes:
    names = class_names_in(image.example for image in images)
    if len(names) < (1 if dataset.several_labels else 2):
        raise UserError(
            f"Training needs two classes or more, but {dataset.title} has only {some_of(names)}. "
            "If the class folders are inside that one, pass it instead."
        )
    if earlier and outputs_for(names, dataset, Classes.named(earlier)).keys() >= set(names):
        return Classes.named(earlier)
    return Classes.named(
        dataset.class_order or [unicodedata.normalize("NFC", name.strip()) for name in names]
    )
