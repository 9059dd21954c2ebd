"""What each threshold finds on scored images, and what it costs."""

from typing import Any, NamedTuple

import numpy as np

from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.classes import Targets, indicators
from keras_convnets.evaluation.metrics import Proportion


class PromiseCheck(NamedTuple):
    """For the normal class, `found` is of all the other classes: those not answered as normal."""

    name: str
    is_normal: bool
    threshold: float
    promised: float | None  # None for an ensemble, and in format 2
    found: Proportion
    false_alarms: Proportion

    @property
    def is_broken(self) -> bool:
        """Whether the recall is lower than promised by more than chance."""
        return bool(self.promised and self.found.interval[1] < self.promised)

    def __str__(self) -> str:
        subject = f"{self.name} from a probability of {self.threshold:.3g}"
        if self.is_normal:
            missed = self.found.images - self.found.hits
            return (
                f"{subject}: {missed:,} of {self.found.images:,} images of other classes pass as "
                f"{self.name}, so it catches {self.found}. It holds back {self.false_alarms} that "
                f"are {self.name}."
            )
        return f"{subject}: found {self.found}, with false alarms on {self.false_alarms}."

    def to_dict(self) -> dict[str, Any]:
        return {
            "class": self.name,
            "normal": self.is_normal,
            "threshold": self.threshold,
            "promised": self.promised,
            "images": self.found.images,
            "found": self.found.hits,
            "recall_interval": self.found.interval,
            "other_images": self.false_alarms.images,
            "false_alarms": self.false_alarms.hits,
        }


def check_promises(
    outputs: OutputSpec, decided: Targets, targets: Targets, groups: np.ndarray
) -> list[PromiseCheck]:
    """For each class with a threshold; with several labels, for each with a promised recall."""
    checks, recalls = [], dict(outputs.recalls)
    for number, threshold in enumerate(outputs.thresholds):
        if threshold is None or (outputs.several_labels and number not in recalls):
            continue
        is_normal = number == outputs.normal
        flagged, is_true = (_concerns(outputs, number, x) for x in (decided, targets))
        shares = (Proportion.of(flagged[rows], groups[rows]) for rows in (is_true, ~is_true))
        name = outputs.classes.names[number]
        checks.append(PromiseCheck(name, is_normal, threshold, recalls.get(number), *shares))
    return checks


def promise_caveats(
    outputs: OutputSpec, decided: Targets, targets: Targets, groups: np.ndarray
) -> list[str]:
    """Why a promise may not hold, from the very images that its threshold was fitted on."""
    caveats = []
    for number, recall in outputs.recalls:
        name = outputs.classes.names[number]
        if outputs.threshold_of(number) is None or not outputs.thresholds:
            caveats.append(f"{name}: too few held-out examples to set a threshold.")
            continue
        flagged, is_true = (_concerns(outputs, number, x) for x in (decided, targets))
        _, own, sizes = np.unique(groups[is_true], return_inverse=True, return_counts=True)
        reached = (flagged[is_true] / sizes[own]).sum() / max(1, len(sizes))
        if (len(sizes) + 1) * (1 - recall) < 1 - 1e-9:
            caveats.append(
                f"{name}: {len(sizes)} different examples are too few to tell if a recall of "
                f"{recall:.0%} will hold."
            )
        if reached < recall - 1e-9 and not outputs.several_labels:
            caveats.append(
                f"The recalls cannot all hold, since an image gets one answer: {name} reaches "
                f"{reached:.0%} beside the others, not {recall:.0%}."
            )
    return caveats


def _concerns(outputs: OutputSpec, number: int, targets: Targets) -> np.ndarray:
    """A mask of the class's images or, for the normal class, of all the others."""
    return indicators(targets, len(outputs.classes))[:, number] ^ (number == outputs.normal)
