"""The training loop: steps, validation, checkpoints and users' callbacks."""

import math
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from random import Random
from typing import NoReturn

import keras
import numpy as np

from keras_convnets.console import note, progress
from keras_convnets.description import RUN_MODEL_FILE, main_path
from keras_convnets.errors import UserError
from keras_convnets.evaluation.metrics import Answers
from keras_convnets.files import replacing
from keras_convnets.training import schedule
from keras_convnets.training.batches import Part, epoch_batches, steps_per_epoch
from keras_convnets.training.checkpoint import Position, load_checkpoint, save_checkpoint
from keras_convnets.training.interruption import deferred_signals, exit_for
from keras_convnets.training.logs import log_to_tensorboard, write_history
from keras_convnets.training.network import Network
from keras_convnets.training.recipe import Recipe
from keras_convnets.training.replicas import Replicas
from keras_convnets.training.run_folder import HISTORY_FILE
from keras_convnets.training.samples import Samples, outputs_in_order
from keras_convnets.training.stepping import Stepper

_STATISTICS_BATCHES = 50
_FIRST_LOSS_SCALE = 2.0**15
_LOSS_SCALE_GROWTH_STEPS = 2000
_CALLBACK_STOP = -1
# Epochs much shorter than a save, as in a linear probe, are saved a few at a time.
_WORK_PER_SAVE = 4


class Diverged(UserError):
    """The loss or the weights are no longer finite."""


