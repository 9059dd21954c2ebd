"""Fitting a head on every stage by solving for it, and the start that fine-tuning takes from it."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from keras_convnets.core.architectures import OUTPUT_LAYER
from keras_convnets.core.outputs import NoveltyDetector, to_probabilities
from keras_convnets.data.classes import class_counts
from keras_convnets.data.split import Role, Split
from keras_convnets.features.embedding import Embeddings
from keras_convnets.heads import novelty as familiarity
from keras_convnets.heads.ridge_head import HeadSolver
from keras_convnets.heads.scaling import Standardized, in_chunks, standardize
from keras_convnets.models.stage_head import STANDARDIZED_LAYER
from keras_convnets.runs.provenance import RunScores, ScoredRows
from keras_convnets.training.job import Job, Outcome
from keras_convnets.training.sgd.fit import image_parts
from keras_convnets.training.sgd.samples import FeatureSamples, Parts
from keras_convnets.training.views import CHANGES

# The head fits its own training images so well that, at full scale, no gradient would be left.
_SOFTENING = 0.5


def embed(job: Job) -> Standardized:
    data = job.data
    embeddings = Embeddings(job.network, data.train, data.validation, job.recipe, job.replicas)
    return standardize(embeddings, len(data.train), job.network.architecture)


class SolvedHead:
    def __init__(self, job: Job, features: Standardized, split: Split) -> None:
        self._job, self._features, self._split = job, features, split
        self._targets, self._everything = job.data.train.targets, np.ones(len(split.roles), bool)
        self._solver = HeadSolver(
            features, self._targets, split.folds, job.network.outputs, job.recipe
        )
        self.testable = self._solver.testable
        self.settings = self._solver.choose(self._everything)
        self.out_of_fold_logits = self._solver.out_of_fold_logits(self.settings)

    @property
    def changes(self) -> list[str]:
        """The kinds of view that the data allows."""
        views = [self._features.embeddings.views[number] for number in self.settings.views]
        return [change for change in CHANGES if any(change in view for view in views)]

    def _install(self, weights: list[np.ndarray]) -> None:
        release = self._job.network.release
        release.get_layer(STANDARDIZED_LAYER).set_weights(
            [self._features.mean, self._features.factor]
        )
        release.get_layer(OUTPUT_LAYER).set_weights(weights)

    def start_fine_tuning(self) -> Parts:
        """Give the network the head that is solved without the images that will judge it."""
        job, split = self._job, self._split
        weights = self._solver.layer_weights(self.settings, split.roles == Role.TRAIN)
        self._install([_SOFTENING * values for values in weights])
        if not job.network.learner_inputs:
            tried = {change for view in self._features.embeddings.views for change in view}
            recipe = job.recipe.model_copy(update=dict.fromkeys(tried - set(self.changes), False))
            return Parts(*image_parts(replace(job, recipe=recipe), split))

        def samples(
            images: np.ndarray, targets: np.ndarray, views: tuple[int, ...]
        ) -> FeatureSamples:
            read = self._features.embeddings.learner_inputs
            classes = len(job.data.classes)
            return FeatureSamples(
                targets, classes, len(views), lambda i, v: read(int(images[i]), views[v])
            )

        train, tuning, held_out = (split.rows(role) for role in Role)
        validation = samples(held_out, self._targets[held_out], (0,))
        if len(job.data.validation):
            validation = samples(self._validation_images, job.data.validation.targets, (0,))
        return Parts(
            samples(train, self._targets[train], self.settings.views),
            samples(tuning, self._targets[tuning], (0,)),
            validation,
        )

    @property
    def _validation_images(self) -> np.ndarray:
        return len(self._targets) + np.arange(len(self._job.data.validation))

    @cached_property
    def _summary(self) -> tuple[NoveltyDetector | None, np.ndarray, np.ndarray]:
        """The summary, the rows that it was made from, and their out-of-fold distances."""
        rows, first = familiarity.sample_rows(self._targets), self._features.first_of_last_stage
        summary, distances = familiarity.summarise(
            self._features(0, rows, first),
            self._targets[rows],
            self._split.groups[rows],
            class_counts(self._targets, len(self._job.data.classes)),
            first,
            self._job.recipe.unsure,
        )
        return summary, rows, distances

    def novelty(self, images: np.ndarray, found: np.ndarray) -> np.ndarray:
        """(images, 1) for these ascending image numbers, by a summary made without each."""
        summary, rows, distances = self._summary
        first = self._features.first_of_last_stage
        novelty = np.concatenate(
            [
                familiarity.novelty_of(summary, self._features(0, images[part], first), found[part])
                for part in in_chunks(np.arange(len(images)))
            ]
        )
        if summary:
            _, here, there = np.intersect1d(images, rows, return_indices=True)
            novelty[here, 0] = distances[there] / summary.limits[found[here].argmax(1)]
        return novelty

    def outcome(self) -> Outcome:
        """Give the network the head that is solved on every training image."""
        settings, outputs = self.settings, self._job.network.outputs
        kernel, bias = self._solver.layer_weights(settings, self._everything)
        self._install([kernel, bias])
        rows, images = np.flatnonzero(self.testable), self._validation_images
        logits = np.concatenate(
            [self._features(0, part) @ kernel + bias for part in in_chunks(images)]
        )
        on_validation = np.asarray(
            to_probabilities(logits / np.float32(settings.temperature), outputs.kind)
        )
        on_folds = np.asarray(to_probabilities(self.out_of_fold_logits[rows], outputs.kind))
        novelty = self.novelty(rows, on_folds)
        scores = RunScores(
            tuning=ScoredRows(rows, on_folds, novelty),
            estimate=ScoredRows(rows, self._solver.estimate()[rows], novelty),
            validation=ScoredRows(
                np.arange(len(images)), on_validation, self.novelty(images, on_validation)
            ),
            out_of_fold=True,
        )
        outputs = replace(
            outputs, temperature=settings.temperature, novelty_detector=self._summary[0]
        )
        return Outcome("solved head", outputs, scores)
