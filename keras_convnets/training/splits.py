"""Dividing the training split among its roles, for each way of fitting."""

import math

import numpy as np

from keras_convnets.core.errors import UserError
from keras_convnets.data.classes import Targets, indicators
from keras_convnets.data.near_duplicates import similar_pairs
from keras_convnets.data.split import Role, Split
from keras_convnets.data.splitting import Deck, join_groups
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.heads.scaling import Standardized, in_chunks
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runs import format_1

FOLDS = 10

_MOST_TUNING_IMAGES = 5000
_MOST_IMAGES_OF_A_FOLD = 1000  # that are kept from fine-tuning
_LEAST_EMBEDDING_SIMILARITY = 0.5
_PROJECTED_FEATURES = 512
_LEAST_FOR_CLASS_MEAN = 10


def _too_few(data: TrainingSet) -> UserError:
    return UserError(
        f"{data.dataset.title} has too few different images, or groups of them, to hold some out."
    )


def held_out_split(data: TrainingSet, recipe: Recipe) -> Split:
    """Hold out a part for the score, unless the user has, and then another part for choices."""
    train = data.train
    groups = join_groups(*data.links(), train.targets)
    roles = np.full(len(train), Role.TRAIN, np.uint8)

    def set_aside(role: Role, fraction: float) -> None:
        rows = np.flatnonzero(roles == Role.TRAIN)
        deck = Deck.shuffled(train.targets[rows], groups[rows], train.digests[rows], recipe.seed)
        roles[rows[deck.top(fraction, at_least_one=role is Role.HELD_OUT)]] = role

    if not len(data.validation):
        set_aside(Role.HELD_OUT, recipe.validation_fraction)
        if Role.HELD_OUT not in roles:
            raise _too_few(data)
    if recipe.choose_on == "tuning":
        set_aside(Role.TUNING, min(recipe.tuning_fraction, _MOST_TUNING_IMAGES / len(train)))
    return Split(train.digests, groups, roles, np.zeros(len(train), np.uint8))


def format_1_split(data: TrainingSet, recipe: Recipe) -> Split:
    """The split that a run of format 1 made, and did not store."""
    train, digests = data.train, [image.digest for image in data.train.images]
    roles = np.full(len(train), Role.TRAIN, np.uint8)
    if not len(data.validation):
        rule = format_1.plan(train.examples, digests, recipe.validation_fraction, recipe.seed)
        roles[format_1.held_out(train.examples, digests, rule)] = Role.HELD_OUT
    return Split(train.digests, np.arange(len(train)), roles, np.zeros(len(train), np.uint8))


def folded_split(data: TrainingSet, features: Standardized, seed: int) -> Split:
    """Folds for a solved head. The first two are what fine-tuning does not learn from."""
    train, (certain, likely) = data.train, data.links()
    likely = np.concatenate(
        [likely, _similar_embeddings(features, train.targets, len(data.classes))]
    )
    groups = join_groups(certain, likely, train.targets)
    folds = Deck.shuffled(train.targets, groups, train.digests, seed).folds(FOLDS).astype(np.uint8)
    if len(set(folds)) < 2:
        raise _too_few(data)
    roles = np.full(len(train), Role.TRAIN, np.uint8)
    thinned = groups % math.ceil(len(train) / FOLDS / _MOST_IMAGES_OF_A_FOLD) == 0
    roles[thinned & (folds == 0)] = Role.TUNING
    roles[thinned & (folds == 1)] = Role.TUNING if len(data.validation) else Role.HELD_OUT
    truth = indicators(train.targets, len(data.classes))
    unlearned = truth[:, ~truth[roles == Role.TRAIN].any(0)].any(1)
    roles[np.isin(groups, groups[unlearned])] = Role.TRAIN
    return Split(train.digests, groups, roles, folds)


def _similar_embeddings(features: Standardized, targets: Targets, classes: int) -> np.ndarray:
    """Pairs of shots of one object from another angle or in other light, which pixels miss."""
    width = len(features.mean) - features.first_mean
    projection = np.random.default_rng(0).standard_normal((width, _PROJECTED_FEATURES), np.float32)
    chunks = in_chunks(np.arange(len(targets)))
    vectors = np.concatenate(
        [features(0, rows, features.first_mean) @ projection for rows in chunks]
    )
    # What an image shares with its whole class is no sign of a duplicate.
    for number in range(classes) if targets.ndim == 1 else ():
        own = targets == number
        if own.sum() >= _LEAST_FOR_CLASS_MEAN:
            vectors[own] -= vectors[own].mean(0)
    return similar_pairs(vectors, _LEAST_EMBEDDING_SIMILARITY)