class Loop:
    """Trains from `checkpoint`, if it exists. Results go to `folder`, unless that is None."""

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        replicas: Replicas,
        checkpoint: Path,
        folder: Path | None,
    ) -> None:
        self._network, self._recipe, self._replicas = network, recipe, replicas
        self._checkpoint = checkpoint
        self._folder = folder if replicas.is_chief else None
        self._stepper = Stepper(network.learner, recipe, replicas)
        self._forward = replicas.gathering(network.learner)
        self.position = Position(
            loss_scale=_FIRST_LOSS_SCALE if recipe.precision == "float16" else 1.0
        )
        self.best_answers: Answers | None = None
        if checkpoint.exists():
            self.position, self.best_answers = load_checkpoint(checkpoint, self._stepper.state())
        replicas.require_agreement(repr(self.position), f"copies of {checkpoint}; share the folder")
        self._best_is_unsaved, self._save_seconds = False, 0.0
        self._write_history()  # a kill may have come between the checkpoint and this file

    @property
    def history(self) -> list[dict[str, float]]:
        return self.position.history

    def is_finished(self) -> bool:
        return schedule.is_finished(self._recipe, self.history)

    def run(
        self,
        train: Samples,
        validation: Samples,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        until_epoch: float = math.inf,
    ) -> None:
        self._steps = steps_per_epoch(len(train.labels), self._recipe)
        self._saved_at, self._saved_epochs = time.monotonic(), len(self.history)
        # A second wrapper, so that the optimiser stays out of the released file.
        self._shown = main_path(self._network.release)
        self._shown.optimizer, self._shown.stop_training = self._stepper.optimizer, False
        self._callbacks = keras.callbacks.CallbackList(
            list(callbacks),
            model=self._shown,
            epochs=self._recipe.epochs,
            steps=self._steps,
            verbose=0,
        )
        self._callbacks.on_train_begin()
        with deferred_signals() as self._signals:
            while (
                not self.is_finished()
                and len(self.history) < until_epoch
                and not self._stop_requested()
            ):
                started, first_step = time.monotonic(), self.position.step
                self._callbacks.on_epoch_begin(len(self.history))
                self._train_epoch(train)
                images = (self.position.step - first_step) * self._recipe.batch_size
                self._end_epoch(train, validation, images / max(time.monotonic() - started, 1e-9))
            if len(self.history) > self._saved_epochs:
                self._save()
        self._callbacks.on_train_end(self._epoch_logs() if self.history else {})

    def _stop_requested(self) -> bool:
        """Whether a callback on any worker asked to stop. After a signal to any, save and exit."""
        own = self._signals[0] if self._signals else _CALLBACK_STOP * self._shown.stop_training
        requests = self._replicas.all_values(own)
        if max(requests) > 0:
            self._save()
            self._replicas.all_values(0)  # leaving early would abort the chief's write
            note("Saved. Run the same command again to continue.")
            exit_for(max(requests))
        return _CALLBACK_STOP in requests

    def _train_epoch(self, samples: Samples) -> None:
        position, recipe, epoch = self.position, self._recipe, len(self.history)
        title, size = f"Epoch {epoch + 1}/{recipe.epochs}", recipe.batch_size
        with progress(title, self._steps * size, position.step * size) as advance:
            for batch in epoch_batches(samples, recipe, self._replicas, epoch, position.step):
                self._callbacks.on_train_batch_begin(position.step)
                self._step(batch)
                self._callbacks.on_train_batch_end(position.step - 1, self._training_means())
                advance(size)
                if self._stop_requested():
                    return
                if time.monotonic() - self._saved_at > 60 * recipe.checkpoint_minutes:
                    self._save()

    def _step(self, batch: list[list[Part]]) -> None:
        position = self.position
        number = len(self.history) * self._steps + position.step + 1
        factor = schedule.rate_factor(self._recipe, self.history, position.step, self._steps)
        result = self._stepper.step(batch, factor, number, position.loss_scale)
        if not math.isfinite(result.loss):
            self._diverged()
        if not result.applied:
            position.loss_scale /= 2
        elif self._recipe.precision == "float16" and number % _LOSS_SCALE_GROWTH_STEPS == 0:
            position.loss_scale *= 2
        position.step += 1
        position.loss_sum += result.loss
        position.accuracy_sum += result.accuracy

    def _training_means(self) -> dict[str, float]:
        at = self.position
        return {"loss": at.loss_sum / at.step, "accuracy": at.accuracy_sum / at.step}

    def _epoch_logs(self) -> dict[str, float]:
        return {name: value for name, value in self.history[-1].items() if name != "epoch"}

    def _end_epoch(self, train: Samples, validation: Samples, speed: float) -> None:
        recipe, epoch = self._recipe, len(self.history)
        factor = schedule.rate_factor(recipe, self.history, self.position.step - 1, self._steps)
        batches = islice(epoch_batches(train, recipe, self._replicas, epoch), _STATISTICS_BATCHES)
        with self._stepper.averaged(batches):
            answers, loss = self._validate(validation)
            row = {
                "epoch": epoch + 1,
                **self._training_means(),
                "val_loss": loss,
                "val_accuracy": answers.accuracy(validation.labels),
                "learning_rate": float(self._stepper.optimizer.learning_rate.numpy()) * factor,
            }
            is_best = schedule.best_epoch([*self.history, row]) == epoch
            if (is_best and self._folder) or self._callbacks.callbacks:
                self._network.publish()
        self.position = Position([*self.history, row], loss_scale=self.position.loss_scale)
        if is_best:
            self.best_answers, self._best_is_unsaved = answers, True
        if self._callbacks.callbacks:  # they are shown every epoch's weights, and may change them
            self._save_best()
        self._callbacks.on_epoch_end(epoch, self._epoch_logs())
        if time.monotonic() - self._saved_at > _WORK_PER_SAVE * self._save_seconds:
            self._save()
        if self._folder:
            log_to_tensorboard(self._folder / "tensorboard", row)
            note(
                f"Epoch {epoch + 1}/{recipe.epochs}: loss {row['loss']:.4f}, accuracy "
                f"{row['accuracy']:.2%}, validation {row['val_accuracy']:.2%}, "
                f"{speed:,.0f} images/s"
            )

    def _validate(self, samples: Samples) -> tuple[Answers, float]:
        labels, unused, loss = samples.labels, Random(0), 0.0
        size = self._recipe.pass_size
        batches = outputs_in_order(
            self._forward,
            lambda i: samples.get(i, unused),
            len(labels),
            size,
            self._replicas,
            "Validation",
        )
        answers = []
        for start, logits in zip(range(0, len(labels), size), batches, strict=True):
            if not np.isfinite(logits).all():
                self._diverged()
            logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            loss -= logs[range(len(logs)), labels[start : start + size]].sum(dtype=np.float64)
            answers.append(Answers.top_of(np.exp(logs)))
        return Answers.joined(answers), float(loss / len(labels))

    def _save(self) -> None:
        started = time.monotonic()
        if self._replicas.is_chief:
            self._save_best()  # first, so that a kill in between only repeats some work
            arrays = {name: variable.numpy() for name, variable in self._stepper.state().items()}
            if not all(np.isfinite(array).all() for array in arrays.values()):
                self._diverged()
            save_checkpoint(self._checkpoint, self.position, arrays, self.best_answers)
            self._write_history()
        self._saved_at, self._saved_epochs = time.monotonic(), len(self.history)
        self._save_seconds = self._saved_at - started

    def _save_best(self) -> None:
        if self._folder and self._best_is_unsaved:
            with replacing(self._folder / RUN_MODEL_FILE) as draft:
                self._network.release.save(draft)
        self._best_is_unsaved = False

    def _write_history(self) -> None:
        if self._folder and self.history:
            write_history(self._folder / HISTORY_FILE, self.history)

    def _diverged(self) -> NoReturn:
        self._save_best()
        self._write_history()
        kept = (
            f"The best model so far is {self._folder / RUN_MODEL_FILE}. "
            if self._folder and self.history
            else ""
        )
        raise Diverged(
            f"The loss became NaN or infinite in epoch {len(self.history) + 1}. {kept}"
            "Try a lower learning_rate, or clip_norm, in a new run."
        )
