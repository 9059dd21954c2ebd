"""Finding wrong labels and outliers, by a solved head's out-of-fold scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from keras_convnets.data.checking import Suspect
from keras_convnets.data.classes import class_key
from keras_convnets.data.examples import TRAIN, DataSet
from keras_convnets.data.images.image_set import ImageSet
from keras_convnets.data.images.survey import Checked
from keras_convnets.data.near_duplicates import connected, pairs_sharing
from keras_convnets.data.splits import Split, stratified_group_folds
from keras_convnets.heads.ridge_head import fold_limit
from keras_convnets.heads.suspects import FOLDS, best_alternatives
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runtime.replicas import Replicas, choose_strategy
from keras_convnets.training.framing import frame
from keras_convnets.training.network import Network, outputs_for
from keras_convnets.training.solving import embed, fit_novelty, novelty_of, solve

_OUTLIER_NOVELTY = 1.05  # a few images pass 1 by design


def check_labels(
    dataset: DataSet, usable: list[Checked], recipe: Recipe
) -> tuple[list[Suspect], list[str]]:
    """Every image, the likeliest mistake first; and the outliers' files, the furthest first."""
    spelling: dict[str, str] = {}
    examples = [
        replace(
            e,
            labels=tuple(spelling.setdefault(class_key(name), name) for name in e.labels),
            group=None,
        )
        for e in (image.example for image in usable)
    ]
    merged = replace(dataset, splits={TRAIN: examples}, strays=[], unused=[])
    (data, recipe), replicas = frame(merged, recipe.for_this_machine()), Replicas(choose_strategy())
    train, network = data.train, Network(recipe, outputs_for(data), data.spec, replicas)
    features = embed(data, network)
    # Near-duplicates stay in sight of each other here: they are the best witnesses of a slip.
    groups, limit = (
        connected(len(train), pairs_sharing(train.digests)),
        fold_limit(features, FOLDS),
    )
    folds = stratified_group_folds(train.targets, groups, train.digests, recipe.seed, limit)
    split = Split(train.digests, groups, np.zeros(len(train)), folds)
    solution = solve(features, data, recipe, split, nested=False)

    logits = solution.fit.out_of_fold
    novelty = novelty_of(*fit_novelty(solution, data, recipe.unsure), logits)[:, 0]
    far = np.argsort(-novelty, kind="stable")[: (novelty > _OUTLIER_NOVELTY).sum()]
    suspects = ranked_suspects(train, logits, solution.fit.scored, data.classes.names)
    return suspects, [train.images[row].example.name for row in far]


def ranked_suspects(
    images: ImageSet, logits: np.ndarray, testable: np.ndarray, names: Sequence[str]
) -> list[Suspect]:
    margins, suggestions = best_alternatives(logits, images.targets)
    margins[~testable] = -np.inf  # the only image of its class cannot be judged
    confidences, examples = np.exp(-np.logaddexp(0, -margins)).tolist(), images.examples
    suggested = [", ".join(names[number] for number in numbers) for numbers in suggestions]
    return [
        Suspect(examples[row].name, examples[row].label, suggested[row], confidences[row])
        for row in np.argsort(-margins, kind="stable")
    ]
