"""Comparing an export, in its real runtime, with the Keras model it came from."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import keras
import numpy as np
import tensorflow as tf

from keras_convnets.core.errors import ImageError, UserError
from keras_convnets.core.outputs import Kind, to_probabilities
from keras_convnets.core.parallel import chunks
from keras_convnets.data.images.geometry import cover_box
from keras_convnets.deployment.calibration_images import Sample, synthetic_images
from keras_convnets.deployment.saved_model_writer import encoded
from keras_convnets.heads.calibration import to_logits
from keras_convnets.inference.ensemble import Ensemble
from keras_convnets.inference.predictors.base import (
    ExportPredictor,
    Predictor,
    batch_size,
    in_batches,
)
from keras_convnets.inference.predictors.keras_predictor import KerasPredictor
from keras_convnets.inference.predictors.saved_model_predictor import (
    BakedPredictor,
    SavedModelPredictor,
)
from keras_convnets.inference.protocols import Protocol
from keras_convnets.models.description import ending_of, output_spec
from keras_convnets.runtime.stalls import with_min_batch

EXACT_TOLERANCE = 1e-4
# `predict` resizes a very large image in parts, which rounds a few pixels the other way.
RESIZED_TOLERANCE = 0.03
# Classes this close in the model's own probabilities count as the same answer.
_TIE = 0.01
_BEYOND_CHANCE = 2.33  # standard errors: a harmless export passes 99 times in 100
_TIMED_RUNS = 5
_NOVELTY_TOLERANCE = 0.02


@dataclass(frozen=True)
class Comparison:
    images: int
    agreement: float
    max_difference: float
    accuracy_lost: float
    standard_error: float  # of that

    @classmethod
    def of(
        cls, expected: np.ndarray, actual: np.ndarray, truth: np.ndarray | None = None
    ) -> Comparison:
        """From (images, classes) probabilities. Without `truth`, the model's own stand for it."""
        if actual.shape != expected.shape or not np.isfinite(actual).all():
            raise UserError("The export gives NaN or a wrong shape, so it was not kept.")
        rows, before, after = np.arange(len(actual)), expected.argmax(1), actual.argmax(1)
        agreement = np.mean(expected[rows, after] >= (1 - _TIE) * expected.max(1))
        right = expected if truth is None else truth.astype(float)
        losses = right[rows, before] - right[rows, after]
        return cls(
            len(actual),
            float(agreement),
            float(abs(actual - expected).max()),
            float(losses.mean()),
            float(losses.std() / np.sqrt(len(losses))),
        )

    @property
    def loss_interval(self) -> tuple[float, float]:
        """At 95%."""
        margin = 1.96 * self.standard_error
        return self.accuracy_lost - margin, self.accuracy_lost + margin

    def require_loss_within(self, budget: float) -> None:
        """Refuse a loss of more than `budget` points, unless chance could well explain it."""
        if self.accuracy_lost > max(budget / 100, _BEYOND_CHANCE * self.standard_error):
            low, high = self.loss_interval
            raise UserError(
                f"The export loses {100 * self.accuracy_lost:.1f} points of top-1 on {self.images} "
                f"images ({100 * low:.1f} to {100 * high:.1f} at 95%), over the budget of "
                f"{budget:g}, so it was not kept. Calibrate on images like the real ones, use "
                "float16, or raise the budget."
            )

    def require_within(self, tolerance: float) -> None:
        if self.max_difference > tolerance:
            raise UserError(
                f"The export's probabilities differ from the model's by {self.max_difference:.2g}, "
                f"more than {tolerance:g}, so it was not kept."
            )

    def require_agreement(self, floor: float) -> None:
        if self.agreement < floor:
            raise UserError(
                f"The export agrees with the model on {self.agreement:.1%} of {self.images} "
                f"images, below the floor of {floor:.0%}, so it was not kept. Calibrate on images "
                "like the real ones, use float16, or lower min_agreement."
            )


