"""What training minimises. Steps, validation and calibration all use these functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_convnets.core.outputs import Kind


class Batch(NamedTuple):
    """One replica's share of one accumulation step."""

    inputs: Any  # (batch, ...) images or frozen layers' output; a list, if there are several
    targets: np.ndarray  # (batch, classes) float32, 1 for each true class
    indices: np.ndarray  # (batch,) places in the training samples
    mixup_weight: np.ndarray  # (batch,) how much of each sample is itself, and not its neighbour


def mixed(batch: Batch) -> Batch:
    """Mixup: blend each sample and its targets with the previous one's."""

    def blend(x: tf.Tensor) -> tf.Tensor:
        x = tf.cast(x, tf.float32)
        weight = tf.reshape(batch.mixup_weight, [-1] + [1] * (x.shape.rank - 1))
        return weight * x + (1 - weight) * tf.roll(x, 1, axis=0)

    return batch._replace(
        inputs=tf.nest.map_structure(blend, batch.inputs), targets=blend(batch.targets)
    )


@dataclass(frozen=True, eq=False)
class Objective:
    """Cross-entropy: of a softmax, or summed over a sigmoid for each label."""

    kind: Kind
    smoothing: float = 0.0
    # (classes,) weights for rare classes. Subtracting their logarithms from the logits while
    # training reaches the same optimum as weighting the loss, with steadier gradients.
    class_weights: np.ndarray | None = None

    def losses(self, logits: Any, targets: Any) -> tf.Tensor:
        """(batch,) from two (batch, classes) arrays."""
        if self.kind is Kind.SEVERAL_LABELS:
            smoothed = targets * (1 - self.smoothing) + self.smoothing / 2
            return tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(smoothed, logits), 1)
        smoothed = targets * (1 - self.smoothing) + self.smoothing / targets.shape[1]
        return -tf.reduce_sum(smoothed * tf.nn.log_softmax(logits), 1)

    def training_losses(
        self, heads: Sequence[tf.Tensor], head_weights: Sequence[float], targets: tf.Tensor
    ) -> tf.Tensor:
        """(batch,) summed over the main head and any auxiliary ones."""
        if self.class_weights is not None:
            heads = [logits - np.log(self.class_weights) for logits in heads]
        pairs = zip(head_weights, heads, strict=True)
        return tf.add_n([weight * self.losses(logits, targets) for weight, logits in pairs])

    @staticmethod
    def hits(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """(batch,) how true each sample's likeliest class is."""
        return tf.reduce_sum(targets * tf.one_hot(tf.argmax(logits, 1), targets.shape[1]), 1)
