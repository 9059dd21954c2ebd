"""The fixed few views of an image that are embedded: as it is, turned, zoomed and mirrored."""

from collections.abc import Collection
from dataclasses import dataclass
from random import Random

import numpy as np
from PIL import Image

from keras_convnets.data.images import augmentation
from keras_convnets.data.images.augmentation import Distortions

View = frozenset[str]  # the recipe keys of the changes that make it

CHANGES = ("flip", "zoom", "turn")
# The most useful first. These networks learned from mirror images, so those tell them the least.
_VIEWS = ("", "turn", "zoom", "flip", "zoom flip", "turn flip", "zoom turn", "zoom turn flip")


def first_views(count: int, changes: Collection[str]) -> list[View]:
    """Those that need only these changes, from the image as it is on. Only zooms are repeated."""
    allowed = [view for view in map(View, map(str.split, _VIEWS)) if view.issubset(changes)]
    return (allowed + [view for view in allowed if "zoom" in view] * count)[:count]


@dataclass(frozen=True)
class ViewPlan:
    views: list[View]
    distortions: Distortions
    seed: int

    def name(self, digest: bytes, number: int) -> str:
        """The image's contents, and all that decides this view of it."""
        if not number:
            return digest.hex()
        changes = sorted(self.views[number])
        return f"{digest.hex()} {number} {changes} {self.seed} {tuple(self.distortions)}"

    def pixels(
        self, digest: bytes, number: int, image: Image.Image, own_view: np.ndarray
    ) -> np.ndarray:
        """A view of the same shape as `own_view`, which is the model's own of `image`."""
        view, rng, pixels = self.views[number], Random(self.name(digest, number)), own_view
        if "zoom" in view:
            pixels = augmentation.zoomed(image, (own_view.shape[0], own_view.shape[1]), rng)
        if "turn" in view:
            pixels = augmentation.turned(pixels)
        if "flip" in view:
            pixels = augmentation.mirrored(pixels)
        return self.distortions.apply(pixels, rng) if view else pixels
