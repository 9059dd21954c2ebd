"""Choosing the least depth and input size that a data set needs, for the recipe `mobile`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from keras_convnets.core.architectures import ARCHITECTURES
from keras_convnets.core.console import note
from keras_convnets.core.errors import UserError
from keras_convnets.core.outputs import to_probabilities
from keras_convnets.data.classes import indicators
from keras_convnets.data.splits import Split
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.deployment.verification import latency_ms
from keras_convnets.heads import novelty
from keras_convnets.heads.calibration import image_weights
from keras_convnets.inference.predictors.keras_predictor import KerasPredictor
from keras_convnets.models import stage_head
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runs.scores import ScoredRows
from keras_convnets.training.holdout import folded_split
from keras_convnets.training.job import Job, Outcome, prepare
from keras_convnets.training.network import Network
from keras_convnets.training.solving import SolvedHead, embed

Settings = dict[str, Any]  # the recipe keys `model` and `image_size`, or none for the whole network

_SCALES = (1, 11 / 14, 9 / 14, 1 / 2)  # of 224 pixels: 176, 144 and 112
_SIDE_STEP, _LEAST_SIDE = 8, 32
# In an int8 TFLite file: each channel's scales and bias, and the graph with its metadata.
_BYTES_PER_CHANNEL, _FIXED_BYTES = 32, 200_000


def int8_megabytes(network: Network) -> float:
    """A little more than the TFLite file will have. Its head is stored in float16."""
    inference_model, pretrained = network.inference_model, network.pretrained_layers()
    kernels = [layer.kernel for layer in pretrained if hasattr(layer, "kernel")]
    body = sum(math.prod(k.shape) + _BYTES_PER_CHANNEL * k.shape[-1] for k in kernels)
    head = sum(layer.count_params() for layer in inference_model.layers if layer not in pretrained)
    taps = network.architecture.taps
    summarised = taps[taps.index(network.architecture.novelty_from) :]
    features = sum(
        inference_model.get_layer(stage_head.pool_name(tap)).output.shape[1] for tap in summarised
    )
    summary = 2 * novelty.MAX_RANK * features  # the directions, and their transpose
    return (body + 2 * (head + summary) + _FIXED_BYTES) / 1e6


@dataclass(frozen=True, eq=False)
class Choice:
    """One depth at one input size, with the out-of-fold scores of a head on single views."""

    settings: Settings
    megabytes: float
    work: float  # its multiplications, as a share of the whole network's
    probabilities: np.ndarray  # (images, classes)
    doubts: np.ndarray  # (images,) the probability that each one's true labels did not get


class Shrinking:
    """Tries the choices, when first asked. `job` is for the whole network."""

    def __init__(self, job: Job, recipe: Recipe) -> None:
        self._whole, self._recipe = job, recipe
        self._data: Callable[[tuple[int, int]], TrainingSet] = cache(self._data_at)
        self._weights = image_weights(job.data.train.targets, recipe.rare_classes)

    @cached_property
    def split(self) -> Split:
        features, whole = embed(self.job_for({"views": 1})), self._whole
        return folded_split(whole.data, features, self._recipe.seed, whole.inherited)

    @cached_property
    def _choices(self) -> list[Choice]:
        """The whole network, and then those that may be chosen."""
        candidates = list(self._candidates())
        return [self._tried(*candidate) for candidate in [({}, 1.0), *candidates]]

    def _data_at(self, size: tuple[int, int]) -> TrainingSet:
        data = self._whole.data
        if size == data.spec.crop:
            return data
        recipe = self._recipe.with_settings({"image_size": size})
        return prepare(data.dataset, recipe, data.classes.names)

    def job_for(self, settings: Settings) -> Job:
        recipe = self._recipe.with_settings({"image_size": self._whole.data.spec.crop, **settings})
        run_id = self._whole.network.outputs.run_id
        return Job.start(recipe, self._data(recipe.input_size), self._whole.replicas, run_id)

    def _candidates(self) -> Iterator[tuple[Settings, float]]:
        """The settings and work of each depth that fits, at each size that is quick enough."""
        whole, full_size = self._whole.network, self._whole.data.spec.crop
        sizes = dict.fromkeys(_scaled(full_size, scale) for scale in _SCALES)
        smallest = math.inf
        for name, network in ARCHITECTURES.items():
            root = whole.architecture.cut_from or whole.architecture.name
            if (
                root not in (name, network.cut_from)
                or network.body.keys() - whole.architecture.body
            ):
                continue
            cut = self.job_for({"model": name}).network
            smallest = min(smallest, megabytes := int8_megabytes(cut))
            share = _multiplications(cut) / _multiplications(whole)
            for size in sizes if megabytes <= (self._recipe.max_mb or math.inf) else ():
                work = share * math.prod(size) / math.prod(full_size)
                if work <= self._recipe.max_work or size == list(sizes)[-1]:
                    yield {"model": name, "image_size": size}, work
        if smallest > (self._recipe.max_mb or math.inf):
            raise UserError(
                f"With {len(self._whole.data.classes):,} classes, the smallest network takes "
                f"{smallest:.2f} MB. Raise max_mb."
            )

    def _tried(self, settings: Settings, work: float) -> Choice:
        job = self.job_for({**settings, "views": 1, "freeze": "backbone"})
        head, outputs = SolvedHead(job, embed(job), self.split), job.network.outputs
        found = np.asarray(to_probabilities(head.fit.out_of_fold, outputs.kind))
        errors = abs(found - indicators(job.data.train.targets, len(outputs.classes)))
        doubts = errors.mean(1) if outputs.several_labels else errors.sum(1) / 2
        doubts[~head.fit.scored] = 0
        estimate = to_probabilities(head.fit.estimate, outputs.kind)
        choice = Choice(settings, int8_megabytes(job.network), work, estimate, doubts)
        predictor, image = KerasPredictor(job.network.inference_model), job.data.train.pixels(0)
        predictor.run(image[None])  # the first call builds the graph
        note(
            f"{job.recipe.model} at {image.shape[0]}x{image.shape[1]}: "
            f"about {choice.megabytes:.1f} MB in int8, {work:.0%} of the work, "
            f"{latency_ms(predictor, image):.1f} ms here in float32; "
            f"score {1 - self._doubt(choice):.1%}."
        )
        return choice

    def _doubt(self, choice: Choice, rows: np.ndarray | slice = slice(None)) -> float:
        return float(np.average(choice.doubts[rows], weights=self._weights[rows]))

    def choose(self, rows: np.ndarray | slice = slice(None)) -> Choice:
        """The quickest that is within the budget of the best, or else the best that fits."""
        doubts = {choice: self._doubt(choice, rows) for choice in self._choices}
        allowed, smaller = min(doubts.values()) * (1 + self._recipe.size_budget), self._choices[1:]
        within = [choice for choice in smaller if doubts[choice] <= allowed]
        return min(within, key=lambda x: x.work) if within else min(smaller, key=doubts.__getitem__)

    def with_honest_estimate(self, outcome: Outcome) -> Outcome:
        """Score each fold by the choice that the other folds would have made without it."""
        scores, folds = outcome.scores, self.split.folds
        rows, found = scores.estimate.rows, scores.estimate.probabilities.copy()
        for fold in np.unique(folds[rows]):
            if (choice := self.choose(folds != fold)) is not self.choose():
                found[folds[rows] == fold] = choice.probabilities[rows[folds[rows] == fold]]
        estimate = ScoredRows(rows, found, scores.estimate.novelty)
        return outcome._replace(scores=replace(scores, estimate=estimate))


def _scaled(size: tuple[int, int], scale: float) -> tuple[int, int]:
    height, width = (
        max(min(side, _LEAST_SIDE), round(side * scale / _SIDE_STEP) * _SIDE_STEP) for side in size
    )
    return height, width


def _multiplications(network: Network) -> int:
    return KerasPredictor(network.inference_model).multiplications
