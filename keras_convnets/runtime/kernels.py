"""Which layers have a quicker way to run than their own, and running them so.

The choice follows from shapes, precision and hardware, never from a timing, so a job always
computes the same numbers on the same machine.
"""

import math
from collections.abc import Collection
from contextlib import nullcontext
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_convnets.models.graph import Call, all_layers
from keras_convnets.models.layers.inputs import Preprocessing
from keras_convnets.models.layers.normalization import LocalResponseNorm
from keras_convnets.models.layers.pooling import CovariancePool
from keras_convnets.models.rewrites import folded_weights, norms_by_convolution
from keras_convnets.runtime import onednn, stalls, winograd
from keras_convnets.runtime.hardware import vector_bits

# What Winograd's method costs besides its products, in multiplications that take as long. These
# go by the width of the processor's vectors, since memory does not speed up as arithmetic does.
_COST_OF_A_TRANSFORM = {256: 3500, 512: 6000}  # for one channel of one tile, in or out
_COST_OF_A_LAYER = {256: 2e7, 512: 8e7}
_COST_OF_A_KERNEL = 2300  # transforming it, for each pair of channels
_UNKNOWN_SIDE = 32
# oneDNN rearranges a convolution's kernel in each call, which for VGG's dense layers as
# convolutions takes far longer than using it.
_LEAST_WEIGHTS_FOR_A_PRODUCT = 4_000_000
_LRN_BLOCK = 16  # channels


def _is_plain_convolution(layer: Any) -> bool:
    return (
        type(layer) is keras.layers.Conv2D
        and (layer.strides, layer.dilation_rate, layer.groups) == ((1, 1), (1, 1), 1)
        and layer.activation in (keras.activations.relu, keras.activations.linear)
        and layer.data_format == "channels_last"
    )


def suits_winograd(call: Call, frozen: bool) -> bool:
    """`frozen` says that the kernel is transformed once, and not for each batch."""
    layer, bits = call.layer, vector_bits()
    if bits is None or not _is_plain_convolution(layer):
        return False
    if (layer.kernel_size, layer.padding, layer.compute_dtype) != ((3, 3), "same", "float32"):
        return False
    batch, (inputs, outputs) = call.input.shape[0] or 1, layer.kernel.shape[2:]
    height, width = (side or _UNKNOWN_SIDE for side in call.input.shape[1:3])
    tiles = batch * math.ceil(height / winograd.TILE) * math.ceil(width / winograd.TILE)
    cost = tiles * (36 * inputs * outputs + _COST_OF_A_TRANSFORM[bits] * (inputs + outputs))
    cost += _COST_OF_A_LAYER[bits] + (0 if frozen else _COST_OF_A_KERNEL * inputs * outputs)
    return cost < batch * height * width * 9 * inputs * outputs


def _suits_a_product(layer: Any) -> bool:
    return (
        _is_plain_convolution(layer)
        and layer.padding == "valid"
        and math.prod(layer.kernel.shape) >= _LEAST_WEIGHTS_FOR_A_PRODUCT
    )


def _suits_constants(layer: Any) -> bool:
    """oneDNN rearranges a kernel once if it is a constant of the graph, and else in each call."""
    return (
        type(layer) is keras.layers.Conv2D
        and (layer.groups, layer.dilation_rate, layer.data_format) == (1, (1, 1), "channels_last")
        and layer.compute_dtype == "float32"
        and onednn.runs_our_graphs()
    )


def _suits_blocks(call: Call) -> bool:
    """With fewer than eight blocks, the whole band is as quick."""
    if not isinstance(call.layer, LocalResponseNorm) or call.input.dtype != tf.float32:
        return False
    blocks, rest = divmod(call.input.shape[-1], _LRN_BLOCK)
    return blocks >= 8 and not rest and onednn.runs_our_graphs()


def _as_product(x: tf.Tensor, layer: keras.layers.Conv2D) -> tf.Tensor:
    window, steps = (1, *layer.kernel_size, 1), (1, 1, 1, 1)
    patches = tf.image.extract_patches(
        tf.cast(x, layer.compute_dtype), window, steps, steps, "VALID"
    )
    kernel, bias = (
        w if w is None else tf.cast(w, patches.dtype) for w in (layer.kernel, layer.bias)
    )
    return _finished(tf.tensordot(patches, tf.reshape(kernel, (-1, layer.filters)), 1), bias, layer)


def _finished(y: tf.Tensor, bias: Any, layer: keras.layers.Conv2D) -> tf.Tensor:
    return layer.activation(y if bias is None else tf.nn.bias_add(y, bias))


