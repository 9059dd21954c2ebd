"""The predictor for a Keras model, which its owner may go on training between calls."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_convnets.inference.predictors.base import Predictor, Scores
from keras_convnets.inference.protocols import Protocol
from keras_convnets.models.description import (
    ending_of,
    image_spec,
    model_digest,
    output_spec,
    preprocessing_of,
)
from keras_convnets.models.graph import Call, all_layers, main_path, walk
from keras_convnets.models.layers.backend import Tensor
from keras_convnets.models.layers.normalization import BatchNorm
from keras_convnets.models.rewrites import for_inference, to_fully_convolutional
from keras_convnets.runtime.hardware import fastest_precision
from keras_convnets.runtime.runner import Output, Runner
from keras_convnets.runtime.stalls import with_min_batch


class _WeightCache:
    """Graphs or models that were built from some weights, kept until those weights change."""

    def __init__(self, weights: Iterable[keras.Variable]) -> None:
        values = [weight.value for weight in weights]
        self._sums = tf.function(
            lambda: tf.stack([tf.cast(tf.reduce_sum(x), tf.float32) for x in values]),
            autograph=False,
        )
        self._entries: dict[str, Any] = {}
        self._checksum: bytes | None = None
        self._lock = threading.RLock()

    def get(self, name: str, make: Callable[[], Any]) -> Any:
        with self._lock:
            if not self._entries:
                self._checksum = self._sums().numpy().tobytes()
            if name not in self._entries:
                self._entries[name] = make()
            return self._entries[name]

    def forget_if_stale(self) -> None:
        with self._lock:
            if self._entries and self._checksum != self._sums().numpy().tobytes():
                self._entries.clear()


class KerasPredictor(Predictor):
    def __init__(self, model: keras.Model, precision: str = "float32") -> None:
        self.model, self.name, self.precision = main_path(model), model.name, precision
        self.spec, self.outputs = image_spec(self.model), output_spec(self.model)
        self.default_protocol = Protocol(self.spec.protocol)
        self.judges_novelty = self.outputs.novelty_detector is not None
        self._copies = _WeightCache(model.weights)
        # Checking VGG's dense layers too would take a fifth of one image's time.
        frozen = (x for x in all_layers(model) if isinstance(x, keras.layers.Conv2D | BatchNorm))
        self._prepared = _WeightCache(weight for layer in frozen for weight in layer.weights)
        self._preprocessing, self._named = preprocessing_of(model), ending_of(model).named
        self._traced_records = self._records()

    def _records(self) -> list[Any]:
        return [self._preprocessing.spec, None if self._named is None else self._named.spec]

    def is_outdated(self, model: keras.Model) -> bool:
        """`load_weights` and `compile` may change what the graph holds as constants."""
        pairs = zip(self._records(), self._traced_records, strict=True)
        return model.loss is not self.model.loss or any(now is not then for now, then in pairs)

    def digest(self) -> str:
        return model_digest(self.model)

    def refresh(self) -> None:
        self._copies.forget_if_stale()
        self._prepared.forget_if_stale()

    def run(self, crops: np.ndarray) -> Scores:
        wanted = [Output.PROBABILITIES, Output.NOVELTY]
        runner = self._prepared.get("crops", lambda: Runner(self.model, wanted, frozen=True))
        outputs = runner(crops)
        return Scores(outputs[Output.PROBABILITIES], outputs[Output.NOVELTY])

    def run_eagerly(self, crops: np.ndarray) -> Scores:
        """As `run`, but slower for each image, and with no graph to build first."""
        runner = Runner(self.model, [Output.PROBABILITIES, Output.NOVELTY])
        return Scores(
            *map(np.asarray, with_min_batch(runner.on_tensors, tf.constant(crops)).values())
        )

    def score_map(self, images: np.ndarray) -> np.ndarray:
        dense = self._copies.get(
            "dense",
            lambda: Runner(to_fully_convolutional(self.model), [Output.LOGITS], frozen=True),
        )
        return dense(images)[Output.LOGITS]

    def bfloat16_multiplications(self) -> int:
        return self.multiplications if fastest_precision() == "bfloat16" else 0

    def in_precision(self, precision: str) -> KerasPredictor:
        return self._copies.get(
            precision, lambda: KerasPredictor(for_inference(self.model, precision), precision)
        )

    def summary(self) -> dict[str, Any]:
        size = {"network": self.model.name, "parameters": self.model.count_params()}
        return size | super().summary()

    @cached_property
    def multiplications(self) -> int:
        """The number of multiplications in the convolutions, for one crop."""
        counts = []

        def count(call: Call) -> Tensor:
            y = call.layer.compute_output_spec(*call.args, **call.kwargs)
            if isinstance(call.layer, keras.layers.Conv2D):
                counts.append(math.prod(call.layer.kernel.shape) * math.prod(y.shape[1:3]))
            return y

        walk(self.model, keras.KerasTensor((None, *self.spec.crop, 3)), count)
        return sum(counts)


_predictors: weakref.WeakKeyDictionary[keras.Model, KerasPredictor] = weakref.WeakKeyDictionary()
_predictors_lock = threading.Lock()


def predictor_for(model: keras.Model) -> KerasPredictor:
    """The same predictor for as long as the model lives, so that it is traced once."""
    with _predictors_lock:
        predictor = _predictors.get(model)
        if predictor is None or predictor.is_outdated(model):
            predictor = _predictors[model] = KerasPredictor(model)
    return predictor
