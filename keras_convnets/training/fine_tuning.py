"""Step 4 of the default recipe: train on from a solved head, and keep that only if it pays."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_convnets.core.console import note
from keras_convnets.core.outputs import Kind, to_probabilities
from keras_convnets.data.classes import Targets, indicators
from keras_convnets.data.images.image_set import ImageSet
from keras_convnets.data.splits import Role
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.features.embedding import ImageView
from keras_convnets.heads.calibration import cross_entropy, fit_temperature, image_weights
from keras_convnets.runs.record import FINE_TUNED_FILE
from keras_convnets.runs.scores import TrainingResult
from keras_convnets.runtime.batching import Inputs
from keras_convnets.training import solving
from keras_convnets.training.network import Network
from keras_convnets.training.sgd.callbacks import KerasCallbacks
from keras_convnets.training.sgd.fit import run_steps, stepped_outcome
from keras_convnets.training.sgd.loop import Diverged
from keras_convnets.training.sgd.samples import FeatureSamples, Parts, image_parts, images_by_role
from keras_convnets.training.sgd.validation import measure
from keras_convnets.training.solving import Solution

# Fine-tuning mends some mistakes and makes others. With fewer to mend, luck would decide.
_MIN_MISTAKES = 15
# The head fits its own training images so well that, at full scale, no gradient would be left.
_SOFTENING = 0.5


def fine_tune(
    solution: Solution, data: TrainingSet, network: Network, folder: Path, callbacks: KerasCallbacks
) -> TrainingResult | None:
    """The fine-tuned network's outcome if it beats the solved head; else it is left as it was."""
    recipe, replicas = network.recipe, network.replicas
    split, rows = solution.split, solution.split.rows(Role.TUNING)
    solved, targets = solution.fit.out_of_fold[rows], data.train.targets[rows]
    if not recipe.takes_steps:
        return None
    if not len(rows) or not (len(data.validation) or Role.HELD_OUT in split.roles):
        note("There are too few images to judge fine-tuning on, so it is skipped.")
        return None
    answers = network.outputs.decisions(to_probabilities(solved, data.kind), None)
    mistakes = (answers != indicators(targets, len(data.classes))).any(1).sum()
    if recipe.steps and not callbacks and replicas.chiefs_choice(mistakes < _MIN_MISTAKES):
        note(
            "Fine-tuning is skipped: the head makes too few mistakes on the tuning images for "
            "a gain to show. Set epochs to try it all the same."
        )
        return None

    pretrained = [(layer, layer.get_weights()) for layer in network.pretrained_layers()]
    parts = start_fine_tuning(solution, data, network)
    try:
        loop = run_steps(parts, split, network, folder / FINE_TUNED_FILE, callbacks)
    except Diverged:
        note("Fine-tuning diverged.")
    else:
        tuned = loop.validator.logits(parts.tuning)
        wins = _is_better(tuned, solved, targets, data.kind, recipe.rare_classes)
        if replicas.chiefs_choice(wins or loop.callback_chose_weights):
            note("Keeping the fine-tuned network.")
            first = solving.first_novelty_feature(solution.features)
            outcome = stepped_outcome(loop, split, data, first)
            return outcome._replace(title=f"fine-tuned, {outcome.title}")
    note("Keeping the solved head, which also learns from the images that were set aside.")
    for layer, weights in pretrained:
        layer.set_weights(weights)
    return None


def start_fine_tuning(solution: Solution, data: TrainingSet, network: Network) -> Parts:
    """Give the network the head that was solved without the images that will judge it."""
    features, split, fit = solution
    store, head = features.store, fit.without_holdout
    solving.install_head(network.inference_model, features, head, _SOFTENING)
    if not network.train_model_inputs:
        harmful = set().union(*store.plan.views).difference(solving.changes_kept(features, head))
        recipe = network.recipe.model_copy(update=dict.fromkeys(harmful, False))
        return image_parts(data, split, recipe)

    def samples(images: ImageSet, views: Sequence[int]) -> FeatureSamples:
        def read(index: int, view: int) -> Inputs:
            by_layer = store.layers(ImageView(images.images[index], views[view]))
            maps, *pools = (by_layer[name] for name in network.train_model_inputs)
            return [maps, *(pool.astype(np.float32) for pool in pools)]

        return FeatureSamples(images.targets, len(data.classes), len(views), read)

    views = head.settings.views, [0], [0]
    return Parts(*map(samples, images_by_role(data, split), views, strict=True))


def _is_better(
    tuned: np.ndarray, solved: np.ndarray, targets: Targets, kind: Kind, rare_classes: float
) -> bool:
    """By a higher mean recall, and a loss that is lower by more than its standard error."""
    truth = indicators(targets, tuned.shape[1]).astype(np.float32)
    new, old = (
        cross_entropy(logits / np.float32(fit_temperature(logits, targets, kind)), truth, kind)
        for logits in (tuned, solved)
    )
    gains = (old - new) * image_weights(targets, rare_classes)
    after, before = (measure(logits, targets, kind).balanced for logits in (tuned, solved))
    note(
        f"On {len(targets):,} tuning images, fine-tuning scores {after:.1%} with a loss of "
        f"{new.mean():.3f}; the solved head {before:.1%} with {old.mean():.3f}."
    )
    return after > before and gains.mean() > gains.std() / np.sqrt(len(gains))
