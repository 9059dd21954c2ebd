"""Dividing the training split among its roles, for each way of fitting."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from keras_convnets.core.console import note
from keras_convnets.core.errors import UserError
from keras_convnets.data.bursts import find_shots, sketch
from keras_convnets.data.classes import Targets
from keras_convnets.data.groups import find_links, join_groups
from keras_convnets.data.images.survey import Checked
from keras_convnets.data.near_duplicates import pairs_sharing
from keras_convnets.data.splits import Role, Split, group_holdout, stratified_group_folds
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.heads.ridge import Features, in_chunks
from keras_convnets.heads.ridge_head import fold_limit
from keras_convnets.recipes.schema import Recipe, weights_path
from keras_convnets.runs.provenance import inherited_digests

_MAX_TUNING_IMAGES = 5000
# What fine-tuning is judged on, and as much again for its score or, with a validation split, to
# judge it better.
_FINE_TUNING_SHARE, _MAX_FINE_TUNING_IMAGES = 0.1, 1000


def _with_roles(
    split: Split, targets: Targets, seed: int, fractions: dict[Role, float], at_least_one: bool
) -> Split:
    """Set aside each role's share in turn, from images that the starting weights do not know."""
    roles, barred = np.full(len(targets), Role.TRAIN, np.uint8), split.memorised
    for role, fraction in fractions.items():
        rows = np.flatnonzero(roles == Role.TRAIN)
        images = targets[rows], split.groups[rows], split.digests[rows]
        needed = at_least_one and role is Role.HELD_OUT
        roles[rows[group_holdout(*images, seed, fraction, needed, barred[rows])]] = role
    return replace(split, roles=roles)


def held_out_split(data: TrainingSet, recipe: Recipe) -> Split:
    """Hold out a part for the score, unless the user has, and then another part for choices."""
    train, zeros = data.train, np.zeros(len(data.train), np.uint8)
    groups = join_groups(data.links(), train.targets)
    _announce_groups(groups, in_bursts=False)
    fractions = {} if len(data.validation) else {Role.HELD_OUT: recipe.validation_fraction}
    if recipe.choose_on == "tuning":
        fractions[Role.TUNING] = min(recipe.tuning_fraction, _MAX_TUNING_IMAGES / len(train))
    split = Split(train.digests, groups, zeros, zeros, _inherited(data, recipe))
    split = _with_roles(split, train.targets, recipe.seed, fractions, at_least_one=True)
    if Role.HELD_OUT in fractions and Role.HELD_OUT not in split.roles and not len(split.inherited):
        raise UserError(
            f"{data.dataset.title} has too few different images, or groups of them, to hold "
            "some out."
        )
    return split


def _inherited(data: TrainingSet, recipe: Recipe) -> np.ndarray:
    images = [*data.train.images, *data.validation.images]
    return inherited_digests(weights_path(recipe.init_from or recipe.weights), images)


def folded_split(
    data: TrainingSet, features: Features, recipe: Recipe, things: np.ndarray | None = None
) -> Split:
    """Folds for a solved head, and the images that fine-tuning does not learn from.

    `things` are the images' group numbers among a pool, which shows bursts that a few do not.
    """
    train, images, seed = data.train, len(data.train), recipe.seed
    links = data.links() + ([] if things is None else [pairs_sharing(things)])
    groups, in_bursts = groups_of_shots(links, features, train.targets)
    _announce_groups(groups, in_bursts)
    folds = stratified_group_folds(train.targets, groups, train.digests, seed, fold_limit(features))
    share = min(_FINE_TUNING_SHARE, _MAX_FINE_TUNING_IMAGES / images)
    fractions = {Role.HELD_OUT: share, Role.TUNING: share / (1 - share)}
    if len(data.validation):
        fractions = {Role.TUNING: 2 * share}
    split = Split(
        train.digests, groups, np.zeros(images, np.uint8), folds, _inherited(data, recipe)
    )
    return _with_roles(split, train.targets, seed, fractions, at_least_one=False)


def groups_of_shots(
    links: list[np.ndarray], features: Features, targets: Targets
) -> tuple[np.ndarray, bool]:
    """A group number for each image, by `links` and embeddings; and whether they come in bursts."""
    views, images, _ = features.shape
    embeddings = [
        sum(sketch(features[view, rows]) for view in range(views))
        for rows in in_chunks(np.arange(images))
    ]
    known = pairs_sharing(join_groups(links, targets))
    shots = find_shots(np.concatenate(embeddings), targets, known)
    return join_groups([*links, *shots], targets), bool(len(shots.bursts))


def unlabelled_groups(
    images: Sequence[Checked], features: Features, pattern: str | None = None
) -> np.ndarray:
    """As `groups_of_shots`, without labels. `pattern` is the recipe's `group`."""
    return groups_of_shots(find_links(images, pattern), features, np.zeros(len(images), int))[0]


def _announce_groups(groups: np.ndarray, in_bursts: bool) -> None:
    sizes = np.bincount(groups)
    if in_bursts:
        note(
            f"The data comes in bursts: its {len(groups):,} images seem to show {len(sizes):,} "
            "different things. Shots of one thing are held out together. If the file names tell "
            "which belong together, say so with the recipe key `group`."
        )
    elif sizes.max() > 1:
        note(
            f"{sizes[sizes > 1].sum():,} images are copies or shots of {(sizes > 1).sum():,} "
            "things. Each such group is held out as one."
        )
