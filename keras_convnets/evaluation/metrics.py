"""Statistics of a model's answers."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

_KEPT = 5
_Z_95 = 1.959964


class Answers(NamedTuple):
    """Each image's five likeliest classes, so that memory does not grow with the class count."""

    classes: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def top_of(cls, probabilities: np.ndarray) -> Self:
        classes = np.argsort(-probabilities, axis=1, kind="stable")[:, :_KEPT].astype(np.int32)
        return cls(classes, np.take_along_axis(probabilities, classes, axis=1))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def accuracy(self, labels: np.ndarray, top: int = 1) -> float:
        return float((self.classes[:, :top] == labels[:, None]).any(axis=1).mean())


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """The 95% confidence interval of a proportion."""
    spread = _Z_95**2 / count
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return max(0.0, centre - half), min(1.0, centre + half)


class ClassScore(NamedTuple):
    number: int
    images: int
    precision: float | None  # None if the class was never predicted
    recall: float | None  # None if it has no images


def per_class(labels: np.ndarray, predicted: np.ndarray, classes: int) -> list[ClassScore]:
    """For each class that occurs or was predicted."""
    actual, claimed, right = (
        np.bincount(values, minlength=classes).tolist()
        for values in (labels, predicted, labels[labels == predicted])
    )
    return [
        ClassScore(number, has, hits / said if said else None, hits / has if has else None)
        for number, (has, said, hits) in enumerate(zip(actual, claimed, right, strict=True))
        if has or said
    ]


class Calibration(NamedTuple):
    """For each tenth of the confidence range that has images."""

    confidence: np.ndarray
    accuracy: np.ndarray
    images: np.ndarray

    @classmethod
    def of(cls, answers: Answers, labels: np.ndarray) -> Self:
        confidence = answers.probabilities[:, 0]
        bins = np.minimum((confidence * 10).astype(int), 9)
        images = np.bincount(bins)
        used = images > 0
        sums = (np.bincount(bins, w)[used] for w in (confidence, answers.classes[:, 0] == labels))
        confidence, accuracy = (total / images[used] for total in sums)
        return cls(confidence, accuracy, images[used])

    @property
    def expected_error(self) -> float:
        return float(np.average(abs(self.confidence - self.accuracy), weights=self.images))
