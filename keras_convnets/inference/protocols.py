"""The papers' test protocols: which views of an image are averaged."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_convnets.core.errors import UserError, require_choice
from keras_convnets.core.specs import PAPER_CROP, ImageSpec
from keras_convnets.data.images.geometry import cover_box, share

PROTOCOLS = {
    "whole": "the whole image, stretched to the input",
    "center": "the centre crop",
    "10-crop": "the four corners and the centre, each also mirrored",
    "144-crop": "corners, centre and whole of three squares, each also mirrored",
    "150-crop": "a 5x5 grid of crops, each also mirrored",
    "dense": "the score map of the whole image and of its mirror image",
    "dense+150-crop": "the mean of dense and 150-crop",
}
MAX_SCALE = 2048

_GOOGLENET_SCALES = (256, 288, 320, 352)
_VGG_SCALE_STEP = 32
# Positions along an image are counted in quarters of the room there is to move.
_QUARTERS = 4
_CORNERS_AND_CENTRE = ((0, 0), (0, 4), (4, 0), (4, 4), (2, 2))


@dataclass(frozen=True)
class Protocol:
    name: str = "center"
    scales: tuple[int, ...] | None = None

    @classmethod
    def parse(cls, name: str, scales: Sequence[int] | int | None = None) -> Protocol:
        require_choice("protocol", name, PROTOCOLS)
        chosen = np.ravel([] if scales is None else scales)
        if chosen.size and chosen.dtype.kind not in "iu":
            raise UserError(f"scales must be whole numbers, such as [256, 384]; got {scales!r}.")
        return cls(name, tuple(dict.fromkeys(chosen.tolist())) or None)

    @property
    def is_dense(self) -> bool:
        return self.name.startswith("dense")

    @property
    def has_crops(self) -> bool:
        return self.name != "dense"

    @property
    def mirrors(self) -> bool:
        return self.name not in ("whole", "center")

    def scales_for(self, spec: ImageSpec) -> tuple[int, ...]:
        """The short sides to test at: those given, or the papers', in proportion to the input."""
        side = min(spec.crop)
        if self.name == "whole":
            if self.scales not in (None, (side,)):
                raise UserError(
                    "The protocol whole takes no scales, since it stretches the image to the "
                    "model's input. Choose another one, such as dense."
                )
            return (side,)
        if self.scales:
            if not all(side <= scale <= MAX_SCALE for scale in self.scales):
                raise UserError(
                    f"For this model each scale must be from {side} to {MAX_SCALE}; "
                    f"got {list(self.scales)}."
                )
            return self.scales
        if self.name in ("center", "10-crop"):
            return (spec.resize,)
        if self.name == "144-crop":
            scales = [round(scale * side / PAPER_CROP) for scale in _GOOGLENET_SCALES]
        else:
            low, high = spec.train_scales or (spec.resize, spec.resize)
            step = round(_VGG_SCALE_STEP * side / PAPER_CROP) if low == high else 0
            scales = [low - step, (low + high) // 2, high + step]
        return tuple(dict.fromkeys(max(side, scale) for scale in scales))

    def windows(
        self,
        spec: ImageSpec,
        scale: int,
        height: Any,
        width: Any,
        stack: Callable[..., Any] = np.stack,
    ) -> Any:
        """Rows of (top, left, height, width) in an image already scaled. Rows may repeat.

        The sizes may be tensors, if `stack` is TensorFlow's.
        """
        down, across, frame_height, frame_width, top, left, *size = self._layout(spec, scale).T
        top = share(height - frame_height, down, _QUARTERS) + top
        left = share(width - frame_width, across, _QUARTERS) + left
        return stack([top, left, *size], 1)

    def _layout(self, spec: ImageSpec, scale: int) -> np.ndarray:
        """For each view: where its frame lies, the frame's size, its place in it, its size."""
        crop, square = spec.crop, cover_box(spec.crop, scale)
        rows: list[tuple[int, ...]]
        if self.name == "144-crop":
            inside = [
                (
                    share(square[0] - crop[0], down, _QUARTERS),
                    share(square[1] - crop[1], across, _QUARTERS),
                    *crop,
                )
                for down, across in _CORNERS_AND_CENTRE
            ]
            views = [*inside, (0, 0, *square)]
            rows = [(at, at, *square, *view) for at in (0, 2, 4) for view in views]
        else:
            grid = list(itertools.product(range(_QUARTERS + 1), repeat=2))
            named = {"whole": [(2, 2)], "center": [(2, 2)], "10-crop": _CORNERS_AND_CENTRE}
            places = named.get(self.name, grid)
            rows = [(*place, *crop, 0, 0, *crop) for place in places]
        return np.array(rows, np.int32)

    def views_per_image(self, spec: ImageSpec) -> int:
        """Before repeated views are merged. A dense view counts as one."""
        crops = len(self._layout(spec, spec.resize)) if self.has_crops else 0
        per_scale = crops + 1 if self.is_dense else crops
        return per_scale * len(self.scales_for(spec)) * (2 if self.mirrors else 1)

    def describe(self, spec: ImageSpec) -> str:
        text = f"{PROTOCOLS[self.name]}; input {spec.crop[0]}x{spec.crop[1]}"
        if self.name == "whole":
            return text
        return f"{text}, short side {', '.join(map(str, self.scales_for(spec)))}"