def run_plainly(call: Call, training: bool = False) -> tf.Tensor:
    flattens = (
        type(call.layer) is keras.layers.Flatten and call.layer.data_format == "channels_last"
    )
    if flattens and None not in call.input.shape[1:]:
        # Keras would ask for the batch's size, and TFLite's GPU delegates take no such operation.
        return tf.reshape(call.input, (-1, math.prod(call.input.shape[1:])))
    if isinstance(call.layer, keras.Layer):
        return call.layer(*call.args, **call.kwargs, training=training)
    return call.run()


def run_for_serving(call: Call) -> tf.Tensor:
    """For a SavedModel, whose processor is unknown. No convolution reads `serving_variables`."""
    if _suits_a_product(call.layer):
        return _as_product(call.input, call.layer)
    return run_plainly(call)


def serving_variables(model: keras.Model) -> list[keras.Variable]:
    """The kernels of large matrix products, which as constants would be copied many times over."""
    products = (
        x for x in all_layers(model) if isinstance(x, keras.layers.Dense) or _suits_a_product(x)
    )
    weights = (weight for layer in products for weight in layer.weights)
    return [x for x in weights if math.prod(x.shape) >= _LEAST_WEIGHTS_FOR_A_PRODUCT]


def run_for_training(call: Call) -> tf.Tensor:
    layer = call.layer
    if suits_winograd(call, frozen=False):
        convolve = winograd.trainable_convolution
    elif _is_plain_convolution(layer) and stalls.gradient_would_stall(call.input, layer):
        convolve = stalls.convolve_padded
    else:
        return run_plainly(call, training=True)
    return _finished(convolve(call.input, tf.convert_to_tensor(layer.kernel)), layer.bias, layer)


class InferenceKernels:
    """The rule for one walk through a model, inside a graph. It gives no gradients.

    Args:
        frozen: Whether the convolutions' weights may be prepared now, and not in each call.
        wanted: The layers whose own output is asked for, so that nothing is folded into them.
    """

    def __init__(self, model: keras.Model, frozen: bool, wanted: Collection[str]) -> None:
        self._frozen, self._wanted = frozen, wanted
        self._norm_after = norms_by_convolution(model) if frozen else {}
        self._folded: set[int] = set()
        convolutions = (x for x in all_layers(model) if "Conv" in type(x).__name__)
        self.has_only_constants = frozen and all(map(_suits_constants, convolutions))
        # A convolution that follows another reads its pixels as they lie. The graph then drops
        # the sorted maps, unless something else reads them.
        self._pixels: dict[Any, winograd.Pixels] = {}

    def __call__(self, call: Call) -> tf.Tensor:
        layer, by_winograd = call.layer, suits_winograd(call, self._frozen)
        if id(layer) in self._folded:
            return call.input
        if _suits_blocks(call):
            return layer.in_blocks(call.input, _LRN_BLOCK)
        if self.has_only_constants and isinstance(layer, Preprocessing | CovariancePool):
            return layer(call.input, convolve=stalls.convolve)
        if vector_bits() is not None and _suits_a_product(layer):
            return _as_product(call.input, layer)
        norm = self._norm_after.get(id(layer))
        if norm is not None and (layer.name in self._wanted or layer.compute_dtype != "float32"):
            norm = None
        as_constant = self._frozen and not by_winograd and _suits_constants(layer)
        if norm is None and not by_winograd and not as_constant:
            return run_plainly(call)
        with tf.init_scope() if self._frozen else nullcontext():
            kernel, bias = (layer.kernel, layer.bias)
            if norm is not None:
                kernel, bias = folded_weights(layer, norm)
                self._folded.add(id(norm))
            if by_winograd:
                kernel = winograd.transformed_kernel(kernel)
            if as_constant:
                kernel = kernel.numpy()
        x = tf.cast(call.input, tf.float32)
        finish = partial(_finished, bias=bias, layer=layer)
        if as_constant:
            return stalls.convolve(x, kernel, layer.strides, layer.padding, finish)
        if not by_winograd:
            return finish(layer.convolution_op(x, tf.convert_to_tensor(kernel)))
        inputs = self._pixels.get(x.ref()) or winograd.Pixels.of(x)
        pixels = winograd.convolve(inputs, kernel, finish)
        y = tf.ensure_shape(pixels.maps(), (*x.shape[:3], layer.filters))
        self._pixels[y.ref()] = pixels
        return y
