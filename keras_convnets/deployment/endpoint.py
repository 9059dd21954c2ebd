"""What the TFLite and ONNX files share: one function from `image` to a named output."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_convnets.inference.predictors import gives_logits


def output_name(model: keras.Model) -> str:
    return "score_map" if len(model.outputs[0].shape) == 4 else "probabilities"


def endpoint(model: keras.Model, fed: Sequence[keras.Variable] = ()) -> Any:
    """The weights in `fed` become further arguments."""

    def run(image: tf.Tensor, *values: tf.Tensor) -> dict[str, tf.Tensor]:
        with keras.StatelessScope(list(zip(fed, values, strict=True))):
            scores = model(image, training=False)
        return {output_name(model): tf.nn.softmax(scores) if gives_logits(model) else scores}

    return tf.function(run, autograph=False)
