"""Keras weight files: Oxford's VGGs as `keras.applications` ships them, and `save_weights` files.

Layers are matched by name. Keras itself matches by order, which auxiliary heads upset.
"""

from pathlib import Path
from typing import Any

import h5py

from keras_convnets.layers import Preprocessing
from keras_convnets.specs import ImageSpec

_OXFORD_INPUT = ImageSpec(
    mean=(103.939, 116.779, 123.68), std=(1.0, 1.0, 1.0), bgr=True, train_scales=(256, 512)
)


def _text(name: bytes | str) -> str:
    return name.decode() if isinstance(name, bytes) else name


def read_hdf5(path: Path) -> tuple[dict[str, list[Any]], ImageSpec]:
    arrays, spec = {}, _OXFORD_INPUT
    with h5py.File(path, "r") as file:
        if "layer_names" in file.attrs:  # the format before Keras 3
            for name in map(_text, file.attrs["layer_names"]):
                if len(keys := file[name].attrs["weight_names"]):
                    arrays[name] = [file[name][_text(key)][()] for key in keys]
            return arrays, spec
        for layer in file["layers"].values():
            store = layer["vars"]
            name = store.attrs["name"]
            if "spec" in store:
                spec = Preprocessing.spec_from_store(store)
            elif len(store) or "lrn" in name:
                arrays[name] = [store[str(index)][()] for index in range(len(store))]
    return arrays, spec
