"""Steps 2 and 3 of the default recipe: embed the images, and solve a head on their features.

`train`, `tune`, `mobile` and `check --labels` all call `embed` and `solve`.
"""

from dataclasses import replace
from typing import NamedTuple

import keras
import numpy as np

from keras_convnets.core.architectures import OUTPUT_LAYER
from keras_convnets.core.outputs import NoveltyDetector, to_probabilities
from keras_convnets.data.classes import class_counts
from keras_convnets.data.images.image_set import PixelCache
from keras_convnets.data.images.survey import as_numbers
from keras_convnets.data.splits import Role, Split
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.features import blocks
from keras_convnets.features.cache import EmbeddingCache
from keras_convnets.features.embedding import Embedder, FeatureStore, ImageView
from keras_convnets.features.scaled import ScaledFeatures
from keras_convnets.features.views import CHANGES, ViewPlan, first_views
from keras_convnets.heads import ridge
from keras_convnets.heads.novelty import fit_novelty_detector, sample_rows
from keras_convnets.heads.ridge_head import HeadFit, HeadOptions, RidgeHead, fit_ridge_head
from keras_convnets.models.stage_head import STANDARDIZED_LAYER
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runs.scores import RunScores, ScoredRows, TrainingResult
from keras_convnets.training.holdout import folded_split
from keras_convnets.training.network import Network
from keras_convnets.training.pool import LabelledPool


class Solution(NamedTuple):
    features: ScaledFeatures
    split: Split
    fit: HeadFit


def embedder_for(network: Network, pixels: PixelCache) -> Embedder:
    """For the blocks that the network's head reads, and that its fine-tuning starts from."""
    model, recipe = network.inference_model, network.recipe
    changes = [key for key in CHANGES if getattr(recipe, key)]
    wanted = blocks.pooled_blocks(model, network.architecture)
    for layer in network.train_model_inputs[:1]:
        wanted[blocks.MAPS] = blocks.map_block(model, layer, recipe.precision)
    plan = ViewPlan(first_views(int(recipe.views), changes), recipe.distortions, recipe.seed)
    store = FeatureStore(wanted, plan, recipe.feature_memory_gb)
    source = network.fingerprint, pixels.framing.spec, recipe.precision
    cache = EmbeddingCache(recipe.embedding_cache_gb, repr(source))
    return Embedder(store, network.frozen_forward, pixels, cache, network.replicas)


def embed(
    data: TrainingSet, network: Network, validation: bool = True, embedder: Embedder | None = None
) -> ScaledFeatures:
    """The features of the training images' views. Their store has the `validation` images too."""
    embedder = embedder or embedder_for(network, data.train.cache)
    views = range(len(embedder.store.plan.views))
    items = [ImageView(image, view) for image in data.train.images for view in views]
    embedder.add(items + [ImageView(image, 0) for image in data.validation.images if validation])
    return ScaledFeatures.fit(embedder.store, data.train.images)


def solve(
    features: ScaledFeatures,
    data: TrainingSet,
    recipe: Recipe,
    split: Split | None = None,
    nested: bool = True,
    pool: LabelledPool | None = None,
) -> Solution:
    """Make the folds, unless there is a `split`, and solve the head. No network is changed.

    `nested` is whether the score is to be reported, and not only chosen by.
    """
    split = split or folded_split(data, features, recipe, pool.things if pool else None)
    unlabelled = pool.images if pool else []
    split = replace(split, pool=as_numbers([image.digest for image in unlabelled]))
    read = features.of([*features.images, *unlabelled])
    settings = recipe.model_dump(include={"penalty", "rare_classes", "calibrate"})
    options = HeadOptions(len(data.classes), data.kind, features.store.plan.views, **settings)
    # With the covariances, a matrix of features by features would not fit in memory.
    if not ridge.fits_kernel(read):
        read = read.only(blocks.EARLY_STAGES, blocks.LAST_STAGE)
    set_aside = split.roles != Role.TRAIN if recipe.takes_steps else None
    targets, folds, rows = data.train.targets, split.folds, pool.rows if pool else None
    fit = fit_ridge_head(read, targets, folds, options, split.memorised, set_aside, nested, rows)
    dropped = [(features.shape[-1] - read.shape[-1], 0), (0, 0)]
    head, second = (x._replace(kernel=np.pad(x.kernel, dropped)) for x in fit[:2])
    return Solution(features, split, fit._replace(head=head, without_holdout=second))