def _called_directly(model: keras.Model, crops: np.ndarray, batch: int) -> np.ndarray:
    """The probabilities in the model's own output.

    This shares no code with `Runner`, so that a misreading there cannot pass the check.
    """
    from scipy import special

    call = tf.function(lambda x: tf.nest.flatten(model(x, training=False))[0], autograph=False)
    batches = (np.array(part, np.float32) for part in chunks(crops, batch))
    values = np.concatenate([with_min_batch(call, pixels) for pixels in batches])
    values = values.mean((1, 2)) if values.ndim == 4 else values
    if ending_of(model).gives_logits:
        one_class = output_spec(model).kind is Kind.ONE_CLASS
        values = special.softmax(values, 1) if one_class else special.expit(values)
    return np.hstack([1 - values, values]) if output_spec(model).kind is Kind.YES_OR_NO else values


def compare(
    exported: ExportPredictor,
    models: Sequence[keras.Model],
    protocol: Protocol | None,
    sample: Sample,
) -> tuple[Comparison, float]:
    """Return how the export compares, and the tolerance that a lossless one must meet."""
    crops = sample.checked
    if isinstance(exported, BakedPredictor):
        members = [KerasPredictor(model) for model in models]
        return _compare_encoded(exported, members, protocol, crops, sample.truth), RESIZED_TOLERANCE
    expected = _called_directly(models[0], crops, batch_size(exported.spec))
    actual = in_batches(exported.run, list(crops), exported.spec)
    comparison = Comparison.of(expected, actual.probabilities, sample.truth)
    if sample.out_of_fold is not None:
        moved = _moved(sample.out_of_fold, expected, actual.probabilities, exported.outputs.kind)
        estimate = Comparison.of(sample.out_of_fold, moved, sample.truth)
        comparison = replace(estimate, max_difference=comparison.max_difference)
    return comparison, EXACT_TOLERANCE


def _moved(start: np.ndarray, before: np.ndarray, after: np.ndarray, kind: Kind) -> np.ndarray:
    """Probabilities whose logits lie as far from `start`'s as `after`'s do from `before`'s.

    A memorised image is far from any boundary, and rounding never changes its answer. The same
    rounding, from where the image lay before it was learned, may.
    """
    logits = [to_logits(probabilities, kind) for probabilities in (start, before, after)]
    return to_probabilities(logits[0] - logits[1] + logits[2], kind)


def check_decisions(exported: ExportPredictor, model: keras.Model, crops: np.ndarray) -> None:
    """The export must decide by its own scores as `predict` does, and see the same novelty."""
    actual = exported.raw_outputs(crops)
    if "decision" in actual:
        decided = exported.outputs.decisions(*exported.run(crops))
        if not np.array_equal(actual["decision"], decided):
            raise UserError("The export's decisions do not follow its scores, so it was not kept.")
    if exported.judges_novelty and exported.precision == "float32":
        expected = KerasPredictor(model).run(crops).novelty
        if not np.allclose(actual["novelty"], expected, rtol=_NOVELTY_TOLERANCE):
            raise UserError("The export's novelty differs from the model's, so it was not kept.")


def _compare_encoded(
    exported: SavedModelPredictor,
    members: Sequence[Predictor],
    protocol: Protocol | None,
    images: Sequence[np.ndarray] | np.ndarray,
    truth: np.ndarray | None = None,
) -> Comparison:
    files = [encoded(image) for image in images]
    name, scales = (protocol.name, protocol.scales) if protocol else (None, None)
    expected = []
    for result in Ensemble(members, name, scales, "float32").run(files):
        if isinstance(result, ImageError):
            raise result
        expected.append(result.probabilities[-1])
    requests = chunks(files, batch_size(exported.spec))
    actual = [exported.call("serving_default", request)["probabilities"] for request in requests]
    return Comparison.of(np.array(expected), np.concatenate(actual), truth)


def check_encoded_input(exported: SavedModelPredictor) -> None:
    """`serving_default` must equal `pixels` on files that need no resizing."""
    height, width = cover_box(exported.spec.crop, exported.spec.resize)
    if exported.spec.protocol == "center":
        width += 9  # so that there is something to crop
    images = synthetic_images(height, width)
    _compare_encoded(exported, [exported], None, images).require_within(EXACT_TOLERANCE)


def latency_ms(exported: Predictor, image: np.ndarray) -> float:
    seconds: list[float] = []
    while len(seconds) < _TIMED_RUNS and sum(seconds) < 1:
        started = time.perf_counter()
        exported.run(image[None])
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds)
