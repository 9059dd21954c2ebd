"""Checked images with their targets, and the cache that their pixels come from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, median

import numpy as np
from PIL import Image

from keras_convnets.core.array_store import ArrayStore
from keras_convnets.core.errors import ImageError, UserError
from keras_convnets.core.specs import ImageSpec
from keras_convnets.data.classes import Targets
from keras_convnets.data.examples import Example
from keras_convnets.data.images import augmentation
from keras_convnets.data.images.decoding import Decoded, ImageLike, decode
from keras_convnets.data.images.geometry import decode_for, own_view, shape_for
from keras_convnets.data.images.survey import (
    Checked,
    as_numbers,
    content_digest,
    in_memory,
    white_level,
)


@dataclass(frozen=True)
class Framing:
    """Which of an image's pixels training needs."""

    spec: ImageSpec
    free_shape: bool = False  # whether the images' proportions are yet to choose the input's
    larger_side: int | None = None  # replaces the spec's, unless the images are smaller than that
    patch_side: int | None = None  # random patches are cut from a copy with this short side


class PixelCache:
    """Keeps each image's own view, or its copy for patches, while there is room on disk."""

    def __init__(self, framing: Framing, cache_gb: float) -> None:
        self.framing, self._store = framing, ArrayStore(0, cache_gb)

    def reader(self, first_position: int) -> Callable[[int, ImageLike], Decoded] | None:
        """A function for `survey` that fills the cache, unless the input's shape is unknown.

        Training images come first, and only they are cut into patches.
        """

        def read(position: int, source: ImageLike) -> Decoded:
            for_patches = first_position == 0
            decoded, pixels = self._decode(source, for_patches)
            if decoded.peak is None:  # 16-bit images must wait for the data set's white level
                self._store.put(self._key(first_position + position, for_patches), pixels)
            return decoded

        return None if self.framing.free_shape else read

    def settle(self, train: Sequence[Checked], validation: Sequence[Checked]) -> None:
        """Take from the surveyed images what the framing left open."""
        spec = replace(self.framing.spec, white_level=white_level([*train, *validation]))
        if self.framing.free_shape:
            aspect = math.exp(fmean(math.log(image.size[0] / image.size[1]) for image in train))
            side, area = spec.crop[0], median(math.prod(image.size) for image in train)
            shape = shape_for(aspect, (area >= side**2 and self.framing.larger_side) or side)
            spec = replace(spec, crop=shape, resize=min(shape))
        self.framing = replace(self.framing, spec=spec, free_shape=False)

    def _key(self, position: int, for_patches: bool) -> int:
        return 2 * position + (1 if for_patches and self.framing.patch_side else 0)

    def _decode(self, source: ImageLike, for_patches: bool) -> tuple[Decoded, np.ndarray]:
        spec, side = self.framing.spec, self.framing.patch_side
        if for_patches and side:
            decoded = decode(source, side, spec.white_level)
            return decoded, augmentation.reduced(np.asarray(decoded.image), side)
        decoded = decode_for(source, spec)
        return decoded, own_view(decoded.image, spec)

    def _decode_again(self, image: Checked, for_patches: bool) -> tuple[Decoded, np.ndarray]:
        try:
            source = in_memory(image.example.source())
            if content_digest(source) != image.digest:
                raise ImageError("its contents are not those that were first read.")
            return self._decode(source, for_patches)
        except ImageError as error:
            raise UserError(f"{image.example.name} changed during the run: {error}") from error

    def pixels(self, image: Checked, for_patches: bool) -> np.ndarray:
        key = self._key(image.position, for_patches)
        pixels = self._store.get(key)
        if pixels is None:
            _, pixels = self._decode_again(image, for_patches)
            self._store.put(key, pixels)
        return pixels

    def decoded(self, image: Checked) -> tuple[Image.Image, np.ndarray]:
        """The image in detail, and its own view. Neither is kept."""
        decoded, view = self._decode_again(image, for_patches=False)
        return decoded.image, view


@dataclass(frozen=True, eq=False)
class ImageSet:
    images: Sequence[Checked]
    targets: Targets
    cache: PixelCache

    def __len__(self) -> int:
        return len(self.images)

    @property
    def examples(self) -> list[Example]:
        return [image.example for image in self.images]

    @cached_property
    def digests(self) -> np.ndarray:
        return as_numbers([image.digest for image in self.images])

    def subset(self, rows: np.ndarray) -> ImageSet:
        """By a mask, or by indices."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return ImageSet([self.images[row] for row in rows.tolist()], self.targets[rows], self.cache)

    def pixels(self, index: int, for_patches: bool = False) -> np.ndarray:
        """uint8 RGB: the model's own view, or the copy that random patches are cut from."""
        return self.cache.pixels(self.images[index], for_patches)