def changes_kept(features: ScaledFeatures, head: RidgeHead) -> list[str]:
    """The kinds of view that the data allows."""
    views = [features.store.plan.views[number] for number in head.settings.views]
    return [change for change in CHANGES if any(change in view for view in views)]


def install_head(
    model: keras.Model, features: ScaledFeatures, head: RidgeHead, scale: float = 1.0
) -> None:
    model.get_layer(STANDARDIZED_LAYER).set_weights([features.scaler.mean, features.scaler.factor])
    model.get_layer(OUTPUT_LAYER).set_weights([scale * head.kernel, scale * head.bias])


def first_novelty_feature(features: ScaledFeatures) -> int:
    return features.shape[-1] - features.only(blocks.LAST_STAGE).shape[-1]


def fit_novelty(
    solution: Solution, data: TrainingSet, unsure: float
) -> tuple[NoveltyDetector | None, np.ndarray]:
    """The detector, and each training image's distance from one that was fitted without it."""
    last, targets = solution.features.only(blocks.LAST_STAGE), data.train.targets
    rows, segments = sample_rows(targets), last.store.blocks[blocks.LAST_STAGE].segments
    detector, out_of_fold = fit_novelty_detector(
        last.unscaled(0, rows),
        targets[rows],
        solution.split.groups[rows],
        class_counts(targets, len(data.classes)),
        unsure,
        scaling=(last.scaler, segments),
    )
    distances = _distances(detector, last)
    distances[rows] = out_of_fold
    return detector, distances


def _distances(detector: NoveltyDetector | None, features: ScaledFeatures) -> np.ndarray:
    last, rows = features.only(blocks.LAST_STAGE), np.arange(len(features.images))
    if not detector:
        return np.zeros(len(rows), np.float32)
    return np.vstack([detector.distances(last[0, part]) for part in ridge.in_chunks(rows)])[:, 0]


def novelty_of(
    detector: NoveltyDetector | None, distances: np.ndarray, logits: np.ndarray
) -> np.ndarray:
    """(images, 1): each distance over the limit of the image's likeliest class."""
    return (distances / (detector.limits[logits.argmax(1)] if detector else 1))[:, None]


def solved_outcome(solution: Solution, data: TrainingSet, network: Network) -> TrainingResult:
    """Give the network the head that is solved on every training image, and score it."""
    features, split, fit = solution
    install_head(network.inference_model, features, fit.head)
    detector, distances = fit_novelty(solution, data, network.recipe.unsure)

    def scored(rows: np.ndarray, logits: np.ndarray, distances: np.ndarray) -> ScoredRows:
        novelty = novelty_of(detector, distances[rows], logits[rows])
        return ScoredRows(rows, to_probabilities(logits[rows], data.kind), novelty)

    validation, others = features.of(data.validation.images), np.arange(len(data.validation))
    logits = np.vstack([fit.head.logits(validation[0, part]) for part in ridge.in_chunks(others)])
    rows = np.flatnonzero(fit.scored)
    scores = RunScores(
        tuning=scored(rows, fit.out_of_fold, distances),
        estimate=scored(rows, fit.estimate, distances),
        validation=scored(others, logits, _distances(detector, validation)),
        out_of_fold=True,
        targets=data.train.targets,
        gain=fit.gain,
    )
    if detector:
        detector = replace(detector, first_feature=first_novelty_feature(features))
    temperature = fit.head.settings.temperature
    outputs = replace(network.outputs, temperature=temperature, novelty_detector=detector)
    return TrainingResult("solved head", outputs, split, scores)
