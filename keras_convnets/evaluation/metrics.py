"""Statistics of a model's answers."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.classes import Targets

NOT_ANSWERED = -1

_KEPT = 5
_Z_95 = 1.959964


class Answers(NamedTuple):
    """What is kept of each image's scores.

    With one class for each image that is the five likeliest, so that memory does not grow with
    the number of classes. With several labels it is all of them.
    """

    classes: np.ndarray  # (images, kept), likeliest first
    probabilities: np.ndarray  # (images, kept)
    decided: np.ndarray  # (images,) the first class answered, or NOT_ANSWERED
    unsure: np.ndarray  # (images,) booleans

    @classmethod
    def of(
        cls, probabilities: np.ndarray, decisions: np.ndarray, novelty: np.ndarray, keep_all: bool
    ) -> Self:
        """From two (images, classes) arrays, and (images,) novelty."""
        ranked = np.argsort(-probabilities, axis=1, kind="stable")[:, : None if keep_all else _KEPT]
        decided = np.where(decisions.any(1), decisions.argmax(1), NOT_ANSWERED)
        kept = np.take_along_axis(probabilities, ranked, axis=1)
        return cls(
            ranked.astype(np.int32), kept, decided, (novelty > 1) & (decided == NOT_ANSWERED)
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def rows(self, rows: np.ndarray) -> "Answers":
        return Answers(*(values[rows] for values in self))

    def hits(self, targets: Targets) -> np.ndarray:
        """(images, kept): whether each kept class is true."""
        if targets.ndim == 1:
            return self.classes == targets[:, None]
        return np.take_along_axis(targets, self.classes, axis=1)

    def accuracy(self, targets: Targets, top: int = 1) -> float:
        return float(self.hits(targets)[:, :top].any(axis=1).mean())

    def by_class(self) -> np.ndarray:
        """(images, classes) probabilities, where every class was kept."""
        return np.take_along_axis(self.probabilities, self.classes.argsort(1), axis=1)

    def predicted(self, outputs: OutputSpec) -> Targets:
        """The likeliest class, or each label that reaches its threshold, familiar or not."""
        if not outputs.several_labels:
            return self.classes[:, 0]
        return self.by_class() >= [outputs.threshold_of(n) for n in range(len(outputs.classes))]


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """The 95% confidence interval of a proportion."""
    spread = _Z_95**2 / count
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return max(0.0, centre - half), min(1.0, centre + half)


class ClassMetrics(NamedTuple):
    number: int
    images: int
    precision: float | None  # None if the class was never predicted
    recall: float | None  # None if it has no images

    @property
    def f1(self) -> float:
        if not (self.precision and self.recall):
            return 0.0
        return 2 * self.precision * self.recall / (self.precision + self.recall)


def per_class(targets: Targets, predicted: Targets, classes: int) -> list[ClassMetrics]:
    """For each class that occurs or was predicted. Both arrays have the same form."""
    if targets.ndim == 1:
        parts = targets, predicted, targets[targets == predicted]
        counts = [np.bincount(values, minlength=classes) for values in parts]
    else:
        counts = [marks.sum(0) for marks in (targets, predicted, targets & predicted)]
    return [
        ClassMetrics(number, has, hits / said if said else None, hits / has if has else None)
        for number, (has, said, hits) in enumerate(np.transpose(counts).tolist())
        if has or said
    ]


def mean_recall(targets: Targets, predicted: Targets) -> float:
    """Over the classes that occur, so that a rare one counts as much as a common one."""
    classes = int(max(targets.max(), predicted.max())) + 1
    recalls = [m.recall for m in per_class(targets, predicted, classes) if m.recall is not None]
    return float(np.mean(recalls or [0]))


def precision_recall_curve(
    is_true: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Precision and recall at each distinct score, from the highest down."""
    order = np.argsort(-scores, kind="stable")
    last_of_tie = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    found = np.cumsum(is_true[order])[last_of_tie]
    return found / (last_of_tie + 1), found / found[-1]


def mean_average_precision(truth: np.ndarray, scores: np.ndarray) -> float:
    """From two (images, labels) arrays, over the labels that occur."""
    curves = (
        precision_recall_curve(t, s) for t, s in zip(truth.T, scores.T, strict=True) if t.any()
    )
    areas = [precision @ np.diff(recall, prepend=0) for precision, recall in curves]
    return float(np.mean(areas or [0]))


def area_under_roc(is_true: np.ndarray, scores: np.ndarray) -> float | None:
    """The chance that a true image scores above a false one. None without both."""
    if is_true.all() or not is_true.any():
        return None
    false_scores = np.sort(scores[~is_true])
    below = [np.searchsorted(false_scores, scores[is_true], side) for side in ("left", "right")]
    return float(np.mean(below) / len(false_scores))


class Calibration(NamedTuple):
    """For each tenth of the confidence range that has answers."""

    confidence: np.ndarray
    accuracy: np.ndarray
    answers: np.ndarray

    @classmethod
    def of(cls, answers: Answers, targets: Targets) -> Self:
        """Of each image's likeliest class or, with several labels, of every label."""
        counted = slice(1 if targets.ndim == 1 else None)
        confidence, right = (
            x[:, counted].ravel() for x in (answers.probabilities, answers.hits(targets))
        )
        bins = np.minimum((confidence * 10).astype(int), 9)
        counts = np.bincount(bins)
        used = counts > 0
        confidence, accuracy = (
            np.bincount(bins, w)[used] / counts[used] for w in (confidence, right)
        )
        return cls(confidence, accuracy, counts[used])

    @property
    def expected_error(self) -> float:
        return float(np.average(abs(self.confidence - self.accuracy), weights=self.answers))
