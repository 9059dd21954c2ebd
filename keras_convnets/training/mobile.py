"""Choosing the least depth and input size that a data set needs, for the recipe `mobile`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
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
from keras_convnets.features import blocks
from keras_convnets.heads import novelty
from keras_convnets.heads.calibration import image_weights
from keras_convnets.inference.predictors.keras_predictor import KerasPredictor
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runs.scores import RunScores
from keras_convnets.runtime.replicas import Replicas
from keras_convnets.training.framing import frame
from keras_convnets.training.network import Network, outputs_for
from keras_convnets.training.solving import embed, solve

Settings = dict[str, Any]  # the recipe keys `model` and `image_size`

_SCALES = (1, 11 / 14, 9 / 14, 1 / 2)  # of 224 pixels: 176, 144 and 112
_SIDE_STEP, _MIN_SIDE = 8, 32
# In an int8 TFLite file: each channel's scales and bias, and the graph with its metadata.
_BYTES_PER_CHANNEL, _FIXED_BYTES = 32, 200_000


@dataclass(frozen=True, eq=False)
class Candidate:
    """One depth at one input size, with the out-of-fold scores of a head on single views."""

    settings: Settings
    work: float  # its multiplications, as a share of the whole network's
    probabilities: np.ndarray  # (images, classes)
    expected_error: np.ndarray  # (images,) the probability that the true labels did not get


@dataclass(frozen=True)
class SizeSearch:
    candidates: list[Candidate]  # the whole network, and then those that may be chosen
    split: Split
    weights: np.ndarray  # (images,)
    size_budget: float

    def choose(self, rows: np.ndarray | slice = slice(None)) -> Candidate:
        """The quickest with an error within the budget of the least, or else the best that fits."""
        errors = {x: x.expected_error[rows] @ self.weights[rows] for x in self.candidates}
        allowed, smaller = min(errors.values()) * (1 + self.size_budget), self.candidates[1:]
        within = [candidate for candidate in smaller if errors[candidate] <= allowed]
        return min(within, key=lambda x: x.work) if within else min(smaller, key=errors.__getitem__)

    def with_honest_estimate(self, scores: RunScores) -> RunScores:
        """Score each fold by the choice that the other folds would have made without it."""
        rows, probabilities = scores.estimate.rows, scores.estimate.probabilities.copy()
        folds = self.split.folds
        for fold in np.unique(folds[rows]):
            if (choice := self.choose(folds != fold)) is not self.choose():
                probabilities[folds[rows] == fold] = choice.probabilities[rows[folds[rows] == fold]]
        return replace(scores, estimate=scores.estimate._replace(probabilities=probabilities))


def search_sizes(data: TrainingSet, recipe: Recipe, replicas: Replicas) -> SizeSearch:
    """Solve a head for each depth and size that `recipe` allows. `data` is at the full size."""
    probe = recipe.with_settings({"views": 1, "freeze": "backbone"})
    weights, outputs = image_weights(data.train.targets, recipe.rare_classes), outputs_for(data)
    truth, split, candidates = indicators(data.train.targets, len(data.classes)), None, []
    labelled = replace(data.dataset, pool=[])

    @cache
    def data_at(size: tuple[int, int]) -> TrainingSet:
        resized = probe.with_settings({"image_size": size})
        return data if size == data.spec.crop else frame(labelled, resized, data.classes.names)[0]

    for settings, work in list(_allowed(data, probe, replicas)):
        own, resized = probe.with_settings(settings), data_at(settings["image_size"])
        network = Network(own, outputs, resized.spec, replicas)
        features = embed(resized, network, validation=False)
        _, split, fit = solve(features, resized, own, split)
        errors = abs(to_probabilities(fit.out_of_fold, data.kind) - truth)
        error = (errors.mean(1) if outputs.several_labels else errors.sum(1) / 2) * fit.scored
        candidates.append(
            Candidate(settings, work, to_probabilities(fit.estimate, data.kind), error)
        )
        predictor, image = KerasPredictor(network.inference_model), resized.train.pixels(0)
        predictor.run(image[None])  # the first call builds the graph
        note(
            f"{own.model} at {image.shape[0]}x{image.shape[1]}: "
            f"about {int8_megabytes(network):.1f} MB in int8, {work:.0%} of the work, "
            f"{latency_ms(predictor, image):.1f} ms here in float32; "
            f"score {1 - np.average(error, weights=weights):.1%}."
        )
    assert split is not None
    return SizeSearch(candidates, split, weights, recipe.size_budget)


def _allowed(
    data: TrainingSet, recipe: Recipe, replicas: Replicas
) -> Iterator[tuple[Settings, float]]:
    """The whole network, and each depth and size within the limits; each with its work."""
    whole, full_size, limit = ARCHITECTURES[recipe.model], data.spec.crop, recipe.max_mb or math.inf
    sizes = list(dict.fromkeys(_scaled(full_size, scale) for scale in _SCALES))
    networks = {
        name: Network(recipe.with_settings({"model": name}), outputs_for(data), data.spec, replicas)
        for name, own in ARCHITECTURES.items()
        if (whole.cut_from or whole.name) in (name, own.cut_from)
        and own.body.keys() <= whole.body.keys()
    }
    megabytes = {name: int8_megabytes(network) for name, network in networks.items()}
    if min(megabytes.values()) > limit:
        raise UserError(
            f"With {len(data.classes):,} classes, the smallest network takes "
            f"{min(megabytes.values()):.2f} MB. Raise max_mb."
        )
    yield {"model": whole.name, "image_size": full_size}, 1.0
    counts = {
        name: KerasPredictor(x.inference_model).multiplications for name, x in networks.items()
    }
    for name in networks:
        for size in sizes if megabytes[name] <= limit else ():
            work = counts[name] / counts[whole.name] * math.prod(size) / math.prod(full_size)
            if work <= recipe.max_work or size == sizes[-1]:
                yield {"model": name, "image_size": size}, work


def int8_megabytes(network: Network) -> float:
    """A little more than the TFLite file will have. Its head is stored in float16."""
    model, pretrained = network.inference_model, network.pretrained_layers()
    kernels = [layer.kernel for layer in pretrained if hasattr(layer, "kernel")]
    body = sum(math.prod(k.shape) + _BYTES_PER_CHANNEL * k.shape[-1] for k in kernels)
    head = sum(layer.count_params() for layer in model.layers if layer not in pretrained)
    (features,) = blocks.pooled_blocks(model, network.architecture)[blocks.LAST_STAGE].shape
    detector = 2 * novelty.MAX_RANK * features  # the directions, and their transpose
    return (body + 2 * (head + detector) + _FIXED_BYTES) / 1e6


def _scaled(size: tuple[int, int], scale: float) -> tuple[int, int]:
    height, width = (
        max(min(side, _MIN_SIDE), round(side * scale / _SIDE_STEP) * _SIDE_STEP) for side in size
    )
    return height, width
