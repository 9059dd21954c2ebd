"""From a builder's `weights` argument to the weights themselves."""

import os
from pathlib import Path

from keras_convnets.core.architectures import OUTPUT_LAYER
from keras_convnets.core.errors import UserError
from keras_convnets.core.files import PathLike
from keras_convnets.core.specs import Classes, ImageSpec
from keras_convnets.models.graph import all_layers
from keras_convnets.models.layers.inputs import Preprocessing
from keras_convnets.models.model_files import read_keras_model
from keras_convnets.models.pretrained import caffe_format, keras_format, torch_format
from keras_convnets.models.pretrained.catalog import WEIGHT_SETS, imagenet_classes
from keras_convnets.models.pretrained.download import fetch
from keras_convnets.models.pretrained.weights import Arrays, Weights

_READERS = {
    ".safetensors": torch_format.read_safetensors,
    ".pth": torch_format.read_pth,
    ".pt": torch_format.read_pth,
    ".ckpt": torch_format.read_pth,
    ".tar": torch_format.read_pth,  # as in checkpoint.pth.tar
    ".onnx": caffe_format.read_onnx,
    ".h5": keras_format.read_hdf5,
    ".hdf5": keras_format.read_hdf5,
}


def find_weights(weights: PathLike | None, network: str, body_only: bool = False) -> Weights | None:
    """`body_only` says that the published head would go unused, so it need not be fetched."""
    if weights is None:
        return None
    published = [record for record in WEIGHT_SETS if record.network == network]
    for record in published:
        if weights in ("imagenet", record.publisher, record.name):
            if body_only and record.body:
                path = fetch(record, record.body)
                arrays, spec = torch_format.read_safetensors_prefix(path, record.body.size)
                return Weights(record.name, arrays, spec, imagenet_classes())
            return read_weights(fetch(record), record.name)
    if isinstance(weights, str | os.PathLike) and Path(weights).exists():
        return read_weights(Path(weights), str(weights))
    if published:
        names = ", ".join(repr(record.publisher) for record in published)
        advice = f"Use None, 'imagenet', {names} or the path of a file."
    else:
        networks = ", ".join(dict.fromkeys(record.network for record in WEIGHT_SETS))
        advice = f"Use None or the path of a file. ImageNet weights exist for {networks}."
    raise UserError(f"There are no weights {str(weights)!r} for {network}. {advice}")


def read_weights(path: Path, origin: str) -> Weights:
    """Read a weight file of any kind, or a run folder's model."""
    suffix = path.suffix.lower()
    if path.is_dir() or suffix == ".keras":
        model = read_keras_model(path)
        if any(isinstance(layer, Preprocessing) for layer in all_layers(model)):
            return Weights.of_model(model, origin)
        return _foreign(origin, *keras_format.read_foreign_model(model, path))
    if suffix not in _READERS:
        raise UserError(f"Cannot read {path}. Weight files end in .keras, {', '.join(_READERS)}.")
    try:
        return _foreign(origin, *_READERS[suffix](path))
    except UserError:
        raise
    except Exception as error:  # each format's parser has its own errors
        cause = (str(error).splitlines() or [""])[0]
        raise UserError(
            f"{path} cannot be read as a {suffix} file, so it may be damaged or cut short "
            f"({type(error).__name__}: {cause})."
        ) from error


def _foreign(origin: str, arrays: Arrays, spec: ImageSpec) -> Weights:
    """Weights from a file that does not name its classes."""
    if OUTPUT_LAYER not in arrays:
        return Weights(origin, arrays, spec)
    count = arrays[OUTPUT_LAYER][0].shape[-1]
    is_imagenet = count == len(imagenet_classes())
    classes = imagenet_classes() if is_imagenet else Classes.named(range(count))
    return Weights(origin, arrays, spec, classes)
