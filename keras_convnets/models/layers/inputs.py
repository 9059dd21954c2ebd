"""The first layer of every network."""

import json
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_convnets.core.specs import ImageSpec
from keras_convnets.models.layers.backend import Convolve, Shape, Tensor, register


@register
class Preprocessing(keras.layers.Layer):
    """Normalises RGB pixels in 0-255, and carries the model's `ImageSpec`."""

    def __init__(self, spec: ImageSpec | dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.spec = spec if isinstance(spec, ImageSpec) else ImageSpec.from_config(spec)

    def call(self, pixels: Tensor, convolve: Convolve = ops.conv) -> Tensor:
        x = ops.cast(pixels, "float32")
        if self.spec.bgr:
            # A convolution, because every export format can quantise one.
            x = convolve(x, ops.array(np.eye(3, dtype="float32")[None, None, ::-1].copy()))
        x = ops.subtract(x, np.array(self.spec.mean, "float32"))
        return ops.cast(ops.multiply(x, 1 / np.array(self.spec.std, "float32")), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "spec": self.spec.to_config()}

    # `save_weights` writes no config, and weights are wrong without their normalisation.
    def save_own_variables(self, store: Any) -> None:
        store["spec"] = np.frombuffer(json.dumps(self.spec.to_config()).encode(), "uint8")

    def load_own_variables(self, store: Any) -> None:
        self.spec = self.spec_from_store(store)

    @staticmethod
    def spec_from_store(store: Any) -> ImageSpec:
        return ImageSpec.from_config(json.loads(np.asarray(store["spec"]).tobytes()))
