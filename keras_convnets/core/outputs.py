"""What a model's outputs mean, and how they become decisions.

`ops` is NumPy for arrays and `keras.ops` for tensors, so `predict` and every export run the
same code.
"""

import base64
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

import numpy as np

from keras_convnets.core.specs import Classes

Array = Any  # a NumPy array or a tensor

DEFAULT_LABEL_THRESHOLD = 0.5

_LEAST_DIVISOR = 1e-4  # a phone's GPU computes in float16, and takes less than 6e-5 for zero


class Kind(StrEnum):
    ONE_CLASS = "one class"  # a score for each class, and a softmax
    YES_OR_NO = "yes or no"  # one score, for the second of two classes, and a sigmoid
    SEVERAL_LABELS = "several labels"  # a score for each class, and a sigmoid for each


def to_probabilities(logits: np.ndarray, kind: Kind) -> np.ndarray:
    """From (batch, scores) to (batch, classes)."""
    from scipy import special  # slow to import, and most exports give probabilities themselves

    if kind is Kind.ONE_CLASS:
        return special.softmax(logits, -1)
    return special.expit(np.hstack([-logits, logits]) if kind is Kind.YES_OR_NO else logits)


@dataclass(frozen=True, eq=False)
class NoveltyDetector:
    """Measures how far an embedding lies from the principal subspace of the training images'.

    It holds no image, and no single image's embedding.
    """

    first_feature: int  # the embedding is read from here on
    normalize: bool  # whether to take square roots and scale to unit length first
    mean: np.ndarray  # (features,)
    directions: np.ndarray  # (features, rank)
    limits: np.ndarray  # (classes,): the greatest familiar distance, by the likeliest class

    def features(self, embeddings: Array, ops: Any = np) -> Array:
        x, width = embeddings, embeddings.shape[1] - self.first_feature
        if self.first_feature:  # in four dimensions: LiteRT's GPU delegate refuses a 2-D slice
            x = ops.reshape(x, (-1, 1, 1, x.shape[1]))[:, :, :, self.first_feature :]
            x = ops.reshape(x, (-1, width))
        if not self.normalize:
            return x

        def root(values: Array) -> Array:
            return ops.maximum(ops.sqrt(values), _LEAST_DIVISOR)

        # x / sqrt(|x| * sum(|x|)), in steps that stay within float16's range.
        sizes = ops.abs(x)
        return x / root(sizes) / root(ops.mean(sizes, 1, keepdims=True)) * width**-0.5

    def distances(self, embeddings: Array, ops: Any = np) -> Array:
        """(batch, 1): how far each embedding is from the subspace."""
        x = ops.subtract(self.features(embeddings, ops), self.mean)
        # Measured in units of the largest feature, since the squares are too small for float16.
        peak = ops.maximum(ops.max(ops.abs(x), 1, keepdims=True), _LEAST_DIVISOR)
        x = x / peak
        residual = x - ops.matmul(ops.matmul(x, self.directions), self.directions.T)
        return peak * ops.sqrt(ops.sum(residual * residual, 1, keepdims=True))

    def novelty(self, embeddings: Array, probabilities: Array, ops: Any = np) -> Array:
        """(batch, 1): the distance over its limit. Above 1, an image is unfamiliar."""
        limits = ops.sum(_one_hot_argmax(probabilities, ops) * self.limits, 1, keepdims=True)
        return self.distances(embeddings, ops) / limits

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
    # What each threshold was fitted for, as (class, recall). The recall at `normal` is that of
    # all the other classes together.
    recalls: tuple[tuple[int, float], ...] = ()
    normal: int | None = None  # the class that is answered only from its threshold on
    novelty_detector: NoveltyDetector | None = None
    run_id: str | None = None  # names the run that trained the model, and reveals nothing of it

    @property
    def several_labels(self) -> bool:
        return self.kind is Kind.SEVERAL_LABELS

    def threshold_of(self, number: int) -> float | None:
        stored = self.thresholds[number] if self.thresholds else None
        return DEFAULT_LABEL_THRESHOLD if stored is None and self.several_labels else stored

    def decisions(self, probabilities: Array, novelty: Array | None, ops: Any = np) -> Array:
        """(batch, classes) float32: 1 for each class that is answered, and 0 for the others.

        With one class for each image, the answer is the likeliest of the classes that reach their
        thresholds, even for an unfamiliar image. If none does, it is the likeliest class, or none
        if `novelty` is above 1. The `normal` class's threshold works the other way: reaching it
        earns nothing, and missing it rules the class out.
        """
        familiar = 1.0 if novelty is None else ops.array(ops.less_equal(novelty, 1.0), "float32")
        if not (self.thresholds or self.several_labels):
            return _one_hot_argmax(probabilities, ops) * familiar
        thresholds = map(self.threshold_of, range(len(self.classes)))
        needed = np.array([2 if value is None else value for value in thresholds], np.float32)
        reached = ops.array(ops.greater_equal(probabilities, needed), "float32")
        if self.several_labels:
            return reached * familiar
        is_normal = (np.arange(len(needed)) == self.normal).astype(np.float32)
        # 1 for a class that its threshold promotes, and -1 for one that it rules out.
        rank = ops.subtract(reached, is_normal)
        chosen = _one_hot_argmax(ops.add(probabilities, 2 * rank), ops)
        return chosen * ops.maximum(rank, familiar)

    def to_config(self) -> dict[str, Any]:
        """Everything but the classes, which have keys of their own in each format."""
        return {
            "kind": self.kind.value,
            "temperature": self.temperature,
            "thresholds": list(self.thresholds),
            "recalls": [list(pair) for pair in self.recalls],
            "normal": self.normal,
            "familiarity": self.novelty_detector and self.novelty_detector.to_config(),
            "run_id": self.run_id,
        }

    @classmethod
    def from_config(cls, classes: Classes, config: dict[str, Any]) -> Self:
        detector = config["familiarity"]
        return cls(
            classes,
            Kind(config["kind"]),
            config["temperature"],
            tuple(config["thresholds"]),
            tuple(map(tuple, config.get("recalls", ()))),  # format 2 has neither of these two
            config.get("normal"),
            NoveltyDetector.from_config(detector) if detector else None,
            config["run_id"],
        )


def _one_hot_argmax(values: Array, ops: Any) -> Array:
    """A float32 one-hot row for each row's first largest value.

    Keras' argmax uses bit operations that neither TFLite nor ONNX can take.
    """

    def is_largest(x: Array) -> Array:
        return ops.array(ops.greater_equal(x, ops.max(x, 1, keepdims=True)), "float32")

    return is_largest(is_largest(values) * np.arange(values.shape[-1], 0, -1, dtype="float32"))
