"""Fitting by gradient steps, and calibrating and scoring what they end with."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_convnets.core.console import note
from keras_convnets.core.errors import UserError
from keras_convnets.core.files import RUN_MODEL_FILE
from keras_convnets.core.outputs import to_probabilities
from keras_convnets.data.classes import class_counts
from keras_convnets.data.splits import Role, Split
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.heads import novelty
from keras_convnets.heads.calibration import fit_temperature
from keras_convnets.models.model_files import read_keras_model
from keras_convnets.runs.record import CHECKPOINT_FILE
from keras_convnets.runs.scores import RunScores, ScoredRows, TrainingResult
from keras_convnets.training.network import Network
from keras_convnets.training.sgd import schedule
from keras_convnets.training.sgd.callbacks import KerasCallbacks
from keras_convnets.training.sgd.loop import Loop
from keras_convnets.training.sgd.samples import Parts, stepped_parts
from keras_convnets.training.sgd.saver import LoopFiles


def fit_by_steps(
    data: TrainingSet, split: Split, network: Network, folder: Path, callbacks: KerasCallbacks
) -> TrainingResult:
    """For a recipe without a solved head."""
    parts = stepped_parts(data, split, network)
    loop = run_steps(parts, split, network, folder / RUN_MODEL_FILE, callbacks)
    return stepped_outcome(loop, split, data)


def run_steps(
    parts: Parts, split: Split, network: Network, model_file: Path, callbacks: KerasCallbacks
) -> Loop:
    """Run the loop, and give the network the weights of the epoch that is kept."""
    train, tuning, held_out = (len(split.rows(role)) for role in Role)
    held = f", and {held_out:,} are held out for the score" if held_out else ""
    note(f"Stepping on {train:,} images; {tuning:,} are set aside for tuning{held}.")
    files = LoopFiles(model_file.with_name(CHECKPOINT_FILE), model_file)
    loop = Loop(network, parts, files)
    if files.checkpoint.exists() and not loop.is_finished():
        note(f"Resuming in epoch {loop.state.epoch + 1}.")
    loop.run(callbacks)
    if not loop.state.history:
        raise UserError("A callback stopped the run before its first epoch.")
    network.adopt(read_keras_model(model_file))
    return loop


def stepped_outcome(
    loop: Loop, split: Split, data: TrainingSet, first_feature: int | None = None
) -> TrainingResult:
    """Fit the temperature and the novelty detector, and score the images that were not learned.

    `first_feature` is where a head on every stage has its last stage.
    """
    validator, parts = loop.validator, loop.parts
    outputs, recipe = loop.network.outputs, loop.network.recipe
    start = (first_feature or 0) if recipe.unsure else None
    tuning, validation = (
        validator.run(samples, range(len(samples.targets)), start) for samples in parts[1:]
    )
    chooses_on_validation = recipe.choose_on == "validation"
    logits, embeddings = validation if chooses_on_validation else tuning
    if recipe.calibrate and len(logits):
        targets = (parts.validation if chooses_on_validation else parts.tuning).targets
        outputs = replace(outputs, temperature=fit_temperature(logits, targets, outputs.kind))
    detector = None
    if recipe.unsure:
        rows, targets = novelty.sample_rows(parts.train.targets), parts.train.targets
        detector, _ = novelty.fit_novelty_detector(
            validator.run(parts.train, rows.tolist(), start)[1],
            targets[rows],
            split.groups[split.rows(Role.TRAIN)][rows],
            class_counts(targets, parts.train.classes),
            recipe.unsure,
            normalize=first_feature is None,
        )
        if detector:
            groups = split.groups[split.rows(Role.TUNING)]
            groups = np.arange(len(embeddings)) if chooses_on_validation else groups
            detector = novelty.widen_limits(detector, embeddings, groups, recipe.unsure)

    def scored(rows: np.ndarray, logits: np.ndarray, embeddings: np.ndarray) -> ScoredRows:
        probabilities = to_probabilities(logits / np.float32(outputs.temperature), outputs.kind)
        if detector and len(rows):
            return ScoredRows(rows, probabilities, detector.novelty(embeddings, probabilities))
        return ScoredRows(rows, probabilities, np.zeros((len(rows), 1), np.float32))

    on_tuning = scored(split.rows(Role.TUNING), *tuning)
    nothing = on_tuning.where(np.empty(0, int))
    if len(data.validation):
        others = nothing, scored(np.arange(len(validation[0])), *validation)
    else:
        others = scored(split.rows(Role.HELD_OUT), *validation), nothing
    scores = RunScores(on_tuning, *others, out_of_fold=False, targets=data.train.targets)
    outputs = replace(
        outputs, novelty_detector=detector and replace(detector, first_feature=start or 0)
    )
    notes = ["The epoch was chosen on these same images, so the score is a little optimistic."]
    title = f"epoch {schedule.kept_epoch(recipe, loop.state.history) + 1}"
    title = "the weights that a callback chose" if loop.callback_chose_weights else title
    notes = notes if chooses_on_validation else []
    return TrainingResult(title, outputs, split, scores, notes, loop.is_finished())
