"""Weights by layer name, and strict loading of them."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Self

import keras

from keras_convnets.core.architectures import (
    ARCHITECTURES,
    MIN_CHANNELS,
    OUTPUT_LAYER,
    STAGE_HEAD_PREFIX,
    Architecture,
)
from keras_convnets.core.errors import UserError, some_of
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.core.specs import Classes, ImageSpec
from keras_convnets.models.description import image_spec
from keras_convnets.models.graph import all_layers
from keras_convnets.models.layers.normalization import LocalResponseNorm
from keras_convnets.models.layers.scores import ClassScores

Arrays = dict[str, list[Any]]  # by layer name, in Keras' order and layout

_BODY_LAYERS = {name for network in ARCHITECTURES.values() for name in network.body}


def _defining_layers(model: keras.Model) -> dict[str, keras.Layer]:
    # LRN has no weights, but weights trained with it are wrong without it.
    return {
        layer.name: layer
        for layer in all_layers(model)
        if layer.weights or isinstance(layer, LocalResponseNorm)
    }


def arrays_of(model: keras.Model) -> Arrays:
    layers = _defining_layers(model)
    return {name: [weight.value for weight in layer.weights] for name, layer in layers.items()}


def _shapes(arrays: list[Any]) -> list[tuple[int, ...]]:
    return [tuple(array.shape) for array in arrays]


@dataclass(frozen=True)
class Weights:
    """Every tensor of a file, with the input and classes that they were trained for.

    What a reader cannot place in our networks stays in `arrays` under the file's own name.
    """

    origin: str
    arrays: Arrays = field(repr=False)
    spec: ImageSpec
    classes: Classes | None = None
    outputs: OutputSpec | None = None

    @classmethod
    def of_model(cls, model: keras.Model, origin: str) -> Self:
        top = _defining_layers(model).get(OUTPUT_LAYER)
        if isinstance(top, ClassScores):
            return cls(origin, arrays_of(model), image_spec(model), top.classes, top.spec)
        return cls(origin, arrays_of(model), image_spec(model))

    def network(self) -> tuple[Architecture, float] | None:
        """The network whose body these are, and its width."""
        body = self.arrays.keys() & _BODY_LAYERS
        for network in ARCHITECTURES.values():
            sizes = {name: size for name, size in network.body.items() if size}
            if body == network.body.keys() and all(
                self.arrays[name][0].shape[0] == size for name, size in sizes.items()
            ):
                return network, self._width(network)
        return None

    def _width(self, network: Architecture) -> float:
        """The plainest multiplier that gives every convolution its number of channels."""
        channels = {name: self.arrays[name][0].shape[-1] for name in network.widths}
        lows = [
            (n - 0.5) / network.widths[name] for name, n in channels.items() if n > MIN_CHANNELS
        ]
        low = max(lows, default=0.001)
        high = min((n + 0.5) / network.widths[name] for name, n in channels.items())
        middle = (low + high) / 2
        candidates = [round(middle * parts) / parts for parts in (1, 16, 100, 1000)]
        return next((width for width in candidates if low <= width <= high), middle)

    def up_to(self, network: Architecture) -> Self:
        """For a network that ends before these weights do, only the body as far as it reaches."""
        if not network.cut_from or self.arrays.keys() & _BODY_LAYERS <= network.body.keys():
            return self
        beyond = ARCHITECTURES[network.cut_from].body.keys() - network.body.keys()
        arrays = {name: x for name, x in self.arrays.items() if name in _BODY_LAYERS - beyond}
        return replace(self, arrays=arrays, classes=None, outputs=None)

    def head(self, network: Architecture) -> str | None:
        """Which of the network's heads these have, if any."""
        if any(name.startswith(STAGE_HEAD_PREFIX) for name in self.arrays):
            return "stages"
        for head, hidden in network.heads.items():
            if self.arrays.keys() >= set(hidden or [OUTPUT_LAYER]):
                return head
        return None

    def fits(self, model: keras.Model, names: Collection[str]) -> bool:
        """Whether the named layers could all be loaded."""
        return all(
            _shapes(self.arrays.get(name, [])) == _shapes(layer.weights)
            for name, layer in _defining_layers(model).items()
            if name in names
        )

    def load_into(self, model: keras.Model, fresh: Collection[str], whole_head: bool) -> None:
        """Fill every layer but the `fresh` ones, or else change nothing and say why.

        Every tensor of the body must be used. With `whole_head`, so must all the others,
        except the auxiliary heads' and those of `fresh` layers.
        """
        layers = _defining_layers(model)
        wanted = {name: layer for name, layer in layers.items() if name not in fresh}
        unused = [name for name in self.arrays if name not in layers]
        unused_head = [n for n in unused if n not in _BODY_LAYERS and not n.startswith("aux_")]
        problem = self._body_problem(wanted, [name for name in unused if name in _BODY_LAYERS])
        if problem is None and whole_head and unused_head:
            raise UserError(
                f"The weights in {self.origin} have a head that {model.name} does not: "
                f"{some_of(unused_head, 4)} would go unused. To load the convolutions alone, "
                'pass include_top=False or head="pooled".'
            )
        if problem := problem or self._mismatch(wanted):
            raise UserError(
                f"The weights in {self.origin} do not fit {model.name}: {problem}."
                + self._what_would_fit()
            )
        for name, layer in wanted.items():
            for variable, value in zip(layer.weights, self.arrays[name], strict=True):
                variable.assign(value)

    def _body_problem(self, wanted: dict[str, keras.Layer], unused: list[str]) -> str | None:
        body = {name: layer for name, layer in wanted.items() if name in _BODY_LAYERS}
        return self._mismatch(body) or (f"they also have {some_of(unused, 3)}" if unused else None)

    def _mismatch(self, layers: dict[str, keras.Layer]) -> str | None:
        if missing := [name for name in layers if name not in self.arrays]:
            return f"they lack {some_of(missing, 3)}"
        for name, layer in layers.items():
            if _shapes(self.arrays[name]) != _shapes(layer.weights):
                return f"{name} is {_shapes(self.arrays[name])}, not {_shapes(layer.weights)}"
        return None

    def _what_would_fit(self) -> str:
        if not (match := self.network()):
            return ""
        network, width = match
        head = self.head(network)
        top = f"with head {head!r}" if head else "without a top"
        return f" They are for {network.name} at width {width:g}, {top}."
