"""What the TFLite and ONNX files share: one function from `image` to a named output."""

import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_convnets.description import all_layers
from keras_convnets.inference.predictors import gives_logits
from keras_convnets.layers import LocalResponseNorm


def output_name(model: keras.Model) -> str:
    return "score_map" if len(model.outputs[0].shape) == 4 else "probabilities"


def endpoint(model: keras.Model, fed: Sequence[keras.Variable] = ()) -> Any:
    """The weights in `fed` become further arguments."""

    def run(image: tf.Tensor, *values: tf.Tensor) -> dict[str, tf.Tensor]:
        with keras.StatelessScope(list(zip(fed, values, strict=True))):
            scores = model(image, training=False)
        return {output_name(model): tf.nn.softmax(scores) if gives_logits(model) else scores}

    return tf.function(run, autograph=False)


def float_layer_names(model: keras.Model) -> list[str]:
    """The layers that int8 cannot hold: LRN's squares span too wide a range."""
    return [layer.name for layer in all_layers(model) if isinstance(layer, LocalResponseNorm)]


def made_by(operation_name: str, layer_names: Sequence[str]) -> bool:
    return any(re.search(rf"/{re.escape(name)}(_\d+)?/", operation_name) for name in layer_names)
