"""Anything that turns an image's views into probabilities: a Keras model, or an export."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from keras_convnets.core.errors import UserError
from keras_convnets.core.outputs import OutputSpec, to_probabilities
from keras_convnets.core.parallel import chunks
from keras_convnets.core.specs import PAPER_CROP, ImageSpec
from keras_convnets.data.images.geometry import own_view
from keras_convnets.inference.manifest import Manifest
from keras_convnets.inference.protocols import Protocol
from keras_convnets.inference.views import Views, cut_views

# About 16 crops of 224x224: more gains nothing on a CPU, and costs memory.
_BATCH_PIXELS = 16 * PAPER_CROP**2
_MAX_BATCH = 256


class Scores(NamedTuple):
    probabilities: np.ndarray  # (images, classes)
    novelty: np.ndarray  # (images, 1): above 1 for an image unlike the training data

    @classmethod
    def joined(cls, parts: Sequence[Scores]) -> Scores:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def batch_size(spec: ImageSpec) -> int:
    return min(_MAX_BATCH, math.ceil(_BATCH_PIXELS / math.prod(spec.crop)))


def mean_over_map(maps: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (channels,) mean over every position of every (..., channels) array."""
    positions = [values.reshape(-1, values.shape[-1]) for values in maps]
    return np.sum([rows.sum(0) for rows in positions], 0) / sum(map(len, positions))


def dense_maps(
    run: Callable[[np.ndarray], Any], dense_views: list[list[np.ndarray]]
) -> Iterator[Sequence[Any]]:
    """Yield each dense view's outputs by strip. An image and its mirror image share a batch."""
    for pair in chunks(dense_views, 2):
        yield from zip(*(run(np.stack(strips)) for strips in zip(*pair, strict=True)), strict=True)


class Predictor:
    """A classifier behind one interface. Subclasses give `run`, and `score_map` for any size."""

    name: str
    spec: ImageSpec
    outputs: OutputSpec
    default_protocol: Protocol
    precision: str
    judges_novelty: bool

    def run(self, crops: np.ndarray) -> Scores:
        """Score a (batch, height, width, 3) uint8 array of the model's input size."""
        raise NotImplementedError

    def score_map(self, images: np.ndarray) -> np.ndarray:
        """(batch, rows, columns, scores) logits, for uint8 images of any size."""
        raise UserError(f"{self.name} takes one input size. Export it with the protocol dense.")

    def digest(self) -> str | None:
        """`model_digest` of the model that this is, or was exported from, if that is known."""
        raise NotImplementedError

    def bfloat16_multiplications(self) -> int:
        """How many multiplications of one crop would be quicker in bfloat16 on this machine."""
        return 0

    def in_precision(self, precision: str) -> Predictor:
        """The same classifier in that precision. An export keeps the one it was written in."""
        return self

    def refresh(self) -> None:
        """Called before each job, since a Keras model may have been trained after the last."""

    def summary(self) -> dict[str, Any]:
        """What `inspect` prints."""
        spec, protocol, outputs = self.spec, self.default_protocol, self.outputs
        thresholds = map(outputs.threshold_of, range(len(outputs.classes)))
        by_class = zip(outputs.classes.names, thresholds, strict=True)
        return {
            "classes": list(outputs.classes.names),
            "output": outputs.kind.value,
            "input": f"{spec.crop[0]}x{spec.crop[1]} RGB in 0-255, channels last",
            "protocol": f"{protocol.name}: {protocol.describe(spec)}",
            "normalisation": f"{'BGR' if spec.bgr else 'RGB'} minus {spec.mean}, over {spec.std}",
            "white_level": spec.white_level,
            "precision": self.precision,
            "temperature": outputs.temperature,
            "thresholds": {name: value for name, value in by_class if value is not None},
            "normal": None if outputs.normal is None else outputs.classes.names[outputs.normal],
            "can_be_unsure": self.judges_novelty,
        }

    def views(self, image: Image.Image, protocol: Protocol) -> Views:
        views = cut_views(image, self.spec, protocol)
        if self.judges_novelty and protocol != Protocol(self.spec.protocol):
            # The novelty limits were measured on the model's own view, and fit no other.
            views.crops.insert(0, own_view(image, self.spec))
            views.repeats.insert(0, 0)
        return views

    def score(self, images: Sequence[Views]) -> Scores:
        """Return each image's mean over its views. The crops of all the images share batches."""
        by_crop = in_batches(
            self.run, [crop for views in images for crop in views.crops], self.spec
        )
        rows, novelty, start = [], np.zeros((len(images), 1), np.float32), 0
        for index, views in enumerate(images):
            own = slice(start, start + len(views.crops))
            start, means = own.stop, []
            if views.crops:
                novelty[index] = by_crop.novelty[own.start]
            if any(views.repeats):
                means.append(np.average(by_crop.probabilities[own], 0, views.repeats))
            if views.dense_views:
                means.append(self._dense_probabilities(views.dense_views))
            rows.append(np.mean(means, 0))
        return Scores(np.array(rows, np.float32), novelty)

    def _dense_probabilities(self, dense_views: list[list[np.ndarray]]) -> np.ndarray:
        logits = [mean_over_map(maps) for maps in dense_maps(self.score_map, dense_views)]
        return np.mean(to_probabilities(np.array(logits), self.outputs.kind), 0)


def in_batches(
    run: Callable[[np.ndarray], Scores], crops: Sequence[np.ndarray], spec: ImageSpec
) -> Scores:
    """Return a row for each of any number of crops, run in batches of equal size."""
    if not len(crops):
        return Scores(np.empty((0, 0)), np.empty((0, 1)))
    size = math.ceil(len(crops) / math.ceil(len(crops) / batch_size(spec)))
    return Scores.joined([run(np.stack(batch)) for batch in chunks(crops, size)])


class ExportPredictor(Predictor):
    """A predictor that an export's `Manifest` describes. Subclasses give `raw_outputs`."""

    def __init__(self, name: str, manifest: Manifest) -> None:
        self.name, self.spec, self.outputs = name, manifest.spec, manifest.outputs
        self.default_protocol, self.precision = manifest.protocol, manifest.precision
        self.judges_novelty, self._digest = manifest.judges_novelty, manifest.model_digest

    def digest(self) -> str | None:
        return self._digest

    def raw_outputs(self, crops: np.ndarray) -> Mapping[str, np.ndarray]:
        """The export's own outputs for a uint8 batch, by their names."""
        raise NotImplementedError

    def run(self, crops: np.ndarray) -> Scores:
        outputs = self.raw_outputs(crops)
        novelty = outputs.get("novelty", np.zeros((len(crops), 1), np.float32))
        if "score_map" in outputs:
            logits = outputs["score_map"].mean((1, 2))
            return Scores(to_probabilities(logits, self.outputs.kind), novelty)
        return Scores(outputs["probabilities"], novelty)
