"""Walking a Keras model's graph, whether it is flat, nested or Sequential.

Keras has no public way to do this, so its private graph attributes are used here and nowhere else.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras

from keras_convnets.core.errors import UserError
from keras_convnets.models.layers.backend import Tensor


@dataclass(frozen=True)
class Call:
    """One use of a layer or of a `keras.ops` operation, with its arguments."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def input(self) -> Tensor:
        return self.args[0] if self.args else next(iter(self.kwargs.values()))

    def run(self, replacement: Any = None) -> Tensor:
        return (self.layer if replacement is None else replacement)(*self.args, **self.kwargs)


Rule = Callable[[Call], Tensor]


def has_graph(layer: Any) -> bool:
    """Whether this is a model whose layers' connections are known, unlike a subclass's."""
    return isinstance(layer, keras.Model) and getattr(layer, "outputs", None) is not None


def walk(model: keras.Model, inputs: Any, rule: Rule) -> Any:
    """Send `inputs` through the model, with `rule` in place of each call. Return its outputs.

    The inputs may be symbolic, which builds a new graph, or real. Nested models are opened, and
    a `training` argument that was wired into the graph is dropped.
    """

    def visit(layer: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("training", None)
        call = Call(layer, args, kwargs)
        return walk(layer, call.input, rule) if has_graph(layer) else rule(call)

    if isinstance(model, keras.Sequential):
        for layer in model.layers:
            inputs = visit(layer, inputs)
        return inputs
    outputs = model._run_through_graph(inputs, lambda layer: layer, visit)
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def layers_before(tensor: Tensor) -> Iterator[Any]:
    """The operations that made a symbolic tensor, last first, along each one's first input."""
    while True:
        layer, node_index, output_index = tensor._keras_history
        node = layer._inbound_nodes[node_index]
        if node.is_input:
            return
        yield from layers_before(layer.outputs[output_index]) if has_graph(layer) else [layer]
        tensor = node.input_tensors[0]


def all_layers(model: keras.Model) -> Iterator[keras.Layer]:
    """Every layer, including those of a base nested in a user's own model."""
    for layer in model.layers:
        yield from all_layers(layer) if isinstance(layer, keras.Model) else [layer]


def readers_of(layer: keras.Layer) -> set[Any]:
    """The operations that take the layer's output, in any model that shares it."""
    return {node.operation for node in layer._outbound_nodes}


def final_layers(model: keras.Model) -> Iterator[Any]:
    """The operations that make the outputs of the model, or of one nested in it."""
    for tensor in model.outputs:
        yield tensor._keras_history.operation
    for layer in filter(has_graph, model.layers):
        yield from final_layers(layer)


def require_graph(model: keras.Model) -> None:
    if not has_graph(model):
        raise UserError(
            f"The layers of {model.name!r} are not connected yet. Start it with keras.Input, or "
            "wrap it: x = keras.Input((224, 224, 3)); keras.Model(x, model(x))."
        )


def model_like(source: keras.Model, inputs: Any, outputs: Any) -> keras.Model:
    """A new model with `source`'s name and its loss, which can tell what the scores mean."""
    model = keras.Model(inputs, outputs, name=source.name)
    model.loss = source.loss
    return model


def main_path(model: keras.Model) -> keras.Model:
    """The layers that lead to the first output, shared with `model`."""
    require_graph(model)
    return model_like(model, model.inputs[0], model.outputs[0])
