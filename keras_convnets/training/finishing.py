"""The end of a run: its thresholds, its model file and its report."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_convnets.core.architectures import OUTPUT_LAYER
from keras_convnets.core.console import note
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.split import Split
from keras_convnets.evaluation.report import Evaluation
from keras_convnets.evaluation.results import Contender, count_reasons
from keras_convnets.evaluation.selection import OUT_OF_FOLD_NOTE, WAS_TRAINED_ON
from keras_convnets.heads.thresholds import with_thresholds
from keras_convnets.inference.protocols import Protocol
from keras_convnets.models.model_files import RUN_MODEL_FILE, write_keras_model
from keras_convnets.runs.checkpoint import read_history
from keras_convnets.runs.folder import REPORT_FILE, RunFolder
from keras_convnets.runs.history import write_history
from keras_convnets.runs.provenance import ScoredRows
from keras_convnets.training.job import Job, Outcome
from keras_convnets.training.sgd.saver import HISTORY_FILE
from keras_convnets.training.sgd.validation import measure

_SUMMARY_KEYS = (
    "data",
    "images",
    "model",
    "top1",
    "top1_interval",
    "balanced",
    "baseline",
    "calibration_error",
    "unsure",
    "map",
    "f1",
)


def finish(
    job: Job, folder: RunFolder, split: Split, outcome: Outcome, model: keras.Model, is_saved: bool
) -> dict[str, Any]:
    """Write the model, unless it is saved and stays the same, and the report. Return a summary."""
    outputs, costs = _decided(job, split, outcome)
    layer = model.get_layer(OUTPUT_LAYER)
    if not is_saved or outputs.thresholds != layer.spec.thresholds:
        layer.spec = outputs
        write_keras_model(model, folder.path / RUN_MODEL_FILE)
    evaluation = _evaluation(job, outcome, outputs)
    history = read_history(folder.path)
    replace(evaluation, history=history).save(folder.path / REPORT_FILE)
    if not history:
        write_history(folder.path / HISTORY_FILE, [_solved_row(job, outcome, evaluation)])
    figures = evaluation.to_dict()
    summary = {key: figures[key] for key in _SUMMARY_KEYS if key in figures}
    return {**summary, "title": outcome.title, "notes": list(outcome.notes), "thresholds": costs}


def _decided(job: Job, split: Split, outcome: Outcome) -> tuple[OutputSpec, list[str]]:
    scores, train = outcome.scores, job.data.train
    scored = (
        scores.estimate
        if job.recipe.choose_on == "validation" and not scores.out_of_fold
        else scores.tuning
    )
    targets, groups = train.targets[scored.rows], split.groups[scored.rows]
    if job.recipe.choose_on == "validation" and len(job.data.validation) and not scores.out_of_fold:
        scored = scores.validation
        targets, groups = job.data.validation.targets, scored.rows
    outputs, costs = with_thresholds(
        outcome.outputs, job.recipe.recall, scored.probabilities, targets, groups
    )
    for sentence in costs:
        note(sentence)
    return outputs, costs


def _evaluation(job: Job, outcome: Outcome, outputs: OutputSpec) -> Evaluation:
    data, scores, notes = job.data, outcome.scores, list(outcome.notes)
    left_out = count_reasons(data.dataset.unused)
    if name := data.dataset.validation_split:
        images, scored, title = data.validation, scores.validation, data.dataset.split_title(name)
        is_new = ~np.isin(images.digests, data.train.digests)
        if not is_new.any():
            notes.append("All these images were used in training too.")
        elif not is_new.all():
            scored, left_out[WAS_TRAINED_ON] = scored.where(is_new), int((~is_new).sum())
    else:
        images, scored, title = data.train, scores.estimate, data.dataset.held_out_title
        if scores.out_of_fold:
            title = f"{data.dataset.title}, out of fold"
            notes.append(OUT_OF_FOLD_NOTE)
            if alone := len(images) - len(scored.rows):
                left_out["alone in their class, so they cannot be tested"] = alone
    protocol, chosen = Protocol(data.spec.protocol), images.subset(scored.rows)
    method = f"{protocol.describe(data.spec)}; {job.recipe.precision}"
    contender = Contender(
        f"{job.recipe.model}, {outcome.title}", protocol.name, method, scored.answers(outputs)
    )
    return Evaluation(
        data=title,
        outputs=outputs,
        examples=chosen.examples,
        labels=chosen.targets,
        contenders=[contender],
        white_level=data.spec.white_level,
        skipped=data.skipped,
        left_out=left_out,
        notes=notes,
    )


def _solved_row(job: Job, outcome: Outcome, evaluation: Evaluation) -> dict[str, float]:
    """The history of a run that took no step: an epoch 0, with out-of-fold training figures."""
    data, scores = job.data, outcome.scores
    row: dict[str, float] = {"epoch": 0}
    reported = (
        (scores.validation, data.validation)
        if len(data.validation)
        else (scores.estimate, data.train)
    )
    for prefix, (scored, images) in (("", (scores.tuning, data.train)), ("val_", reported)):
        found = measure(
            _logits(scored, evaluation.outputs),
            images.targets[scored.rows],
            evaluation.outputs.kind,
        )
        row |= {f"{prefix}loss": found.loss, f"{prefix}accuracy": found.accuracy}
    return {**row, "learning_rate": 0.0}


def _logits(scored: ScoredRows, outputs: OutputSpec) -> np.ndarray:
    clipped = scored.probabilities.clip(1e-7, 1 - 1e-7)
    return np.log(clipped / (1 - clipped) if outputs.several_labels else clipped)
