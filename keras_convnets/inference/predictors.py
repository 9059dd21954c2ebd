"""Anything that turns views into probabilities: a Keras model here, an export elsewhere."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from keras_convnets.data.parallel import chunks
from keras_convnets.description import (
    all_layers,
    classes_of,
    image_spec,
    main_path,
    output_layer,
    preprocessing_of,
)
from keras_convnets.errors import UserError
from keras_convnets.inference.protocols import Protocol
from keras_convnets.inference.rewrites import for_inference, to_fully_convolutional
from keras_convnets.inference.views import Views, cut_views
from keras_convnets.layers import require_tensorflow
from keras_convnets.specs import PAPER_CROP, Classes, ImageSpec

# About 16 crops of 224x224: more gains nothing on a CPU, and costs memory.
_BATCH_PIXELS = 16 * PAPER_CROP**2
_MAX_BATCH = 256


def batch_size(spec: ImageSpec) -> int:
    return min(_MAX_BATCH, math.ceil(_BATCH_PIXELS / math.prod(spec.crop)))


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def mean_over_map(run: Callable[[np.ndarray], Any], strips: Sequence[np.ndarray]) -> Any:
    """The mean over all positions of all strips, for each of the outputs."""

    def mean(*maps: np.ndarray) -> Any:
        return sum(x.sum((0, 1, 2)) for x in maps) / sum(math.prod(x.shape[:3]) for x in maps)

    return tf.nest.map_structure(mean, *(run(strip[None]) for strip in strips))


class Predictor:
    """Subclasses give `run`, and `score_map` if they take any size."""

    name: str
    spec: ImageSpec
    classes: Classes
    default_protocol = Protocol()
    precision: str | None = None  # an export's, which cannot be chosen
    multiplications = 0  # per crop, if a lower precision is on offer

    def run(self, crops: np.ndarray) -> np.ndarray:
        """Probabilities, or a score map of logits, for a batch of uint8 crops."""
        raise NotImplementedError

    def score_map(self, images: np.ndarray) -> np.ndarray:
        raise UserError(f"{self.name} takes one input size. Export it with the protocol dense.")

    def in_bfloat16(self) -> "Predictor":
        return self

    def summary(self) -> dict[str, Any]:
        """What `inspect` prints."""
        spec, protocol = self.spec, self.default_protocol
        return {
            "classes": list(self.classes.names),
            "input": f"{spec.crop[0]}x{spec.crop[1]} RGB in 0-255",
            "protocol": f"{protocol.name}: {protocol.describe(spec)}",
            "normalisation": f"{'BGR' if spec.bgr else 'RGB'} minus {spec.mean}, over {spec.std}",
            "white_level": spec.white_level,
            "precision": self.precision or "float32",
        }

    def views(self, image: Image.Image, protocol: Protocol) -> Views:
        return cut_views(image, self.spec, protocol)

    def probabilities(self, images: Sequence[Views]) -> Iterator[np.ndarray]:
        """Each image's mean over its views. The crops of all the images share batches."""
        crops = [crop for views in images for crop in views.crops]
        batches = math.ceil(len(crops) / batch_size(self.spec)) or 1
        outputs = (
            self.run(np.stack(batch))
            for batch in chunks(crops, math.ceil(len(crops) / batches) or 1)
        )
        rows = (
            row for out in outputs for row in (out if out.ndim == 2 else softmax(out.mean((1, 2))))
        )
        for views in images:
            means = []
            if views.crops:
                means.append(np.average([next(rows) for _ in views.crops], 0, views.repeats))
            if views.wholes:
                logits = [mean_over_map(self.score_map, strips) for strips in views.wholes]
                means.append(softmax(np.array(logits)).mean(0))
            yield np.array(means, np.float32).mean(0)


def traced(
    model: keras.Model, finish: Callable[[Any], Any] = lambda y: y
) -> Callable[[np.ndarray], Any]:
    """One graph for uint8 batches of every size that the model takes."""

    @tf.function(input_signature=[tf.TensorSpec(model.inputs[0].shape, tf.uint8)], autograph=False)
    def run(images: tf.Tensor) -> Any:
        outputs = model(tf.cast(images, tf.float32), training=False)
        return tf.nest.map_structure(lambda y: finish(tf.cast(y, tf.float32)), outputs)

    return lambda images: tf.nest.map_structure(lambda y: y.numpy(), run(images))


def gives_logits(model: keras.Model) -> bool:
    """Whether the model ends in one row of class scores that a softmax has not yet seen."""
    activation = getattr(output_layer(model), "activation", None)
    return len(model.outputs[0].shape) == 2 and activation is keras.activations.linear


class KerasPredictor(Predictor):
    def __init__(self, model: keras.Model) -> None:
        require_tensorflow()
        self.model, self.name = main_path(model), model.name
        self.spec, self.classes = image_spec(self.model), classes_of(self.model)
        self._run = traced(self.model, tf.nn.softmax if gives_logits(self.model) else tf.identity)
        weights = [weight.value for weight in model.weights]
        self._weight_sums = tf.function(
            lambda: tf.stack([tf.cast(tf.reduce_sum(w), tf.float32) for w in weights]),
            autograph=False,
        )
        self._preprocessing = preprocessing_of(self.model)
        self._traced_spec = self._preprocessing.spec
        self._copies: dict[str, Any] = {}
        self._copied_from: bytes | None = None

    def _copy(self, kind: str, make: Callable[[], Any]) -> Any:
        if not self._copies:
            self._copied_from = self._weight_sums().numpy().tobytes()
        if kind not in self._copies:
            self._copies[kind] = make()
        return self._copies[kind]

    def is_outdated(self) -> bool:
        """`load_weights` may change the normalisation, which the graph holds as constants."""
        return self._preprocessing.spec is not self._traced_spec

    def forget_stale_copies(self) -> None:
        """Rewritten models hold copies of the weights, which the user may since have trained."""
        if self._copies and self._copied_from != self._weight_sums().numpy().tobytes():
            self._copies.clear()

    def run(self, crops: np.ndarray) -> np.ndarray:
        return self._run(crops)

    def score_map(self, images: np.ndarray) -> np.ndarray:
        return self._copy("dense", lambda: traced(to_fully_convolutional(self.model)))(images)

    def summary(self) -> dict[str, Any]:
        return {
            "network": self.model.name,
            "parameters": self.model.count_params(),
            **super().summary(),
        }

    def in_bfloat16(self) -> Predictor:
        return self._copy("bfloat16", lambda: KerasPredictor(for_inference(self.model, "bfloat16")))

    @cached_property
    def multiplications(self) -> int:  # type: ignore[override]
        convolutions = [x for x in all_layers(self.model) if isinstance(x, keras.layers.Conv2D)]
        return sum(
            math.prod(layer.kernel.shape) * math.prod(side or 1 for side in layer.output.shape[1:3])
            for layer in convolutions
        )


_predictors: "weakref.WeakKeyDictionary[keras.Model, KerasPredictor]" = weakref.WeakKeyDictionary()


def predictor_for(model: keras.Model) -> KerasPredictor:
    """The same predictor for as long as the model lives, so that it is traced once."""
    predictor = _predictors.get(model)
    if predictor is None or predictor.is_outdated():
        predictor = _predictors[model] = KerasPredictor(model)
    predictor.forget_stale_copies()
    return predictor
