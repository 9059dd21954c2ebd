"""One self-contained HTML page about an evaluation."""

import io
from collections import Counter
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from PIL import ImageOps

from keras_convnets.data.decoding import decode
from keras_convnets.errors import ImageError
from keras_convnets.evaluation import charts
from keras_convnets.evaluation.metrics import Calibration

if TYPE_CHECKING:
    from keras_convnets.evaluation.results import Evaluation

_MATRIX_CLASSES = 20
_MISTAKES = 18
_THUMBNAIL_SIDE = 160

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["percent"] = lambda share: "n/a" if share is None else f"{share:.1%}"


def render(evaluation: "Evaluation") -> str:
    calibration = Calibration.of(evaluation.answers, evaluation.labels)
    by_class = evaluation.per_class()
    return _templates.get_template("report.html").render(
        evaluation=evaluation,
        names=evaluation.classes.labels,
        rows=evaluation.rows(),
        by_class=sorted(by_class, key=lambda score: (score.recall is None, score.recall)),
        matrix=_confusion_matrix(evaluation, [score.number for score in by_class]),
        mistakes=_confident_mistakes(evaluation),
        calibration_error=calibration.expected_error,
        calibration_chart=charts.calibration_chart(calibration),
        training_chart=charts.training_chart(evaluation.history) if evaluation.history else None,
    )


def _confusion_matrix(evaluation: "Evaluation", classes: list[int]) -> dict[str, Any]:
    """Every class if they are few; else those in the most frequent confusions, pairs adjacent."""
    labels = evaluation.labels.tolist()
    counts = Counter(zip(labels, evaluation.answers.classes[:, 0].tolist(), strict=True))
    shown = classes
    if len(classes) > _MATRIX_CLASSES:
        confused = [
            number for pair, _ in counts.most_common() if pair[0] != pair[1] for number in pair
        ]
        shown = list(dict.fromkeys(confused + classes))[:_MATRIX_CLASSES]
    totals = Counter(labels)
    rows = [(true, totals[true], [counts[true, said] for said in shown]) for true in shown]
    return {"classes": shown, "rows": rows, "partial": len(shown) < len(classes)}


def _confident_mistakes(evaluation: "Evaluation") -> list[dict[str, Any]]:
    predicted, confidence = (values[:, 0] for values in evaluation.answers)
    wrong = np.flatnonzero(predicted != evaluation.labels)
    return [
        {
            "file": evaluation.examples[index].name,
            "thumbnail": _thumbnail(evaluation, index),
            "true": evaluation.labels[index],
            "predicted": predicted[index],
            "confidence": confidence[index],
        }
        for index in wrong[np.argsort(-confidence[wrong], kind="stable")[:_MISTAKES]]
    ]


def _thumbnail(evaluation: "Evaluation", index: int) -> str | None:
    try:
        image = decode(
            evaluation.examples[index].source(), _THUMBNAIL_SIDE, evaluation.white_level
        ).image
    except ImageError:  # moved since it was scored
        return None
    thumbnail, buffer = ImageOps.fit(image, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)), io.BytesIO()
    thumbnail.info.clear()  # the page may be shared, the photo's comments were not
    thumbnail.save(buffer, "JPEG", quality=80)
    return charts.data_url(buffer.getvalue(), "jpeg")
