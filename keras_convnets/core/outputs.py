"""What a model's outputs mean, and how they become probabilities and decisions.

The functions take NumPy arrays or tensors, so `predict` and every export run the same code.
"""

import base64
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

import numpy as np
from keras import ops

from keras_convnets.core.specs import Classes

Array = Any  # a NumPy array or a tensor

DEFAULT_LABEL_THRESHOLD = 0.5


class Kind(StrEnum):
    ONE_CLASS = "one class"  # a score for each class, and a softmax
    YES_OR_NO = "yes or no"  # one score, for the second of two classes, and a sigmoid
    SEVERAL_LABELS = "several labels"  # a score for each class, and a sigmoid for each


def probabilities(logits: Array, kind: Kind) -> Array:
    """From (batch, scores) to (batch, classes)."""
    if kind is Kind.ONE_CLASS:
        return ops.softmax(logits)
    if kind is Kind.YES_OR_NO:
        logits = ops.concatenate([-logits, logits], -1)
    return ops.sigmoid(logits)


@dataclass(frozen=True, eq=False)
class Familiarity:
    """A summary of the training images: the flat subspace that their embeddings lie near.

    It holds no image, and no single image's embedding.
    """

    first_feature: int  # the embedding is read from here on
    normalize: bool  # whether to take square roots and scale to unit length first
    mean: np.ndarray  # (features,)
    directions: np.ndarray  # (features, rank)
    limits: np.ndarray  # (classes,): the greatest familiar distance, by the likeliest class

    def features(self, embeddings: Array) -> Array:
        x = embeddings[:, self.first_feature :]
        if not self.normalize:
            return x
        sizes = ops.abs(x) + 1e-12
        return x * ops.rsqrt(sizes * ops.sum(sizes, 1, keepdims=True))

    def distances(self, embeddings: Array) -> Array:
        """(batch, 1): how far each embedding is from the subspace."""
        x = ops.subtract(self.features(embeddings), self.mean)
        residual = x - ops.matmul(ops.matmul(x, self.directions), self.directions.T)
        return ops.sqrt(ops.sum(residual * residual, 1, keepdims=True))

    def novelty(self, embeddings: Array, probabilities: Array) -> Array:
        """(batch, 1): the distance over its limit. Above 1, an image is unfamiliar."""
        limits = ops.sum(_largest(probabilities) * self.limits, 1, keepdims=True)
        return self.distances(embeddings) / limits

    def to_config(self) -> dict[str, Any]:
        packed = np.vstack([self.mean, self.directions.T]).astype("<f2")
        return {
            "first_feature": self.first_feature,
            "normalize": self.normalize,
            "rows": len(packed),
            "float16": base64.b64encode(packed.tobytes()).decode(),
            "limits": self.limits.tolist(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        packed = np.frombuffer(base64.b64decode(config["float16"]), "<f2")
        rows = packed.reshape(config["rows"], -1).astype(np.float32)
        limits = np.array(config["limits"], np.float32)
        return cls(config["first_feature"], config["normalize"], rows[0], rows[1:].T, limits)


@dataclass(frozen=True)
class OutputSpec:
    """The record that travels with a model and its exports."""

    classes: Classes
    kind: Kind = Kind.ONE_CLASS
    temperature: float = 1.0  # the output layer divides its scores by this
    thresholds: tuple[float | None, ...] = ()  # by class; empty if no class has one
    familiarity: Familiarity | None = None
    run_id: str | None = None  # names the run that trained the model, and reveals nothing of it

    @property
    def several_labels(self) -> bool:
        return self.kind is Kind.SEVERAL_LABELS

    def threshold_of(self, number: int) -> float | None:
        stored = self.thresholds[number] if self.thresholds else None
        return DEFAULT_LABEL_THRESHOLD if stored is None and self.several_labels else stored

    def decisions(self, probabilities: Array, novelty: Array | None) -> Array:
        """(batch, classes): 1 for each class that is answered, and 0 for the others.

        With one class for each image, a class that has a threshold is answered exactly when it
        reaches it, even for an unfamiliar image, so that its promised recall holds. Otherwise
        the answer is the likeliest of the other classes, or none if `novelty` is above 1.
        """
        familiar = 1.0 if novelty is None else ops.cast(ops.less_equal(novelty, 1.0), "float32")
        if not (self.thresholds or self.several_labels):
            return _largest(probabilities) * familiar
        thresholds = [self.threshold_of(number) for number in range(len(self.classes))]
        is_free = np.array([value is None for value in thresholds], np.float32)
        needed = np.array([2 if value is None else value for value in thresholds], np.float32)
        reached = ops.cast(ops.greater_equal(probabilities, needed), "float32")
        if self.several_labels:
            return reached * familiar
        # Any class that reached its threshold outranks the free ones, and those outrank the rest.
        chosen = _largest(ops.add(probabilities, 4 * reached + 2 * is_free))
        return chosen * ops.maximum(reached, familiar)

    def to_config(self) -> dict[str, Any]:
        """Everything but the classes, which have keys of their own in each format."""
        return {
            "kind": self.kind.value,
            "temperature": self.temperature,
            "thresholds": list(self.thresholds),
            "familiarity": self.familiarity.to_config() if self.familiarity else None,
            "run_id": self.run_id,
        }

    @classmethod
    def from_config(cls, classes: Classes, config: dict[str, Any]) -> Self:
        summary = config["familiarity"]
        return cls(
            classes,
            Kind(config["kind"]),
            config["temperature"],
            tuple(config["thresholds"]),
            Familiarity.from_config(summary) if summary else None,
            config["run_id"],
        )


def _largest(values: Array) -> Array:
    """A float32 one-hot row for each row's first largest value.

    Keras' argmax uses bit operations that neither TFLite nor ONNX can take.
    """

    def is_largest(x: Array) -> Array:
        return ops.cast(ops.greater_equal(x, ops.max(x, 1, keepdims=True)), "float32")

    return is_largest(is_largest(values) * np.arange(values.shape[-1], 0, -1, dtype="float32"))
