"""What the labels so far say of a folder: a guess for each image, and what to look at next."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from keras_convnets.core.outputs import Kind
from keras_convnets.data.classes import class_key, in_class_order, indicators
from keras_convnets.heads import asking, ridge
from keras_convnets.heads.calibration import fit_temperature
from keras_convnets.heads.pseudo_labels import PENALTY
from keras_convnets.heads.ridge_head import fold_limit
from keras_convnets.heads.suspects import FOLDS, best_alternatives

_SCALE = 5  # from a regression's scores to logits, before there is evidence for another
_LABELS_FOR_AN_ESTIMATE = 15


class Embedded(NamedTuple):
    files: list[str]  # as `file_key` spells them
    vectors: np.ndarray  # (images, features) of length 1
    groups: np.ndarray  # (images,) numbers, equal for shots of one thing


@dataclass(frozen=True)
class Suggestion:
    file: str
    label: str | None  # the guess; None until two classes have a label
    probability: float | None


class Advice:
    """A ridge regression on the images that have `labels`. Those are by file, oldest first."""

    def __init__(self, embedded: Embedded, labels: Mapping[str, str]) -> None:
        self._files, self._vectors, self._groups = embedded
        places = {file: row for row, file in enumerate(self._files)}
        labels = {file: label for file, label in labels.items() if file in places}
        self._classes = in_class_order({class_key(x): x for x in labels.values()}.values())
        numbers = {class_key(name): number for number, name in enumerate(self._classes)}
        self._rows = np.array([places[file] for file in labels], int)
        self._targets = np.array([numbers[class_key(x)] for x in labels.values()], int)
        self._is_labelled = np.isin(np.arange(len(places)), self._rows)
        self._can_guess = len(self._classes) > 1
        self._scores = np.zeros((len(places), 1), np.float32)
        if self._can_guess:
            self._folds = self._folds_of(self._groups[self._rows])
            self._ridge = self._solver(self._folds)
            self._scores = self._scores_after(len(labels))

    def _folds_of(self, groups: np.ndarray) -> np.ndarray:
        count = fold_limit(self._vectors[None, : len(groups)], FOLDS)
        return np.unique(groups, return_inverse=True)[1] % count

    def _solver(self, folds: np.ndarray) -> ridge.KernelRidge | ridge.StreamingRidge:
        truth = indicators(self._targets, len(self._classes)).astype(np.float32)
        return ridge.solver_for(self._vectors[None, self._rows], lambda _: truth, folds)

    def _scores_after(self, labels: int) -> np.ndarray:
        """(images, classes), from the first so many labels."""
        weights, intercept = self._ridge.fit((0,), PENALTY, np.arange(len(self._rows)) < labels)
        return self._vectors @ weights + intercept

    def _out_of_fold(
        self, solver: ridge.KernelRidge | ridge.StreamingRidge, folds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The labelled images' logits, and a mask of those whose class is in another fold too."""
        ((scores,),) = solver.out_of_fold((0,), [PENALTY], [np.zeros(len(folds), bool)])
        classes, _ = np.unique(np.stack([self._targets, folds]), axis=1)
        return _SCALE * scores, np.bincount(classes)[self._targets] > 1

    @cached_property
    def _held_out(self) -> tuple[np.ndarray, np.ndarray]:
        """The out-of-fold logits and the targets of the labelled images that can be tested."""
        logits, testable = self._out_of_fold(self._ridge, self._folds)
        return logits[testable], self._targets[testable]

    @cached_property
    def _probabilities(self) -> np.ndarray:
        temperature = fit_temperature(*self._held_out, Kind.ONE_CLASS)
        return special.softmax(_SCALE / temperature * self._scores, 1)

    @property
    def accuracy(self) -> float | None:
        """The share of all the images that would be guessed right without their own label.

        The labelled ones are a hard sample. So they only calibrate the probabilities, whose mean
        then stands for the unlabelled ones.
        """
        if not self._can_guess or len(self._held_out[1]) < _LABELS_FOR_AN_ESTIMATE:
            return None
        logits, targets = self._held_out
        unlabelled = self._probabilities[~self._is_labelled].max(1)
        return float(np.concatenate([unlabelled, logits.argmax(1) == targets]).mean())

    @property
    def changed(self) -> float | None:
        """The share of the unlabelled images whose guess the last quarter of the labels changed."""
        if self.accuracy is None or self._is_labelled.all():
            return None
        before = self._scores_after(3 * len(self._rows) // 4)
        return float((before.argmax(1) != self._scores.argmax(1))[~self._is_labelled].mean())

    def next_to_label(self, count: int, skipped: Collection[str] = ()) -> list[Suggestion]:
        may_ask = ~self._is_labelled & np.array([file not in skipped for file in self._files], bool)
        margins = asking.margins(self._scores)
        rows = asking.next_to_label(
            self._vectors, self._groups, self._is_labelled, may_ask, margins, count
        )
        if not self._can_guess:
            return [Suggestion(self._files[row], None, None) for row in rows]
        return [
            Suggestion(self._files[row], self._classes[own.argmax()], float(own.max()))
            for row, own in zip(rows, self._probabilities[rows], strict=True)
        ]

    def suspects(self, among: Collection[str]) -> list[Suggestion]:
        """The labelled images that look more like another class, the likeliest mistake first."""
        if not (self._can_guess and among):
            return []
        # Shots of one thing stay in sight of each other: they are the best witnesses of a slip.
        folds = self._folds_of(np.arange(len(self._rows)))
        logits, testable = self._out_of_fold(self._solver(folds), folds)
        logits /= fit_temperature(logits[testable], self._targets[testable], Kind.ONE_CLASS)
        margins, others = best_alternatives(logits, self._targets)
        return [
            Suggestion(file, self._classes[others[row][0]], float(special.expit(margins[row])))
            for row in np.argsort(-margins, kind="stable")
            if margins[row] > 0
            and testable[row]
            and (file := self._files[self._rows[row]]) in among
        ]
