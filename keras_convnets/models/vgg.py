"""VGG: Simonyan and Zisserman, arXiv 1409.1556."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Concatenate

import keras

from keras_convnets.core.architectures import (
    ARCHITECTURES,
    OUTPUT_LAYER,
    VGG_CONFIGS,
    VGG_NAMES,
    VGG_WIDTHS,
)
from keras_convnets.core.errors import UserError, require_choice
from keras_convnets.core.files import PathLike
from keras_convnets.models import parts, stage_head
from keras_convnets.models.description import preprocessing_of
from keras_convnets.models.layers.backend import Shape, Tensor
from keras_convnets.models.layers.dropout import ReplicaDropout
from keras_convnets.models.layers.initializers import blank_kernels
from keras_convnets.models.layers.normalization import LocalResponseNorm
from keras_convnets.models.layers.pooling import GridAveragePool
from keras_convnets.models.pretrained.loading import find_weights
from keras_convnets.models.pretrained.weights import Weights
from keras_convnets.models.top import Top

STRIDE = 32
_BATCH_NORM_EPSILON = 1e-5
_FROM_NET_A = ("block1_conv1", "block2_conv1", "block3_conv1", "block3_conv2", "fc1", "fc2")


def VGG(
    config: str = "D",
    *,
    include_top: bool = True,
    weights: PathLike | None = None,
    input_tensor: Tensor | None = None,
    input_shape: Shape | None = None,
    pooling: str | None = None,
    classes: int | Sequence[str] | None = None,
    classifier_activation: Any = "auto",
    width: float = 1.0,
    batch_norm: bool = False,
    dropout: float = 0.5,
    head: str | None = None,
    name: str | None = None,
) -> keras.Model:
    """Build one of the paper's networks. It takes RGB pixels in 0-255.

    Args:
        config: The paper's letter: "A", "A-LRN", "B", "C", "D" or "E".
        include_top: Whether to end in class scores.
        weights: None, "imagenet", another name from `keras-convnets list`, or a file.
        input_tensor: A Keras tensor to build on.
        input_shape: (height, width, 3), at least 32x32.
        pooling: None, "avg" or "max", when there is no top.
        classes: A count or a list of names. By default the weights' own, or 1000.
            Other classes than the weights' get a fresh output layer.
        classifier_activation: "softmax", "sigmoid", or None for logits. "auto" is a softmax,
            unless there is one class or the weights were trained for several labels.
        width: A multiplier for every layer's channels.
        batch_norm: Whether batch norm follows each convolution.
        dropout: The rate in the head.
        head: "dense" for the paper's two 4096-wide layers, "fc1" for the first alone,
            "pooled" for a global average, or "stages" for a head on every stage. By default
            the weights' own, or "dense".
        name: The model's name.
    """
    require_choice("VGG config", config, VGG_CONFIGS)
    parts.check_options(width, pooling, dropout)
    architecture = ARCHITECTURES[VGG_NAMES[config] + ("-bn" if batch_norm else "")]
    body_only = not include_top or head in ("pooled", "stages")
    loaded = find_weights(weights, architecture.name, body_only)
    top = Top.resolve(architecture, loaded, include_top, head, classes, classifier_activation)
    default_shape = parts.default_input_shape(include_top, loaded)
    images = parts.image_input(input_tensor, input_shape, default_shape, STRIDE)

    with blank_kernels(loaded is not None):
        x = _blocks(parts.preprocess(images, loaded), config, width, batch_norm)
        if top.head is None:
            x = parts.global_pool(x, pooling)
        elif top.head == "pooled":
            x = ReplicaDropout(dropout, name="dropout")(parts.global_pool(x, "avg"))
        elif top.head == "stages":
            x = stage_head.pool_stages(keras.Model(images, x), architecture)
            x = ReplicaDropout(dropout, name="dropout")(x)
        else:
            x = _dense_head(x, architecture.heads[top.head], width, dropout, loaded)
    outputs = top.scores(x) if include_top else x
    if loaded:
        top.load(loaded, keras.Model(images, outputs, name=architecture.name))
    return keras.Model(parts.source_input(images), outputs, name=name or architecture.name)


def _blocks(x: Tensor, config: str, width: float, batch_norm: bool) -> Tensor:
    epsilon = _BATCH_NORM_EPSILON if batch_norm else None
    for block, (channels, sizes) in enumerate(zip(VGG_WIDTHS, VGG_CONFIGS[config], strict=True), 1):
        for index, size in enumerate(sizes, 1):
            name = f"block{block}_conv{index}"
            x = parts.conv_unit(x, parts.scaled(channels, width), size, name, epsilon)
        if config == "A-LRN" and block == 1:
            x = LocalResponseNorm(k=2.0, alpha=1e-4, name="block1_lrn")(x)
        x = keras.layers.MaxPooling2D(2, name=f"block{block}_pool")(x)
    return x


def _dense_head(
    x: Tensor, names: Sequence[str], width: float, dropout: float, weights: Weights | None
) -> Tensor:
    if weights and "fc1" in weights.arrays:
        # Other input sizes are pooled to the grid that the weights expect, as in torchvision.
        cells = weights.arrays["fc1"][0].shape[0] // x.shape[-1]
        if None in x.shape[1:3] or x.shape[1] * x.shape[2] != cells:
            x = GridAveragePool(max(1, math.isqrt(cells)), name="grid_pool")(x)
    elif None in x.shape[1:3]:
        raise UserError(
            "VGG's dense layers need a fixed input_shape, such as (224, 224, 3). For any size, "
            'use include_top=False, head="pooled" or to_fully_convolutional.'
        )
    x = keras.layers.Flatten(name="flatten")(x)
    for name in names:
        x = parts.dense_unit(x, parts.scaled(4096, width), name)
        x = ReplicaDropout(dropout, name=f"{name}_dropout")(x)
    return x


def _named_net[**Options](
    builder: Callable[Concatenate[str, Options], keras.Model], config: str
) -> Callable[Options, keras.Model]:
    """`builder` for one letter, with the rest of its signature, which editors and `help` show."""
    net: Any = partial(builder, config)
    net.__name__ = net.__qualname__ = VGG_NAMES[config].upper()
    net.__doc__ = f"`VGG` for the paper's net {config}.\n\n{builder.__doc__}"
    return net


VGG11 = _named_net(VGG, "A")
VGG13 = _named_net(VGG, "B")
VGG16 = _named_net(VGG, "D")
VGG19 = _named_net(VGG, "E")


def preinitialize(model: keras.Model, net_a: keras.Model) -> None:
    """Copy net A's first four convolutions and its three dense layers into a deeper VGG."""
    source = Weights.of_model(net_a, origin=net_a.name)
    units = (*_FROM_NET_A, OUTPUT_LAYER)
    copied = {name for unit in units for name in (unit, f"{unit}_bn")}
    arrays = {name: values for name, values in source.arrays.items() if name in copied}
    fresh = [layer.name for layer in model.layers if layer.name not in copied]
    Weights(source.origin, arrays, source.spec).load_into(model, fresh, whole_head=False)
    preprocessing_of(model).spec = source.spec
