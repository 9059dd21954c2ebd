"""Finding a recipe: a built-in one or a TOML file, with the user's settings laid over it."""

import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from keras_convnets.core.errors import UserError, require_choice
from keras_convnets.core.files import PathLike
from keras_convnets.core.specs import require_known_format
from keras_convnets.models.pretrained.catalog import WEIGHT_SETS
from keras_convnets.models.pretrained.loading import read_weights
from keras_convnets.recipes.schema import (
    DATA,
    FROZEN,
    LEARNING,
    PATH_HINT,
    Recipe,
    require_known_keys,
    validate,
    weights_path,
)

DEFAULT_RECIPE = "transfer"
# The default for a recipe file's base, and for `tune`.
STEPPED_RECIPE = "finetune"

_BUILT_IN = resources.files(__package__)
_MAX_FILE_BYTES = 100_000
# The values that make today's code do what format 1 did, where they are not the defaults.
_FORMAT_1_SETTINGS = {"choose_on": "validation", "calibrate": False, "unsure": 0.0}


def built_in_recipes() -> dict[str, str]:
    """Each name, with the comment that opens its file."""
    files = sorted(
        (file for file in _BUILT_IN.iterdir() if file.name.endswith(".toml")),
        key=lambda file: file.name,
    )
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
        hint = PATH_HINT if "\\" in path.read_text("utf-8") else ""
        raise UserError(f"{path} is not valid TOML: {error}.{hint}") from error


def load_recipe(
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    stored: Path | None = None,
    default: str = DEFAULT_RECIPE,
) -> Recipe:
    """A built-in recipe or a file, with `settings` laid over it.

    Without a `recipe`, a run goes on under the one that it `stored`, whatever the `default` has
    come to mean. Its promises and resources are for each command to state.
    """
    if stored and not recipe:
        return _with_layers(load_recipe(stored).values_for(DATA, FROZEN, LEARNING), settings or {})
    recipe = recipe or default
    own: dict[str, Any] = {"base": str(recipe)}
    if recipe not in built_in_recipes() and Path(recipe).is_file():
        if not (own := read_toml(Path(recipe))):
            raise UserError(f"The recipe file {recipe} sets no keys.")
    elif Path(recipe).suffix:
        raise UserError(f"The recipe file {recipe} does not exist.")
    # A file that states its version was written whole, and must not change with the built-in ones.
    version = own.pop("format_version", None)
    if isinstance(version, int):
        require_known_format(version, str(recipe))
    base = own.pop("base", None if version else STEPPED_RECIPE)
    values = {} if base is None else _built_in(base)
    return _with_layers(values | (_FORMAT_1_SETTINGS if version == 1 else {}), own, settings or {})


def _with_layers(values: dict[str, Any], *layers: Mapping[str, Any]) -> Recipe:
    for layer in layers:
        if "epochs" in layer:  # a number of epochs that was asked for is not cut to fit `steps`
            values.pop("steps", None)
        values |= layer
    stated = {key for layer in layers for key in layer}
    if "weights" in stated:
        values |= _network_of(values["weights"], stated)
    return validate(values)


def _built_in(name: str) -> dict[str, Any]:
    require_choice("recipe", name, built_in_recipes())
    values = tomllib.loads((_BUILT_IN / f"{name}.toml").read_text("utf-8"))
    return _built_in(values.pop("base")) | values if "base" in values else values


def _network_of(weights: Any, stated: set[str]) -> dict[str, Any]:
    """The `model` and `width` that these weights imply, unless the user has stated them."""
    implied: dict[str, Any] = {}
    if networks := {r.network for r in WEIGHT_SETS if weights in (r.name, r.publisher)}:
        implied = {"model": networks.pop()} if len(networks) == 1 else {}
    elif not stated >= {"model", "width"} and (path := weights_path(weights)):
        network = read_weights(path, str(weights)).network()
        implied = {"model": network[0].name, "width": network[1]} if network else {}
    return {key: value for key, value in implied.items() if key not in stated}


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Read KEY=VALUE texts. The recipe converts each value to its key's type."""
    settings = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UserError(f"A setting is KEY=VALUE, such as epochs=10; got {assignment!r}.")
        settings[key] = value.strip("\"'")
    require_known_keys(settings)
    return settings
