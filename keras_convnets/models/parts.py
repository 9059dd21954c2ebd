"""What the two builders share: their arguments, their input and their basic units."""

from dataclasses import replace
from numbers import Real
from typing import Any

import keras

from keras_convnets.core.architectures import MIN_CHANNELS
from keras_convnets.core.errors import UserError, require_choice
from keras_convnets.core.specs import PAPER_CROP, ImageSpec
from keras_convnets.models.layers.backend import Shape, Tensor
from keras_convnets.models.layers.initializers import KernelInitializer
from keras_convnets.models.layers.inputs import Preprocessing
from keras_convnets.models.layers.normalization import BatchNorm
from keras_convnets.models.pretrained.weights import Weights

SMALL_IMAGE_SIDE = 64
_BATCH_NORM_MOMENTUM = 0.9


def check_options(width: float, pooling: str | None, dropout: float) -> None:
    require_choice("pooling", pooling, (None, "avg", "max"))
    if not (isinstance(width, Real) and 0 < width <= 8):
        raise UserError(f"width is a multiplier above 0 and up to 8, such as 0.5; got {width!r}.")
    if not 0 <= dropout < 1:
        raise UserError(f"dropout is a rate from 0 up to, but not including, 1; got {dropout!r}.")
    if keras.config.image_data_format() != "channels_last":
        raise UserError('These networks need Keras\' image_data_format to be "channels_last".')


def scaled(channels: int, width: float) -> int:
    return max(MIN_CHANNELS, round(channels * width))


def image_input(
    input_tensor: Tensor | None, input_shape: Shape | None, default_shape: Shape, min_side: int
) -> Tensor:
    """The tensor that the network reads, once its shape is known to work."""
    shape = tuple(input_shape or default_shape)
    if input_tensor is not None:
        if not keras.backend.is_keras_tensor(input_tensor):
            raise UserError("input_tensor must be a Keras tensor, such as keras.Input(...).")
        shape = tuple(input_tensor.shape[1:])
    if len(shape) != 3 or shape[2] != 3:
        raise UserError(
            f"input_shape must be (height, width, 3), such as (224, 224, 3); got {shape}. "
            "Repeat the channel of grey images three times."
        )
    if any(side is not None and side < min_side for side in shape[:2]):
        raise UserError(
            f"This network needs an input of at least {min_side}x{min_side}; "
            f"got {shape[0]}x{shape[1]}."
        )
    return keras.Input(shape, name="image") if input_tensor is None else input_tensor


def default_input_shape(include_top: bool, weights: Weights | None) -> Shape:
    if not include_top:
        return None, None, 3
    return (*weights.spec.crop, 3) if weights else (PAPER_CROP, PAPER_CROP, 3)


def default_spec(height: int | None, width: int | None) -> ImageSpec:
    spec = ImageSpec().for_input(height, width)
    if min(spec.crop) <= SMALL_IMAGE_SIDE:  # small images come tightly framed
        return replace(spec, resize=min(spec.crop))
    return spec


def preprocess(images: Tensor, weights: Weights | None) -> Tensor:
    size = images.shape[1:3]
    spec = weights.spec.for_input(*size) if weights else default_spec(*size)
    return Preprocessing(spec, name="preprocessing")(images)


def conv_unit(
    x: Tensor, filters: int, size: int, name: str, epsilon: float | None = None, **options: Any
) -> Tensor:
    """A convolution and its ReLU, with batch norm between them if `epsilon` is given."""
    x = keras.layers.Conv2D(
        filters,
        size,
        activation=None if epsilon else "relu",
        kernel_initializer=KernelInitializer(),
        name=name,
        **{"padding": "same", **options},
    )(x)
    if not epsilon:
        return x
    x = BatchNorm(epsilon=epsilon, momentum=_BATCH_NORM_MOMENTUM, name=f"{name}_bn")(x)
    return keras.layers.Activation("relu", name=f"{name}_relu")(x)


def dense_unit(x: Tensor, units: int, name: str) -> Tensor:
    return keras.layers.Dense(units, "relu", kernel_initializer=KernelInitializer(), name=name)(x)


def global_pool(x: Tensor, pooling: str | None) -> Tensor:
    if pooling is None:
        return x
    pools = {"avg": keras.layers.GlobalAveragePooling2D, "max": keras.layers.GlobalMaxPooling2D}
    return pools[pooling](name=f"{pooling}_pool")(x)


def source_input(images: Tensor) -> Tensor:
    sources = keras.utils.get_source_inputs(images)
    return sources[0] if len(sources) == 1 else sources
