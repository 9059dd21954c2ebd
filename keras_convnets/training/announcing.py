"""What a run says of itself: how it understood the data, where it runs, and what it solved."""

import numpy as np

from keras_convnets.core.console import note
from keras_convnets.core.errors import install_advice
from keras_convnets.core.specs import ImageSpec
from keras_convnets.data.classes import class_counts
from keras_convnets.data.examples import TEST
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runtime.hardware import has_unusable_gpu
from keras_convnets.runtime.replicas import Replicas
from keras_convnets.training.solving import Solution, changes_kept

_SHOWN_CLASSES = 30


def announce_data(data: TrainingSet) -> None:
    names, counts = data.classes.names, class_counts(data.train.targets, len(data.classes)).tolist()
    listed = ", ".join(
        f"{name} ({count:,})" for name, count in zip(names[:_SHOWN_CLASSES], counts, strict=False)
    )
    if len(names) > _SHOWN_CLASSES:
        listed += f" and {len(names) - _SHOWN_CLASSES:,} more"
    kind = "labels, several for an image" if data.dataset.several_labels else "classes"
    note(f"{len(names):,} {kind}: {listed}.")

    splits, validation = [f"train {len(data.train):,}"], data.dataset.validation_split
    if validation:
        splits.append(f"{validation} {len(data.validation):,} (only scored)")
    else:
        splits.append("no validation split, so the score is estimated from training images")
    if validation != TEST and TEST in data.dataset.splits:
        splits.append(
            f"test {len(data.dataset.splits[TEST]):,} (not used; see evaluate --split test)"
        )
    note(f"Images: {'; '.join(splits)}.")
    if leaks := int(np.isin(data.validation.digests, data.train.digests).sum()):
        note(f"{leaks} validation images are also in training. See `keras-convnets check`.")


def announce_network(recipe: Recipe, spec: ImageSpec, replicas: Replicas) -> None:
    view = "whole images" if spec.protocol == "whole" else "crops"
    note(
        f"Training {recipe.model} on {view} of {spec.crop[0]}x{spec.crop[1]}, in "
        f"{recipe.precision} on {replicas.describe()}."
    )
    if has_unusable_gpu():
        note(
            "This machine has an NVIDIA GPU that TensorFlow cannot use; TF_CPP_MIN_LOG_LEVEL=0 "
            f"shows why. {install_advice('cuda')}"
        )


def announce_solution(solution: Solution) -> None:
    changes = ", ".join(changes_kept(solution.features, solution.fit.head))
    views = f", with views that {changes}" if changes else ""
    note(f"Solved the head on {len(set(solution.split.groups)):,} groups of images{views}.")
