"""A model's input and its classes. Every saved model and export carries these records."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from keras_convnets.core.errors import UserError

FORMAT_VERSION = 3
PAPER_CROP = 224
PAPER_RESIZE = 256
FULL_16_BIT = 65535


def require_known_format(version: int, what: str) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{what} has format version {version}, but this keras_convnets reads up to "
            f"{FORMAT_VERSION}. Upgrade keras_convnets."
        )


@dataclass(frozen=True)
class ImageSpec:
    """How a file becomes the network's input."""

    mean: tuple[float, ...] = (123.675, 116.28, 103.53)  # ImageNet's, in the network's order
    std: tuple[float, ...] = (58.395, 57.12, 57.375)
    bgr: bool = False
    crop: tuple[int, int] = (PAPER_CROP, PAPER_CROP)  # height, width
    resize: int = PAPER_RESIZE  # the short side before the centre crop
    train_scales: tuple[int, int] | None = None  # the VGG paper's S, as a range
    white_level: int = FULL_16_BIT  # the 16-bit value that maps to 255
    protocol: str = "center"  # the view that the model was made for: "center" or "whole"
    # Format 1 kept the data split here. It is read, for `data.format_1`, and never written.
    holdout: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    def for_input(self, height: int | None, width: int | None) -> Self:
        """Keep the same proportions for another input size."""
        if height is None or width is None:
            return self
        ratio = min(height, width) / min(self.crop)
        scales = self.train_scales
        return replace(
            self,
            crop=(height, width),
            resize=round(self.resize * ratio),
            train_scales=scales and (round(scales[0] * ratio), round(scales[1] * ratio)),
        )

    def to_config(self) -> dict[str, Any]:
        fields = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        del fields["holdout"]
        return {"format_version": FORMAT_VERSION, **fields}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in config.items()
        }
        require_known_format(fields.pop("format_version"), "This model")
        return cls(**fields)


@dataclass(frozen=True)
class Classes:
    """A model's classes in output order: a name to match by, and a label to show."""

    names: tuple[str, ...]
    labels: tuple[str, ...]

    @classmethod
    def named(cls, names: Any, labels: Any = None) -> Self:
        return cls(tuple(map(str, names)), tuple(map(str, names if labels is None else labels)))

    def __len__(self) -> int:
        return len(self.names)
