"""From whatever a user passes as MODEL to a Keras model or a predictor."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import keras

from keras_convnets.core.errors import UserError, suggest
from keras_convnets.core.files import PathLike
from keras_convnets.inference.formats import format_of_existing
from keras_convnets.inference.predictors.base import Predictor
from keras_convnets.inference.predictors.keras_predictor import predictor_for
from keras_convnets.models.model_files import OPENED_FROM, read_keras_model, run_folder_at
from keras_convnets.models.pretrained.catalog import WEIGHT_SETS, find_weight_set
from keras_convnets.models.registry import BUILDERS

Model: TypeAlias = keras.Model | PathLike | Predictor
Models: TypeAlias = Model | Sequence[Model]


def as_list(models: Models) -> list[Model]:
    listed = list(models) if isinstance(models, list | tuple) else [models]
    if not listed:
        raise UserError("Give at least one model.")
    return listed


def run_folder_of(model: Model) -> Path | None:
    origin = OPENED_FROM.get(model) if isinstance(model, keras.Model) else model
    return run_folder_at(Path(origin)) if isinstance(origin, str | os.PathLike) else None


def load_model(model: Model) -> keras.Model:
    """Open a `.keras` file, a run folder, or a pretrained name such as "vgg16"."""
    if isinstance(model, keras.Model):
        return model
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"Expected a Keras model, a path or a name; got {type(model).__name__}.")
    path = Path(model)
    if run_folder_of(model) or path.suffix == ".keras":
        return read_keras_model(path)
    if record := find_weight_set(str(model)):
        return BUILDERS[record.network](weights=record.name)
    if format_of_existing(path):
        raise UserError(f"{model} is an export. This needs the .keras file or run it came from.")
    hint = suggest(str(model), (record.network for record in WEIGHT_SETS))
    raise UserError(
        f"{model} is not a .keras file, a run folder with a model, an export or a pretrained "
        f"name.{hint or ' `keras-convnets list` shows the names.'}"
    )


def open_predictor(model: Model) -> Predictor:
    """Open any model or export once, for many calls of `predict` or `evaluate`."""
    if isinstance(model, Predictor):
        return model
    if not isinstance(model, str | os.PathLike):
        return predictor_for(load_model(model))
    exported = None if run_folder_of(model) else format_of_existing(Path(model))
    predictor = exported.open(Path(model)) if exported else predictor_for(load_model(model))
    predictor.name = str(model)
    return predictor
