"""Functions from a model to a model."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_convnets.description import all_layers, classes_of, image_spec, main_path, output_layer
from keras_convnets.layers import (
    BatchNorm,
    ClassScoreMap,
    ClassScores,
    Preprocessing,
    Shape,
    Tensor,
    blank_kernels,
)

Rule = Callable[[keras.Layer, Tensor], Tensor]


def copy_layer(
    layer: keras.Layer, x: Tensor, weights: Sequence[Any] | None = None, **changes: Any
) -> Tensor:
    """Apply a copy of `layer` to `x`, with some of its config or its weights changed."""
    copy = type(layer).from_config({**layer.get_config(), **changes})
    return apply_with(copy, x, layer.weights if weights is None else weights)


def apply_with(layer: keras.Layer, x: Tensor, weights: Sequence[Any]) -> Tensor:
    """Apply a new layer to `x` and give it these weights."""
    with blank_kernels():
        y = layer(x)
    for variable, value in zip(layer.weights, weights, strict=True):
        variable.assign(ops.reshape(ops.cast(value, variable.dtype), variable.shape))
    return y


def rewrite(model: keras.Model, rule: Rule, input_shape: Shape | None = None) -> keras.Model:
    """Build a new graph in which `rule` stands for each layer's call."""

    def call(layer: keras.Layer, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(layer, keras.Model):
            return rewrite(layer, rule, x.shape[1:])(x)
        return rule(layer, x) if isinstance(layer, keras.Layer) else layer(x, *args, **kwargs)

    outputs = model.outputs if len(model.outputs) > 1 else model.outputs[0]
    return keras.models.clone_model(
        keras.Model(model.inputs[0], outputs, name=model.name),
        input_tensors=keras.Input(input_shape or model.inputs[0].shape[1:], name="image"),
        clone_function=lambda layer: layer,
        call_function=call,
    )


def strip_aux_heads(model: keras.Model) -> keras.Model:
    """Return the model with its main output only. The two share their layers and weights."""
    return main_path(model)


def to_fully_convolutional(model: keras.Model) -> keras.Model:
    """Return a copy that takes images of any size and gives the class score map, in logits.

    Dense layers become convolutions, and a global pool one that slides, so an image of the
    original size gives a 1x1 map that equals the original's logits.
    """
    model = main_path(model)
    spec, classes, last = image_spec(model), classes_of(model), output_layer(model)
    dense = [layer for layer in all_layers(model) if isinstance(layer, layers.Dense)]
    sliding = {
        layers.GlobalAveragePooling2D: layers.AveragePooling2D,
        layers.GlobalMaxPooling2D: layers.MaxPooling2D,
    }
    grids = _input_grids(model, spec.crop)
    flattened: list[Shape] = []

    def as_convolution(layer: keras.Layer) -> keras.Layer:
        shape = layer.units, flattened.pop() if flattened else 1
        config = {key: getattr(layer, key) for key in ("name", "use_bias", "kernel_initializer")}
        if layer is dense[-1]:
            return ClassScoreMap(
                *shape, class_names=classes.names, class_labels=classes.labels, **config
            )
        return layers.Conv2D(
            *shape, activation=layer.activation, dtype=layer.dtype_policy, **config
        )

    def rule(layer: keras.Layer, x: Tensor) -> Tensor:
        if isinstance(layer, Preprocessing):
            return copy_layer(layer, x, spec=spec)
        if isinstance(layer, layers.Flatten):
            flattened.append(grids[layer.name])
            return x
        if type(layer) in sliding:
            return sliding[type(layer)](grids[layer.name], 1, name=layer.name)(x)
        if isinstance(layer, layers.Dense):
            return apply_with(as_convolution(layer), x, layer.weights)
        return x if layer is last and not layer.weights else copy_layer(layer, x)

    return rewrite(model, rule, (None, None, 3))


def _input_grids(model: keras.Model, size: tuple[int, int]) -> dict[str, Shape]:
    """The height and width that each layer sees at the model's own input size."""
    if None in model.inputs[0].shape[1:] or any(isinstance(x, keras.Model) for x in model.layers):
        model = rewrite(model, copy_layer, (*size, 3))
    ends = layers.Flatten | layers.GlobalAveragePooling2D | layers.GlobalMaxPooling2D
    return {x.name: x.input.shape[1:3] for x in all_layers(model) if isinstance(x, ends)}


def for_inference(
    model: keras.Model, dtype: str = "float32", input_shape: Shape | None = None
) -> keras.Model:
    """Return a copy in one precision, without auxiliary heads or dropout, batch norm folded."""
    model = main_path(model)
    folded = _foldable_batch_norms(model)
    absorbed = {id(norm) for norm in folded.values()}

    def rule(layer: keras.Layer, x: Tensor) -> Tensor:
        if isinstance(layer, layers.Dropout) or id(layer) in absorbed:
            return x
        if norm := folded.get(id(layer)):
            factor = norm.gamma * ops.rsqrt(norm.moving_variance + norm.epsilon)
            bias = (layer.bias if layer.use_bias else 0.0) - norm.moving_mean
            weights = [layer.kernel * factor, bias * factor + norm.beta]
            return copy_layer(layer, x, weights, use_bias=True, dtype=dtype)
        return copy_layer(layer, x, dtype=dtype)

    return rewrite(model, rule, input_shape)


def _foldable_batch_norms(model: keras.Model) -> dict[int, keras.Layer]:
    """By the id of each convolution, the batch norm that the builders put after it."""
    by_name = {layer.name: layer for layer in all_layers(model)}
    return {
        id(layer): norm
        for name, layer in by_name.items()
        if isinstance(norm := by_name.get(f"{name}_bn"), BatchNorm)
    }


def for_training(model: keras.Model, policy: str) -> keras.Model:
    """Return a copy under a dtype policy, whose outputs are logits."""

    def rule(layer: keras.Layer, x: Tensor) -> Tensor:
        if isinstance(layer, ClassScores):
            return copy_layer(layer, x, activation=None)
        return copy_layer(layer, x, dtype=policy)

    return rewrite(model, rule)


def in_float32(model: keras.Model) -> keras.Model:
    """Return a copy of the main path in float32, layer for layer."""
    return rewrite(main_path(model), lambda layer, x: copy_layer(layer, x, dtype="float32"))
