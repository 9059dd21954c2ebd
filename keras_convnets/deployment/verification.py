"""Comparing an export, in its real runtime, with the Keras model it came from."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import keras
import numpy as np

from keras_convnets.data.geometry import cover_box
from keras_convnets.deployment.calibration import synthetic_images
from keras_convnets.deployment.saved_model import BakedPredictor, SavedModelPredictor, encoded
from keras_convnets.errors import UserError
from keras_convnets.inference.ensemble import Ensemble
from keras_convnets.inference.predictors import KerasPredictor, Predictor
from keras_convnets.inference.views import Views

EXACT_TOLERANCE = 1e-4
# TensorFlow's resize and Pillow's round differently, by up to one grey level.
RESIZED_TOLERANCE = 0.03
# Classes this close in the model's own probabilities count as the same answer.
_TIE = 0.01
_TIMED_RUNS = 5


@dataclass(frozen=True)
class Comparison:
    images: int
    agreement: float
    max_difference: float

    @classmethod
    def of(cls, expected: np.ndarray, found: np.ndarray) -> "Comparison":
        if found.shape != expected.shape or not np.isfinite(found).all():
            raise UserError("The export gives NaN or a wrong shape, so it was not kept.")
        chosen = np.take_along_axis(expected, found.argmax(1)[:, None], 1)[:, 0]
        agreement = np.mean(chosen >= (1 - _TIE) * expected.max(1))
        return cls(len(found), float(agreement), float(abs(found - expected).max()))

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


def _on_crops(predictor: Predictor, crops: np.ndarray) -> np.ndarray:
    return np.array(list(predictor.probabilities([Views([crop], [1]) for crop in crops])))


def compare(
    exported: Predictor, models: Sequence[keras.Model], crops: np.ndarray
) -> tuple[Comparison, float]:
    """Return how the export compares, and the tolerance that a lossless one must meet."""
    members = [KerasPredictor(model) for model in models]
    if isinstance(exported, BakedPredictor):
        return _compare_encoded(exported, members, crops), RESIZED_TOLERANCE
    return Comparison.of(_on_crops(members[0], crops), _on_crops(exported, crops)), EXACT_TOLERANCE


def _compare_encoded(
    exported: SavedModelPredictor, members: Sequence[Predictor], images: np.ndarray
) -> Comparison:
    protocol = exported.default_protocol
    files = [encoded(image) for image in images]
    rows = Ensemble(members, protocol.name, protocol.scales, "float32").run(files)
    expected = np.array(list(rows)).mean(1)
    return Comparison.of(
        expected, np.concatenate([exported.call("serving_default", [f]) for f in files])
    )


def check_encoded_input(exported: SavedModelPredictor) -> None:
    """`serving_default` must equal `pixels` on files that need cropping but no resizing."""
    height, width = cover_box(exported.spec.crop, exported.spec.resize)
    _compare_encoded(exported, [exported], synthetic_images(height, width + 9)).require_within(
        EXACT_TOLERANCE
    )


def latency_ms(exported: Predictor, image: np.ndarray) -> float:
    seconds: list[float] = []
    while len(seconds) < _TIMED_RUNS and sum(seconds) < 1:
        started = time.perf_counter()
        exported.run(image[None])
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds)
