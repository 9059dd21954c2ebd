"""Opening and writing `.keras` files."""

import json
import weakref
import zipfile
from pathlib import Path

import keras

from keras_convnets.core.errors import UserError
from keras_convnets.core.files import RUN_MODEL_FILE, replacing
from keras_convnets.models.layers.initializers import blank_kernels

# The file that each open model came from. A model does not store its run's whereabouts,
# because a path would travel with a shared file.
OPENED_FROM: weakref.WeakKeyDictionary[keras.Model, Path] = weakref.WeakKeyDictionary()


def read_keras_model(path: Path) -> keras.Model:
    """Open a `.keras` file or a run folder's model, in Keras' safe mode."""
    file = path / RUN_MODEL_FILE if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"{file} does not exist.")
    if not zipfile.is_zipfile(file):
        raise UserError(f"{file} is not a whole .keras file.")
    try:
        with blank_kernels():
            model = keras.saving.load_model(file, compile=False)
        model.loss = _saved_loss_name(file)
    except (ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot open {file}: {str(error).splitlines()[-1]}") from error
    OPENED_FROM[model] = file.resolve()
    return model


def _saved_loss_name(file: Path) -> str | None:
    """The loss tells what logits mean. Compiling the model to learn it would load its optimiser."""
    with zipfile.ZipFile(file) as archive:
        loss = (json.loads(archive.read("config.json")).get("compile_config") or {}).get("loss")
    if isinstance(loss, dict):
        loss = (
            loss.get("config") if loss.get("class_name") == "function" else loss.get("class_name")
        )
    return loss if isinstance(loss, str) else None


def write_keras_model(model: keras.Model, path: Path) -> None:
    with replacing(path) as draft:
        model.save(draft)
