"""Scoring models and ensembles on a data set."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from keras_convnets.core.console import note
from keras_convnets.core.errors import ImageError, UserError
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.classes import class_names_in, outputs_for, targets_of, unknown_classes
from keras_convnets.data.examples import DataSet, Example, Problem
from keras_convnets.data.images.survey import announce, announce_counts
from keras_convnets.data.splits import Split
from keras_convnets.evaluation.metrics import Answers
from keras_convnets.evaluation.report import Evaluation
from keras_convnets.evaluation.results import ModelScores, count_reasons
from keras_convnets.evaluation.selection import Selection, select
from keras_convnets.inference.ensemble import Ensemble
from keras_convnets.inference.predictors.keras_predictor import KerasPredictor
from keras_convnets.inference.protocols import Protocol
from keras_convnets.runs.provenance import Provenance
from keras_convnets.runs.scores import RunScores

Problems = dict[int, Problem]  # by the example's place in the selection


def _placeholders(outputs: OutputSpec, count: int) -> Answers:
    """Rows to fill in, of the right shapes and types."""
    zeros = np.zeros((1, len(outputs.classes)), np.float32)
    row = Answers.of(zeros, zeros, zeros[:, 0], outputs.several_labels)
    return row.rows(np.zeros(count, int))


def _fill(answers: Answers, rows: np.ndarray | int, values: Answers) -> None:
    for column, own in zip(answers, values, strict=True):
        column[rows] = own


def run_ensemble(
    ensemble: Ensemble, examples: Sequence[Example]
) -> tuple[list[ModelScores], Problems]:
    """Scores for each member and then for their mean, with a row for every example."""
    members, outputs, problems = ensemble.members, ensemble.outputs, {}
    answers = [
        _placeholders(outputs, len(examples)) for _ in range(len(members) + (len(members) > 1))
    ]
    for index, result in enumerate(ensemble.run(examples, Example.source)):
        if isinstance(result, ImageError):
            problems[index] = Problem(examples[index].name, str(result))
            continue
        by_member = Answers.of(*result, outputs.several_labels)
        for row, own in enumerate(answers):
            _fill(own, index, Answers(*(values[row] for values in by_member)))
    count = max(1, len(examples) - len(problems))
    model_scores = [
        ModelScores(
            member.name,
            protocol.name,
            f"{protocol.describe(member.spec)}; {running.precision}",
            own,
            cost.views / count,
            cost.seconds / count,
        )
        for member, running, protocol, cost, own in zip(
            members, ensemble.running, ensemble.protocols, ensemble.costs, answers, strict=False
        )
    ]
    if len(members) > 1:
        model_scores.append(
            ModelScores(
                "ensemble",
                "/".join(dict.fromkeys(protocol.name for protocol in ensemble.protocols)),
                f"the mean of {len(members)} models' probabilities",
                answers[-1],
                sum(cost.views for cost in ensemble.costs) / count,
                sum(cost.seconds for cost in ensemble.costs) / count,
            )
        )
    return model_scores, problems


def run_or_recall(
    model: Provenance, ensemble: Ensemble, selection: Selection
) -> tuple[ModelScores, Problems]:
    """Score one model, with its run's out-of-fold scores for the images that it learned from."""
    examples, outputs = selection.examples, ensemble.outputs
    places = np.full(len(examples), -1)
    if selection.needs_estimates:
        places = model.estimates_of(selection.images)
    live, stored = np.flatnonzero(places < 0), np.flatnonzero(places >= 0)
    (scored_model,), problems = run_ensemble(ensemble, [examples[row] for row in live])
    answers = _placeholders(outputs, len(places))
    _fill(answers, live, scored_model.answers)
    if len(stored) and model.scores and model.split:
        _fill(
            answers,
            stored,
            estimated_answers(model.scores, outputs, model.split).rows(places[stored]),
        )
        name = scored_model.model
        if not isinstance(model.predictor, KerasPredictor):
            name = f"the model behind {name}"
            selection.notes.append(
                f"These figures are those of {name}. The export itself was not run: to measure "
                "it, score new images."
            )
        method, folds = "out of fold, from training", model.split.fold_count
        gain = model.scores.gain * len(stored) / len(places)
        scored_model = ModelScores(
            name, scored_model.protocol, method, answers, folds=folds, gain=gain
        )
    return replace(scored_model, answers=answers), {
        int(live[row]): p for row, p in problems.items()
    }


