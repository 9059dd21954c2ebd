"""The report's figures, as PNG data URLs. No user's text is drawn in them."""

import base64
import io
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from keras_convnets.evaluation.metrics import Calibration

_BLUE, _GREY = "#1f5fbf", "#8a93a0"


def data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _finish(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return data_url(buffer.getvalue(), "png")


def calibration_chart(calibration: Calibration) -> str:
    figure = Figure((7.6, 2.9), layout="constrained")
    reliability, counts = figure.subplots(1, 2)
    reliability.plot([0, 1], [0, 1], "--", color=_GREY)
    reliability.plot(calibration.confidence, calibration.accuracy, "o-", color=_BLUE, clip_on=False)
    reliability.set(ylabel="Accuracy", ylim=(0, 1))
    reliability.yaxis.set_major_formatter(PercentFormatter(1))
    counts.hist(
        calibration.confidence,
        10,
        range=(0, 1),
        weights=calibration.images,
        color=_BLUE,
        rwidth=0.9,
    )
    counts.set(ylabel="Images")
    for axes in (reliability, counts):
        axes.set(xlabel="Confidence", xlim=(0, 1))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _finish(figure)


def training_chart(history: Sequence[dict[str, float]]) -> str:
    figure = Figure((7.6, 2.9), layout="constrained")
    epochs = [row["epoch"] for row in history]
    for axes, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for key, label, colour in ((name, "Training", _GREY), (f"val_{name}", "Validation", _BLUE)):
            axes.plot(epochs, [row[key] for row in history], ".-", color=colour, label=label)
        axes.set(xlabel="Epoch", ylabel=name.capitalize())
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.axes[1].yaxis.set_major_formatter(PercentFormatter(1))
    figure.axes[0].legend(frameon=False)
    return _finish(figure)
