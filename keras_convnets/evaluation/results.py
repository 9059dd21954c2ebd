"""The outcome of an evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_convnets.data.examples import Example, Problem
from keras_convnets.evaluation.metrics import Answers, ClassScore, per_class, wilson_interval
from keras_convnets.files import PathLike, write_text
from keras_convnets.specs import Classes


@dataclass(frozen=True)
class Score:
    """One model, or the ensemble, under one protocol."""

    model: str
    protocol: str
    method: str  # the protocol in words: views, scales and precision
    answers: Answers
    views: float | None = None  # per image, as are the seconds
    seconds: float | None = None


@dataclass(frozen=True)
class Evaluation:
    """`top1`, `top5` and the report's details are of the last score.

    That is the ensemble, if there is one, under the last protocol.
    """

    data: str
    classes: Classes = field(repr=False)
    examples: Sequence[Example] = field(repr=False)
    labels: np.ndarray = field(repr=False)
    scores: list[Score] = field(repr=False)
    skipped: list[Problem] = field(repr=False)
    white_level: int = field(repr=False)
    history: Sequence[dict[str, float]] = field(default=(), repr=False)

    @property
    def answers(self) -> Answers:
        return self.scores[-1].answers

    @property
    def images(self) -> int:
        return len(self.labels)

    @property
    def top1(self) -> float:
        return self.answers.accuracy(self.labels)

    @property
    def top5(self) -> float:
        return self.answers.accuracy(self.labels, 5)

    def per_class(self) -> list[ClassScore]:
        return per_class(self.labels, self.answers.classes[:, 0], len(self.classes))

    def rows(self) -> list[dict[str, Any]]:
        """Accuracy and cost for each model and protocol."""
        rows = []
        for score in self.scores:
            row: dict[str, Any] = {
                "model": score.model,
                "protocol": score.protocol,
                "method": score.method,
            }
            for top in (1, 5):
                row[f"top{top}"] = share = score.answers.accuracy(self.labels, top)
                row[f"top{top}_interval"] = wilson_interval(share, self.images)
            rows.append({**row, "views_per_image": score.views, "seconds_per_image": score.seconds})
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
            "skipped": [
                {"file": problem.file, "error": problem.reason} for problem in self.skipped
            ],
        }

    def save(self, path: PathLike) -> None:
        """Write the report: one self-contained HTML page."""
        from keras_convnets.evaluation.report import render  # matplotlib is slow to import

        write_text(path, render(self))
