"""A model and its test protocol as a graph, from images of any size to probabilities."""

from collections.abc import Callable

import keras
import tensorflow as tf

from keras_convnets.data.geometry import cover_box, scaled_size
from keras_convnets.description import image_spec
from keras_convnets.inference.predictors import gives_logits
from keras_convnets.inference.protocols import Protocol
from keras_convnets.inference.views import MAX_DENSE_PIXELS

TOO_LONG = "too long and thin for this export's dense protocol"

# From one element of a batch to an image and an error, which is empty if there is none.
Decoder = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


class ProtocolGraph:
    """For a dense protocol `model` is fully convolutional, and then serves the crops too."""

    def __init__(self, model: keras.Model, protocol: Protocol) -> None:
        self.spec, self._protocol = image_spec(model), protocol
        self.scales = protocol.scales_for(self.spec)
        self._classes = model.outputs[0].shape[-1]

        def probabilities(views: tf.Tensor) -> tf.Tensor:
            scores = model(views, training=False)
            if scores.shape.rank == 4:
                return tf.nn.softmax(tf.reduce_mean(scores, (1, 2)))
            return tf.nn.softmax(scores) if gives_logits(model) else scores

        signature = [tf.TensorSpec(model.inputs[0].shape, tf.float32)]
        self.network = tf.function(probabilities, input_signature=signature, autograph=False)

    def __call__(self, batch: tf.Tensor, decode: Decoder) -> tuple[tf.Tensor, tf.Tensor]:
        """Each image's probabilities and error."""
        one_crop = self._protocol.views_per_image(self.spec) == 1

        def each(element: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            image, error = decode(element)
            if one_crop:  # the batch's crops then share one pass through the network
                size = self._size(image, self.scales[0])
                window = self._protocol.windows(self.spec, self.scales[0], *size, tf.stack)[0]
                return self._crop(image, size, window), error
            if self._protocol.is_dense:
                height, width = (
                    tf.cast(side, tf.int64) for side in self._size(image, max(self.scales))
                )
                error = tf.where(height * width > MAX_DENSE_PIXELS, TOO_LONG, error)
            return tf.cond(
                error == "", lambda: self._average(image), lambda: tf.zeros(self._classes)
            ), error

        shape = (*self.spec.crop, 3) if one_crop else (self._classes,)
        signature = tf.TensorSpec(shape), tf.TensorSpec((), tf.string)
        results, errors = tf.map_fn(
            each, batch, fn_output_signature=signature, parallel_iterations=4 if one_crop else 1
        )
        return self.network(results) if one_crop else results, errors

    def _size(self, image: tf.Tensor, scale: int) -> tuple[tf.Tensor, tf.Tensor]:
        height, width = tf.shape(image)[0], tf.shape(image)[1]
        return scaled_size(height, width, cover_box(self.spec.crop, scale), tf.maximum)

    def _crop(
        self, image: tf.Tensor, size: tuple[tf.Tensor, tf.Tensor], window: tf.Tensor
    ) -> tf.Tensor:
        crop = _cut(image, size, window)
        if self._protocol.name == "144-crop":  # its whole squares are larger than a crop
            crop = tf.round(tf.image.resize(crop, self.spec.crop, antialias=True))
        return tf.ensure_shape(crop, (*self.spec.crop, 3))

    def _both_sides(self, views: tf.Tensor) -> tf.Tensor:
        if not self._protocol.mirrors:
            return self.network(views)
        return (self.network(views) + self.network(views[:, :, ::-1])) / 2

    def _average(self, image: tf.Tensor) -> tf.Tensor:
        means = []
        for scale in self.scales:
            size = self._size(image, scale)
            if self._protocol.is_dense:
                means.append(self._both_sides(_cut(image, size, tf.stack([0, 0, *size]))[None])[0])
            if self._protocol.has_crops:
                means.append(self._mean_over_crops(image, size, scale))
        return tf.reduce_mean(means, 0)

    def _mean_over_crops(
        self, image: tf.Tensor, size: tuple[tf.Tensor, tf.Tensor], scale: int
    ) -> tf.Tensor:
        windows = self._protocol.windows(self.spec, scale, *size, tf.stack)
        distinct, _, repeats = tf.raw_ops.UniqueWithCountsV2(x=windows, axis=[0])
        crops = tf.map_fn(
            lambda w: self._crop(image, size, w), distinct, fn_output_signature=tf.float32
        )
        return (
            tf.tensordot(tf.cast(repeats, tf.float32), self._both_sides(crops), 1)
            / windows.shape[0]
        )


def _cut(image: tf.Tensor, size: tuple[tf.Tensor, tf.Tensor], window: tf.Tensor) -> tf.Tensor:
    """A window of the image as if resized to `size`, with Pillow's antialiased bilinear filter."""
    resized = tf.raw_ops.ScaleAndTranslate(
        images=image[None],
        size=window[2:],
        scale=tf.cast(tf.stack(size) / tf.shape(image)[:2], tf.float32),
        translation=-tf.cast(window[:2], tf.float32),
        kernel_type="triangle",
        antialias=True,
    )
    return tf.floor(resized[0] + 0.5)
