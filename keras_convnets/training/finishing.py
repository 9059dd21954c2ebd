"""The end of a run: its thresholds, its model file and its report."""

from dataclasses import replace

import keras

from keras_convnets.core.architectures import OUTPUT_LAYER
from keras_convnets.core.console import note
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.evaluation.metrics import Answers
from keras_convnets.evaluation.promises import promise_caveats
from keras_convnets.heads.calibration import to_logits
from keras_convnets.heads.thresholds import fit_thresholds, with_recall_targets
from keras_convnets.models.description import model_digest
from keras_convnets.models.model_files import RUN_MODEL_FILE, write_keras_model
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runs.checkpoint import read_history
from keras_convnets.runs.folder import RunFolder
from keras_convnets.runs.history import write_history
from keras_convnets.runs.record import HISTORY_FILE, REPORT_FILE, SCORES_FILE
from keras_convnets.runs.scores import TrainingResult
from keras_convnets.training.final_evaluation import evaluate_run, validation_warnings, why_no_score
from keras_convnets.training.sgd.validation import measure

_LONG_LISTS = ("results", "classes", "skipped")  # of an evaluation, which the report shows


def finish(
    outcome: TrainingResult,
    model: keras.Model,
    data: TrainingSet,
    recipe: Recipe,
    folder: RunFolder,
) -> None:
    """Fit the thresholds, and write the model, its scores, its report and the record's result."""
    path, record = folder.path, folder.record
    outcome.scores.save(path / SCORES_FILE)
    outputs, caveats = _with_thresholds(outcome, data, recipe)
    layer = model.get_layer(OUTPUT_LAYER)
    is_saved = "result" in record and outputs.to_config() == layer.spec.to_config()
    layer.spec = outputs
    if not is_saved:
        write_keras_model(model, path / RUN_MODEL_FILE)
    if not (history := read_history(path)):
        write_history(path / HISTORY_FILE, [_solved_row(outcome, data)])
    figures, warnings, promises = {}, [why_no_score(outcome.split)], caveats
    if evaluation := evaluate_run(outcome._replace(outputs=outputs), model, data, recipe):
        figures, promises = evaluation.to_dict(), [*map(str, evaluation.promises()), *caveats]
        warnings = validation_warnings(evaluation, outcome.scores, outcome.split)
        notes = [*warnings, *evaluation.notes, *caveats]
        replace(evaluation, history=history, notes=notes).save(path / REPORT_FILE)
    for sentence in (*warnings, *promises):
        note(sentence)
    result = {key: value for key, value in figures.items() if key not in _LONG_LISTS}
    result |= {"title": outcome.title, "notes": list(outcome.notes), "thresholds": promises}
    result |= {"warnings": warnings, "remarks": figures.get("notes", [])}
    ending = {"model_digest": model_digest(model), "result": result}
    folder.write(record | ending | {"complete_at": recipe.epochs if outcome.is_complete else None})


def _with_thresholds(
    outcome: TrainingResult, data: TrainingSet, recipe: Recipe
) -> tuple[OutputSpec, list[str]]:
    """Fit them on the images that choices are made on, and say why they may not hold."""
    scores, split = outcome.scores, outcome.split
    on_validation = recipe.choose_on == "validation" and not scores.out_of_fold
    scored = scores.estimate if on_validation else scores.tuning
    targets, groups = data.train.targets[scored.rows], split.groups[scored.rows]
    if on_validation and len(data.validation):
        scored = scores.validation
        targets, groups = data.validation.targets, scored.rows
    outputs = with_recall_targets(outcome.outputs, recipe.recall, recipe.normal)
    outputs = fit_thresholds(outputs, scored.probabilities, targets, groups)
    decisions = outputs.decisions(scored.probabilities, scored.novelty)
    answers = Answers.of(scored.probabilities, decisions, scored.novelty[:, 0], targets.ndim == 2)
    return outputs, promise_caveats(outputs, answers.decided, targets, groups)


def _solved_row(outcome: TrainingResult, data: TrainingSet) -> dict[str, float]:
    """The history of a run that took no step: an epoch 0, with out-of-fold training figures."""
    scores, outputs = outcome.scores, outcome.outputs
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
