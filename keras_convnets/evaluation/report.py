"""The report on an evaluation."""

from collections import Counter
from typing import Any

import numpy as np

from keras_convnets.core.files import PathLike
from keras_convnets.data.classes import class_counts
from keras_convnets.evaluation import pages
from keras_convnets.evaluation.metrics import NOT_SURE, Calibration
from keras_convnets.evaluation.results import Results

_MATRIX_CLASSES = 20
_MISTAKES = 18
_UNEQUAL_FROM = 2  # times as many images in one class as in another


class Evaluation(Results):
    """What `evaluate` returns: the results, and the way to a report on them."""

    def save(self, path: PathLike) -> None:
        """Write the report: one self-contained HTML page."""
        from sklearn.metrics import precision_recall_curve

        from keras_convnets.evaluation import charts  # matplotlib is slow to import

        by_class, counts = self.per_class(), class_counts(self.labels)
        one_class = not self.outputs.several_labels
        curve = None
        if one_class and len(self.classes) == 2 and len(counts) == 2 and counts.all():
            rarer = 1 - int(counts.argmax())
            points = precision_recall_curve(
                self.labels == rarer, self.by_image.by_class()[:, rarer]
            )
            curve = {
                "number": rarer,
                "chart": charts.precision_recall_chart(*(x[-2::-1] for x in points[:2])),
            }
        pages.write_page(
            path,
            "report.html",
            self.white_level,
            evaluation=self,
            names=self.classes.labels,
            rows=self.rows(),
            is_unequal=counts.max() >= _UNEQUAL_FROM * counts[counts > 0].min(initial=counts.max()),
            by_class=sorted(by_class, key=lambda own: (own.recall is None, own.recall)),
            matrix=_confusion_matrix(self, [own.number for own in by_class]) if one_class else None,
            mistakes=_confident_mistakes(self),
            curve=curve,
            calibration_charts=charts.calibration_charts(
                Calibration.of(self.by_image, self.labels)
            ),
            training_charts=charts.training_charts(self.history) if self.history else [],
        )


def _confusion_matrix(results: Results, classes: list[int]) -> dict[str, Any]:
    """Every class if they are few; else those in the most frequent confusions, pairs adjacent."""
    labels = results.labels.tolist()
    counts = Counter(zip(labels, results.by_image.decided.tolist(), strict=True))
    shown = classes
    if len(classes) > _MATRIX_CLASSES:
        pairs = (pair for pair, _ in counts.most_common() if pair[1] not in (pair[0], NOT_SURE))
        confused = [number for pair in pairs for number in pair]
        shown = list(dict.fromkeys(confused + classes))[:_MATRIX_CLASSES]
    totals = Counter(labels)
    columns = [*shown, NOT_SURE] if results.by_image.unsure.any() else shown
    rows = [(true, totals[true], [counts[true, said] for said in columns]) for true in shown]
    return {"columns": columns, "rows": rows, "partial": len(shown) < len(classes)}


def _confident_mistakes(results: Results) -> list[dict[str, Any]]:
    """Each image's worst mistake: the class it was given or, with several labels, also missed."""
    answers, labels = results.by_image, results.labels
    if labels.ndim == 1:
        classes = answers.decided
        errors = probabilities = (answers.probabilities * answers.hits(classes)).sum(1)
    else:
        by_label = np.where(answers.decided != labels, abs(answers.by_class() - labels), 0)
        classes, errors = by_label.argmax(1), by_label.max(1)
        probabilities = answers.by_class()[np.arange(len(classes)), classes]
    wrong = np.flatnonzero(~answers.are_right(labels) & ~answers.unsure)
    return [
        {
            "example": results.examples[row],
            "said": classes[row],
            "probability": probabilities[row],
            "labels": np.flatnonzero(labels[row]) if labels.ndim == 2 else [labels[row]],
        }
        for row in wrong[np.argsort(-errors[wrong], kind="stable")[:_MISTAKES]]
    ]
