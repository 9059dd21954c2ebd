"""Keras files: our own, and the VGGs of `keras.applications`, as weights or as whole models.

Layers are matched by name. Keras itself matches by order, which auxiliary heads upset.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras

from keras_convnets.core.errors import UserError
from keras_convnets.core.specs import ImageSpec
from keras_convnets.models.layers.inputs import Preprocessing
from keras_convnets.models.layers.scores import TEMPERATURE_KEY
from keras_convnets.models.pretrained.weights import Arrays, arrays_of

_OXFORD_INPUT = ImageSpec(
    mean=(103.939, 116.779, 123.68), std=(1.0, 1.0, 1.0), bgr=True, train_scales=(256, 512)
)


def read_foreign_model(model: keras.Model, path: Path) -> tuple[Arrays, ImageSpec]:
    return _with_config(arrays_of(model), json.loads(model.to_json()), path)


def read_hdf5(path: Path) -> tuple[Arrays, ImageSpec]:
    with h5py.File(path, "r") as file:
        if "model_weights" in file:
            config = json.loads(file.attrs["model_config"])
            return _with_config(_read_keras_2(file["model_weights"]), config, path)
        if "layer_names" in file.attrs:
            return _read_keras_2(file), _OXFORD_INPUT
        if "layers" not in file:
            raise UserError(f"{path} is an HDF5 file, but not one of Keras' weights.")
        return _read_keras_3(file)


def _text(name: bytes | str) -> str:
    return name.decode() if isinstance(name, bytes) else name


def _read_keras_2(layers: h5py.Group) -> Arrays:
    """A nested model has one group for all its weights, whose paths name their layers."""
    arrays = defaultdict(list)
    for name in map(_text, layers.attrs["layer_names"]):
        for key in map(_text, layers[name].attrs["weight_names"]):
            owner = key.split("/")[-2] if "/" in key else name
            arrays[owner].append(layers[name][key][()])
    return dict(arrays)


def _stores(model: h5py.Group) -> Iterator[h5py.Group]:
    for layer in model["layers"].values():
        yield from _stores(layer) if "layers" in layer else [layer["vars"]]


def _read_keras_3(file: h5py.File) -> tuple[Arrays, ImageSpec]:
    arrays, spec = {}, _OXFORD_INPUT
    for store in _stores(file):
        name = store.attrs["name"]
        if "spec" in store:
            spec = Preprocessing.spec_from_store(store)
        elif TEMPERATURE_KEY in store:
            arrays[name] = [store[key][()] / store[TEMPERATURE_KEY][0] for key in "01"]
        elif len(store) or "lrn" in name:
            arrays[name] = [store[str(index)][()] for index in range(len(store))]
    return arrays, spec


def _layer_configs(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for layer in config["config"].get("layers", ()):
        yield layer["class_name"].rpartition(">")[2], layer["config"]
        yield from _layer_configs(layer)


def _with_config(arrays: Arrays, config: dict[str, Any], path: Path) -> tuple[Arrays, ImageSpec]:
    """Take account of a whole model's layers that matter although they have no weights."""
    spec = _OXFORD_INPUT
    for kind, layer in _layer_configs(config):
        if kind == "Rescaling":
            raise UserError(
                f"{path} rescales its input in the layer {layer['name']!r}, so its weights were "
                "not trained for keras.applications' preprocess_input, which we would apply."
            )
        if kind == "Preprocessing":
            spec = ImageSpec.from_config(layer["spec"])
        elif kind in ("LocalResponseNorm", "GlobalMaxPooling2D"):
            arrays[layer["name"]] = []
    return arrays, spec
