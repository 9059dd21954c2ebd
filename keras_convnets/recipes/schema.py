"""How to train: a validated set of keys, each tagged with what it affects."""

import math
import re
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from keras_convnets.core.architectures import ARCHITECTURES
from keras_convnets.core.errors import UserError, require_choice, suggest
from keras_convnets.core.specs import FORMAT_VERSION, PAPER_CROP, PAPER_RESIZE
from keras_convnets.data.images.augmentation import Distortions
from keras_convnets.data.images.geometry import MAX_INPUT_SIDE
from keras_convnets.runtime.hardware import fastest_precision

NO_WEIGHTS = "none"
PATH_HINT = " Write paths with / or in 'single quotes'."

_MIN_EPOCHS = 2
# From this many images, `freeze = "auto"` trains the last two stages; then, all of them.
_IMAGES_FOR_TWO_STAGES, _IMAGES_FOR_ALL_STAGES = 10_000, 50_000
# Up to how many images `views = "auto"` takes a second, a third and a fourth view. Each gains
# about a third of a point and costs a pass, which is far dearer through VGG.
_MAX_IMAGES_FOR_MORE_VIEWS = {"googlenet": [3200, 2100, 1600], "vgg": [1200, 260, 200]}
# GoogLeNet gains more from pixels than from views, so `image_size = "auto"` spends the same
# arithmetic on this side first, up to so many images. VGG gains more from views.
_LARGER_SIDE, _MAX_IMAGES_FOR_LARGER_SIDE = 352, 3200
_MAX_IMAGES_FOR_MORE_LARGER_VIEWS = [1300, 850]
# Among so few, only a zoomed view shows which are cropped copies. So no recipe saves on views.
_FEW_IMAGES = 200


class Affects(Enum):
    """The first step of a run that a key changes. All later ones depend on it too."""

    DATA = auto()  # which images and pixels are used, and how they are split
    FROZEN_LAYERS = auto()  # the network, and the views that its frozen part is run on
    LEARNING = auto()
    DECISIONS = auto()  # may change on a finished run
    RESOURCES = auto()  # changes no result at all


DATA, FROZEN, LEARNING, DECISIONS, RESOURCES = Affects


def _as_list(value: Any) -> Any:
    """From a list, a number, or a text such as 256,384 or 192x256."""
    parts = re.split("[,x]", value.strip("[]()")) if isinstance(value, str) else value
    return list(parts) if isinstance(parts, list | tuple) else [parts]


def _as_range(value: Any) -> Any:
    parts = _as_list(value)
    return parts * 2 if len(parts) == 1 else parts


def _as_size(value: Any) -> Any:
    parts = _as_list(value)
    return parts[0] if len(parts) == 1 else parts


def _as_recalls(value: Any) -> Any:
    """From a share, defect:0.95, or several joined by commas. A name may hold either mark."""
    if not isinstance(value, str) or re.fullmatch(r"[0-9.]+", value):
        return value
    one = r"\s*(.+?)\s*:\s*([0-9.]+)\s*(?:,|$)"
    if not re.fullmatch(f"(?:{one})*", value):
        raise ValueError("write CLASS:SHARE, such as defect:0.95")
    return dict(re.findall(one, value)) or None


Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Side = Annotated[int, Field(ge=8, le=MAX_INPUT_SIDE)]
Range = Annotated[tuple[Count, Count], BeforeValidator(_as_range)]


