"""Choosing the probability at which a class is answered, from held-out scores."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from keras_convnets.core.errors import UserError
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.classes import Targets, indicators, match_classes

_MIN_IMAGES_FOR_BEST_F1 = 10  # with a label; with fewer, its threshold stays at one half
_LOWEST, _HIGHEST = 1e-6, 1 - 1e-6
_MAX_ROUNDS = 20
_DEFAULT_RECALL = 0.95


def with_recall_targets(
    outputs: OutputSpec, recall: float | Mapping[str, float] | None, normal: str | None
) -> OutputSpec:
    """Return `outputs` with the recipe's `recall` and `normal`, and no thresholds yet."""
    named = recall if isinstance(recall, Mapping) else {}
    numbers = match_classes([*named, *filter(None, [normal])], outputs.classes, "the data")
    recalls = {numbers[name]: share for name, share in named.items()}
    if normal:
        if outputs.several_labels:
            raise UserError("`normal` needs one class for each image. Give each label a recall.")
        if numbers[normal] in recalls:
            raise UserError(
                f"{normal!r} is the normal class, so it cannot have a recall of its own."
            )
        recalls[numbers[normal]] = recall if isinstance(recall, float) else _DEFAULT_RECALL
    number = numbers[normal] if normal else None
    return replace(outputs, thresholds=(), recalls=tuple(recalls.items()), normal=number)


def fit_thresholds(
    outputs: OutputSpec, probabilities: np.ndarray, targets: Targets, groups: np.ndarray
) -> OutputSpec:
    """Fit the thresholds that meet `outputs.recalls`, and return `outputs` with them.

    A class without held-out examples, or without any others, gets none.

    Args:
        probabilities: (images, classes), from a model that had not learned those images.
        groups: (images,) numbers. Each group counts as one example.
    """
    truth = indicators(targets, len(outputs.classes))
    thresholds = np.full(len(outputs.classes), np.inf)
    if outputs.several_labels:
        thresholds[:] = list(map(_for_best_f1, probabilities.T, truth.T, strict=True))
    wanted = {n: recall for n, recall in outputs.recalls if 0 < truth[:, n].sum() < len(truth)}
    promoted = {number: recall for number, recall in wanted.items() if number != outputs.normal}
    thresholds[list(promoted)] = np.inf
    # A likelier class that reaches its own threshold takes the image, so each threshold that is
    # lowered may force another one down.
    for _ in range(_MAX_ROUNDS):
        rivals = np.where(probabilities >= thresholds, probabilities, 0).max(1, initial=0)
        before = thresholds.copy()
        for number, recall in promoted.items():
            scores, is_true = probabilities[:, number], truth[:, number]
            attainable = np.where(outputs.several_labels | (scores >= rivals), scores, -1)
            # Where no threshold would be enough, a lower one would only add false alarms.
            if (needed := _score_to_keep(attainable[is_true], groups[is_true], recall)) >= 0:
                threshold = _just_below(needed, scores[~is_true])
                thresholds[number] = min(thresholds[number], threshold)
        if np.array_equal(before, thresholds):
            break
    if (normal := outputs.normal) in wanted:
        # Only where the normal class is the likeliest can an image pass.
        doubts = np.where(probabilities.argmax(1) == normal, 1 - probabilities[:, normal], 1)
        is_faulty = ~truth[:, normal]
        needed = _score_to_keep(doubts[is_faulty], groups[is_faulty], wanted[normal])
        thresholds[normal] = 1 - _just_below(needed, doubts[~is_faulty]) if needed < 1 else 0.5
    kept = tuple(float(value) if np.isfinite(value) else None for value in thresholds)
    kept = kept if np.isfinite(thresholds).any() else ()
    return replace(outputs, thresholds=kept, normal=normal if normal in wanted else None)


def cross_fitted_decisions(
    outputs: OutputSpec,
    probabilities: np.ndarray,
    novelty: np.ndarray,
    targets: Targets,
    groups: np.ndarray,
    folds: np.ndarray,
) -> np.ndarray:
    """(images, classes) decisions, each fold's by thresholds that were fitted on the others."""
    decisions = outputs.decisions(probabilities, novelty)
    for fold in np.unique(folds) if outputs.recalls or outputs.several_labels else ():
        held = folds == fold
        fitted = fit_thresholds(outputs, probabilities[~held], targets[~held], groups[~held])
        decisions[held] = fitted.decisions(probabilities[held], novelty[held])
    return decisions


def _score_to_keep(scores: np.ndarray, groups: np.ndarray, recall: float) -> float:
    """The highest of these examples' scores that a share `recall` of new ones would reach.

    A new example falls below the k-th lowest of n with a chance of k / (n + 1). This is that rule
    with groups for examples: conformal risk control, arXiv 2208.02814.
    """
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(scores, kind="stable")
    may_be_missed = (len(sizes) + 1) * (1 - recall) - 1
    missed = int((np.cumsum(1 / sizes[groups[order]]) <= may_be_missed + 1e-9).sum())
    return float(scores[order[min(missed, len(order) - 1)]])


def _just_below(score: float, others: np.ndarray) -> float:
    """Halfway, in log odds, to the next lower of `others`, which leaves rounding the most room."""
    lower = others[others < score].max(initial=0)
    pair = np.clip([score, lower or score / 2], _LOWEST, _HIGHEST).astype(float)
    odds = np.sqrt(np.prod(pair / (1 - pair)))
    return float(min(score, odds / (1 + odds)))


def _for_best_f1(scores: np.ndarray, is_true: np.ndarray) -> float:
    if is_true.sum() < _MIN_IMAGES_FOR_BEST_F1:
        return np.inf
    order = np.argsort(-scores, kind="stable")
    f1 = 2 * np.cumsum(is_true[order]) / (np.arange(1, len(order) + 1) + is_true.sum())
    return _just_below(scores[order[f1.argmax()]], scores)
