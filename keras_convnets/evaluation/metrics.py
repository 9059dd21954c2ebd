"""Statistics of a model's answers."""

from typing import NamedTuple, Self

import numpy as np

from keras_convnets.data.classes import Targets

NOT_SURE = -1

_KEPT = 5


class Answers(NamedTuple):
    """What is kept of each image's scores.

    With one class for each image that is the five likeliest, so that memory does not grow with
    the number of classes. With several labels it is all of them.
    """

    classes: np.ndarray  # (images, kept), likeliest first
    probabilities: np.ndarray  # (images, kept)
    decided: Targets  # what `predict` answers: a class or NOT_SURE; or a row of labels
    unsure: np.ndarray  # (images,) booleans

    @classmethod
    def of(
        cls, probabilities: np.ndarray, decisions: np.ndarray, novelty: np.ndarray, several: bool
    ) -> Self:
        """From two (images, classes) arrays, and (images,) novelty."""
        ranked = np.argsort(-probabilities, axis=1, kind="stable")[:, : None if several else _KEPT]
        kept, answered = np.take_along_axis(probabilities, ranked, axis=1), decisions.any(1)
        decided = decisions > 0 if several else np.where(answered, decisions.argmax(1), NOT_SURE)
        return cls(ranked.astype(np.int32), kept, decided, (novelty > 1) & ~answered)

    def rows(self, rows: np.ndarray) -> Answers:
        return Answers(*(values[rows] for values in self))

    def hits(self, targets: Targets) -> np.ndarray:
        """(images, kept): whether each kept class is true."""
        if targets.ndim == 1:
            return self.classes == targets[:, None]
        return np.take_along_axis(targets, self.classes, axis=1)

    def in_top(self, targets: Targets, top: int = 1) -> np.ndarray:
        """(images,): whether one of the likeliest classes is true, whatever was answered."""
        return self.hits(targets)[:, :top].sum(1) > 0

    def are_right(self, targets: Targets) -> np.ndarray:
        """(images,): whether the answer is the label, or exactly the labels."""
        return (self.decided == targets).reshape(len(targets), -1).all(1) & ~self.unsure

    def by_class(self) -> np.ndarray:
        """(images, classes) probabilities, where every class was kept."""
        return np.take_along_axis(self.probabilities, self.classes.argsort(1), axis=1)


def answer_shares(right: np.ndarray, unsure: np.ndarray) -> dict[str, float]:
    """From two masks, the fractions of the images that are right, wrong and unanswered."""
    masks = {"right": right, "wrong": ~right & ~unsure, "unsure": unsure}
    return {name: float(mask.mean()) for name, mask in masks.items()}


class Proportion(NamedTuple):
    """How many of some images have a property, with the share's 95% Wilson interval."""

    hits: int
    images: int
    interval: tuple[float, float]

    @classmethod
    def of(
        cls, hits: np.ndarray, groups: np.ndarray, folds: int | None = None, gain: float = 0
    ) -> Self:
        """Shots of one thing are not independent, so the interval counts groups.

        Groups of unequal size count as fewer, by Kish's effective sample size. If the hits are
        out of so many `folds`, the final model learned from more images. The upper end then
        allows for errors that fall in proportion, which is as fast as learning curves fall.
        The interval also reaches as far again as the `gain` that was measured for those images.
        """
        from scipy import stats

        if not len(hits):
            return cls(0, 0, (0.0, 1.0))
        sizes = np.unique(groups, return_counts=True)[1]
        trials = round(len(hits) ** 2 / int(sizes @ sizes))
        test = stats.binomtest(round(hits.mean() * trials), trials)
        low, high = map(float, test.proportion_ci(method="wilson"))
        high += (1 - high) / folds if folds else 0
        return cls(
            int(hits.sum()),
            len(hits),
            (max(0, min(low, low + gain)), min(1, max(high, high + gain))),
        )

    @property
    def value(self) -> float:
        return self.hits / max(1, self.images)

    def differs_from(self, other: Proportion) -> bool:
        """By more than chance, at 95%: Newcombe's interval for the difference."""
        low, high = sorted((self, other), key=lambda share: share.value)
        chance = np.hypot(low.interval[1] - low.value, high.value - high.interval[0])
        return bool(high.value - low.value > chance)

    def __str__(self) -> str:
        interval = "{:.1%} to {:.1%}".format(*self.interval)
        return f"{self.hits:,} of {self.images:,} ({self.value:.1%}; 95% interval {interval})"


def sign_test(changes: np.ndarray, groups: np.ndarray) -> tuple[float, bool]:
    """McNemar's exact test, with a vote for each group. Return p, and whether most improved.

    `changes` has 1 for each image that was fixed, -1 for each that was broken, and else 0.
    """
    from scipy import stats

    net = np.bincount(groups, changes)
    better, changed = int((net > 0).sum()), int((net != 0).sum())
    return float(stats.binomtest(better, changed).pvalue) if changed else 1.0, 2 * better > changed


class ClassMetrics(NamedTuple):
    number: int
    images: int
    precision: float | None  # None if the class was never predicted
    recall: float | None  # None if it has no images


def per_class(targets: Targets, predicted: Targets, classes: int) -> list[ClassMetrics]:
    """For each class that occurs or was predicted. Both arrays have the same form."""
    if targets.ndim == 1:
        parts = targets, predicted[predicted != NOT_SURE], targets[targets == predicted]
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


def mean_average_precision(truth: np.ndarray, scores: np.ndarray) -> float:
    """From two (images, labels) arrays, over the labels that occur."""
    from sklearn.metrics import average_precision_score

    occur = truth.any(0)
    return float(average_precision_score(truth[:, occur], scores[:, occur])) if occur.any() else 0.0


def area_under_roc(is_true: np.ndarray, scores: np.ndarray) -> float | None:
    """The chance that a true image scores above a false one. None without both."""
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(is_true, scores)) if 0 < is_true.sum() < len(is_true) else None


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
