"""Solving for the head on every stage, and choosing its settings on out-of-fold scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from keras_convnets.core.outputs import OutputSpec, to_probabilities
from keras_convnets.data.classes import Targets, indicators
from keras_convnets.heads import ridge
from keras_convnets.heads.calibration import fit_logits, fit_temperature, image_weights
from keras_convnets.heads.scaling import Standardized
from keras_convnets.recipes.schema import Recipe
from keras_convnets.training.sgd.objective import Objective
from keras_convnets.training.views import CHANGES

_PENALTIES = (0.012, 0.08, 0.5)  # beside embeddings of length 1
_FOLDS_WHEN_STREAMING = 5  # there, each fold costs a factorisation
# A kind of view is dropped if it clearly raises the loss, as mirroring does for text.
_HARM = 0.05
_STANDARD_ERRORS = 2


@dataclass(frozen=True, eq=False)
class Settings:
    views: ridge.Views
    penalty: float
    scale: float  # from the regression's scores to logits, with the offsets
    offsets: np.ndarray
    temperature: float


class HeadSolver:
    def __init__(
        self,
        features: Standardized,
        targets: Targets,
        folds: np.ndarray,
        outputs: OutputSpec,
        recipe: Recipe,
    ) -> None:
        self._features, self._targets, self._kind, self._recipe = (
            features,
            targets,
            outputs.kind,
            recipe,
        )
        self._views = features.embeddings.views
        self._penalties = (recipe.penalty,) if recipe.penalty else _PENALTIES
        self._truth = indicators(targets, len(outputs.classes))
        self._weights = image_weights(targets, len(outputs.classes), recipe.rare_classes)
        centred = (self._truth - self._truth.mean(0)).astype(np.float32)
        self._ridge: ridge.KernelRidge | ridge.StreamingRidge
        if len(targets) * len(self._views) <= ridge.MOST_ROWS_FOR_KERNEL:
            self._folds, self._first = folds, 0
            self._ridge = ridge.KernelRidge(features, len(self._views), centred, folds)
        else:  # the covariances would take gigabytes, and are left for fine-tuning
            self._folds, self._first = folds % _FOLDS_WHEN_STREAMING, features.first_mean
            self._ridge = ridge.StreamingRidge(
                lambda view, rows: features(view, rows, self._first), centred, self._folds
            )
        self._trials: dict[tuple[ridge.Views, float], tuple[np.ndarray, np.ndarray]] = {}

    @cached_property
    def testable(self) -> np.ndarray:
        """A mask of the images whose class is still there when their fold is left out."""
        testable = np.empty(len(self._folds), bool)
        for held in (self._folds == fold for fold in np.unique(self._folds)):
            known = self._truth[~held].any(0)
            testable[held] = (
                known[self._targets[held]] if self._targets.ndim == 1 else (~held).any()
            )
        return testable

    def _tried(
        self, views: ridge.Views, penalties: Sequence[float]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each penalty, the out-of-fold scores and each image's weighted loss."""
        new = [penalty for penalty in penalties if (views, penalty) not in self._trials]
        for penalty, scores in zip(
            new, self._ridge.out_of_fold(views, new) if new else (), strict=True
        ):
            scale, offsets = self._fit_logits(scores, self.testable)
            losses = Objective(self._kind).losses(scale * scores + offsets, self._truth.astype("f"))
            self._trials[views, penalty] = scores, self._weights * losses.numpy()
        return [self._trials[views, penalty] for penalty in penalties]

    def _fit_logits(self, scores: np.ndarray, rows: np.ndarray) -> tuple[float, np.ndarray]:
        return fit_logits(scores[rows], self._targets[rows], self._kind, self._recipe.rare_classes)

    def _harmless_views(self, rows: np.ndarray) -> ridge.Views:
        """Try each kind of change on its own, beside the images as they are."""

        def losses(*views: int) -> np.ndarray:
            middle = self._penalties[len(self._penalties) // 2]
            return self._tried(views, [middle])[0][1][rows]

        def does_harm(change: str) -> bool:
            rises = losses(0, self._views.index(frozenset({change}))) - losses(0)
            chance = _STANDARD_ERRORS * rises.std() / np.sqrt(len(rises))
            return bool(rises.mean() > max(chance, _HARM * losses(0).mean()))

        harmful = {change for change in CHANGES if {change} in self._views and does_harm(change)}
        return tuple(number for number, view in enumerate(self._views) if not view & harmful)

    def choose(self, rows: np.ndarray) -> Settings:
        """The settings that the out-of-fold scores of the images in this mask favour."""
        rows = rows & self.testable
        views = self._harmless_views(rows)
        trials = self._tried(views, self._penalties)
        best = int(np.argmin([losses[rows].sum() for _, losses in trials]))
        scores = trials[best][0]
        scale, offsets = self._fit_logits(scores, rows)
        temperature = 1.0
        if self._recipe.calibrate:
            temperature = fit_temperature(
                scale * scores[rows] + offsets, self._targets[rows], self._kind
            )
        return Settings(views, self._penalties[best], scale, offsets, temperature)

    def out_of_fold_logits(self, settings: Settings) -> np.ndarray:
        """(images, classes), after the temperature."""
        ((scores, _),) = self._tried(settings.views, [settings.penalty])
        return (settings.scale * scores + settings.offsets) / np.float32(settings.temperature)

    def estimate(self) -> np.ndarray:
        """(images, classes) probabilities, each with weights and settings from the other folds."""
        logits = np.empty(self._truth.shape, np.float32)
        for held in (self._folds == fold for fold in np.unique(self._folds)):
            others = ~held if (self.testable & ~held).any() else held
            logits[held] = self.out_of_fold_logits(self.choose(others))[held]
        return np.asarray(to_probabilities(logits, self._kind))

    def layer_weights(self, settings: Settings, images: np.ndarray) -> list[np.ndarray]:
        """The output layer's kernel and bias, solved on the images in this mask."""
        kernel = np.zeros((len(self._features.mean), self._truth.shape[1]), np.float32)
        kernel[self._first :] = self._ridge.weights(settings.views, settings.penalty, images)
        return [settings.scale * kernel, settings.offsets]
