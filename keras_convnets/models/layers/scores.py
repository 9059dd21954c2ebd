"""The last layers of a classifier, which carry its `OutputSpec`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_convnets.core.outputs import Kind, OutputSpec
from keras_convnets.core.specs import Classes
from keras_convnets.models.layers.backend import Shape, Tensor, register

TEMPERATURE_KEY = "temperature"


class NamedOutput(keras.layers.Layer):
    """A float32 layer that holds class names and, once it is known, what its outputs mean."""

    def __init__(
        self,
        *args: Any,
        class_names: Sequence[str],
        class_labels: Sequence[str] | None = None,
        meaning: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **{**kwargs, "dtype": "float32"})
        self.classes = Classes.named(class_names, class_labels)
        self.spec = OutputSpec.from_config(self.classes, meaning) if meaning else None

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **naming_config(self.spec or self.classes)}


def naming_config(record: OutputSpec | Classes) -> dict[str, Any]:
    """The arguments that give a `NamedOutput` this record."""
    classes = record.classes if isinstance(record, OutputSpec) else record
    return {
        "class_names": list(classes.names),
        "class_labels": list(classes.labels),
        "meaning": record.to_config() if isinstance(record, OutputSpec) else None,
    }


def dense_logits(layer: keras.layers.Dense, x: Tensor) -> Tensor:
    """A dense layer's output before its activation, and after any temperature."""
    x = ops.cast(x, layer.compute_dtype)
    logits = ops.matmul(x, ops.cast(layer.kernel, x.dtype))
    if layer.use_bias:
        logits = logits + ops.cast(layer.bias, x.dtype)
    temperature = temperature_of(layer)
    return logits if temperature == 1 else logits * (1 / temperature)


def temperature_of(layer: keras.Layer) -> float:
    return layer.spec.temperature if isinstance(layer, ClassScores) and layer.spec else 1.0


@register
class ClassScores(NamedOutput, keras.layers.Dense):
    """The builders' output layer: one score for each class."""

    def call(self, x: Tensor) -> Tensor:
        return self.activation(dense_logits(self, x))

    # `save_weights` writes no config, and the probabilities depend on the temperature.
    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if temperature_of(self) != 1:
            store[TEMPERATURE_KEY] = np.array([temperature_of(self)])

    def load_own_variables(self, store: Any) -> None:
        arrays = {key: store[key] for key in store.keys()}  # noqa: SIM118  (it is no dict)
        temperature = float(arrays.pop(TEMPERATURE_KEY, [1])[0])
        super().load_own_variables(arrays)
        if temperature != temperature_of(self):
            is_sigmoid = self.activation is keras.activations.sigmoid
            plain = OutputSpec(self.classes, Kind.SEVERAL_LABELS if is_sigmoid else Kind.ONE_CLASS)
            self.spec = replace(self.spec or plain, temperature=temperature)


@register
class ClassScoreMap(NamedOutput, keras.layers.Conv2D):
    """One score for each class at each position, as format 1's score maps end."""


@register
class ClassNames(NamedOutput):
    """Describes the scores that another layer made, and passes them on unchanged."""

    def __init__(self, from_logits: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.from_logits = from_logits

    def call(self, x: Tensor) -> Tensor:
        return x

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "from_logits": self.from_logits}
