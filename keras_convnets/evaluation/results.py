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
from keras_convnets.evaluation.metrics import Answers, Calibration, ClassMetrics, wilson_interval


@dataclass(frozen=True)
class Contender:
    """One model, or the ensemble, under one protocol."""

    model: str
    protocol: str
    method: str  # the protocol in words: views, scales and precision
    answers: Answers
    views: float | None = None  # per image, as are the seconds
    seconds: float | None = None


@dataclass(frozen=True)
class Results:
    """`top1`, `top5` and the report's details are of the last contender.

    That is the ensemble, if there is one, under the last protocol.
    """

    data: str
    outputs: OutputSpec = field(repr=False)
    examples: Sequence[Example] = field(repr=False)
    labels: Targets = field(repr=False)
    contenders: list[Contender] = field(repr=False)
    white_level: int = field(repr=False)
    skipped: list[Problem] = field(repr=False)  # files that could not be scored
    left_out: dict[str, int] = field(default_factory=dict)  # sound images, counted by the reason
    notes: Sequence[str] = field(default=(), repr=False)
    history: Sequence[dict[str, float]] = field(default=(), repr=False)

    @property
    def classes(self) -> Classes:
        return self.outputs.classes

    @property
    def answers(self) -> Answers:
        return self.contenders[-1].answers

    @property
    def images(self) -> int:
        return len(self.labels)

    @property
    def top1(self) -> float:
        return self.answers.accuracy(self.labels)

    @property
    def top5(self) -> float:
        return self.answers.accuracy(self.labels, 5)

    @property
    def baseline(self) -> float:
        """The top-1 of always answering the commonest class."""
        return float(class_counts(self.labels).max() / self.images)

    def per_class(self) -> list[ClassMetrics]:
        return metrics.per_class(
            self.labels, self.answers.predicted(self.outputs), len(self.classes)
        )

    def rows(self) -> list[dict[str, Any]]:
        """The figures and the cost of each model and protocol."""
        return [
            {
                "model": contender.model,
                "protocol": contender.protocol,
                "method": contender.method,
                **self._figures(contender.answers),
                "views_per_image": contender.views,
                "seconds_per_image": contender.seconds,
            }
            for contender in self.contenders
        ]

    def _figures(self, answers: Answers) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        for top in (1, 5):
            figures[f"top{top}"] = share = answers.accuracy(self.labels, top)
            figures[f"top{top}_interval"] = wilson_interval(share, self.images)
        predicted = answers.predicted(self.outputs)
        figures |= {
            "balanced": metrics.mean_recall(self.labels, predicted),
            "baseline": self.baseline,
            "calibration_error": Calibration.of(answers, self.labels).expected_error,
            "unsure": float(answers.unsure.mean()),
        }
        if self.outputs.several_labels:
            by_class = metrics.per_class(self.labels, predicted, len(self.classes))
            figures["map"] = metrics.mean_average_precision(self.labels, answers.by_class())
            figures["f1"] = float(np.mean([m.f1 for m in by_class if m.images] or [0]))
        elif len(self.classes) == 2:
            figures["auc"] = metrics.area_under_roc(self.labels == 1, answers.by_class()[:, 1])
        return figures

    def thresholds(self) -> list[dict[str, Any]]:
        """With one class for each image, what each threshold finds here and what it costs."""
        rows = []
        for number, threshold in enumerate(
            () if self.outputs.several_labels else self.outputs.thresholds
        ):
            if threshold is not None:
                answered, is_true = self.answers.decided == number, self.labels == number
                rows.append(
                    {
                        "class": self.classes.names[number],
                        "threshold": threshold,
                        "images": int(is_true.sum()),
                        "found": int(answered[is_true].sum()),
                        "other_images": int((~is_true).sum()),
                        "false_alarms": int(answered[~is_true].sum()),
                    }
                )
        return rows

    def to_dict(self) -> dict[str, Any]:
        """What `evaluate --json` prints."""
        rows = self.rows()
        return {
            "data": self.data,
            "images": self.images,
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
            "thresholds": self.thresholds(),
            "skipped": [
                {"file": problem.file, "error": problem.reason} for problem in self.skipped
            ],
            "left_out": self.left_out,
            "notes": list(self.notes),
        }


def count_reasons(problems: Sequence[Problem]) -> dict[str, int]:
    return dict(Counter(problem.reason for problem in problems))