class Recipe(BaseModel):
    """docs/recipes.md describes each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: Annotated[str, FROZEN] = "vgg16"
    weights: Annotated[str, FROZEN] = NO_WEIGHTS
    init_from: Annotated[str | None, FROZEN] = None
    width: Annotated[float, Field(gt=0, le=8), FROZEN] = 1.0
    image_size: Annotated[
        Side | tuple[Side, Side] | Literal["auto"], BeforeValidator(_as_size), DATA
    ] = 224
    head: Annotated[Literal["dense", "fc1", "pooled", "stages"], FROZEN] = "dense"
    texture: Annotated[bool | None, FROZEN] = None
    aux_heads: Annotated[bool, FROZEN] = True
    dropout: Annotated[Fraction | None, LEARNING] = None
    freeze: Annotated[Literal["none", "shallow", "early", "backbone", "auto"], FROZEN] = "none"
    views: Annotated[Count | Literal["auto"], FROZEN] = 1
    penalty: Annotated[Positive | None, LEARNING] = None
    teacher: Annotated[Literal["dinov2-small", "none"], LEARNING] = "dinov2-small"
    max_mb: Annotated[Positive | None, FROZEN] = None
    max_work: Annotated[Share, FROZEN] = 0.5
    size_budget: Annotated[Amount, FROZEN] = 0.1

    epochs: Annotated[Count, LEARNING] = 30
    steps: Annotated[Count | None, LEARNING] = None
    batch_size: Annotated[Count, LEARNING] = 32
    accumulate: Annotated[Count, LEARNING] = 1
    precision: Annotated[Literal["auto", "float32", "bfloat16", "float16"], FROZEN] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**31), DATA] = 0

    optimizer: Annotated[Literal["sgd", "adamw"], LEARNING] = "adamw"
    learning_rate: Annotated[Positive, LEARNING] = 1e-3
    momentum: Annotated[Fraction, LEARNING] = 0.9
    weight_decay: Annotated[Amount, LEARNING] = 0.0
    clip_norm: Annotated[Amount, LEARNING] = 0.0
    schedule: Annotated[Literal["cosine", "step", "plateau", "constant"], LEARNING] = "cosine"
    warmup_epochs: Annotated[Amount, LEARNING] = 0.0
    decay_epochs: Annotated[Count, LEARNING] = 8
    decay_factor: Annotated[Share, LEARNING] = 0.96
    averaging: Annotated[Fraction, LEARNING] = 0.0
    early_stopping: Annotated[int, Field(ge=0), LEARNING] = 0

    label_smoothing: Annotated[Fraction, LEARNING] = 0.0
    mixup: Annotated[Amount, LEARNING] = 0.0
    balance_classes: Annotated[bool, LEARNING] = False
    rare_classes: Annotated[float, Field(ge=0, le=1), LEARNING] = 0.0

    crop: Annotated[Literal["whole", "center", "shift", "inception", "scale"], DATA] = "center"
    shift: Annotated[Count, FROZEN] = 2
    min_area: Annotated[Share, DATA] = 0.08
    scale: Annotated[Range | None, DATA] = None
    flip: Annotated[bool, FROZEN] = False
    turn: Annotated[bool, FROZEN] = False
    zoom: Annotated[bool, FROZEN] = False
    photometric: Annotated[Fraction, FROZEN] = 0.0
    color_shift: Annotated[bool, FROZEN] = False
    erasing: Annotated[float, Field(ge=0, le=1), FROZEN] = 0.0

    multi_label: Annotated[bool | None, DATA] = None
    group: Annotated[str | None, DATA] = None
    validation_fraction: Annotated[float, Field(gt=0, lt=1), DATA] = 0.15
    tuning_fraction: Annotated[Fraction, DATA] = 0.1
    choose_on: Annotated[Literal["tuning", "validation"], DATA] = "tuning"

    calibrate: Annotated[bool, LEARNING] = True
    unsure: Annotated[float, Field(ge=0, le=0.5), LEARNING] = 0.04
    recall: Annotated[Share | dict[str, Share] | None, BeforeValidator(_as_recalls), DECISIONS] = (
        None
    )
    normal: Annotated[str | None, Field(coerce_numbers_to_str=True), DECISIONS] = None

    cache_gb: Annotated[Amount, RESOURCES] = 20.0
    embedding_cache_gb: Annotated[Amount, RESOURCES] = 10.0
    feature_memory_gb: Annotated[Amount, RESOURCES] = 1.0
    checkpoint_minutes: Annotated[Amount, RESOURCES] = 10.0
    xla: Annotated[bool, RESOURCES] = True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        require_choice("model", self.model, ARCHITECTURES)
        if self.scale and self.scale[0] > self.scale[1]:
            raise UserError(f"scale must be [smallest, largest]; got {list(self.scale)}.")
        is_vgg = ARCHITECTURES[self.model].family == "vgg"
        if self.init_from and not (is_vgg and self.weights == NO_WEIGHTS):
            raise UserError('init_from needs a VGG model and weights = "none".')
        if self.max_mb and (is_vgg or not self.solves_head):
            raise UserError('max_mb needs a GoogLeNet model with weights, and head = "stages".')
        if isinstance(self.recall, float) and not self.normal:
            raise UserError(
                "Write recall as CLASS:SHARE, such as defect:0.95, or set `normal` too."
            )
        try:
            re.compile(self.group or "")
        except re.error as error:
            raise UserError(f"group = {self.group!r} is no regular expression: {error}.") from None
        return self

    def values_for(self, *affected: Affects) -> dict[str, Any]:
        """The keys with these tags, and their values."""
        fields = type(self).model_fields.items()
        return self.model_dump(
            include={k for k, f in fields if any(a in f.metadata for a in affected)}
        )

    @property
    def solves_head(self) -> bool:
        return self.head == "stages"

    @property
    def takes_steps(self) -> bool:
        return not (self.solves_head and self.freeze == "backbone")

    @property
    def input_size(self) -> tuple[int, int]:
        """(height, width), before the data's proportions have had their say."""
        size = PAPER_CROP if self.image_size == "auto" else self.image_size
        return size if isinstance(size, tuple) else (size, size)

    def larger_side(self, images: int) -> int | None:
        """What `image_size = "auto"` comes to for so many images, if they have the detail."""
        suits = self.solves_head and ARCHITECTURES[self.model].family == "googlenet"
        is_free = self.image_size == "auto" and self.crop == "whole" and not self.max_mb
        return _LARGER_SIDE if suits and is_free and images <= _MAX_IMAGES_FOR_LARGER_SIDE else None

    @property
    def distortions(self) -> Distortions:
        return Distortions(self.photometric, self.color_shift, self.erasing)

    @property
    def pass_size(self) -> int:
        """The images that go through the network at once, over all replicas."""
        return self.batch_size // self.accumulate

    @property
    def scales(self) -> tuple[int, int]:
        """VGG's S as a range: `scale`, or else the paper's first stage at this `image_size`."""
        side = round(min(self.input_size) * PAPER_RESIZE / PAPER_CROP)
        return self.scale or (side, side)

    def to_toml(self) -> str:
        return tomli_w.dumps(
            {"format_version": FORMAT_VERSION, **self.model_dump(exclude_none=True)}
        )

    def with_settings(self, settings: Mapping[str, Any]) -> Recipe:
        return validate({**self.model_dump(), **settings})

    def for_this_machine(self) -> Recipe:
        if self.precision != "auto":
            return self
        return self.model_copy(update={"precision": fastest_precision()})

    def sized_for(self, images: int, shape: tuple[int, int] | None = None) -> Recipe:
        """With the input's `shape`, and `epochs`, `freeze` and `views` to suit so many images."""
        sized: dict[str, Any] = {"image_size": shape or self.image_size}
        if self.steps:
            epochs = math.ceil(self.steps / math.ceil(images / self.batch_size))
            sized["epochs"] = min(self.epochs, max(_MIN_EPOCHS, epochs))
        if self.freeze == "auto":
            sized["freeze"] = "early" if images < _IMAGES_FOR_TWO_STAGES else "shallow"
            if images >= _IMAGES_FOR_ALL_STAGES:
                sized["freeze"] = "none"
        if self.views == "auto":
            limits = _MAX_IMAGES_FOR_MORE_VIEWS[ARCHITECTURES[self.model].family]
            if self.image_size == "auto" and shape and math.prod(shape) > 2 * PAPER_CROP**2:
                limits = _MAX_IMAGES_FOR_MORE_LARGER_VIEWS
            views = 1 + sum(images <= limit for limit in limits)
            sized["views"] = views if self.takes_steps or images <= _FEW_IMAGES else min(views, 2)
        return self.model_copy(update=sized)


