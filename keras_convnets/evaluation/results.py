"""What an evaluation found, and the figures that follow from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_convnets.core.outputs import OutputSpec
from keras_convnets.core.specs import Classes
from keras_convnets.data.classes import Targets, class_counts
from keras_convnets.data.examples import Example, Problem
from keras_convnets.evaluation import metrics
from keras_convnets.evaluation.metrics import Answers, Calibration, ClassMetrics, Proportion
from keras_convnets.evaluation.promises import PromiseCheck, check_promises


@dataclass(frozen=True)
class ModelScores:
    """One model, or the ensemble, under one protocol."""

    model: str
    protocol: str
    method: str  # the protocol in words: views, scales and precision
    answers: Answers
    views: float | None = None  # per image, as are the seconds
    seconds: float | None = None
    folds: int | None = None  # if the answers are out of fold
    gain: float = 0.0  # the top-1 that the model is then expected to have above theirs


@dataclass(frozen=True)
class Results:
    """`top1`, `top5` and the report's details are of the last `model_scores`.

    That is the ensemble, if there is one, under the last protocol. `top1` and `top5` go by the
    likeliest classes; `answers`, recall and precision by what `predict` answers.
    """

    data: str
    outputs: OutputSpec = field(repr=False)
    examples: Sequence[Example] = field(repr=False)
    labels: Targets = field(repr=False)
    groups: np.ndarray = field(repr=False)  # shots of one thing share a number
    model_scores: list[ModelScores] = field(repr=False)
    white_level: int = field(repr=False)
    skipped: list[Problem] = field(repr=False)  # files that could not be scored
    left_out: dict[str, int] = field(default_factory=dict)  # sound images, counted by the reason
    notes: Sequence[str] = field(default=(), repr=False)
    history: Sequence[dict[str, float]] = field(default=(), repr=False)
    title: str | None = None  # the run or the models; None while training

    @property
    def classes(self) -> Classes:
        return self.outputs.classes

    @property
    def by_image(self) -> Answers:
        return self.model_scores[-1].answers

    @property
    def answers(self) -> dict[str, float]:
        """The fractions `right`, `wrong` and `unsure` of all the images."""
        return metrics.answer_shares(self.by_image.are_right(self.labels), self.by_image.unsure)

    @property
    def images(self) -> int:
        return len(self.labels)

    @property
    def top1(self) -> float:
        return float(self.by_image.in_top(self.labels).mean())

    @property
    def top5(self) -> float:
        return float(self.by_image.in_top(self.labels, 5).mean())

    @property
    def baseline(self) -> float:
        """The top-1 of always answering the commonest class."""
        return float(class_counts(self.labels).max() / self.images)

    def per_class(self) -> list[ClassMetrics]:
        return metrics.per_class(self.labels, self.by_image.decided, len(self.classes))

    def rows(self) -> list[dict[str, Any]]:
        """The figures and the cost of each model and protocol."""
        return [
            {
                "model": scored_model.model,
                "protocol": scored_model.protocol,
                "method": scored_model.method,
                **self._figures(scored_model),
                "views_per_image": scored_model.views,
                "seconds_per_image": scored_model.seconds,
            }
            for scored_model in self.model_scores
        ]

    def _figures(self, scored: ModelScores) -> dict[str, Any]:
        answers = scored.answers
        figures: dict[str, Any] = {}
        for top, gain in ((1, scored.gain), (5, 0)):
            share = Proportion.of(answers.in_top(self.labels, top), self.groups, scored.folds, gain)
            figures |= {f"top{top}": share.value, f"top{top}_interval": share.interval}
        predicted = answers.decided
        figures |= {
            "expected_top1": min(1.0, max(0.0, figures["top1"] + scored.gain)),
            "answers": metrics.answer_shares(answers.are_right(self.labels), answers.unsure),
            "balanced": metrics.mean_recall(self.labels, predicted),
            "baseline": self.baseline,
            "calibration_error": Calibration.of(answers, self.labels).expected_error,
            "unsure": float(answers.unsure.mean()),
        }
        if self.outputs.several_labels:
            from sklearn.metrics import f1_score

            columns = [(t, p) for t, p in zip(self.labels.T, predicted.T, strict=True) if t.any()]
            figures["map"] = metrics.mean_average_precision(self.labels, answers.by_class())
            figures["f1"] = float(np.mean([f1_score(*column) for column in columns] or [0]))
        elif len(self.classes) == 2:
            figures["auc"] = metrics.area_under_roc(self.labels == 1, answers.by_class()[:, 1])
        return figures

    def promises(self) -> list[PromiseCheck]:
        return check_promises(self.outputs, self.by_image.decided, self.labels, self.groups)

    def to_dict(self) -> dict[str, Any]:
        """What `evaluate --json` prints."""
        rows = self.rows()
        return {
            "data": self.data,
            "images": self.images,
            "groups": len(set(self.groups)),
            **rows[-1],
            "results": rows,
            "classes": [
                {
                    "class": self.classes.names[number],
                    "images": images,
                    "precision": precision,
                    "recall": recall,
                }
                for number, images, precision, recall in self.per_class()
            ],
            "thresholds": [promise.to_dict() for promise in self.promises()],
            "skipped": [problem.to_dict() for problem in self.skipped],
            "left_out": self.left_out,
            "notes": list(self.notes),
        }


def count_reasons(problems: Sequence[Problem]) -> dict[str, int]:
    return dict(Counter(problem.reason for problem in problems))
