"""Turning scores into calibrated logits, fitted on images that the model did not train on."""

import numpy as np
from scipy import optimize, special

from keras_convnets.core.outputs import Kind, to_probabilities
from keras_convnets.data.classes import Targets, class_counts, indicators

_MAX_SCORES = 2_000_000  # images times classes; more would only take longer
_TEMPERATURES = (0.05, 20.0)
_SCALES = (0.1, 200.0)
_DEFAULT_SCALE = 5.0
# How firmly a class's own offset is held back, for each image that stands for one in the sample.
_OFFSET_PRIOR = 2.0


def cross_entropy(logits: np.ndarray, truth: np.ndarray, kind: Kind) -> np.ndarray:
    """(images,) losses from two (images, classes) arrays; summed over several labels."""
    if kind is Kind.SEVERAL_LABELS:
        return (np.logaddexp(0, logits) - truth * logits).sum(1)
    return -(truth * special.log_softmax(logits, 1)).sum(1)


def to_logits(probabilities: np.ndarray, kind: Kind) -> np.ndarray:
    """Logits that give these (images, classes) probabilities."""
    if kind is Kind.SEVERAL_LABELS:
        return special.logit(probabilities.clip(1e-7, 1 - 1e-7))
    return np.log(np.maximum(probabilities, 1e-30))


def class_weights(counts: np.ndarray, rare_classes: float) -> np.ndarray:
    """What an image of each class counts for: 1 for all at 0, and each class the same at 1."""
    weights = np.maximum(counts, 1) ** -float(rare_classes)
    return (weights * counts.sum() / max(1, weights @ counts)).astype(np.float32)


def image_weights(targets: Targets, rare_classes: float) -> np.ndarray:
    """(images,) what each counts for. With several labels, all count the same."""
    if targets.ndim == 2:
        return np.ones(len(targets), np.float32)
    return class_weights(class_counts(targets), rare_classes)[targets]


def _sample(scores: np.ndarray, targets: Targets) -> tuple[slice, np.ndarray]:
    """Evenly spaced rows, and their (rows, classes) targets.

    As in Platt scaling the targets are softened a little, so that a few images which all happen
    to be right do not make the model certain.
    """
    rows = slice(None, None, 1 + scores.size // _MAX_SCORES)
    truth = indicators(targets[rows], scores.shape[1]).astype(np.float32)
    smoothing, choices = 1 / (len(truth) + 2), 2 if targets.ndim == 2 else scores.shape[1]
    return rows, truth * (1 - smoothing) + smoothing / choices


def fit_temperature(logits: np.ndarray, targets: Targets, kind: Kind) -> float:
    """The divisor of these (images, classes) logits that gives the least cross-entropy."""
    if not len(logits):
        return 1.0
    rows, truth = _sample(logits, targets)

    def loss(log_temperature: float) -> float:
        losses = cross_entropy(logits[rows] / np.float32(np.exp(log_temperature)), truth, kind)
        # The second term keeps a handful of images from moving it far.
        return float(losses.sum(dtype=float)) + log_temperature**2 / 2

    return float(np.exp(optimize.minimize_scalar(loss, bounds=np.log(_TEMPERATURES)).x))


def fit_scale_and_offsets(
    scores: np.ndarray, targets: Targets, kind: Kind, rare_classes: float
) -> tuple[float, np.ndarray]:
    """The scale and the (classes,) offsets that turn a regression's scores into logits.

    A regression shrinks a rare class's scores towards zero. The offsets undo that, and with
    `rare_classes` above 0 they lean towards finding such a class. They follow a line in the
    logarithm of the class's size, from which a class departs only on good evidence.
    """
    images, classes = scores.shape
    # Without evidence, a label is as likely as not where the regression gives one half.
    start = np.array([np.log(_DEFAULT_SCALE), -_DEFAULT_SCALE / 2, *np.zeros(1 + classes)])
    sizes = np.log(np.maximum(class_counts(targets, classes), 1)).astype(np.float32)
    sizes -= sizes.mean()
    rows, truth = _sample(scores, targets)
    scores, weights = scores[rows], image_weights(targets, rare_classes)[rows]
    prior = _OFFSET_PRIOR * images / max(1, len(scores))

    def unpacked(values: np.ndarray) -> tuple[float, np.ndarray]:
        offsets = values[1] + values[2] * sizes + values[3:]
        return float(np.exp(values[0])), offsets.astype(np.float32)

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        (scale, offsets), own = unpacked(values), values[3:]
        logits = scale * scores + offsets
        loss = weights.astype(float) @ cross_entropy(logits, truth, kind) + prior * own @ own / 2
        errors = weights[:, None] * (to_probabilities(logits, kind) - truth)
        by_offset = errors.sum(0, dtype=float)
        shared = scale * np.vdot(errors, scores), by_offset.sum(), by_offset @ sizes
        return loss, np.array([*shared, *(by_offset + prior * own)])

    bounds = [np.log(_SCALES), *[(None, None)] * (2 + classes)]
    best = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds, tol=1e-6)
    return unpacked(best.x)
