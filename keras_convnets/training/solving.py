"""Fitting a head on every stage by solving for it, and the start that fine-tuning takes from it."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from keras_convnets.core.architectures import OUTPUT_LAYER
from keras_convnets.core.outputs import NoveltyDetector, to_probabilities
from keras_convnets.data.classes import class_counts
from keras_convnets.data.splits import Role, Split
from keras_convnets.features.embedding import Embeddings
from keras_convnets.features.scaled import ScaledFeatures, scale
from keras_convnets.heads.novelty import fit_novelty_detector, sample_rows
from keras_convnets.heads.ridge import MAX_KERNEL_ROWS, in_chunks
from keras_convnets.heads.ridge_head import HeadOptions, RidgeHead, fit_ridge_head
from keras_convnets.models.stage_head import STANDARDIZED_LAYER
from keras_convnets.runs.scores import RunScores, ScoredRows
from keras_convnets.training.framing import CHANGES
from keras_convnets.training.job import Job, Outcome
from keras_convnets.training.sgd.fit import image_parts
from keras_convnets.training.sgd.samples import FeatureSamples, Parts

# The head fits its own training images so well that, at full scale, no gradient would be left.
_SOFTENING = 0.5


def embed(job: Job) -> ScaledFeatures:
    data = job.data
    embeddings = Embeddings(job.network, data.train, data.validation, job.recipe, job.replicas)
    return scale(embeddings, len(data.train), job.network.architecture)


class SolvedHead:
    def __init__(
        self, job: Job, features: ScaledFeatures, split: Split, nested: bool = True
    ) -> None:
        """`nested` is whether the score is to be reported, and not only chosen by."""
        self._job, self._split, self._targets = job, split, job.data.train.targets
        (views, images, _), recipe = features.shape, job.recipe
        # With the covariances, a matrix of features by features would not fit in memory.
        is_large = views * images > MAX_KERNEL_ROWS
        self._features = features.starting_at(features.first_mean if is_large else 0)
        options = HeadOptions(
            len(job.data.classes),
            job.network.outputs.kind,
            features.embeddings.views,
            recipe.penalty,
            recipe.rare_classes,
            recipe.calibrate,
        )
        set_aside = split.roles != Role.TRAIN if recipe.takes_steps else None
        self.fit = fit_ridge_head(
            self._features, self._targets, split.folds, options, split.memorised, set_aside, nested
        )

    def changes(self, head: RidgeHead) -> list[str]:
        """The kinds of view that the data allows."""
        views = [self._features.embeddings.views[number] for number in head.settings.views]
        return [change for change in CHANGES if any(change in view for view in views)]

    def _install(self, head: RidgeHead, factor: float = 1.0) -> None:
        inference_model, scaler = self._job.network.inference_model, self._features.scaler
        kernel = np.pad(head.kernel, [(self._features.first, 0), (0, 0)])
        inference_model.get_layer(STANDARDIZED_LAYER).set_weights([scaler.mean, scaler.factor])
        inference_model.get_layer(OUTPUT_LAYER).set_weights([factor * kernel, factor * head.bias])

    def logits(self, head: RidgeHead, images: np.ndarray) -> np.ndarray:
        return np.concatenate([head.logits(self._features[0, rows]) for rows in in_chunks(images)])

    def start_fine_tuning(self) -> Parts:
        """Give the network the head that is solved without the images that will judge it."""
        job, split, head = self._job, self._split, self.fit.without_holdout
        assert head is not None
        self._install(head, _SOFTENING)
        if not job.network.train_model_inputs:
            tried = {change for view in self._features.embeddings.views for change in view}
            harmful = tried - set(self.changes(head))
            recipe = job.recipe.model_copy(update=dict.fromkeys(harmful, False))
            return Parts(*image_parts(replace(job, recipe=recipe), split))

        def samples(
            images: np.ndarray, targets: np.ndarray, views: tuple[int, ...]
        ) -> FeatureSamples:
            read = self._features.embeddings.train_model_inputs
            classes = len(job.data.classes)
            return FeatureSamples(
                targets, classes, len(views), lambda i, v: read(int(images[i]), views[v])
            )

        train, tuning, held_out = (split.rows(role) for role in Role)
        validation = samples(held_out, self._targets[held_out], (0,))
        if len(job.data.validation):
            validation = samples(self._validation_images, job.data.validation.targets, (0,))
        return Parts(
            samples(train, self._targets[train], head.settings.views),
            samples(tuning, self._targets[tuning], (0,)),
            validation,
        )

    @property
    def _validation_images(self) -> np.ndarray:
        return len(self._targets) + np.arange(len(self._job.data.validation))

    @cached_property
    def _detector(self) -> tuple[NoveltyDetector | None, np.ndarray, np.ndarray]:
        """The detector, the rows that it was fitted on, and their out-of-fold distances."""
        rows, first = sample_rows(self._targets), self._features.first_of_last_stage
        detector, distances = fit_novelty_detector(
            self._features.embeddings.pooled(0, rows, first),
            self._targets[rows],
            self._split.groups[rows],
            class_counts(self._targets, len(self._job.data.classes)),
            self._job.recipe.unsure,
            scaling=self._features.scaling_from(first),
        )
        return detector, rows, distances

    def novelty(self, images: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """(images, 1) for these ascending image numbers, by a detector fitted without each."""
        detector, rows, out_of_fold = self._detector
        if not detector:
            return np.zeros((len(images), 1), np.float32)
        features = self._features.starting_at(self._features.first_of_last_stage)
        distances = np.vstack([detector.distances(features[0, part]) for part in in_chunks(images)])
        _, here, there = np.intersect1d(images, rows, return_indices=True)
        distances[here, 0] = out_of_fold[there]
        return distances / detector.limits[probabilities.argmax(1), None]

    def outcome(self) -> Outcome:
        """Give the network the head that is solved on every training image."""
        head, outputs = self.fit.head, self._job.network.outputs
        self._install(head)

        def scored(rows: np.ndarray, logits: np.ndarray, first_image: int = 0) -> ScoredRows:
            probabilities = to_probabilities(logits, outputs.kind)
            return ScoredRows(rows, probabilities, self.novelty(first_image + rows, probabilities))

        rows, images = np.flatnonzero(self.fit.scored), self._validation_images
        scores = RunScores(
            tuning=scored(rows, self.fit.out_of_fold[rows]),
            estimate=scored(rows, self.fit.estimate[rows]),
            validation=scored(
                np.arange(len(images)), self.logits(head, images), len(self._targets)
            ),
            out_of_fold=True,
            targets=self._targets,
        )
        detector, first = self._detector[0], self._features.first_of_last_stage
        outputs = replace(
            outputs,
            temperature=head.settings.temperature,
            novelty_detector=detector and replace(detector, first_feature=first),
        )
        return Outcome("solved head", outputs, scores)
