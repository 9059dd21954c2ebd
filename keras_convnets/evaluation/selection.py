"""Deciding, image by image, what a model may honestly be scored on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from keras_convnets.core.errors import ImageError, UserError, require_choice
from keras_convnets.core.parallel import parallel_map
from keras_convnets.data.examples import SPLIT_NAMES, TRAIN, DataSet, Example, Problem
from keras_convnets.data.images.decoding import decode
from keras_convnets.data.images.survey import as_numbers, content_digest
from keras_convnets.data.sources.folders import is_sidecar
from keras_convnets.data.split import Role
from keras_convnets.inference.predictors import Predictor
from keras_convnets.runs import format_1
from keras_convnets.runs.provenance import RunMemory

Scorable = Callable[[Sequence[Example]], np.ndarray]  # gives a mask

WAS_TRAINED_ON = "used in training"
OUT_OF_FOLD_NOTE = (
    "The model learned from all these images, so this is the estimate made in training: each "
    "image was scored by a head that was solved without it and its near-duplicates."
)
_TUNING_NOTE = (
    "These images were not learned from, but the run's choices were made on them, so the score "
    "is a little optimistic. Score new images to be sure."
)
_UNKNOWN_NOTE = (
    "The run folder of {} was not found, so images that it trained on may be among these."
)


class Candidate(NamedTuple):
    """A model to be scored, and its run's memory if that was found."""

    predictor: Predictor
    memory: RunMemory | None


@dataclass
class Selection:
    examples: list[Example]
    title: str
    digests: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    skipped: list[Problem] = field(default_factory=list)
    left_out: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_training_images: bool = False
    needs_estimates: bool = False  # whether the run's out-of-fold scores stand in for the model

    def keep(self, kept: np.ndarray) -> list[Example]:
        """Narrow the selection to a mask, and return the others."""
        pairs = list(zip(self.examples, kept.tolist(), strict=True))
        self.examples = [example for example, is_kept in pairs if is_kept]
        self.digests = self.digests[kept] if len(self.digests) else self.digests
        return [example for example, is_kept in pairs if not is_kept]


def select(
    dataset: DataSet, split: str | None, candidates: Sequence[Candidate], scorable: Scorable
) -> Selection:
    """A stated `split` is taken whole. Otherwise, only images that no candidate has learned from.

    `scorable` tells the examples whose classes the models have, so that a folder which has only
    gained a class still counts as the training folder.
    """
    name = SPLIT_NAMES.get(split, split) if split else dataset.validation_split
    if name:
        require_choice("split", name, dataset.splits)
    selection = Selection(
        dataset.splits[name or TRAIN], dataset.split_title(name) if name else dataset.title
    )
    sidecars = selection.keep(np.array([not is_sidecar(e.name) for e in selection.examples]))
    selection.skipped = [*dataset.strays, *(Problem(e.name, "not an image") for e in sidecars)]
    selection.left_out = list(dataset.unused)
    if not split:
        _leave_out_training_images(selection, candidates, scorable)
        if selection.has_training_images and not name and not selection.needs_estimates:
            selection.title = dataset.held_out_title
    return selection


def _digest(example: Example) -> bytes:
    try:
        return content_digest(example.source())
    except ImageError:  # it is reported when it is scored
        return bytes(8)


def _decodes(example: Example) -> bool:
    """The files that training skipped are new to the model, but no reason to score them alone."""
    try:
        return bool(decode(example.source(), min_side=1))
    except ImageError:
        return False


def _roles(candidate: Candidate, examples: Sequence[Example], digests: list[bytes]) -> np.ndarray:
    if candidate.memory:
        return candidate.memory.roles_of(as_numbers(digests))
    rule = candidate.predictor.spec.holdout
    if not (rule and format_1.is_training_data(digests, rule)):
        return np.full(len(digests), Role.HELD_OUT)
    return np.where(format_1.held_out(examples, digests, rule), Role.HELD_OUT, Role.TRAIN)


def _leave_out_training_images(
    selection: Selection, candidates: Sequence[Candidate], scorable: Scorable
) -> None:
    for predictor, memory in candidates:
        if predictor.outputs.run_id and not memory:
            selection.notes.append(_UNKNOWN_NOTE.format(predictor.name))
    if not any(memory or predictor.spec.holdout for predictor, memory in candidates):
        return
    digests = list(parallel_map(_digest, selection.examples, 64))
    selection.digests = as_numbers(digests)
    roles = np.array([_roles(candidate, selection.examples, digests) for candidate in candidates])
    kept = (roles == Role.HELD_OUT).all(0)
    if kept.all():
        return
    selection.has_training_images = True
    is_sound = scorable(selection.examples)
    if not any(_decodes(selection.examples[row]) for row in np.flatnonzero(kept & is_sound)):
        has_estimate = np.array([_has_estimate(c.memory, selection.digests) for c in candidates])
        kept = ((roles != Role.TRAIN) | has_estimate).all(0)
        if not (kept & is_sound).any():
            raise UserError(
                f"Every image in {selection.title} was used in training. Score other data, or "
                "to score these all the same, name their split, such as --split train."
            )
        selection.needs_estimates = bool(has_estimate[:, kept].any())
        selection.notes.append(OUT_OF_FOLD_NOTE if selection.needs_estimates else _TUNING_NOTE)
    selection.left_out += [Problem(e.name, WAS_TRAINED_ON) for e in selection.keep(kept)]


def _has_estimate(memory: RunMemory | None, digests: np.ndarray) -> np.ndarray:
    return memory.estimates_of(digests) >= 0 if memory else np.zeros(len(digests), bool)
