"""Reading a Keras model's description of itself, and opening saved ones."""

import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path

import keras

from keras_convnets.errors import UserError
from keras_convnets.layers import NamedOutput, Preprocessing, blank_kernels
from keras_convnets.specs import Classes, ImageSpec

RUN_MODEL_FILE = "model.keras"

# The file that each open model came from. A model does not store its run's whereabouts,
# because a path would travel with a shared file.
OPENED_FROM: "weakref.WeakKeyDictionary[keras.Model, Path]" = weakref.WeakKeyDictionary()


def all_layers(model: keras.Model) -> Iterator[keras.Layer]:
    """Every layer, including those of a base nested in a user's own model."""
    for layer in model.layers:
        yield from all_layers(layer) if isinstance(layer, keras.Model) else [layer]


def preprocessing_of(model: keras.Model) -> Preprocessing:
    for layer in all_layers(model):
        if isinstance(layer, Preprocessing):
            return layer
    raise UserError(
        f"Model {model.name!r} does not say how to prepare its images. Use one that starts "
        "from a keras_convnets builder, such as VGG16(weights=FILE)."
    )


def image_spec(model: keras.Model) -> ImageSpec:
    return preprocessing_of(model).spec.for_input(*model.inputs[0].shape[1:3])


def main_path(model: keras.Model) -> keras.Model:
    """The layers that lead to the first output, shared with `model`."""
    return keras.Model(model.inputs[0], model.outputs[0], name=model.name)


def output_layer(model: keras.Model) -> keras.Layer:
    return list(all_layers(main_path(model) if len(model.outputs) > 1 else model))[-1]


def classes_of(model: keras.Model) -> Classes:
    """The stored classes; for an output layer of the user's own, their numbers."""
    last = output_layer(model)
    if isinstance(last, NamedOutput):
        return last.classes
    if not isinstance(last, keras.layers.Dense | keras.layers.Activation | keras.layers.Softmax):
        raise UserError(
            f"Model {model.name!r} ends in {last.name!r}, not in class scores. Build it with "
            "include_top=True, or use extract_features."
        )
    return Classes.named(range(model.outputs[0].shape[-1]))


def class_names(model: keras.Model) -> list[str]:
    """The model's class names, in the order of its outputs."""
    return list(classes_of(model).names)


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
    except (ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot open {file}: {str(error).splitlines()[-1]}") from error
    OPENED_FROM[model] = file.resolve()
    return model
