"""A model and its test protocol as a graph, from images of any size to probabilities."""

from collections.abc import Callable

import keras
import tensorflow as tf

from keras_convnets.data.images.geometry import cover_box, scaled_size
from keras_convnets.deployment.serving_graph.resizing import cut
from keras_convnets.inference.protocols import Protocol
from keras_convnets.inference.views import MAX_DENSE_PIXELS, TOO_LONG
from keras_convnets.models.description import image_spec, output_spec
from keras_convnets.runtime.kernels import run_for_serving, serving_variables
from keras_convnets.runtime.runner import Output, Runner

# From one element of a batch to an image and an error, which is empty if there is none.
Decoder = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
Size = tuple[tf.Tensor, tf.Tensor]


class ProtocolGraph:
    """For a dense protocol `model` is fully convolutional, and then serves the crops too."""

    def __init__(self, model: keras.Model, protocol: Protocol) -> None:
        self.spec, self.outputs, self._protocol = image_spec(model), output_spec(model), protocol
        self.scales = protocol.scales_for(self.spec)
        runner = Runner(model, [Output.PROBABILITIES, Output.NOVELTY])
        self.variables = serving_variables(model)
        frozen = [x for x in model.weights if not any(x is kept for kept in self.variables)]

        def network(views: tf.Tensor) -> tuple[tf.Tensor, ...]:
            """From a batch of views to their probabilities and their novelty."""
            # With a variable for its kernel, a convolution of one image may stall: see `stalls`.
            with tf.init_scope():
                values = [weight.numpy() for weight in frozen]
            with keras.StatelessScope(list(zip(frozen, map(tf.constant, values), strict=True))):
                return tuple(runner.on_tensors(views, run_for_serving).values())

        signature = [tf.TensorSpec(model.inputs[0].shape, tf.float32)]
        self.network = tf.function(network, input_signature=signature, autograph=False)

    def __call__(self, batch: tf.Tensor, decode: Decoder) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Each image's probabilities, novelty and error."""
        text = tf.TensorSpec((), tf.string)
        if self._protocol == Protocol(self.spec.protocol):  # the batch shares one pass

            def view(element: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                image, error = decode(element)
                return self._single_view(image, self._protocol), error

            signature = tf.TensorSpec((*self.spec.crop, 3)), text
            views, errors = tf.map_fn(
                view, batch, fn_output_signature=signature, parallel_iterations=4
            )
            return *self.network(views), errors

        def each(element: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            image, error = decode(element)
            if self._protocol.is_dense:
                pixels = tf.reduce_prod(tf.cast(self._size(image, max(self.scales)), tf.int64))
                error = tf.where(pixels > MAX_DENSE_PIXELS, TOO_LONG, error)
            probabilities, novelty = tf.cond(
                error == "",
                lambda: (self._average(image), self._novelty(image)),
                lambda: (tf.zeros(len(self.outputs.classes)), tf.zeros(1)),
            )
            return probabilities, novelty, error

        rows = tf.TensorSpec([len(self.outputs.classes)]), tf.TensorSpec([1]), text
        return tf.map_fn(each, batch, fn_output_signature=rows, parallel_iterations=1)

    def _novelty(self, image: tf.Tensor) -> tf.Tensor:
        if self.outputs.novelty_detector is None:
            return tf.zeros(1)
        return self.network(self._single_view(image, Protocol(self.spec.protocol))[None])[1][0]

    def _single_view(self, image: tf.Tensor, protocol: Protocol) -> tf.Tensor:
        if protocol.name == "whole":
            return self._stretched(image)
        (scale,) = protocol.scales_for(self.spec)
        size = self._size(image, scale)
        return self._crop(image, size, protocol.windows(self.spec, scale, *size, tf.stack)[0])

    def _size(self, image: tf.Tensor, scale: int) -> Size:
        height, width = tf.shape(image)[0], tf.shape(image)[1]
        return scaled_size(height, width, cover_box(self.spec.crop, scale), tf.maximum)

    def _stretched(self, image: tf.Tensor) -> tf.Tensor:
        crop = self.spec.crop
        return tf.ensure_shape(cut(image, crop, tf.constant([0, 0, *crop])), (*crop, 3))

    def _crop(self, image: tf.Tensor, size: Size, window: tf.Tensor) -> tf.Tensor:
        crop = cut(image, size, window)
        if self._protocol.name == "144-crop":  # its whole squares are larger than a crop
            return self._stretched(crop)
        return tf.ensure_shape(crop, (*self.spec.crop, 3))

    def _probabilities(self, views: tf.Tensor) -> tf.Tensor:
        """(views, classes): for each view its own, or the mean with its mirror image's."""
        if not self._protocol.mirrors:
            return self.network(views)[0]
        both = self.network(tf.concat([views, tf.reverse(views, [2])], 0))[0]
        return tf.add(*tf.split(both, 2)) / 2

    def _average(self, image: tf.Tensor) -> tf.Tensor:
        if self._protocol.name == "whole":
            return self._probabilities(self._stretched(image)[None])[0]
        means = []
        for scale in self.scales:
            size = self._size(image, scale)
            if self._protocol.is_dense:
                whole = cut(image, size, tf.stack([0, 0, *size]))
                means.append(self._probabilities(whole[None])[0])
            if self._protocol.has_crops:
                means.append(self._mean_over_crops(image, size, scale))
        return tf.reduce_mean(means, 0)

    def _mean_over_crops(self, image: tf.Tensor, size: Size, scale: int) -> tf.Tensor:
        windows = self._protocol.windows(self.spec, scale, *size, tf.stack)
        distinct, _, repeats = tf.raw_ops.UniqueWithCountsV2(x=windows, axis=[0])
        crops = tf.map_fn(
            lambda w: self._crop(image, size, w), distinct, fn_output_signature=tf.float32
        )
        weights = tf.cast(repeats, tf.float32) / windows.shape[0]
        return tf.tensordot(weights, self._probabilities(crops), 1)
