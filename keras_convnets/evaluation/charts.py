"""The report's figures, as PNG data URLs. No user's text is drawn in them."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from keras_convnets.evaluation.galleries import data_url
from keras_convnets.evaluation.metrics import Calibration

_BLUE, _GREY = "#1f5fbf", "#8a93a0"


def _axes(xlabel: str, ylabel: str) -> Any:
    """One small panel for each figure, so that they can be stacked on a phone."""
    axes = Figure((3.9, 2.9), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    return axes


def _as_percent(*axis_list: Any) -> None:
    for axis in axis_list:
        axis.set_major_formatter(PercentFormatter(1))


def _png(axes: Any) -> str:
    buffer = io.BytesIO()
    axes.figure.savefig(
        buffer, format="png", dpi=160, transparent=True, metadata={"Software": None}
    )
    return data_url(buffer.getvalue(), "png")


def calibration_charts(calibration: Calibration) -> list[str]:
    reliability, counts = (
        _axes("Confidence", "Proportion that is right"),
        _axes("Confidence", "Answers"),
    )
    reliability.plot([0, 1], [0, 1], "--", color=_GREY)
    reliability.plot(calibration.confidence, calibration.accuracy, "o-", color=_BLUE, clip_on=False)
    reliability.set(xlim=(0, 1), ylim=(0, 1))
    counts.hist(
        calibration.confidence,
        10,
        range=(0, 1),
        weights=calibration.answers,
        color=_BLUE,
        rwidth=0.9,
    )
    _as_percent(reliability.xaxis, reliability.yaxis, counts.xaxis)
    return [_png(reliability), _png(counts)]


def precision_recall_chart(precision: np.ndarray, recall: np.ndarray) -> str:
    axes = _axes("Recall", "Precision")
    axes.step([0, *recall], [precision[0], *precision], where="pre", color=_BLUE, clip_on=False)
    axes.axhline(precision[-1], linestyle="--", color=_GREY)  # what guessing gives
    axes.set(xlim=(0, 1), ylim=(0, 1))
    _as_percent(axes.xaxis, axes.yaxis)
    return _png(axes)


def training_charts(history: Sequence[dict[str, float]]) -> list[str]:
    epochs = [row["epoch"] for row in history]
    loss, accuracy = _axes("Epoch", "Loss"), _axes("Epoch", "Accuracy")
    for axes, name in ((loss, "loss"), (accuracy, "accuracy")):
        for key, label, colour in ((name, "Training", _GREY), (f"val_{name}", "Validation", _BLUE)):
            if key in history[0]:
                axes.plot(epochs, [row[key] for row in history], ".-", color=colour, label=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _as_percent(accuracy.yaxis)
    loss.legend(frameon=False)
    return [_png(loss), _png(accuracy)]
