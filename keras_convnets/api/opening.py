"""From whatever a user passes as MODEL to a Keras model or a predictor.

Keras is imported only where it is needed, since an ONNX or TFLite file opens without it.
"""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from keras_convnets.core.errors import UserError, suggest
from keras_convnets.core.files import RUN_MODEL_FILE, PathLike, run_folder_at
from keras_convnets.inference.formats import GRAPH_FILE, format_of_existing, newest_version
from keras_convnets.inference.predictors.base import Predictor

if TYPE_CHECKING:
    import keras

type Model = keras.Model | PathLike | Predictor
type Models = Model | Sequence[Model]

_MODELS_KEPT_OPEN = 4
_opening = threading.Lock()  # or each thread would open its own copy


def as_list(models: Models) -> list[Model]:
    listed = list(models) if isinstance(models, list | tuple) else [models]
    if not listed:
        raise UserError("Give at least one model.")
    return listed


def run_folder_of(model: Model) -> Path | None:
    """The run folder that this path names, or that this Keras model was opened from."""
    if not isinstance(model, str | os.PathLike):
        from keras_convnets.models.model_files import OPENED_FROM

        return run_folder_of(OPENED_FROM[model]) if model in OPENED_FROM else None
    return run_folder_at(Path(model))


def load_model(model: Model) -> keras.Model:
    """Open a `.keras` file, a run folder, or a pretrained name such as "vgg16"."""
    import keras

    from keras_convnets.models.model_files import read_keras_model
    from keras_convnets.models.pretrained.catalog import WEIGHT_SETS, find_weight_set
    from keras_convnets.models.registry import BUILDERS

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
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if path and not run_folder_of(path) and (exported := format_of_existing(path)):
        predictor: Predictor = exported.open(path)
    else:
        from keras_convnets.inference.predictors.keras_predictor import predictor_for

        predictor = predictor_for(load_model(model))
    if path:
        predictor.name = str(model)
    return predictor


def kept_predictor(model: Model) -> Predictor:
    """`open_predictor`, which for a path or name gives the same one until the file changes."""
    if not isinstance(model, str | os.PathLike):
        return open_predictor(model)
    path = Path(model)
    if path.is_dir():
        saved = None if run_folder_at(path) else newest_version(path)
        path = saved / GRAPH_FILE if saved else path / RUN_MODEL_FILE
    state = None
    with suppress(OSError):
        status = path.stat()
        state = path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    with _opening:
        return _opened(os.fspath(model), state)


@lru_cache(_MODELS_KEPT_OPEN)
def _opened(model: str, _state: object) -> Predictor:
    return open_predictor(model)
