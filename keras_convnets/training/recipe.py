"""How to train: a small, validated set of keys, read from and written to TOML."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from keras_convnets.errors import UserError, require_choice, suggest
from keras_convnets.files import PathLike
from keras_convnets.hardware import fastest_precision
from keras_convnets.models.registry import BUILDERS, is_vgg
from keras_convnets.specs import FORMAT_VERSION, PAPER_CROP, PAPER_RESIZE, require_known_format

DEFAULT_RECIPE = "finetune"
NO_WEIGHTS = "none"
# These do not change what a run learns, so it may resume with other values.
OPERATIONAL_KEYS = {"cache_gb", "feature_memory_gb", "checkpoint_minutes", "xla"}

_BUILT_IN = resources.files(__package__) / "recipes"
_MAX_FILE_BYTES = 100_000
_PATH_HINT = " Write paths with / or in 'single quotes'."


def _as_range(value: Any) -> Any:
    parts = value.strip("[]").split(",") if isinstance(value, str) else value
    parts = parts if isinstance(parts, list | tuple) else [parts]
    return parts * 2 if len(parts) == 1 else parts


Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Recipe(BaseModel):
    """docs/recipes.md describes each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str = "vgg16"
    weights: str = NO_WEIGHTS
    init_from: str | None = None
    width: Annotated[float, Field(gt=0, le=8)] = 1.0
    image_size: Annotated[int, Field(ge=8, le=2048)] = 224
    head: Literal["dense", "fc1", "pooled"] = "dense"
    aux_heads: bool = True
    dropout: Fraction | None = None
    freeze: Literal["none", "early", "backbone"] = "none"
    views: Count = 1

    epochs: Count = 30
    batch_size: Count = 32
    accumulate: Count = 1
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    optimizer: Literal["sgd", "adamw"] = "adamw"
    learning_rate: Annotated[float, Field(gt=0)] = 1e-3
    momentum: Fraction = 0.9
    weight_decay: Amount = 0.0
    clip_norm: Amount = 0.0
    schedule: Literal["cosine", "step", "plateau", "constant"] = "cosine"
    warmup_epochs: Amount = 0.0
    decay_epochs: Count = 8
    decay_factor: Annotated[float, Field(gt=0, le=1)] = 0.96
    averaging: Fraction = 0.0
    early_stopping: Annotated[int, Field(ge=0)] = 0

    label_smoothing: Fraction = 0.0
    mixup: Amount = 0.0
    balance_classes: bool = False

    crop: Literal["center", "shift", "inception", "scale"] = "center"
    shift: Count = 2
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.08
    scale: Annotated[tuple[Count, Count], BeforeValidator(_as_range)] | None = None
    flip: bool = False
    photometric: Fraction = 0.0
    color_shift: bool = False
    erasing: Annotated[float, Field(ge=0, le=1)] = 0.0

    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.15
    cache_gb: Amount = 20.0
    feature_memory_gb: Amount = 1.0
    checkpoint_minutes: Amount = 10.0
    xla: bool = True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        require_choice("model", self.model, BUILDERS)
        if self.scale and self.scale[0] > self.scale[1]:
            raise UserError(f"scale must be [smallest, largest]; got {list(self.scale)}.")
        if self.init_from and not (is_vgg(self.model) and self.weights == NO_WEIGHTS):
            raise UserError('init_from needs a VGG model and weights = "none".')
        return self

    @property
    def pass_size(self) -> int:
        """The images that go through the network at once, over all replicas."""
        return self.batch_size // self.accumulate

    @property
    def scales(self) -> tuple[int, int]:
        """VGG's S as a range: `scale`, or else the paper's first stage at this `image_size`."""
        side = round(self.image_size * PAPER_RESIZE / PAPER_CROP)
        return self.scale or (side, side)

    def to_toml(self) -> str:
        return tomli_w.dumps(
            {"format_version": FORMAT_VERSION, **self.model_dump(exclude_none=True)}
        )

    def with_settings(self, settings: Mapping[str, Any]) -> "Recipe":
        return _validate({**self.model_dump(), **settings})

    def for_this_machine(self) -> "Recipe":
        return (
            self.with_settings({"precision": fastest_precision()})
            if self.precision == "auto"
            else self
        )


def built_in_recipes() -> dict[str, str]:
    """Each name, with the comment that opens its file."""
    files = sorted(_BUILT_IN.iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".toml"): file.read_text("utf-8").splitlines()[0].lstrip("# ")
        for file in files
    }


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UserError(f"{path} is over {_MAX_FILE_BYTES // 1000} kB, too large for settings.")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        hint = _PATH_HINT if "\\" in path.read_text("utf-8") else ""
        raise UserError(f"{path} is not valid TOML: {error}.{hint}") from error


def load_recipe(
    recipe: PathLike = DEFAULT_RECIPE, settings: Mapping[str, Any] | None = None
) -> Recipe:
    """A built-in recipe or a file, with `settings` laid over it."""
    known = built_in_recipes()
    values: dict[str, Any] = {"base": str(recipe)}
    if recipe not in known and Path(recipe).is_file():
        if not (values := read_toml(Path(recipe))):
            raise UserError(f"The recipe file {recipe} sets no keys.")
    elif Path(recipe).suffix:
        raise UserError(f"The recipe file {recipe} does not exist.")
    # A file that states its version was written whole, and must not change with the built-in ones.
    version = values.pop("format_version", None)
    if isinstance(version, int):
        require_known_format(version, str(recipe))
    base = values.pop("base", None if version else DEFAULT_RECIPE)
    if base is not None:
        require_choice("recipe", base, known)
        values = tomllib.loads((_BUILT_IN / f"{base}.toml").read_text("utf-8")) | values
    return _validate({**values, **(settings or {})})


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Read KEY=VALUE texts. The recipe converts each value to its key's type."""
    settings = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UserError(f"A setting is KEY=VALUE, such as epochs=10; got {assignment!r}.")
        settings[key] = value.strip("\"'")
    _require_known(settings)
    return settings


def _require_known(keys: Iterable[str]) -> None:
    for key in (key for key in keys if key not in Recipe.model_fields):
        hint = suggest(key.lower(), Recipe.model_fields) or " docs/recipes.md lists the keys."
        raise UserError(f"Unknown recipe key {key!r}.{hint}")


def _validate(values: dict[str, Any]) -> Recipe:
    _require_known(values)
    if values.get("weights") in (None, "None"):
        values["weights"] = NO_WEIGHTS
    for key in ("weights", "init_from"):
        if value := values.get(key):
            if re.search("[\b\t\n\f\r]", str(value)):  # TOML read a Windows path's \t as a tab
                raise UserError(f"{key} = {value!r} holds a control character.{_PATH_HINT}")
            path = Path(str(value).replace("\\", "/"))
            is_file = value not in (NO_WEIGHTS, "imagenet") and path.exists()
            values[key] = str(path.resolve() if is_file else value)
    if values["weights"] == NO_WEIGHTS:  # random layers are not worth freezing
        values["freeze"] = "none"
    try:
        return Recipe(**values)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise first["ctx"]["error"] from None
        key = str(first["loc"][0])
        raise UserError(f"Recipe key {key} = {values[key]!r}: {first['msg']}.") from None
