"""The same jobs, as Keras and LiteRT are usually used."""

import contextlib
import sys
from pathlib import Path

import keras
import tensorflow as tf

from benchmarks.work import Work, repeated


def traced_call(network: str, times: int) -> Work:
    from keras_convnets.models.registry import BUILDERS

    model = (
        keras.applications.VGG16(weights=None)
        if network == "vgg16"
        else BUILDERS[network](aux_heads=False)  # keras.applications has no GoogLeNet
    )
    call, image = tf.function(model), tf.random.uniform((1, 224, 224, 3), 0, 255)
    return repeated(lambda: call(image).numpy(), times)


def stock_int8(network: str, path: str) -> None:
    """The converter's own full-integer recipe, with TensorFlow's LRN where the network has one."""
    from keras_convnets.models.layers.normalization import LocalResponseNorm
    from keras_convnets.models.registry import BUILDERS

    LocalResponseNorm.call = lambda self, x: tf.nn.lrn(x, 2, self.k, self.alpha, 0.75)  # type: ignore[method-assign]
    model = BUILDERS[network](aux_heads=False)
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: (
        [tf.random.uniform((1, 224, 224, 3), 0, 255)] for _ in range(4)
    )
    converter.inference_input_type = tf.uint8
    with contextlib.redirect_stdout(sys.stderr):
        Path(path).write_bytes(converter.convert())
