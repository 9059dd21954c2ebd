"""Preparing convolutions for int8, so that rounding their kernels shifts no channel's mean.

After a ReLU all inputs are positive, so a kernel's rounding errors add up in the same direction on
every image. The bias can take that back: Nagel et al., arXiv 1906.04721.
"""

import keras
import numpy as np
import tensorflow as tf

from keras_convnets.core.parallel import chunks
from keras_convnets.inference.predictors.base import batch_size
from keras_convnets.models.description import image_spec
from keras_convnets.models.graph import Call, walk
from keras_convnets.runtime.kernels import run_plainly
from keras_convnets.runtime.stalls import with_min_batch

_MEASURED_IMAGES = 32


def _input_means(model: keras.Model, images: np.ndarray) -> dict[str, np.ndarray]:
    """For each convolution with a bias, the (channels,) mean of its input."""

    @tf.function(autograph=False, reduce_retracing=True)
    def means(batch: tf.Tensor) -> dict[str, tf.Tensor]:
        by_layer = {}

        def rule(call: Call) -> tf.Tensor:
            layer = call.layer
            if type(layer) is keras.layers.Conv2D and layer.use_bias and layer.groups == 1:
                by_layer[layer.name] = tf.reduce_mean(call.input, (0, 1, 2))
            return run_plainly(call)

        with_min_batch(lambda x: walk(model, x, rule), tf.cast(batch, tf.float32))
        return by_layer

    batches = chunks(images[:_MEASURED_IMAGES], batch_size(image_spec(model)))
    parts = [means(np.stack(batch)) for batch in batches]
    return {name: np.mean([part[name] for part in parts], 0) for name in parts[0]}


def round_kernels(model: keras.Model, images: np.ndarray, levels: int) -> None:
    """Round a flat model's kernels in place, to `levels` steps each side of zero in each channel.

    The converter then finds them on its own grid already.
    """
    for name, mean in _input_means(model, images).items():
        layer = model.get_layer(name)
        kernel, bias = layer.get_weights()
        step = np.maximum(abs(kernel).max((0, 1, 2)), 1e-30) / levels
        rounded = np.round(kernel / step) * step
        layer.set_weights([rounded, bias + mean @ (kernel - rounded).sum((0, 1))])
