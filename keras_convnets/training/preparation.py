"""From a data set to checked, ordered and cached training and validation images."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from keras_convnets.console import note
from keras_convnets.data import holdout
from keras_convnets.data.decoding import Decoded, ImageLike
from keras_convnets.data.examples import (
    TRAIN,
    DataSet,
    Example,
    Problem,
    class_names_in,
    match_classes,
)
from keras_convnets.data.store import ArrayStore
from keras_convnets.data.survey import Checked, announce, require_mostly_usable, survey, white_level
from keras_convnets.errors import ImageError, UserError
from keras_convnets.models.parts import default_spec
from keras_convnets.pretrained.catalog import imagenet_classes
from keras_convnets.specs import Classes, ImageSpec
from keras_convnets.training.recipe import Recipe
from keras_convnets.training.samples import ImageSamples, base_pixels

# The recipe keys that `TrainingData` depends on.
DATA_KEYS = {"image_size", "crop", "scale", "min_area", "seed", "validation_fraction", "cache_gb"}


@dataclass
class _Split:
    images: list[Checked]
    labels: np.ndarray
    first_key: int  # in the pixel cache


class TrainingData:
    """Decodes each file once, before the first step, and keeps the pixels that training needs."""

    def __init__(self, dataset: DataSet, recipe: Recipe) -> None:
        if TRAIN not in dataset.splits:
            raise UserError(f"{dataset.title} has no train split.")
        self.location, self._recipe = dataset.location, recipe
        self.spec = _geometry(recipe)
        self.skipped: list[Problem] = list(dataset.strays)
        self._cache = ArrayStore(0, recipe.cache_gb)
        listed = dataset.splits[TRAIN]
        validation_name = dataset.validation_split
        given = dataset.splits[validation_name] if validation_name else []
        for examples in (listed, given):
            class_names_in(examples)  # an ambiguous name should not wait for the slow part

        announce(dataset.strays)
        train = self._survey(listed, 0, recipe, dataset.split_title("training"))
        self.classes = _classes(dataset, train)
        if validation_name:
            held = self._survey(given, len(listed), None, f"the {validation_name} split")
            if leaks := len({i.digest for i in train} & {i.digest for i in held}):
                note(f"{leaks} validation images are also in training. See `keras-convnets check`.")
            self.validation_title = dataset.split_title(validation_name)
        else:
            plan = holdout.plan_holdout(train, recipe.validation_fraction, recipe.seed)
            train, held = holdout.divide(train, plan)
            self.spec = replace(self.spec, holdout=plan)
            self.validation_title = dataset.held_out_title
            if not held:
                raise UserError(f"{dataset.title} has too few different images to hold some out.")
        self.spec = replace(self.spec, white_level=white_level(train + held))
        self.train = self._ordered(train, 0)
        self.validation = self._ordered(held, len(listed))

    def _survey(
        self, examples: list[Example], first_key: int, recipe: Recipe | None, what: str
    ) -> list[Checked]:
        def read(position: int, source: ImageLike) -> Decoded:
            decoded, pixels = base_pixels(source, self.spec, recipe)
            if decoded.peak is None:  # 16-bit images must wait for the data set's white level
                self._cache.put(first_key + position, pixels)
            return decoded

        usable, problems = survey(examples, read)
        self.skipped += problems
        announce(problems)
        require_mostly_usable(len(usable), problems, what)
        return usable

    def _ordered(self, images: Sequence[Checked], first_key: int) -> _Split:
        """In an order that renaming or moving files does not change."""
        labels = (image.example.label for image in images)
        index = match_classes(labels, self.classes, "the training split")
        images = sorted(images, key=lambda image: (index[image.example.label], image.digest))
        return _Split(
            images, np.array([index[i.example.label] for i in images], np.int32), first_key
        )

    def samples(self, recipe: Recipe) -> tuple[ImageSamples, ImageSamples]:
        """Training samples under this recipe's augmentation, and validation samples."""
        return (
            ImageSamples(
                self.train.labels, partial(self._pixels, self.train, self._recipe), recipe
            ),
            ImageSamples(self.validation.labels, partial(self._pixels, self.validation, None)),
        )

    def _pixels(self, split: _Split, recipe: Recipe | None, index: int) -> np.ndarray:
        image = split.images[index]
        key = split.first_key + image.position
        pixels = self._cache.get(key)
        if pixels is None:
            try:
                _, pixels = base_pixels(image.example.source(), self.spec, recipe)
            except ImageError as error:
                raise UserError(f"{image.example.name} changed during the run: {error}") from error
            self._cache.put(key, pixels)
        return pixels

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        digest = hashlib.sha256()
        for split in (self.train, self.validation):
            digest.update(split.labels.astype("<i4").tobytes())
            digest.update(b"".join(image.digest for image in split.images))
        return {
            "classes": list(self.classes.names),
            "training images": len(self.train.images),
            "validation images": len(self.validation.images),
            "image contents": digest.hexdigest()[:16],
        }


def _geometry(recipe: Recipe) -> ImageSpec:
    size = recipe.image_size
    spec = default_spec(size, size)
    if recipe.crop == "shift":
        return replace(spec, resize=size)
    if recipe.crop != "scale":
        return spec
    if recipe.scales[0] < size:
        raise UserError(f"scale = {list(recipe.scales)} is smaller than image_size = {size}.")
    return replace(spec, resize=sum(recipe.scales) // 2, train_scales=recipe.scales)


def _classes(dataset: DataSet, images: Sequence[Checked]) -> Classes:
    found = class_names_in(image.example for image in images)
    if len(found) < 2:
        raise UserError(
            f"Training needs two classes or more, but {dataset.title} has only {found[0]!r}. "
            "If the class folders are inside that one, pass it instead."
        )
    names = dataset.class_order or [unicodedata.normalize("NFC", name.strip()) for name in found]
    readable = dict(zip(imagenet_classes().names, imagenet_classes().labels, strict=True))
    return Classes.named(names, [readable.get(name, name) for name in names])
