"""The end of a run: its thresholds, its model file and its report."""

from dataclasses import replace
from typing import Any

import keras

from keras_convnets.core.architectures import OUTPUT_LAYER
from keras_convnets.core.console import note
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.splits import Split
from keras_convnets.evaluation.metrics import Answers
from keras_convnets.evaluation.promises import promise_caveats
from keras_convnets.heads.calibration import to_logits
from keras_convnets.heads.thresholds import fit_thresholds, with_promises
from keras_convnets.models.model_files import RUN_MODEL_FILE, write_keras_model
from keras_convnets.runs.checkpoint import read_history
from keras_convnets.runs.folder import RunFolder
from keras_convnets.runs.history import write_history
from keras_convnets.runs.record import HISTORY_FILE, REPORT_FILE
from keras_convnets.training.job import Job, Outcome
from keras_convnets.training.run_score import contradictions, score_run, why_no_score
from keras_convnets.training.sgd.validation import measure

_SUMMARY_KEYS = (
    "data",
    "images",
    "groups",
    "model",
    "top1",
    "top1_interval",
    "answers",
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
    outputs, caveats = _with_thresholds(job, split, outcome)
    layer = model.get_layer(OUTPUT_LAYER)
    is_changed = outputs.to_config() != layer.spec.to_config()
    layer.spec = outputs
    if is_changed or not is_saved:
        write_keras_model(model, folder.path / RUN_MODEL_FILE)
    if not (history := read_history(folder.path)):
        write_history(folder.path / HISTORY_FILE, [_solved_row(job, outcome)])
    summary = {"title": outcome.title, "notes": list(outcome.notes), "thresholds": caveats}
    if evaluation := score_run(job, split, outcome._replace(outputs=outputs), model):
        warnings = contradictions(evaluation, outcome.scores, split)
        notes = [*warnings, *evaluation.notes, *caveats]
        replace(evaluation, history=history, notes=notes).save(folder.path / REPORT_FILE)
        summary |= {key: x for key, x in evaluation.to_dict().items() if key in _SUMMARY_KEYS}
        summary["notes"] = list(evaluation.notes)
        summary["thresholds"] = [*map(str, evaluation.promises()), *caveats]
    else:
        warnings = [why_no_score(split)]
    for sentence in (*warnings, *summary["thresholds"]):
        note(sentence)
    return {**summary, "warnings": warnings}


def _with_thresholds(job: Job, split: Split, outcome: Outcome) -> tuple[OutputSpec, list[str]]:
    """Fit them on the images that choices are made on, and say why they may not hold."""
    scores, recipe = outcome.scores, job.recipe
    on_validation = recipe.choose_on == "validation" and not scores.out_of_fold
    scored = scores.estimate if on_validation else scores.tuning
    targets, groups = job.data.train.targets[scored.rows], split.groups[scored.rows]
    if on_validation and len(job.data.validation):
        scored = scores.validation
        targets, groups = job.data.validation.targets, scored.rows
    outputs = with_promises(outcome.outputs, recipe.recall, recipe.normal)
    outputs = fit_thresholds(outputs, scored.probabilities, targets, groups)
    decisions = outputs.decisions(scored.probabilities, scored.novelty)
    answers = Answers.of(scored.probabilities, decisions, scored.novelty[:, 0], targets.ndim == 2)
    return outputs, promise_caveats(outputs, answers.decided, targets, groups)


def _solved_row(job: Job, outcome: Outcome) -> dict[str, float]:
    """The history of a run that took no step: an epoch 0, with out-of-fold training figures."""
    data, scores, outputs = job.data, outcome.scores, outcome.outputs
    parts = {"": (scores.tuning, data.train), "val_": (scores.estimate, data.train)}
    if len(data.validation):
        parts["val_"] = scores.validation, data.validation
    row: dict[str, float] = {"epoch": 0}
    for prefix, (scored, images) in parts.items():
        if len(scored.rows):
            logits = to_logits(scored.probabilities, outputs.kind)
            loss, accuracy, _ = measure(logits, images.targets[scored.rows], outputs.kind)
            row |= {f"{prefix}loss": loss, f"{prefix}accuracy": accuracy}
    return {**row, "learning_rate": 0.0}