def estimated_answers(scores: RunScores, outputs: OutputSpec, split: Split) -> Answers:
    """For the rows of `scores.estimate`."""
    _, probabilities, novelty = scores.estimate
    decisions = scores.estimated_decisions(outputs, split)
    return Answers.of(probabilities, decisions, novelty[:, 0], outputs.several_labels)


def announce_selection(selection: Selection, problems: Problems) -> np.ndarray:
    """Say what was left out and why. Return the mask of the examples that were scored."""
    selection.skipped += problems.values()
    counted = set(selection.left_out)
    announce([problem for problem in selection.skipped if problem not in counted])
    announce_counts(selection.left_out, "Left out")
    for text in selection.notes:
        note(text)
    if len(problems) == len(selection.examples):
        raise UserError(f"There is no usable image in {selection.title}.")
    return ~np.isin(np.arange(len(selection.examples)), list(problems))


def leave_out_unknown_classes(selection: Selection, known: np.ndarray) -> None:
    unknown = [
        Problem(e.name, f"no model has the class {e.label!r}") for e in selection.keep(known)
    ]
    selection.left_out += unknown
    selection.skipped += unknown


def score(
    models: Sequence[Provenance], ensembles: Sequence[Ensemble], dataset: DataSet, split: str | None
) -> Evaluation:
    """The ensembles are those same models under different protocols."""
    first, outputs = models[0].predictor, ensembles[0].outputs
    if dataset.several_labels and not outputs.several_labels:
        raise UserError(
            f"{dataset.title} has several labels for an image, but {first.name} gives one."
        )

    def outputs_of(examples: Sequence[Example]) -> dict[str, int]:
        return outputs_for(class_names_in(examples), dataset, outputs.classes)

    def has_known_classes(examples: Sequence[Example]) -> np.ndarray:
        known = outputs_of(examples).keys()
        return np.array([known >= set(example.labels) for example in examples], bool)

    selection = select(dataset, split, models, has_known_classes)
    index = outputs_of(selection.examples)
    if unknown := [name for name in class_names_in(selection.examples) if name not in index]:
        # In the training folder these are classes that came later. Elsewhere they are a mistake.
        if not selection.has_training_images:
            raise unknown_classes(unknown, outputs.classes, first.name)
        leave_out_unknown_classes(selection, has_known_classes(selection.examples))
    model_scores, problems = _model_scores(models, ensembles, selection)
    scored = announce_selection(selection, problems)
    selection.keep(scored)
    labels = targets_of(selection.examples, index, len(outputs.classes), outputs.several_labels)
    return Evaluation(
        data=selection.title,
        outputs=outputs,
        examples=selection.examples,
        labels=labels,
        groups=selection.groups(models, labels),
        model_scores=[replace(c, answers=c.answers.rows(scored)) for c in model_scores],
        white_level=first.spec.white_level,
        skipped=selection.skipped,
        left_out=count_reasons(selection.left_out),
        notes=selection.notes,
        title=" + ".join(model.predictor.name for model in models),
    )


def _model_scores(
    models: Sequence[Provenance], ensembles: Sequence[Ensemble], selection: Selection
) -> tuple[list[ModelScores], Problems]:
    if selection.needs_estimates:
        (member, *others), protocols = ensembles[0].members, ensembles[0].protocols
        if others or ensembles[1:] or protocols[0] != Protocol(member.spec.protocol):
            raise UserError(
                f"Every image in {selection.title} was used in training, and the estimate from "
                "training is only for one model under its own protocol. Score other data."
            )
        scored_model, problems = run_or_recall(models[0], ensembles[0], selection)
        return [scored_model], problems
    model_scores, problems = [], {}
    for ensemble in ensembles:
        own, own_problems = run_ensemble(ensemble, selection.examples)
        model_scores += own
        problems |= own_problems
    return model_scores, problems
