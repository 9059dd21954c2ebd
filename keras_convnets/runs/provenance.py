"""What a model learned from, and which scores its very weights earned.

A model names its run by a random id, which copies, exports and further training all keep. The
run records the images, and a digest of the weights that its scores belong to.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from keras_convnets.core.console import note
from keras_convnets.core.errors import UserError
from keras_convnets.core.files import cache_folder, run_folder_at, write_text
from keras_convnets.data.images.survey import Checked, as_numbers
from keras_convnets.data.splits import Role, Split
from keras_convnets.inference.predictors.base import Predictor
from keras_convnets.inference.predictors.keras_predictor import KerasPredictor
from keras_convnets.models.description import model_digest
from keras_convnets.models.model_files import read_keras_model
from keras_convnets.runs import format_1
from keras_convnets.runs.record import SCORES_FILE, SPLIT_FILE, read_record
from keras_convnets.runs.scores import RunScores


def _pointer(run_id: str) -> Path:
    return cache_folder() / "runs" / Path(run_id).name


def register_run(run_id: str, folder: Path, split: Split) -> None:
    """Note where the run is, and what it learns from, which must outlast the folder."""
    with suppress(OSError):  # a read-only cache only means that copies lose their way back
        write_text(_pointer(run_id), str(folder.resolve()))
        split.save(_pointer(f"{run_id}.npz"))


def find_run(run_id: str | None, opened_from: Path | None) -> Path | None:
    """The folder that a model was opened from, or else where this machine last saw its run."""
    if run_id is None or (opened_from and read_record(opened_from).get("run_id") == run_id):
        return opened_from
    with suppress(OSError, ValueError):
        folder = Path(_pointer(run_id).read_text("utf-8"))
        return folder if read_record(folder).get("run_id") == run_id else None
    return None


@dataclass(frozen=True)
class Provenance:
    """A model or an export, with whatever its run folder tells of it."""

    predictor: Predictor
    folder: Path | None
    record: dict[str, Any]
    split: Split | None  # None for an unknown run, and in format 1, whose models hold their split
    _scores: RunScores | None  # None until the run has finished

    @classmethod
    def find(cls, predictor: Predictor, opened_from: Path | None) -> Self:
        if not (folder := find_run(predictor.outputs.run_id, opened_from)):
            kept = _pointer(f"{predictor.outputs.run_id}.npz")
            return cls(predictor, None, {}, Split.load(kept) if kept.is_file() else None, None)
        split = Split.load(folder / SPLIT_FILE) if (folder / SPLIT_FILE).is_file() else None
        scores = RunScores.load(folder / SCORES_FILE) if (folder / SCORES_FILE).is_file() else None
        return cls(predictor, folder, read_record(folder), split, scores)

    @property
    def is_lost(self) -> bool:
        """Whether the model came from a run that cannot be found."""
        return bool(self.predictor.outputs.run_id) and self.split is None

    @cached_property
    def scores(self) -> RunScores | None:
        """The run's scores, if they were earned by these weights."""
        if not (self.folder and self._scores and "result" in self.record):
            return None
        earned_by = self.record.get("model_digest") or model_digest(read_keras_model(self.folder))
        return self._scores if self.predictor.digest() == earned_by else None

    @property
    def _split_roles(self) -> np.ndarray:
        """A solved head learns from every image. Only its own scores show that this is none."""
        assert self.split is not None
        if self.split.folds.any() and (self.scores is None or self.scores.out_of_fold):
            return np.full_like(self.split.roles, Role.TRAIN)
        return self.split.roles

    def rows_of(self, images: Sequence[Checked]) -> np.ndarray:
        """Each image's place in the run's training set, or -1."""
        digests = self.split.digests.tolist() if self.split else []
        rows = {digest: row for row, digest in enumerate(digests)}
        return np.array([rows.get(digest, -1) for digest in _digests(images).tolist()], int)

    def roles_of(self, images: Sequence[Checked]) -> np.ndarray:
        """What the model did with each image. One that it never saw counts as held out."""
        if self.split is None:
            learned = format_1.learned(images, self.predictor.spec.holdout)
            return np.where(learned, Role.TRAIN, Role.HELD_OUT)
        rows = self.rows_of(images)
        roles = np.where(rows < 0, Role.HELD_OUT, self._split_roles[rows])
        others = np.concatenate([self.split.inherited, self.split.pool])
        return np.where(np.isin(_digests(images), others), Role.TRAIN, roles)

    def estimates_of(self, images: Sequence[Checked]) -> np.ndarray:
        """Each image's place in `scores.estimate`, or -1 if it has no out-of-fold score."""
        if not (self.split and self.scores and self.scores.out_of_fold):
            return np.full(len(images), -1)
        places = np.full(len(self.split.digests) + 1, -1)  # the last is for the row -1
        places[self.scores.estimate.rows] = np.arange(len(self.scores.estimate.rows))
        return places[self.rows_of(images)]

    def passed_on(self, images: Sequence[Checked]) -> np.ndarray:
        """The digests that a run on these images inherits, if it starts from these weights."""
        if self.split is None:
            return _digests(images)[self.roles_of(images) == Role.TRAIN]
        if self.scores and self.scores.out_of_fold:  # only the head learned, and no run keeps that
            return self.split.inherited
        return np.union1d(self.split.inherited, self.split.digests[self._split_roles == Role.TRAIN])


def inherited_digests(weights: Path | None, images: Sequence[Checked]) -> np.ndarray:
    """What a run on these images inherits, if it starts from the model of an earlier run."""
    nothing = np.empty(0, np.uint64)
    if not (weights and (weights.is_dir() or weights.suffix == ".keras")):
        return nothing
    try:
        predictor = KerasPredictor(read_keras_model(weights))
    except UserError:  # another library's model, of which only the weights can be read
        return nothing
    parent = Provenance.find(predictor, run_folder_at(weights))
    if parent.is_lost:
        note(
            f"The run that made {weights} was not found. If it trained on any of these images, "
            "the score will be too high. Pass its run folder as the weights."
        )
    return parent.passed_on(images)


def _digests(images: Sequence[Checked]) -> np.ndarray:
    return as_numbers([image.digest for image in images])
