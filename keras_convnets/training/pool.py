"""Unlabelled images for the head to learn from: embedded, sifted, and labelled by the teacher."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_convnets.core.console import note
from keras_convnets.data.images.survey import Checked
from keras_convnets.data.near_duplicates import unit_rows
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.features.embedding import Embedder, ImageView
from keras_convnets.features.scaled import ScaledFeatures
from keras_convnets.features.teacher import joint_vectors, teacher_embedder
from keras_convnets.heads.pseudo_labels import PseudoLabeller, find_foreign
from keras_convnets.heads.ridge import MAX_KERNEL_ROWS
from keras_convnets.heads.ridge_head import Pool
from keras_convnets.training.holdout import unlabelled_groups
from keras_convnets.training.network import Network


class LabelledPool(NamedTuple):
    images: Sequence[Checked]
    rows: Pool
    things: np.ndarray  # (training images,) their group numbers among the pool


def label_pool(data: TrainingSet, embedder: Embedder, network: Network) -> LabelledPool | None:
    """`embedder` has the training images already. None if there is nothing to learn from."""
    train, views = list(data.train.images), len(embedder.store.plan.views)
    # More would cost the solver its covariances, which are worth more than the further images.
    room = MAX_KERNEL_ROWS // views - len(train)
    if not (pool := data.pool[: room if room >= 0 else len(train)]):
        if data.dataset.pool:
            note("No unlabelled image is used: none is new, or the solver is full.")
        return None
    everything = [*train, *data.foreign, *pool]
    items = [ImageView(image, view) for image in pool for view in range(views)]
    embedder.add(items + [ImageView(x, 0) for x in data.foreign], "unlabelled views", maps=False)
    if teacher := teacher_embedder(network.recipe, data.spec.white_level, network.replicas):
        teacher.add([ImageView(image, 0) for image in everything], "images for the teacher")

    images = [*train, *pool]
    groups = unlabelled_groups(images, ScaledFeatures.fit(embedder.store, images))
    things, vectors = groups[: len(train)], joint_vectors(embedder, teacher, everything)
    labelled, rejected, others = np.split(vectors, [len(train), len(train) + len(data.foreign)])
    rows = np.flatnonzero(~find_foreign(labelled, things, rejected, others))
    note(
        f"Learning from {len(rows):,} of {len(data.pool):,} unlabelled images. "
        f"{len(pool) - len(rows):,} are unlike the labelled ones, and are left out."
    )
    kept = [pool[row] for row in rows]
    vectors = unit_rows(joint_vectors(embedder, teacher, [*train, *kept]))
    labeller = PseudoLabeller(vectors, data.train.targets, len(data.classes))
    mates = np.full(groups.max() + 1, -1)
    mates[things] = np.arange(len(train))
    return LabelledPool(
        kept, Pool(mates[groups[len(train) + rows]], labeller.targets_without), things
    )
