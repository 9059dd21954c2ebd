"""GoogLeNet and VGG, complete: the papers' networks, recipes and test protocols."""

import importlib
from typing import TYPE_CHECKING, Any

from keras_convnets.core.console import set_quiet
from keras_convnets.core.errors import ImageError, UserError
from keras_convnets.models.description import class_names, with_classes
from keras_convnets.models.googlenet import GoogLeNet, inception_block
from keras_convnets.models.rewrites import strip_aux_heads, to_fully_convolutional
from keras_convnets.models.vgg import VGG, VGG11, VGG13, VGG16, VGG19, preinitialize

if TYPE_CHECKING:
    from keras_convnets.api.check import check
    from keras_convnets.api.evaluation import compare, evaluate
    from keras_convnets.api.export import export
    from keras_convnets.api.opening import load_model, open_predictor
    from keras_convnets.api.prediction import explain, extract_features, predict
    from keras_convnets.data.images.decoding import read_image
    from keras_convnets.training.train import train
    from keras_convnets.training.tuning.search import tune

__version__ = "0.3.0"

# Imported on first use, so that the builders need neither TensorFlow nor the image libraries.
_LAZY = {
    "check": "api.check",
    "compare": "api.evaluation",
    "evaluate": "api.evaluation",
    "explain": "api.prediction",
    "export": "api.export",
    "extract_features": "api.prediction",
    "load_model": "api.opening",
    "open_predictor": "api.opening",
    "predict": "api.prediction",
    "read_image": "data.images.decoding",
    "train": "training.train",
    "tune": "training.tuning.search",
}

__all__ = [
    "VGG",
    "VGG11",
    "VGG13",
    "VGG16",
    "VGG19",
    "GoogLeNet",
    "ImageError",
    "UserError",
    "check",
    "class_names",
    "compare",
    "evaluate",
    "explain",
    "export",
    "extract_features",
    "inception_block",
    "load_model",
    "open_predictor",
    "predict",
    "preinitialize",
    "read_image",
    "set_quiet",
    "strip_aux_heads",
    "to_fully_convolutional",
    "train",
    "tune",
    "with_classes",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
