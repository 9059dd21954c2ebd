"""The scores that a finished run keeps, none from a model that had learned the image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from keras_convnets.core.files import read_arrays, write_arrays
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.classes import Targets
from keras_convnets.data.splits import Split
from keras_convnets.heads.thresholds import cross_fitted_decisions

_PARTS = ("tuning", "estimate", "validation")


class ScoredRows(NamedTuple):
    rows: np.ndarray  # (images,) places in the training set, or in the validation split
    probabilities: np.ndarray  # (images, classes)
    novelty: np.ndarray  # (images, 1)

    def where(self, kept: np.ndarray) -> ScoredRows:
        return ScoredRows(*(values[kept] for values in self))


@dataclass(frozen=True)
class RunScores:
    tuning: ScoredRows  # for choosing thresholds
    estimate: ScoredRows  # of training images on which nothing was chosen either
    validation: ScoredRows  # of the user's own split
    out_of_fold: bool  # whether the final model went on to learn from every training image
    targets: Targets | None = None  # of the training set; format 2 kept none
    gain: float = 0.0  # the top-1 that the final model is expected to have above `estimate`'s

    def estimated_decisions(self, outputs: OutputSpec, split: Split) -> np.ndarray:
        """(images, classes) for `estimate`, by thresholds that were not fitted on those images."""
        rows, probabilities, novelty = self.estimate
        if not self.out_of_fold or self.targets is None:
            return outputs.decisions(probabilities, novelty)
        by_row = self.targets[rows], split.groups[rows], split.folds[rows]
        return cross_fitted_decisions(outputs, probabilities, novelty, *by_row)

    def save(self, path: Path) -> None:
        parts = {part: getattr(self, part)._asdict() for part in _PARTS}
        arrays = {f"{part}_{name}": x for part in _PARTS for name, x in parts[part].items()}
        others = {"out_of_fold": self.out_of_fold, "targets": self.targets, "gain": self.gain}
        write_arrays(path, arrays | others)

    @classmethod
    def load(cls, path: Path) -> Self:
        names = {part: [f"{part}_{name}" for name in ScoredRows._fields] for part in _PARTS}
        arrays = read_arrays(path, ["out_of_fold", *(n for own in names.values() for n in own)])
        parts = {part: ScoredRows(*(arrays[name] for name in names[part])) for part in _PARTS}
        out_of_fold, gain = bool(arrays["out_of_fold"]), float(arrays.get("gain", 0))
        return cls(**parts, out_of_fold=out_of_fold, targets=arrays.get("targets"), gain=gain)


class TrainingResult(NamedTuple):
    """What each way of fitting ends with, for the weights that it leaves in the network."""

    title: str  # which weights those are
    outputs: OutputSpec  # with the temperature and the novelty detector, but no thresholds yet
    split: Split
    scores: RunScores
    notes: Sequence[str] = ()
    is_complete: bool = True  # false if a callback stopped the schedule short
