"""From a builder's `weights` argument to the weights themselves."""

import os
from pathlib import Path

from keras_convnets.description import read_keras_model
from keras_convnets.errors import UserError
from keras_convnets.files import PathLike
from keras_convnets.pretrained import caffe_format, hdf5_format, torch_format
from keras_convnets.pretrained.catalog import WEIGHT_SETS, imagenet_classes
from keras_convnets.pretrained.download import fetch
from keras_convnets.pretrained.weights import OUTPUT_LAYER, Weights
from keras_convnets.specs import Classes

_READERS = {
    ".safetensors": torch_format.read_safetensors,
    ".pth": torch_format.read_pth,
    ".pt": torch_format.read_pth,
    ".onnx": caffe_format.read_onnx,
    ".h5": hdf5_format.read_hdf5,
}


def find_weights(weights: PathLike | None, network: str) -> Weights | None:
    if weights is None:
        return None
    published = [record for record in WEIGHT_SETS if record.network == network]
    for record in published:
        if weights in ("imagenet", record.publisher, record.name):
            return _read_file(fetch(record), record.name)
    if isinstance(weights, str | os.PathLike) and Path(weights).exists():
        return _read_file(Path(weights), str(weights))
    if published:
        names = ", ".join(repr(record.publisher) for record in published)
        advice = f"Use None, 'imagenet', {names} or the path of a file."
    else:
        networks = ", ".join(dict.fromkeys(record.network for record in WEIGHT_SETS))
        advice = f"Use None or the path of a file. ImageNet weights exist for {networks}."
    raise UserError(f"There are no weights {str(weights)!r} for {network}. {advice}")


def _read_file(path: Path, origin: str) -> Weights:
    suffix = path.suffix.lower()
    if path.is_dir() or suffix == ".keras":
        return Weights.of_model(read_keras_model(path), origin)
    if suffix not in _READERS:
        raise UserError(f"Cannot read {path}. Weight files end in .keras, {', '.join(_READERS)}.")
    try:
        arrays, spec = _READERS[suffix](path)
    except UserError:
        raise
    except Exception as error:  # each format's parser has its own errors
        raise UserError(
            f"{path} is damaged, or holds no GoogLeNet or VGG weights that can be read safely "
            f"({type(error).__name__})."
        ) from error
    if OUTPUT_LAYER not in arrays:
        return Weights(origin, arrays, spec)
    count = arrays[OUTPUT_LAYER][-1].shape[0]
    classes = (
        imagenet_classes() if count == len(imagenet_classes()) else Classes.named(range(count))
    )
    return Weights(origin, arrays, spec, classes)
