"""What a run remembers about its training images, so that no score is taken on them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from keras_convnets.core.files import read_arrays, write_arrays
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.split import Role, Split
from keras_convnets.evaluation.metrics import Answers

SPLIT_FILE = "split.npz"
SCORES_FILE = "scores.npz"

_PARTS = ("tuning", "estimate", "validation")


class ScoredRows(NamedTuple):
    rows: np.ndarray  # (images,) places in the training set, or in the validation split
    probabilities: np.ndarray  # (images, classes)
    novelty: np.ndarray  # (images, 1)

    def where(self, kept: np.ndarray) -> "ScoredRows":
        return ScoredRows(*(values[kept] for values in self))

    def answers(self, outputs: OutputSpec) -> Answers:
        decisions = np.asarray(outputs.decisions(self.probabilities, self.novelty))
        return Answers.of(self.probabilities, decisions, self.novelty[:, 0], outputs.several_labels)


@dataclass(frozen=True)
class RunScores:
    """The scores of a finished run, none from a model that had learned the image."""

    tuning: ScoredRows  # for choosing thresholds
    estimate: ScoredRows  # of training images on which nothing was chosen either
    validation: ScoredRows  # of the user's own split
    out_of_fold: bool  # whether the final model went on to learn from every training image

    def save(self, path: Path) -> None:
        parts = {part: getattr(self, part)._asdict() for part in _PARTS}
        arrays = {f"{part}_{name}": x for part in _PARTS for name, x in parts[part].items()}
        write_arrays(path, {**arrays, "out_of_fold": self.out_of_fold})

    @classmethod
    def load(cls, path: Path) -> Self:
        names = {part: [f"{part}_{name}" for name in ScoredRows._fields] for part in _PARTS}
        arrays = read_arrays(path, ["out_of_fold", *(n for own in names.values() for n in own)])
        parts = {part: ScoredRows(*(arrays[name] for name in names[part])) for part in _PARTS}
        return cls(**parts, out_of_fold=bool(arrays["out_of_fold"]))


@dataclass(frozen=True)
class RunMemory:
    split: Split
    scores: RunScores | None  # None until the run has finished

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """None for a run of format 1, whose model holds its split."""
        if not (folder / SPLIT_FILE).is_file():
            return None
        scores = RunScores.load(folder / SCORES_FILE) if (folder / SCORES_FILE).is_file() else None
        return cls(Split.load(folder / SPLIT_FILE), scores)

    @cached_property
    def _rows(self) -> dict[int, int]:
        return {digest: row for row, digest in enumerate(self.split.digests.tolist())}

    def rows_of(self, digests: np.ndarray) -> np.ndarray:
        """Each image's place in the training set, or -1."""
        return np.array([self._rows.get(digest, -1) for digest in digests.tolist()], int)

    def roles_of(self, digests: np.ndarray) -> np.ndarray:
        """What the final model did with each image. One that it never saw counts as held out."""
        rows = self.rows_of(digests)
        roles = Role.TRAIN if self.scores and self.scores.out_of_fold else self.split.roles[rows]
        return np.where(rows < 0, Role.HELD_OUT, roles)

    def estimates_of(self, digests: np.ndarray) -> np.ndarray:
        """Each image's place in `scores.estimate`, or -1 if it has no out-of-fold score."""
        places = np.full(len(self.split.digests) + 1, -1)  # the last is for the row -1
        if self.scores and self.scores.out_of_fold:
            places[self.scores.estimate.rows] = np.arange(len(self.scores.estimate.rows))
        return places[self.rows_of(digests)]
