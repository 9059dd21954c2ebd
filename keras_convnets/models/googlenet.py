"""GoogLeNet: Szegedy et al., arXiv 1409.4842."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_convnets.core.architectures import (
    ARCHITECTURES,
    GOOGLENET_ENDS,
    GOOGLENET_NAMES,
    INCEPTION_BLOCKS,
    LAST_BLOCK,
    googlenet_name,
)
from keras_convnets.core.errors import UserError, require_choice
from keras_convnets.core.files import PathLike
from keras_convnets.models import parts, stage_head
from keras_convnets.models.auxiliary import AuxiliaryModel
from keras_convnets.models.layers.backend import Shape, Tensor
from keras_convnets.models.layers.dropout import ReplicaDropout
from keras_convnets.models.layers.initializers import blank_kernels
from keras_convnets.models.layers.normalization import LocalResponseNorm
from keras_convnets.models.layers.pooling import CeilMaxPool, GridAveragePool
from keras_convnets.models.pretrained.loading import find_weights
from keras_convnets.models.top import Top

_DROPOUT = {"paper": 0.4, "bn": 0.2}
_AUX_DROPOUT = 0.7
_MIN_SIDE = {"paper": 32, "small": 8}
_BATCH_NORM_EPSILON = 1e-3


def _conv(x: Tensor, filters: int, size: int, name: str, variant: str, **options: Any) -> Tensor:
    epsilon = _BATCH_NORM_EPSILON if variant == "bn" else None
    return parts.conv_unit(x, filters, size, name, epsilon, use_bias=not epsilon, **options)


def inception_block(
    x: Tensor, filters: Sequence[int], *, variant: str = "paper", name: str | None = None
) -> Tensor:
    """Apply one Inception block to a Keras tensor.

    Args:
        x: A batch of feature maps, channels last.
        filters: The widths of 1x1, 3x3 reduce, 3x3, 5x5 reduce, 5x5 and pool projection.
        variant: "paper", or "bn" for batch norm and a 3x3 kernel in the 5x5 branch.
        name: The output layer's name, and the prefix of the others.
    """
    require_choice("variant", variant, GOOGLENET_NAMES)
    if len(filters) != 6:
        example = INCEPTION_BLOCKS["3a"]
        raise UserError(f"filters needs six widths, such as {example}; got {filters}.")
    join = keras.layers.Concatenate(name=name)
    one, reduce3, three, reduce5, five, projection = filters

    def conv(x: Tensor, filters: int, size: int, part: str) -> Tensor:
        return _conv(x, filters, size, f"{join.name}_{part}", variant)

    pooled = keras.layers.MaxPooling2D(3, 1, "same", name=f"{join.name}_pool")(x)
    return join(
        [
            conv(x, one, 1, "1x1"),
            conv(conv(x, reduce3, 1, "3x3_reduce"), three, 3, "3x3"),
            conv(conv(x, reduce5, 1, "5x5_reduce"), five, 5 if variant == "paper" else 3, "5x5"),
            conv(pooled, projection, 1, "pool_proj"),
        ]
    )


def _stem(x: Tensor, stem: str, variant: str, width: float) -> Tensor:
    def normalise(x: Tensor, name: str) -> Tensor:
        return LocalResponseNorm(k=1.0, alpha=1e-4 / 5, name=name)(x) if variant == "paper" else x

    narrow, wide = parts.scaled(64, width), parts.scaled(192, width)
    if stem == "small":
        x = _conv(x, narrow, 3, "conv1", variant)
    else:
        x = keras.layers.ZeroPadding2D(3, name="conv1_pad")(x)  # "same" would pad 2 and 3
        x = _conv(x, narrow, 7, "conv1", variant, strides=2, padding="valid")
        x = CeilMaxPool(name="pool1")(x)
    x = _conv(normalise(x, "lrn1"), narrow, 1, "conv2_reduce", variant)
    x = normalise(_conv(x, wide, 3, "conv2", variant), "lrn2")
    return CeilMaxPool(name="pool2")(x)


def _aux_features(x: Tensor, name: str, variant: str, width: float, dropout: float) -> Tensor:
    if variant == "bn":
        x = GridAveragePool(4, name=f"{name}_pool")(x)
    elif None in x.shape[1:3]:
        raise UserError(
            "The paper's auxiliary heads need a fixed input_shape, such as (224, 224, 3). "
            "For any size, pass aux_heads=False."
        )
    else:
        window = tuple(min(5, side) for side in x.shape[1:3])
        x = keras.layers.AveragePooling2D(window, 3, name=f"{name}_pool")(x)
    x = _conv(x, parts.scaled(128, width), 1, f"{name}_conv", variant)
    x = keras.layers.Flatten(name=f"{name}_flatten")(x)
    x = parts.dense_unit(x, parts.scaled(1024, width), f"{name}_fc")
    return ReplicaDropout(dropout, name=f"{name}_dropout")(x)


def _body(x: Tensor, variant: str, width: float, last_block: str) -> dict[str, Tensor]:
    """Every block's output, by the paper's name for it."""
    outputs = {}
    for block, filters in INCEPTION_BLOCKS.items():
        if block == "5a" and variant == "bn":
            x = keras.layers.MaxPooling2D(2, 2, "same", name="pool4")(x)
        elif block in ("4a", "5a"):
            x = CeilMaxPool(name=f"pool{int(block[0]) - 1}")(x)
        widths = [parts.scaled(channels, width) for channels in filters]
        x = outputs[block] = inception_block(x, widths, variant=variant, name=f"inception_{block}")
        if block == last_block:
            break
    return outputs


def GoogLeNet(
    *,
    include_top: bool = True,
    weights: PathLike | None = None,
    input_tensor: Tensor | None = None,
    input_shape: Shape | None = None,
    pooling: str | None = None,
    classes: int | Sequence[str] | None = None,
    classifier_activation: Any = "auto",
    width: float = 1.0,
    variant: str = "paper",
    aux_heads: bool | None = None,
    stem: str | None = None,
    dropout: float | None = None,
    head: str | None = None,
    texture: bool | None = None,
    last_block: str = LAST_BLOCK,
    name: str | None = None,
) -> keras.Model:
    """Build GoogLeNet. It takes RGB pixels in 0-255.

    The arguments up to `width` are as for `VGG`.

    Args:
        variant: "paper", or "bn" for the batch-norm network of torchvision and TF-slim.
        aux_heads: Whether to add the outputs `aux_4a` and `aux_4d`. By default a network
            without `weights` has them. `fit` takes plain labels either way.
        stem: "paper" reduces the image 8 times and "small" twice. By default the weights'
            own, or else "small" for inputs up to 64 pixels a side.
        dropout: The main head's rate: by default 0.4, or 0.2 for "bn". The auxiliary heads
            keep 0.7 unless this is 0.
        head: "pooled" for the paper's global average, or "stages" for a head on every stage.
            By default the weights' own, or "pooled".
        texture: Whether the whole network's "stages" head pools the covariance of `pool2` in
            place of block 5a's. By default as the weights' head does, or else not.
        last_block: "4a", "4c" or "4e" ends the network early, without auxiliary heads. It
            takes the whole network's weights, as far as it reaches.
        name: The model's name.
    """
    require_choice("variant", variant, GOOGLENET_NAMES)
    require_choice("stem", stem, (None, *_MIN_SIDE))
    require_choice("last_block", last_block, GOOGLENET_ENDS)
    architecture = ARCHITECTURES[googlenet_name(variant, last_block)]
    dropout = _DROPOUT[variant] if dropout is None else dropout
    parts.check_options(width, pooling, dropout)
    can_have_aux_heads = include_top and last_block == LAST_BLOCK
    if aux_heads and not can_have_aux_heads:
        raise UserError(f"aux_heads=True needs include_top=True and last_block={LAST_BLOCK!r}.")
    loaded = find_weights(weights, GOOGLENET_NAMES[variant])
    loaded = loaded and loaded.up_to(architecture)
    top = Top.resolve(
        architecture, loaded, include_top, head, classes, classifier_activation, texture
    )
    if stem is None and loaded and "conv1" in loaded.arrays:
        stem = "small" if loaded.arrays["conv1"][0].shape[0] == 3 else "paper"
    default_shape = parts.default_input_shape(include_top, loaded)
    images = parts.image_input(input_tensor, input_shape, default_shape, _MIN_SIDE[stem or "small"])
    if stem is None:
        small = any(side and side <= parts.SMALL_IMAGE_SIDE for side in images.shape[1:3])
        stem = "small" if small else "paper"

    with blank_kernels(loaded is not None):
        x = _stem(parts.preprocess(images, loaded), stem, variant, width)
        blocks = _body(x, variant, width, last_block)
    if not include_top:
        outputs = [parts.global_pool(blocks[last_block], pooling)]
    else:
        if top.head == "stages":
            x = stage_head.pool_stages(keras.Model(images, blocks[last_block]), top.architecture)
        else:
            x = parts.global_pool(blocks[last_block], "avg")
        outputs = [top.scores(ReplicaDropout(dropout, name="dropout")(x))]
    if can_have_aux_heads and (loaded is None if aux_heads is None else aux_heads):
        for block in ("4a", "4d"):
            aux, rate = f"aux_{block}", _AUX_DROPOUT if dropout else 0.0
            outputs.append(top.scores(_aux_features(blocks[block], aux, variant, width, rate), aux))
    if loaded:
        top.load(loaded, keras.Model(images, outputs, name=architecture.name))
    inputs, name = parts.source_input(images), name or architecture.name
    if len(outputs) > 1:
        return AuxiliaryModel(inputs, outputs, name=name)
    return keras.Model(inputs, outputs[0], name=name)
