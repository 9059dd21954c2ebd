"""A ridge classifier whose settings are chosen, and whose score is estimated, on folds.

The estimate is nested: a fold is scored by a head whose weights, views, penalty, offsets and
temperature all come from the other folds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_convnets.core.outputs import Kind
from keras_convnets.data.classes import Targets, indicators
from keras_convnets.heads import calibration, ridge

_PENALTIES = (0.08, 0.003, 0.5)  # beside rows of length 1; the first wins a tie
# A kind of view is dropped if it clearly raises the loss, as mirroring does for text.
_HARM = 0.05
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class HeadOptions:
    classes: int
    kind: Kind = Kind.ONE_CLASS
    views: Sequence[frozenset[str]] = (frozenset(),)  # the changes that made each view
    penalty: float | None = None  # None lets the folds choose
    rare_classes: float = 0.0
    calibrate: bool = True


class Settings(NamedTuple):
    """What the folds chose."""

    views: ridge.Views
    penalty: float
    scale: float  # from the regression's scores to logits, with the offsets
    offsets: np.ndarray  # (classes,)
    temperature: float


class RidgeHead(NamedTuple):
    """Its logits are (features @ kernel + bias) / settings.temperature."""

    kernel: np.ndarray  # (features, classes)
    bias: np.ndarray  # (classes,)
    settings: Settings

    def logits(self, features: np.ndarray) -> np.ndarray:
        return (features @ self.kernel + self.bias) / np.float32(self.settings.temperature)


class Pool(NamedTuple):
    """Unlabelled images, whose rows follow the labelled ones' in the features."""

    mates: np.ndarray  # (unlabelled,) a labelled image that shows the same thing, or -1
    # From a mask of labelled images to the (unlabelled, classes) targets without their labels.
    targets_without: Callable[[np.ndarray], np.ndarray]

    def extended(self, values: np.ndarray, otherwise: int) -> np.ndarray:
        """From the labelled images' values to all: an unlabelled image goes with its mate."""
        return np.concatenate([values, np.append(values, otherwise)[self.mates]])


class HeadFit(NamedTuple):
    head: RidgeHead  # from every image
    without_holdout: RidgeHead
    scored: np.ndarray  # (images,) a mask of those whose logits below mean something
    out_of_fold: np.ndarray  # (images, classes) logits under `head`'s settings, to choose by
    estimate: np.ndarray  # (images, classes) logits from nested folds, to report
    gain: float  # the top-1 that `head` is expected to have above the estimate's


def fold_limit(features: ridge.Features, wanted: int = 10) -> int:
    """The most folds that are worth their time. When streaming, each costs a factorisation."""
    return wanted if ridge.fits_kernel(features) else 5


def fit_ridge_head(
    features: ridge.Features,
    targets: Targets,
    folds: np.ndarray,
    options: HeadOptions,
    memorised: np.ndarray | None = None,
    holdout: np.ndarray | None = None,
    nested: bool = True,
    pool: Pool | None = None,
) -> HeadFit:
    """Choose a head's settings on the folds, and solve it on all the images.

    Args:
        features: (views, images, features), scaled.
        targets: (images,) class numbers, or (images, classes) booleans.
        folds: (images,) fold numbers.
        memorised: A mask of images that the features' network was trained on. They are learned
            from, but neither scored nor chosen on.
        holdout: A mask of images to fit a second head without, for fine-tuning to start from.
        nested: Whether the estimate is needed. If not, it is the out-of-fold logits.
        pool: Further images to learn from. They are never scored, and the result has no rows
            for them.
    """
    nothing = np.zeros(len(folds), bool)
    outer = ridge.fold_masks(folds) if nested else []
    holdouts = [nothing, *outer, *([] if holdout is None else [holdout])]
    memorised = nothing if memorised is None else memorised
    pool = pool or Pool(np.empty(0, int), lambda _: np.empty((0, options.classes), bool))
    search = _Search(features, targets, folds, options, memorised, holdouts, pool)
    settings = search.choose(0)
    out_of_fold = search.logits(settings)
    estimate = out_of_fold.copy()
    for number, held in enumerate(outer, 1):
        estimate[held] = search.logits(search.choose(number))[held]
    head = search.head(settings, ~nothing)
    second = head if holdout is None else search.head(search.choose(-1), ~holdout)
    gain = search.gain_from_last_fold(settings.views, len(outer))
    return HeadFit(head, second, search.scored(0), out_of_fold, estimate, gain)


