"""Fitting how sure a model is, on scores that it did not train on."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_convnets.core.outputs import Kind
from keras_convnets.data.classes import Targets, class_counts, indicators
from keras_convnets.training.sgd.objective import Objective, class_weights

_MOST_SCORES = 2_000_000  # images times classes; more would only take longer
_TEMPERATURES = (0.05, 20.0)
_SCALES = (0.1, 200.0)
# How firmly a class's own offset is held back, for each image that stands for one in the sample.
_OFFSET_PRIOR = 2.0


def _evenly(values: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Evenly spaced rows of `values`, as many as it is worth taking of the scores."""
    return values[:: 1 + scores.size // _MOST_SCORES]


def _sample(
    scores: np.ndarray, targets: Targets, kind: Kind
) -> tuple[np.ndarray, np.ndarray, Objective]:
    """Those rows as scores and 0/1 targets, with the objective to fit them by.

    As in Platt scaling the targets are softened a little, so that a few images which all happen
    to be right do not make the model certain.
    """
    truth = indicators(_evenly(targets, scores), scores.shape[1]).astype(np.float32)
    return _evenly(scores, scores), truth, Objective(kind, smoothing=1 / (len(truth) + 2))


def fit_temperature(logits: np.ndarray, targets: Targets, kind: Kind) -> float:
    """The divisor of these (images, classes) logits that gives the least cross-entropy."""
    from scipy import optimize

    logits, truth, objective = _sample(logits, targets, kind)

    def loss(log_temperature: float) -> float:
        # The second term keeps a handful of images from moving it far.
        total = np.sum(objective.losses(logits * np.float32(np.exp(-log_temperature)), truth))
        return float(total) + log_temperature**2 / 2

    return float(np.exp(optimize.minimize_scalar(loss, bounds=np.log(_TEMPERATURES)).x))


def image_weights(targets: Targets, classes: int, rare_classes: float) -> np.ndarray:
    """(images,) what each counts for. With several labels, all count the same."""
    if targets.ndim == 2:
        return np.ones(len(targets), np.float32)
    return class_weights(class_counts(targets, classes), rare_classes)[targets]


def fit_logits(
    scores: np.ndarray, targets: Targets, kind: Kind, rare_classes: float
) -> tuple[float, np.ndarray]:
    """The scale and the (classes,) offsets that turn a regression's scores into logits.

    A regression shrinks a rare class's scores towards zero. The offsets undo that, and with
    `rare_classes` above 0 they lean towards finding such a class. They follow a line in the
    logarithm of the class's size, from which a class departs only on good evidence.
    """
    from scipy import optimize

    classes, images = scores.shape[1], len(scores)
    sizes = np.log(np.maximum(class_counts(targets, classes), 1)).astype(np.float32)
    sizes -= sizes.mean()
    weights = _evenly(image_weights(targets, classes, rare_classes), scores)
    scores, truth, objective = _sample(scores, targets, kind)
    prior = _OFFSET_PRIOR * images / len(scores)

    def offsets(parameters: Any) -> Any:
        return parameters[1] + parameters[2] * sizes + parameters[3:]

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = tf.constant(values, tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(parameters)
            losses = objective.losses(tf.exp(parameters[0]) * scores + offsets(parameters), truth)
            total = tf.reduce_sum(weights * losses) + prior * tf.nn.l2_loss(parameters[3:])
        return float(total), tape.gradient(total, parameters).numpy().astype(float)

    start = np.array([np.log(5.0), *np.zeros(2 + classes)])
    bounds = [np.log(_SCALES), *[(None, None)] * (2 + classes)]
    best = optimize.minimize(loss, start, jac=True, bounds=bounds, options={"ftol": 1e-5}).x
    return float(np.exp(best[0])), offsets(best).astype(np.float32)
