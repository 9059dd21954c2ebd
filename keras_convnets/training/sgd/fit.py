"""Fitting by gradient steps: what the loop is fed, and what is measured when it ends."""

import math
from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_convnets.core.array_store import ArrayStore
from keras_convnets.core.outputs import to_probabilities
from keras_convnets.data.classes import class_counts
from keras_convnets.data.splits import Role, Split
from keras_convnets.heads import novelty
from keras_convnets.heads.calibration import fit_temperature
from keras_convnets.runs.scores import RunScores, ScoredRows
from keras_convnets.training.job import Job, Outcome
from keras_convnets.training.sgd.samples import (
    FeatureSamples,
    ImageSamples,
    Parts,
    outputs_in_order,
    sample_rng,
)
from keras_convnets.training.sgd.validation import Validator


def image_parts(job: Job, split: Split) -> list[ImageSamples]:
    data = job.data
    train, tuning, held_out = (data.train.subset(split.rows(role)) for role in Role)
    validation = data.validation if len(data.validation) else held_out
    return [
        ImageSamples(images, len(data.classes), job.recipe)
        for images in (train, tuning, validation)
    ]


def stepped_parts(job: Job, split: Split) -> Parts:
    """The samples that the learning layers take. Frozen layers are run here, once."""
    train, tuning, validation = image_parts(job, split)
    if not job.network.train_model_inputs:
        return Parts(train, tuning, validation)
    recipe, (cut,) = job.recipe, job.network.train_model_inputs
    store, forward = ArrayStore(recipe.feature_memory_gb, math.inf), job.network.frozen_part([cut])
    dtype, stored = tf.as_dtype(recipe.precision).as_numpy_dtype, 0

    def frozen(samples: ImageSamples, views: int, augment: bool) -> FeatureSamples:
        def view(number: int) -> np.ndarray:
            index, turn = divmod(number, views)
            rng = sample_rng(recipe.seed, turn, index) if augment else None
            # An image's views are mirrored in turn, so two of them cover both sides.
            return samples.get(index, rng, mirror=turn % 2 == 1)

        nonlocal stored
        first, count = stored, len(samples.targets) * views
        size = min(recipe.pass_size, job.network.frozen_batch_size)
        for batch in outputs_in_order(forward, view, count, size, job.replicas, "Frozen layers"):
            for features in batch[cut].astype(dtype):
                store.add(stored, features, "The frozen layers' output")
                stored += 1
        return FeatureSamples(
            samples.targets,
            samples.classes,
            views,
            lambda index, turn: store[first + index * views + turn],
        )

    return Parts(
        frozen(train, int(recipe.views), True),
        frozen(tuning, 1, False),
        frozen(validation, 1, False),
    )


def stepped_outcome(
    job: Job,
    split: Split,
    parts: Parts,
    validator: Validator,
    title: str,
    first_feature: int | None = None,
) -> Outcome:
    """Calibrate the train model, summarise what it learned from, and score what it did not.

    `first_feature` is where a head on every stage has its last stage.
    """
    recipe, outputs = job.recipe, job.network.outputs
    start = (first_feature or 0) if recipe.unsure else None
    tuning, validation = (
        validator.run(samples, range(len(samples.targets)), start) for samples in parts[1:]
    )
    chooses_on_validation = recipe.choose_on == "validation"
    logits, embeddings = validation if chooses_on_validation else tuning
    if recipe.calibrate and len(logits):
        targets = (parts.validation if chooses_on_validation else parts.tuning).targets
        outputs = replace(outputs, temperature=fit_temperature(logits, targets, outputs.kind))
    detector = None
    if recipe.unsure:
        rows, targets = novelty.sample_rows(parts.train.targets), parts.train.targets
        detector, _ = novelty.fit_novelty_detector(
            validator.run(parts.train, rows.tolist(), start)[1],
            targets[rows],
            split.groups[split.rows(Role.TRAIN)][rows],
            class_counts(targets, parts.train.classes),
            recipe.unsure,
            normalize=first_feature is None,
        )
        if detector:
            groups = split.groups[split.rows(Role.TUNING)]
            groups = np.arange(len(embeddings)) if chooses_on_validation else groups
            detector = novelty.widen_limits(detector, embeddings, groups, recipe.unsure)

    def scored(rows: np.ndarray, logits: np.ndarray, embeddings: np.ndarray) -> ScoredRows:
        probabilities = to_probabilities(logits / np.float32(outputs.temperature), outputs.kind)
        if detector and len(rows):
            return ScoredRows(rows, probabilities, detector.novelty(embeddings, probabilities))
        return ScoredRows(rows, probabilities, np.zeros((len(rows), 1), np.float32))

    on_tuning = scored(split.rows(Role.TUNING), *tuning)
    nothing = on_tuning.where(np.empty(0, int))
    if len(job.data.validation):
        others = nothing, scored(np.arange(len(validation[0])), *validation)
    else:
        others = scored(split.rows(Role.HELD_OUT), *validation), nothing
    scores = RunScores(on_tuning, *others, out_of_fold=False, targets=job.data.train.targets)
    outputs = replace(
        outputs, novelty_detector=detector and replace(detector, first_feature=start or 0)
    )
    notes = ["The epoch was chosen on these same images, so the score is a little optimistic."]
    return Outcome(title, outputs, scores, notes if chooses_on_validation else ())
