"""The score that `train` reports, and what the validation split says of the run's claims."""

from collections import Counter

import keras
import numpy as np

from keras_convnets.data.groups import find_links, join_groups
from keras_convnets.data.images.image_set import ImageSet
from keras_convnets.data.sources.tables.own_labels import LABELLED_AT
from keras_convnets.data.splits import Split
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.evaluation.metrics import Answers, Proportion
from keras_convnets.evaluation.report import Evaluation
from keras_convnets.evaluation.results import ModelScores, count_reasons
from keras_convnets.evaluation.scoring import estimated_answers
from keras_convnets.evaluation.selection import OUT_OF_FOLD_NOTE, WAS_TRAINED_ON
from keras_convnets.inference.ensemble import close_calls
from keras_convnets.inference.predictors.base import in_batches
from keras_convnets.inference.predictors.keras_predictor import KerasPredictor
from keras_convnets.inference.protocols import Protocol
from keras_convnets.models.description import output_spec
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runs.scores import RunScores, ScoredRows, TrainingResult

# Against bfloat16's rounding: that of float32, with features stored in float16.
_FLOAT32_ERROR = 0.1
_TOO_FEW_FOR_A_GRAPH = 16  # images; tracing one takes seconds
_NOTABLE_GAP = 0.05  # between the folds' top-1 and the validation split's
_OFTEN_UNSURE = 0.15
_FEW_PER_CLASS = 10
_FEW_IMAGES_NOTE = (
    "With so few images, each one that a fold lacks is missed, so the counts tend to be low."
)
_HARD_SAMPLE_NOTE = (
    "Images that `label` or `suggest` asked for are the hard ones, so on those the score is far "
    "too low. For a true one, label some at random and pass them with --validation."
)


def evaluate_run(
    outcome: TrainingResult, model: keras.Model, data: TrainingSet, recipe: Recipe
) -> Evaluation | None:
    """On the validation split, or else on training images. None if none could be held out."""
    split, scores, notes = outcome.split, outcome.scores, list(outcome.notes)
    left_out = Counter(count_reasons(data.dataset.unused))
    if name := data.dataset.validation_split:
        title, scored = data.dataset.split_title(name), scores.validation
        is_new = ~np.isin(data.validation.digests, np.union1d(split.digests, split.inherited))
        if is_new.any():
            scored, left_out[WAS_TRAINED_ON] = scored.where(is_new), int((~is_new).sum())
        else:
            notes.append("All these images were used in training too.")
        images = data.validation.subset(scored.rows)
        groups = join_groups(find_links(images.images, recipe.group), images.targets)
    else:
        title, scored = data.dataset.held_out_title, scores.estimate
        images, groups = data.train.subset(scored.rows), split.groups[scored.rows]
    if not len(images):
        return None
    if scores.out_of_fold and not name:
        title, known = f"{data.dataset.title}, out of fold", int(split.memorised.sum())
        answers, folds = estimated_answers(scores, outcome.outputs, split), split.fold_count
        gain = scores.gain
        notes.append(OUT_OF_FOLD_NOTE)
        if len(set(groups)) < _FEW_PER_CLASS * len(data.classes):
            notes.append(_FEW_IMAGES_NOTE)
        left_out["the starting weights had learned from them"] = known
        alone = len(data.train) - len(images) - known
        left_out["alone in their class, so they cannot be tested"] = alone
    else:
        answers, folds, gain = _models_answers(model, images, scored, recipe.precision), None, 0
    if not name and (data.dataset.pool or LABELLED_AT in data.dataset.roles.get("ignore", ())):
        notes.append(_HARD_SAMPLE_NOTE)
    protocol = Protocol(data.spec.protocol)
    method = f"{protocol.describe(data.spec)}; {recipe.precision}"
    return Evaluation(
        data=title,
        outputs=outcome.outputs,
        examples=images.examples,
        labels=images.targets,
        groups=groups,
        model_scores=[
            ModelScores(
                f"{recipe.model}, {outcome.title}",
                protocol.name,
                method,
                answers,
                folds=folds,
                gain=gain,
            )
        ],
        white_level=data.spec.white_level,
        skipped=data.skipped,
        left_out=dict(+left_out),
        notes=notes,
    )


def _models_answers(
    model: keras.Model, images: ImageSet, scored: ScoredRows, precision: str
) -> Answers:
    """Training rounds otherwise than `predict`, so the finished model settles each close call."""
    outputs, probabilities, novelty = output_spec(model), *map(np.copy, scored[1:])
    error = _FLOAT32_ERROR if precision == "float32" else 1
    if len(rows := np.flatnonzero(close_calls(outputs, probabilities, novelty[:, 0], error))):
        predictor = KerasPredictor(model)
        run = predictor.run if len(rows) > _TOO_FEW_FOR_A_GRAPH else predictor.run_eagerly
        crops = [images.pixels(row) for row in rows.tolist()]
        probabilities[rows], novelty[rows] = in_batches(run, crops, predictor.spec)
    decisions = outputs.decisions(probabilities, novelty)
    return Answers.of(probabilities, decisions, novelty[:, 0], outputs.several_labels)


def why_no_score(split: Split) -> str:
    if split.memorised.any():
        cause = "the starting weights had already learned from these images"
    else:
        cause = "each class has only one image, or one group of them"
    return f"There is no score, since {cause}. To get one, evaluate the model on new images."


def validation_warnings(evaluation: Evaluation, scores: RunScores, split: Split) -> list[str]:
    """Where the validation split breaks a promise or departs from the folds, and why it may."""
    if not len(scores.validation.rows):
        return []
    warnings = [
        f"The validation images break the promise for {promise.name}: {promise.found} are "
        f"{'caught' if promise.is_normal else 'found'}, not {promise.promised:.0%}."
        for promise in evaluation.promises()
        if promise.is_broken
    ]
    cause = (
        "Likely cause: the training images hold more shots of one thing than were found, or "
        "the validation images come from another source. Name the things or sources with the "
        "recipe key `group`, or train on more of them."
    )
    if (unsure := evaluation.by_image.unsure.mean()) > _OFTEN_UNSURE:
        cause = (
            f"Likely cause: the validation images differ from the training images; {unsure:.0%} "
            "of them are unfamiliar to the model. Train on images like them."
        )
    if scores.out_of_fold and scores.targets is not None and len(rows := scores.estimate.rows):
        estimate = estimated_answers(scores, evaluation.outputs, split)
        folds = Proportion.of(
            estimate.in_top(scores.targets[rows]), split.groups[rows], split.fold_count
        )
        own = Proportion.of(evaluation.by_image.in_top(evaluation.labels), evaluation.groups)
        if own.differs_from(folds) and abs(own.value - folds.value) > _NOTABLE_GAP:
            if own.value > folds.value and not warnings:
                cause = (
                    "Likely cause: the validation images are easier, or are other shots of what "
                    "was trained on. `keras-convnets check` lists near-duplicates across splits."
                )
            warnings.append(
                f"The validation images score {own.value:.0%}, but the training images, out of "
                f"fold, {folds.value:.0%}."
            )
    return [*warnings, cause] if warnings else []
