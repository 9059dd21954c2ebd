"""The course of a run: solving, stepping, or the one and then the other."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from keras_convnets.core.console import note
from keras_convnets.core.errors import UserError
from keras_convnets.core.outputs import to_probabilities
from keras_convnets.data.classes import indicators
from keras_convnets.data.splits import Role, Split
from keras_convnets.heads.calibration import cross_entropy, fit_temperature, image_weights
from keras_convnets.models.model_files import RUN_MODEL_FILE, read_keras_model
from keras_convnets.runs.folder import RunFolder
from keras_convnets.runs.record import CHECKPOINT_FILE, FINE_TUNED_FILE
from keras_convnets.training.holdout import folded_split, held_out_split
from keras_convnets.training.job import Job, Outcome
from keras_convnets.training.sgd import schedule
from keras_convnets.training.sgd.fit import stepped_outcome, stepped_parts
from keras_convnets.training.sgd.loop import Diverged, Loop
from keras_convnets.training.sgd.samples import Parts
from keras_convnets.training.sgd.saver import LoopFiles
from keras_convnets.training.sgd.validation import measure
from keras_convnets.training.solving import SolvedHead, embed

Callbacks = Sequence[keras.callbacks.Callback]

# Fine-tuning mends some mistakes and makes others. With fewer to mend, luck would decide.
_LEAST_MISTAKES = 15


class Fitting:
    """After `run`, `job.network.inference_model` has the weights that the outcome describes."""

    def __init__(self, job: Job, folder: RunFolder, callbacks: Callbacks) -> None:
        self._job, self._folder, self._callbacks = job, folder, callbacks
        self.is_complete = True  # false if a callback stopped the schedule short

    def run(self, split: Split | None) -> tuple[Split, Outcome]:
        """`split` is that of the run being resumed."""
        job = self._job
        if not job.recipe.solves_head:
            split = self._keep(split or held_out_split(job.data, job.recipe, job.inherited))
            _ = job.network.train_model  # first, so that dropout's seeds are those of format 1
            parts = stepped_parts(job, split)
            loop, title = self._step(parts, self._folder.path / RUN_MODEL_FILE)
            return split, stepped_outcome(job, split, parts, loop.validator, title)
        features = embed(job)
        split = self._keep(
            split or folded_split(job.data, features, job.recipe.seed, job.inherited)
        )
        head = SolvedHead(job, features, split)
        changes = ", ".join(head.changes(head.fit.head))
        views = f", with views that {changes}" if changes else ""
        note(f"Solved the head on {len(set(split.groups)):,} groups of images{views}.")
        if job.recipe.takes_steps and self._is_worth_fine_tuning(head, split):
            layers = job.network.pretrained_layers()
            pretrained = [layer.get_weights() for layer in layers]
            if outcome := self._fine_tune(head, split, features.first_of_last_stage):
                return split, outcome
            for layer, weights in zip(layers, pretrained, strict=True):
                layer.set_weights(weights)
        return split, head.outcome()

    def _keep(self, split: Split) -> Split:
        self._job.replicas.require_agreement(split.roles.tobytes().hex(), "splits of the data")
        if self._job.replicas.is_chief:
            self._folder.keep_split(split)
        if not self._job.recipe.solves_head:
            _announce_roles(split)
        return split

    def _step(self, parts: Parts, model_file: Path) -> tuple[Loop, str]:
        """Run the loop, and put its kept weights in place. Return it, and their name."""
        job = self._job
        files = LoopFiles(self._folder.path / CHECKPOINT_FILE, model_file)
        loop = Loop(job.network, parts, job.recipe, job.replicas, files)
        if files.checkpoint.exists() and not loop.is_finished():
            note(f"Resuming in epoch {loop.state.epoch + 1}.")
        loop.run(self._callbacks)
        if not loop.state.history:
            raise UserError("A callback stopped the run before its first epoch.")
        self.is_complete = loop.is_finished()
        job.replicas.all_values(0)  # the other workers must not read before the chief has written
        job.network.adopt(read_keras_model(model_file))
        if loop.callback_chose_weights:
            return loop, "the weights that a callback chose"
        return loop, f"epoch {schedule.kept_epoch(job.recipe, loop.state.history) + 1}"

    def _is_worth_fine_tuning(self, head: SolvedHead, split: Split) -> bool:
        rows, job = split.rows(Role.TUNING), self._job
        if not len(rows) or not (len(job.data.validation) or len(split.rows(Role.HELD_OUT))):
            note("There are too few images to judge fine-tuning on, so it is skipped.")
            return False
        was_asked_for = bool(self._callbacks) or job.recipe.steps is None
        outputs, logits = job.network.outputs, head.fit.out_of_fold[rows]
        answers = np.asarray(outputs.decisions(to_probabilities(logits, outputs.kind), None))
        truth = indicators(job.data.train.targets[rows], len(outputs.classes))
        mistakes = job.replicas.all_values(int((answers != truth).any(1).sum()))[0]
        if mistakes < _LEAST_MISTAKES and not was_asked_for:
            note(
                "Fine-tuning is skipped: the head makes too few mistakes on the tuning images for "
                "a gain to show. Set epochs to try it all the same."
            )
            return False
        return True

    def _fine_tune(self, head: SolvedHead, split: Split, first_feature: int) -> Outcome | None:
        """The fine-tuned network's outcome, if it beats the solved head."""
        _announce_roles(split)
        parts = head.start_fine_tuning()
        try:
            loop, title = self._step(parts, self._folder.path / FINE_TUNED_FILE)
        except Diverged:
            note("Fine-tuning diverged. Keeping the solved head.")
            return None
        solved = head.fit.out_of_fold[split.rows(Role.TUNING)]
        wins = self._is_better(loop.validator.logits(parts.tuning), solved, parts.tuning.targets)
        if not self._job.replicas.all_values(int(wins or loop.callback_chose_weights))[0]:
            note("Keeping the solved head, which also learns from the images that were set aside.")
            return None
        note("Keeping the fine-tuned network.")
        title = f"fine-tuned, {title}"
        return stepped_outcome(self._job, split, parts, loop.validator, title, first_feature)

    def _is_better(self, tuned: np.ndarray, solved: np.ndarray, targets: np.ndarray) -> bool:
        """By a higher mean recall, and a loss that is lower by more than its standard error."""
        kind, classes = self._job.network.outputs.kind, tuned.shape[1]
        truth = indicators(targets, classes).astype(np.float32)
        new, old = (
            cross_entropy(logits / np.float32(fit_temperature(logits, targets, kind)), truth, kind)
            for logits in (tuned, solved)
        )
        gains = (old - new) * image_weights(targets, self._job.recipe.rare_classes)
        after, before = (measure(logits, targets, kind).balanced for logits in (tuned, solved))
        note(
            f"On {len(targets):,} tuning images, fine-tuning scores {after:.1%} with a loss of "
            f"{new.mean():.3f}; the solved head {before:.1%} with {old.mean():.3f}."
        )
        return after > before and gains.mean() > gains.std() / np.sqrt(len(gains))


def _announce_roles(split: Split) -> None:
    train, tuning, held_out = (len(split.rows(role)) for role in Role)
    held = f", and {held_out:,} are held out for the score" if held_out else ""
    note(f"Stepping on {train:,} images; {tuning:,} are set aside for tuning{held}.")