class _Search:
    """Chooses settings as if one of the `holdouts`, given by its number, were not there."""

    def __init__(
        self,
        features: ridge.Features,
        targets: Targets,
        folds: np.ndarray,
        options: HeadOptions,
        memorised: np.ndarray,
        holdouts: list[np.ndarray],
        pool: Pool,
    ) -> None:
        self._targets, self._folds, self._options = targets, folds, options
        self._memorised, self._holdouts, self._pool = memorised, holdouts, pool
        self._truth = indicators(targets, options.classes)
        self._penalties = (options.penalty,) if options.penalty else _PENALTIES
        self._ridge = ridge.solver_for(features, self._targets_without, pool.extended(folds, -1))
        self._scores: dict[tuple[ridge.Views, float], list[np.ndarray]] = {}

    def _targets_without(self, left_out: np.ndarray) -> np.ndarray:
        guessed = self._pool.targets_without(left_out[: len(self._truth)])
        return np.vstack([self._truth, guessed], dtype=np.float32)

    def scored(self, holdout: int) -> np.ndarray:
        """A mask of the new images whose class is still there when their fold is left out."""
        kept, scored = ~self._holdouts[holdout], np.zeros(len(self._folds), bool)
        for held in ridge.fold_masks(self._folds):
            known = self._truth[kept & ~held].any(0)
            scored[held] = known[self._targets[held]] if self._targets.ndim == 1 else known.any()
        return scored & kept & ~self._memorised

    def _out_of_fold(
        self, views: ridge.Views, penalties: Sequence[float]
    ) -> list[list[np.ndarray]]:
        if new := [penalty for penalty in penalties if (views, penalty) not in self._scores]:
            holdouts = [self._pool.extended(holdout, False) for holdout in self._holdouts]
            solved = self._ridge.out_of_fold(views, new, holdouts)
            for penalty, scores in zip(new, solved, strict=True):
                self._scores[views, penalty] = [own[: len(self._truth)] for own in scores]
        return [self._scores[views, penalty] for penalty in penalties]

    def choose(self, holdout: int) -> Settings:
        options, rows = self._options, self.scored(holdout)
        targets, truth = self._targets[rows], self._truth[rows]
        weights = calibration.image_weights(targets, options.rare_classes)

        def trial(scores: list[np.ndarray]) -> tuple[np.ndarray, float, np.ndarray]:
            """Each image's weighted loss, and the scale and offsets that give it."""
            own = scores[holdout][rows]
            scale, offsets = calibration.fit_scale_and_offsets(
                own, targets, options.kind, options.rare_classes
            )
            losses = calibration.cross_entropy(scale * own + offsets, truth, options.kind)
            return weights * losses, scale, offsets

        def losses(*views: int) -> np.ndarray:
            return trial(self._out_of_fold(views, self._penalties[:1])[0])[0]

        # Each kind of change is tried on its own, beside the images as they are.
        single = {view: options.views.index(view) for view in options.views if len(view) == 1}
        plain = losses(0) if single and rows.any() else None
        harmful = [
            v for v, n in single.items() if plain is not None and _harms(plain, losses(0, n))
        ]
        views = tuple(
            n for n, view in enumerate(options.views) if not any(h <= view for h in harmful)
        )

        scores = self._out_of_fold(views, self._penalties)
        trials = list(map(trial, scores))
        best = int(np.argmin([losses.sum() for losses, _, _ in trials]))
        _, scale, offsets = trials[best]
        logits = scale * scores[best][holdout][rows] + offsets
        temperature = 1.0
        if options.calibrate:
            temperature = calibration.fit_temperature(logits, targets, options.kind)
        return Settings(views, self._penalties[best], scale, offsets, temperature)

    def gain_from_last_fold(self, views: ridge.Views, folds: int) -> float:
        """How much top-1 a fold's head loses for lack of its fold.

        Holdouts 1 to `folds` are the folds, so they show what the lack of a second one costs. With
        random labels that is nothing. Accuracy is taken to rise with the logarithm of the images.
        """
        if folds < 3:
            return 0.0
        scores, rows = self._scores[views, self._penalties[0]], np.arange(len(self._truth))
        hits = [self._truth[rows, own.argmax(1)].astype(int) for own in scores[: 1 + folds]]
        losses = np.concatenate([(hits[0] - hits[n])[self.scored(n)] for n in range(1, 1 + folds)])
        last, second_last = np.diff(np.log(folds - np.arange(3)))
        return float(losses.sum() / max(1, len(losses)) * last / second_last)

    def logits(self, settings: Settings) -> np.ndarray:
        """(images, classes), each by weights that were solved without its fold."""
        scores = self._scores[settings.views, settings.penalty][0]
        return (settings.scale * scores + settings.offsets) / np.float32(settings.temperature)

    def head(self, settings: Settings, images: np.ndarray) -> RidgeHead:
        images = self._pool.extended(images, True)
        weights, intercept = self._ridge.fit(settings.views, settings.penalty, images)
        bias = settings.scale * intercept + settings.offsets
        return RidgeHead(settings.scale * weights, bias, settings)


def _harms(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether the images' losses rose by more than chance, and by enough to matter."""
    rises = after - before
    chance = _STANDARD_ERRORS * rises.std() / np.sqrt(len(rises))
    return bool(rises.mean() > max(chance, _HARM * before.mean()))
