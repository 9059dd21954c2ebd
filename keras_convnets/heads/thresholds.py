"""Choosing the probability at which a class is answered, from held-out scores."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.classes import Targets, indicators, match_classes
from keras_convnets.evaluation.metrics import wilson_interval

_LEAST_FOR_BEST_F1 = 10  # images with a label; with fewer, its threshold stays at one half
_LOWEST, _HIGHEST = 1e-6, 1 - 1e-6


def wanted_recalls(recall: Mapping[str, float] | None, outputs: OutputSpec) -> dict[int, float]:
    numbers = match_classes(recall or (), outputs.classes, "the data, so it has no recall to set")
    return {numbers[name]: share for name, share in (recall or {}).items()}


def with_thresholds(
    outputs: OutputSpec,
    recall: Mapping[str, float] | None,
    probabilities: np.ndarray,
    targets: Targets,
    groups: np.ndarray,
) -> tuple[OutputSpec, list[str]]:
    """Return the record with its thresholds, and a sentence on what each wanted recall costs."""
    truth = indicators(targets, len(outputs.classes))
    thresholds: list[float | None] = [None] * len(outputs.classes)
    if outputs.several_labels:
        thresholds = list(map(_for_best_f1, probabilities.T, truth.T))
    sentences = []
    for number, wanted in wanted_recalls(recall, outputs).items():
        name, scores, is_true = (
            outputs.classes.names[number],
            probabilities[:, number],
            truth[:, number],
        )
        if is_true.all() or not is_true.any():
            sentences.append(f"{name}: too few held-out examples to set a threshold.")
            continue
        thresholds[number] = threshold = _for_recall(scores, is_true, wanted)
        sentences.append(f"{name}: " + _cost(threshold, scores, is_true, groups, wanted))
    kept = tuple(thresholds) if any(value is not None for value in thresholds) else ()
    return replace(outputs, thresholds=kept), sentences


def _just_below(score: float, others: np.ndarray) -> float:
    """Halfway, in log odds, to the next lower of `others`, which leaves rounding the most room."""
    lower = others[others < score].max(initial=0)
    pair = np.clip([score, lower or score / 2], _LOWEST, _HIGHEST).astype(float)
    odds = np.sqrt(np.prod(pair / (1 - pair)))
    return float(min(score, odds / (1 + odds)))


def _for_best_f1(scores: np.ndarray, is_true: np.ndarray) -> float | None:
    if is_true.sum() < _LEAST_FOR_BEST_F1:
        return None
    order = np.argsort(-scores, kind="stable")
    f1 = 2 * np.cumsum(is_true[order]) / (np.arange(1, len(order) + 1) + is_true.sum())
    return _just_below(scores[order[f1.argmax()]], scores)


def _for_recall(scores: np.ndarray, is_true: np.ndarray, wanted: float) -> float:
    """A new example falls below the k-th lowest of n with a chance of k / (n + 1)."""
    ranked = np.sort(scores[is_true])
    rank = max(1, math.floor((len(ranked) + 1) * (1 - wanted) + 1e-9))
    # Going down as far as the next image of another class costs nothing.
    return _just_below(ranked[min(rank, len(ranked)) - 1], scores[~is_true])


def _cost(
    threshold: float, scores: np.ndarray, is_true: np.ndarray, groups: np.ndarray, wanted: float
) -> str:
    def share(rows: np.ndarray) -> str:
        """Shots of one object are not independent, so the interval counts groups."""
        answered = float(np.mean(scores[rows] >= threshold))
        low, high = wilson_interval(answered, len(set(groups[rows])))
        return f"{answered:.1%} of {rows.sum():,} (95% interval {low:.1%} to {high:.1%})"

    text = (
        f"answered from a probability of {threshold:.3g}. On held-out images that finds "
        f"{share(is_true)}, with false alarms on {share(~is_true)}."
    )
    examples = len(set(groups[is_true]))
    if (examples + 1) * (1 - wanted) < 1 - 1e-9:
        text += f" {examples} different examples are too few to tell if {wanted:.0%} will hold."
    return text
