"""Running the train model on images that it does not learn from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_convnets.core.outputs import Kind
from keras_convnets.data.classes import Targets, indicators
from keras_convnets.evaluation.metrics import mean_average_precision, mean_recall
from keras_convnets.heads.calibration import cross_entropy
from keras_convnets.runtime.batching import outputs_in_order
from keras_convnets.runtime.runner import Output, Runner
from keras_convnets.training.network import Network
from keras_convnets.training.sgd.samples import Samples


class Measures(NamedTuple):
    loss: float  # plain cross-entropy
    accuracy: float
    balanced: float  # mean recall or, for several labels, mean average precision


def measure(logits: np.ndarray, targets: Targets, kind: Kind) -> Measures:
    truth = indicators(targets, logits.shape[1])
    loss = np.mean(cross_entropy(logits, truth, kind), dtype=np.float64)
    best = logits.argmax(1)
    accuracy = truth[np.arange(len(best)), best].mean()
    if kind is Kind.SEVERAL_LABELS:
        return Measures(float(loss), float(accuracy), mean_average_precision(truth, logits))
    return Measures(float(loss), float(accuracy), mean_recall(targets, best))


class Validator:
    def __init__(self, network: Network) -> None:
        runner = Runner(network.train_model, [Output.LOGITS, Output.EMBEDDING])
        self._forward = network.replicas.gathering(runner.in_float32)
        self._batch_size, self._replicas = network.recipe.pass_size, network.replicas

    def logits(self, samples: Samples) -> np.ndarray:
        """(images, classes)."""
        return self.run(samples, range(len(samples.targets)), None)[0]

    def run(
        self, samples: Samples, rows: Sequence[int], first_feature: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """These images' logits and, unless that is None, embeddings from `first_feature` on."""
        batches = outputs_in_order(
            self._forward,
            lambda index: samples.get(rows[index]),
            len(rows),
            self._batch_size,
            self._replicas,
            "Validation",
        )
        columns = slice(0) if first_feature is None else slice(first_feature, None)
        parts = [(b[Output.LOGITS], b[Output.EMBEDDING][:, columns].copy()) for b in batches]
        if not parts:
            return np.empty((0, samples.classes), np.float32), np.empty((0, 0), np.float32)
        logits, embeddings = zip(*parts, strict=True)
        return np.concatenate(logits), np.concatenate(embeddings)
