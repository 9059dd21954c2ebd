"""Functions from a model to a flat copy of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
from keras import layers, ops

from keras_convnets.core.errors import UserError
from keras_convnets.models.description import ending_of, image_spec, output_spec
from keras_convnets.models.graph import (
    Call,
    Rule,
    all_layers,
    final_layers,
    layers_before,
    main_path,
    model_like,
    readers_of,
    walk,
)
from keras_convnets.models.layers.backend import Shape, Tensor
from keras_convnets.models.layers.initializers import KernelInitializer, blank_kernels
from keras_convnets.models.layers.inputs import Preprocessing
from keras_convnets.models.layers.normalization import BatchNorm
from keras_convnets.models.layers.pooling import StagePool
from keras_convnets.models.layers.scores import (
    ClassNames,
    ClassScores,
    naming_config,
    temperature_of,
)

_SLIDING_POOLS = {
    layers.GlobalAveragePooling2D: layers.AveragePooling2D,
    layers.GlobalMaxPooling2D: layers.MaxPooling2D,
}
_MAPS_TO_VECTORS = (layers.Flatten, StagePool, *_SLIDING_POOLS)
_NOISE = layers.Dropout | layers.GaussianDropout | layers.GaussianNoise | layers.AlphaDropout
_AUGMENTATIONS = ("Random", "RandAugment", "AugMix", "CutMix", "MixUp")


def copy_layer(call: Call, weights: Sequence[Any] | None = None, **changes: Any) -> Tensor:
    """Make the call with a copy of its layer, with some of the config or the weights changed."""
    layer = call.layer
    if isinstance(layer, layers.Lambda) or not isinstance(layer, keras.Layer):
        return call.run()  # these have no weights, and a function has no config
    copy = type(layer).from_config({**layer.get_config(), **changes})
    return apply_with(copy, call, layer.weights if weights is None else weights)


def apply_with(layer: keras.Layer, call: Call, weights: Sequence[Any]) -> Tensor:
    """Make the call with a new layer, and give that these weights."""
    with blank_kernels():
        y = call.run(layer)
    for variable, value in zip(layer.weights, weights, strict=True):
        variable.assign(ops.reshape(ops.cast(value, variable.dtype), variable.shape))
    return y


def rewrite(model: keras.Model, rule: Rule, input_shape: Shape | None = None) -> keras.Model:
    """Build a flat graph in which `rule` stands for each layer's call."""
    inputs = [keras.Input(input_shape or x.shape[1:]) for x in model.inputs]
    names: set[str] = set()

    def uniquely_named(call: Call) -> Tensor:
        y = rule(call)
        made = next(layers_before(keras.tree.flatten(y)[0]), None)
        if made is not None and y is not call.input and made is not call.layer:
            while made.name in names:  # two nested networks have the same layer names
                made.name += "_again"
            names.add(made.name)
        return y

    outputs = keras.tree.flatten(walk(model, inputs, uniquely_named))
    return model_like(model, *(each if len(each) > 1 else each[0] for each in (inputs, outputs)))


def _only_trains(layer: Any) -> bool:
    """Whether the layer passes its input on unchanged, outside training."""
    if isinstance(layer, layers.RandomCrop) or not type(layer).__module__.startswith("keras"):
        return False
    return isinstance(layer, _NOISE) or type(layer).__name__.startswith(_AUGMENTATIONS)


def strip_aux_heads(model: keras.Model) -> keras.Model:
    """Return the model with its main output only. The two share their layers and weights."""
    return main_path(model)


def to_fully_convolutional(model: keras.Model) -> keras.Model:
    """Return a copy that takes images of any size and gives the class score map, in logits.

    Dense layers become convolutions, and a global pool one that slides, so an image of the
    original size gives a 1x1 map that equals the original's logits. A head with several pools,
    such as the head on every stage, pools the whole image and always gives a 1x1 map.
    """
    model = main_path(model)
    spec, outputs, ending = image_spec(model), output_spec(model), ending_of(model)
    if not ending.gives_logits and ending.activation not in ("softmax", "sigmoid"):
        raise UserError(f"{model.name!r} has no layer of logits to make a score map of.")
    grid = _pooled_grid(model, spec.crop)
    windows: list[Shape] = []  # of a flattened map, for the dense layer that comes next

    def rule(call: Call) -> Tensor:
        layer, x = call.layer, call.input
        is_final = layer is ending.last and not ending.gives_logits
        if isinstance(layer, Preprocessing):
            return copy_layer(call, spec=spec)
        if isinstance(layer, layers.Dense):
            return _dense_over_map(call, windows.pop() if windows else 1, is_final)
        if is_final or isinstance(layer, ClassNames) or _only_trains(layer):
            return x
        if grid and isinstance(layer, layers.Flatten):
            windows.append(grid)
            return x
        if grid and type(layer) in _SLIDING_POOLS:
            return _SLIDING_POOLS[type(layer)](grid, 1, name=layer.name)(x)
        return copy_layer(call)

    copy = rewrite(model, rule, (None, None, 3))
    scores = copy.outputs[0]
    if len(scores.shape) == 2:
        scores = layers.Reshape((1, 1, scores.shape[-1]), dtype="float32")(scores)
    named = ClassNames(True, **naming_config(replace(outputs, temperature=1.0)))
    return keras.Model(copy.inputs[0], named(scores), name=model.name)


