"""What a search varies."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from keras_convnets.core.errors import UserError
from keras_convnets.core.files import PathLike
from keras_convnets.recipes.loading import read_toml
from keras_convnets.recipes.schema import Recipe

Sampler = Callable[[Any], dict[str, Any]]  # from keras-tuner's HyperParameters to recipe settings
Space = Mapping[str, Any] | PathLike | Sampler


def _default_space(base: Recipe) -> dict[str, Any]:
    if not base.takes_steps:
        return {"penalty": {"min": 0.003, "max": 3.0, "log": True}, "rare_classes": [0.0, 0.5, 1.0]}
    decay = {"sgd": (1e-5, 2e-3), "adamw": (1e-3, 0.3)}[base.optimizer]
    return {
        "learning_rate": {
            "min": base.learning_rate / 8,
            "max": base.learning_rate * 8,
            "log": True,
        },
        "weight_decay": {"min": decay[0], "max": decay[1], "log": True},
        "dropout": [0.0, 0.2, 0.5],
        "label_smoothing": [0.0, 0.1],
    }


def read_space(space: Space | None, base: Recipe, fixed: Collection[str]) -> Sampler:
    """Check a space against the recipe. The default one leaves the `fixed` keys alone."""
    if callable(space):
        return space
    if space is None:
        space = {key: values for key, values in _default_space(base).items() if key not in fixed}
    ranges = read_toml(Path(space)) if isinstance(space, str | os.PathLike) else space
    if not ranges or "epochs" in ranges:
        raise UserError("A search space needs at least one recipe key, and cannot vary epochs.")
    for key, values in ranges.items():
        is_range = isinstance(values, Mapping) and values.keys() - {"log"} == {"min", "max"}
        if not (is_range or (isinstance(values, list) and values)):
            raise UserError(
                f"In the search space, {key} must be a list, or a table of min and max."
            )
        for value in (values["min"], values["max"]) if is_range else values:
            base.with_settings({key: value})
    return lambda hp: {key: _draw(hp, key, values) for key, values in ranges.items()}


def _whole_number_keys() -> set[str]:
    fields = Recipe.model_json_schema()["properties"].items()
    return {
        key
        for key, field in fields
        if any(choice.get("type") == "integer" for choice in field.get("anyOf", [field]))
    }


def _draw(hp: Any, key: str, values: Any) -> Any:
    if isinstance(values, list):  # by text, since keras-tuner's choices are scalars of one type
        by_text = {repr(value): value for value in values}
        return by_text[hp.Choice(key, list(by_text))]
    kind = hp.Int if key in _whole_number_keys() else hp.Float
    try:
        return kind(
            key, values["min"], values["max"], sampling="log" if values.get("log") else "linear"
        )
    except ValueError as error:
        raise UserError(f"In the search space, {key}: {error}") from error