def require_known_keys(keys: Iterable[str]) -> None:
    for key in (key for key in keys if key not in Recipe.model_fields):
        hint = suggest(key.lower(), Recipe.model_fields) or " docs/recipes.md lists the keys."
        raise UserError(f"Unknown recipe key {key!r}.{hint}")


def weights_path(value: Any) -> Path | None:
    """The file or run folder that a `weights` value names, if it is one."""
    if not value or value in (NO_WEIGHTS, "imagenet"):
        return None
    path = Path(str(value).replace("\\", "/"))
    return path.resolve() if path.exists() else None


def validate(values: dict[str, Any]) -> Recipe:
    require_known_keys(values)
    if values.get("weights") in (None, "None"):
        values["weights"] = NO_WEIGHTS
    if values.get("teacher", "") in (None, "None"):
        values["teacher"] = "none"
    for key in ("weights", "init_from"):
        if value := values.get(key):
            if re.search("[\b\t\n\f\r]", str(value)):  # TOML read a Windows path's \t as a tab
                raise UserError(f"{key} = {value!r} holds a control character.{PATH_HINT}")
            values[key] = str(weights_path(value) or value)
    if values["weights"] == NO_WEIGHTS:  # random layers are not worth freezing, or solving on
        values["freeze"] = "none"
        if values.get("head") == "stages":
            values["head"] = "pooled"
    try:
        return Recipe(**values)
    except ValidationError as error:
        # Of a key's alternative types, the one that matched furthest has the longest location.
        errors = error.errors()
        first = max(
            (e for e in errors if e["loc"][:1] == errors[0]["loc"][:1]), key=lambda e: len(e["loc"])
        )
        if not first["loc"]:
            raise first["ctx"]["error"] from None
        key = str(first["loc"][0])
        raise UserError(f"Recipe key {key} = {values[key]!r}: {first['msg']}.") from None
