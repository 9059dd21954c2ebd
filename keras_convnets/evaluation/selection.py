"""Deciding, image by image, what a model may honestly be scored on."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from keras_convnets.core.errors import UserError, require_choice
from keras_convnets.data.classes import Targets
from keras_convnets.data.examples import SPLIT_NAMES, TRAIN, DataSet, Example, Problem
from keras_convnets.data.groups import certain_links, find_links, join_groups, stated_groups
from keras_convnets.data.images.survey import Checked, survey
from keras_convnets.data.near_duplicates import pairs_sharing
from keras_convnets.data.sources.folders import is_sidecar
from keras_convnets.data.splits import Role
from keras_convnets.runs.provenance import Provenance

Scorable = Callable[[Sequence[Example]], np.ndarray]  # gives a mask

WAS_TRAINED_ON = "used in training"
OUT_OF_FOLD_NOTE = (
    "The model learned from all these images, so this is the estimate made in training: each "
    "image was scored by a head that was solved without it and its near-duplicates."
)
_OLD_FOLDS_NOTE = (
    "Version 0.2 made the folds of {}. They score too high with under ten images a class, and "
    "with copies or bursts. Train into a new folder for a better estimate."
)
_TUNING_NOTE = (
    "These images were not learned from, but the run's choices were made on them, so the score "
    "is a little optimistic. Score new images to be sure."
)
_UNKNOWN_NOTE = (
    "The run folder of {} was not found, so images that it trained on may be among these."
)


@dataclass
class Selection:
    images: list[Checked]
    title: str
    skipped: list[Problem]
    left_out: list[Problem]
    notes: list[str] = field(default_factory=list)
    has_training_images: bool = False
    needs_estimates: bool = False  # whether the run's out-of-fold scores stand in for the model

    @property
    def examples(self) -> list[Example]:
        return [image.example for image in self.images]

    def keep(self, kept: np.ndarray) -> list[Example]:
        """Narrow the selection to a mask, and return the others."""
        pairs = list(zip(self.images, kept.tolist(), strict=True))
        self.images = [image for image, is_kept in pairs if is_kept]
        return [image.example for image, is_kept in pairs if not is_kept]

    def groups(self, models: Sequence[Provenance], targets: Targets) -> np.ndarray:
        """A group number for each image: by the data, and by all that the models' runs knew."""
        links = find_links(self.images, None)
        for model in models:
            if pattern := model.record.get("group"):
                with suppress(UserError):  # other data may name its files in another way
                    stated = stated_groups(self.examples, pattern)
                    links[0] = np.vstack([links[0], certain_links(np.arange(len(stated)), stated)])
            if model.split:
                known = np.flatnonzero((rows := model.rows_of(self.images)) >= 0)
                in_run = known[pairs_sharing(model.split.groups[rows[known]])]
                links[0] = np.vstack([links[0], in_run])
        return join_groups(links, targets)


def select(
    dataset: DataSet, split: str | None, models: Sequence[Provenance], scorable: Scorable
) -> Selection:
    """A stated `split` is taken whole. Otherwise, only images that no model has learned from.

    `scorable` tells the examples whose classes the models have, so that a folder which has only
    gained a class still counts as the training folder.
    """
    name = SPLIT_NAMES.get(split, split) if split else dataset.validation_split
    if name:
        require_choice("split", name, dataset.splits)
    examples, title = (
        dataset.splits[name or TRAIN],
        dataset.split_title(name) if name else dataset.title,
    )
    sidecars = [Problem(e.name, "not an image") for e in examples if is_sidecar(e.name)]
    usable, problems = survey([example for example in examples if not is_sidecar(example.name)])
    if not usable:
        cause = f" For example, {problems[0]}." if problems else ""
        raise UserError(f"There is no usable image in {title}.{cause}")
    selection = Selection(usable, title, [*dataset.strays, *sidecars, *problems], [*dataset.unused])
    if not split:
        _leave_out_training_images(selection, models, scorable)
        if selection.has_training_images and not name and not selection.needs_estimates:
            selection.title = dataset.held_out_title
    return selection


def _leave_out_training_images(
    selection: Selection, models: Sequence[Provenance], scorable: Scorable
) -> None:
    selection.notes += [_UNKNOWN_NOTE.format(m.predictor.name) for m in models if m.is_lost]
    roles = np.array([model.roles_of(selection.images) for model in models])
    kept = (roles == Role.HELD_OUT).all(0)
    if kept.all():
        return
    selection.has_training_images = True
    is_scorable = scorable(selection.examples)
    if not (kept & is_scorable).any():
        has_estimate = np.array([model.estimates_of(selection.images) >= 0 for model in models])
        kept = ((roles != Role.TRAIN) | has_estimate).all(0)
        if not (kept & is_scorable).any():
            raise UserError(
                f"Every image in {selection.title} was used in training, and no run has scores "
                "of them for these very weights. Score other data, or to score these all the "
                "same, name their split, such as --split train."
            )
        selection.needs_estimates = bool(has_estimate[:, kept].any())
        selection.notes.append(OUT_OF_FOLD_NOTE if selection.needs_estimates else _TUNING_NOTE)
        for model, estimated in zip(models, has_estimate, strict=True):
            if estimated[kept].any() and model.record["started_in_format"] < 3:
                selection.notes.append(_OLD_FOLDS_NOTE.format(model.predictor.name))
    selection.left_out += [Problem(e.name, WAS_TRAINED_ON) for e in selection.keep(kept)]
