"""Weights by layer name, and strict loading of them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import keras

from keras_convnets.description import all_layers, image_spec
from keras_convnets.errors import UserError, some_of
from keras_convnets.layers import ClassScores, LocalResponseNorm
from keras_convnets.specs import Classes, ImageSpec

OUTPUT_LAYER = "predictions"
_HEAD_PREFIXES = (OUTPUT_LAYER, "fc1", "fc2", "aux_")
_VGG_BY_CONVOLUTIONS = {8: "vgg11", 10: "vgg13", 13: "vgg16", 16: "vgg19"}


def _defining_layers(model: keras.Model) -> dict[str, keras.Layer]:
    # LRN has no weights, but weights trained with it are wrong without it.
    return {
        layer.name: layer
        for layer in all_layers(model)
        if layer.weights or isinstance(layer, LocalResponseNorm)
    }


def _shapes(arrays: list[Any]) -> list[tuple[int, ...]]:
    return [tuple(array.shape) for array in arrays]


@dataclass(frozen=True)
class Weights:
    """Each layer's arrays in Keras' layout, with the input and classes they were trained for."""

    origin: str
    arrays: dict[str, list[Any]]
    spec: ImageSpec
    classes: Classes | None = None

    @classmethod
    def of_model(cls, model: keras.Model, origin: str) -> Self:
        layers = _defining_layers(model)
        top = layers.get(OUTPUT_LAYER)
        arrays = {name: [w.value for w in layer.weights] for name, layer in layers.items()}
        classes = top.classes if isinstance(top, ClassScores) else None
        return cls(origin, arrays, image_spec(model), classes)

    def fits(self, model: keras.Model, names: Collection[str]) -> bool:
        """Whether the named layers could all be loaded."""
        return all(
            _shapes(self.arrays.get(name, [])) == _shapes(layer.weights)
            for name, layer in _defining_layers(model).items()
            if name in names
        )

    def load_into(self, model: keras.Model, fresh: Collection[str] = ()) -> None:
        """Fill every layer but the `fresh` ones. Only a head that the model lacks may be left."""
        layers = _defining_layers(model)
        wanted = {name: layer for name, layer in layers.items() if name not in fresh}
        difference = self._difference(wanted, layers)
        if difference:
            raise UserError(
                f"The weights in {self.origin} do not fit {model.name}: {difference}."
                + self._what_would_fit()
            )
        for name, layer in wanted.items():
            for variable, value in zip(layer.weights, self.arrays[name], strict=True):
                variable.assign(value)

    def _difference(self, wanted: dict[str, keras.Layer], present: Collection[str]) -> str | None:
        if missing := [name for name in wanted if name not in self.arrays]:
            return f"they lack {some_of(missing, 3)}"
        if extra := [
            n for n in self.arrays if n not in present and not n.startswith(_HEAD_PREFIXES)
        ]:
            return f"they also have {some_of(extra, 3)}"
        for name, layer in wanted.items():
            if _shapes(self.arrays[name]) != _shapes(layer.weights):
                return f"{name} is {_shapes(self.arrays[name])}, not {_shapes(layer.weights)}"
        return None

    def _what_would_fit(self) -> str:
        names = self.arrays
        first = names.get("conv1") or names.get("block1_conv1")
        if not first:
            return ""
        network = "googlenet"
        if "conv1" not in names:
            kernels = [a[0] for n, a in names.items() if "_conv" in n and not n.endswith("_bn")]
            network = _VGG_BY_CONVOLUTIONS.get(len(kernels), "vgg")
            network += "-c" * (kernels[-1].shape[0] == 1) + "-lrn" * ("block1_lrn" in names)
        network += "-bn" * any(name.endswith("_bn") for name in names)
        pooled = ' with head "pooled"' * (network.startswith("vgg") and "fc1" not in names)
        return f" They are for {network} at width {first[0].shape[-1] / 64:g}{pooled}."