def _dense_over_map(call: Call, window: Any, drop_activation: bool) -> Tensor:
    """A dense layer as a convolution, with any temperature folded into its weights."""
    dense = call.layer
    config = {
        "name": dense.name,
        "dtype": dense.dtype_policy,
        "use_bias": dense.use_bias,
        "activation": None if drop_activation else dense.activation,
        "kernel_initializer": KernelInitializer(),
    }
    if len(call.input.shape) == 4:
        layer = layers.Conv2D(dense.units, window, **config)
    else:
        layer = layers.Dense(dense.units, **config)
    temperature = temperature_of(dense)
    return apply_with(
        layer, call, [w if temperature == 1 else w / temperature for w in dense.weights]
    )


def _pooled_grid(model: keras.Model, size: tuple[int, int]) -> Shape | None:
    """The (height, width) of the map that becomes a vector, at the model's own input size.

    None if several maps do. A Flatten after a global pool, which changes nothing, is not counted.
    """
    grids = []

    def rule(call: Call) -> Tensor:
        if isinstance(call.layer, _MAPS_TO_VECTORS) and len(call.input.shape) == 4:
            grids.append(call.input.shape[1:3])
        return call.layer.compute_output_spec(*call.args, **call.kwargs)

    walk(model, keras.KerasTensor((None, *size, 3)), rule)
    return grids[0] if len(grids) == 1 else None


def norms_by_convolution(model: keras.Model) -> dict[int, BatchNorm]:
    """The batch norms that can be folded, by the `id` of the convolution before each."""
    # Only the builders use this class of batch norm, and always straight after a convolution.
    norms = [layer for layer in all_layers(model) if isinstance(layer, BatchNorm)]
    pairs, finals = ((next(layers_before(x.input)), x) for x in norms), set(final_layers(model))
    # A user's own head may read a convolution before its batch norm.
    return {id(c): norm for c, norm in pairs if readers_of(c) == {norm} and c not in finals}


def folded_weights(convolution: layers.Conv2D, norm: BatchNorm) -> list[Tensor]:
    """The kernel and bias of one convolution that does the work of both."""
    factor = norm.gamma * ops.rsqrt(norm.moving_variance + norm.epsilon)
    bias = (convolution.bias if convolution.use_bias else 0.0) - norm.moving_mean
    return [convolution.kernel * factor, bias * factor + norm.beta]


def for_inference(model: keras.Model, dtype: str = "float32") -> keras.Model:
    """Return a copy in one precision, without dropout or augmentation, batch norm folded."""
    norm_after = norms_by_convolution(model)

    def rule(call: Call) -> Tensor:
        layer = call.layer
        if _only_trains(layer) or layer in norm_after.values():
            return call.input
        if norm := norm_after.get(id(layer)):
            return copy_layer(call, folded_weights(layer, norm), use_bias=True, dtype=dtype)
        return copy_layer(call, dtype=dtype)

    return rewrite(model, rule)


def for_training(model: keras.Model, policy: str) -> keras.Model:
    """Return a copy of a builder's model under a dtype policy, whose outputs are logits."""

    def rule(call: Call) -> Tensor:
        if isinstance(call.layer, ClassScores):
            return copy_layer(call, activation=None)
        return copy_layer(call, dtype=policy)

    return rewrite(model, rule)


def in_float32(model: keras.Model) -> keras.Model:
    """The model itself if it computes in float32; else a copy that does, layer for layer."""
    if all(layer.compute_dtype == "float32" for layer in all_layers(model)):
        return model
    return rewrite(model, lambda call: copy_layer(call, dtype="float32"))
