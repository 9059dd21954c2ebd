"""The training loop: epochs of steps, each followed by validation."""

import math
import time
from itertools import islice
from typing import NoReturn

import numpy as np

from keras_convnets.core.console import note, progress
from keras_convnets.core.errors import UserError
from keras_convnets.data.classes import class_counts
from keras_convnets.heads.calibration import class_weights
from keras_convnets.runs.checkpoint import TrainState, load_checkpoint
from keras_convnets.runtime.signals import deferred_signals, exit_for
from keras_convnets.training.network import Network
from keras_convnets.training.sgd import schedule
from keras_convnets.training.sgd.batches import epoch_batches, steps_per_epoch
from keras_convnets.training.sgd.callbacks import Callbacks, KerasCallbacks
from keras_convnets.training.sgd.objective import Batch, Objective
from keras_convnets.training.sgd.samples import Parts, Samples
from keras_convnets.training.sgd.saver import LoopFiles, Saver
from keras_convnets.training.sgd.step import Stepper
from keras_convnets.training.sgd.validation import Measures, Validator, measure

_STATISTICS_BATCHES = 50
_FIRST_LOSS_SCALE = 2.0**15
_LOSS_SCALE_GROWTH_STEPS = 2000
_CALLBACK_STOP = -1  # exchanged between workers beside signal numbers, which are positive


class Diverged(UserError):
    """The loss or the weights are no longer finite."""


class Loop:
    """Trains the network's train model, from the checkpoint if there is one."""

    def __init__(self, network: Network, parts: Parts, files: LoopFiles) -> None:
        recipe, replicas, weights = network.recipe, network.replicas, None
        self.network, self.parts, self._recipe, self._replicas = network, parts, recipe, replicas
        self._steps = steps_per_epoch(len(parts.train.targets), recipe)
        if recipe.rare_classes and not (recipe.balance_classes or network.outputs.several_labels):
            counts = class_counts(parts.train.targets, parts.train.classes)
            weights = class_weights(counts, recipe.rare_classes)
        objective = Objective(network.outputs.kind, recipe.label_smoothing, weights)
        self._stepper = Stepper(network.train_model, objective, recipe, replicas)
        self._saver = Saver(files, network.inference_model, replicas, recipe.checkpoint_minutes)
        self.validator = Validator(network)
        self.state = TrainState(
            loss_scale=_FIRST_LOSS_SCALE if recipe.precision == "float16" else 1.0
        )
        if files.checkpoint.exists():
            self.state = load_checkpoint(files.checkpoint, self._stepper.variables())
        replicas.require_agreement(
            repr(self.state), f"copies of {files.checkpoint}; share the folder"
        )
        self._saver.save_history(self.state)  # a kill may have come between the two files
        self.callback_chose_weights = False

    def is_finished(self) -> bool:
        return schedule.is_finished(self._recipe, self.state.history)

    def run(self, callbacks: KerasCallbacks = (), until_epoch: float = math.inf) -> None:
        if self.is_finished():
            return
        inference_model, optimizer = self.network.inference_model, self._stepper.optimizer
        self._callbacks = Callbacks(
            callbacks, inference_model, optimizer, self._recipe.epochs, self._steps
        )
        self._callbacks.on_train_begin()
        self._saved_epochs = self.state.epoch
        with deferred_signals() as self._signals:
            while not (self._must_stop() or self.is_finished() or self.state.epoch >= until_epoch):
                self._run_epoch()
            if self.state.epoch > self._saved_epochs:
                self._save()
            self._must_stop()  # a signal may have come during that save
        if self._callbacks.finish(self._epoch_logs() if self.state.history else {}):
            self.callback_chose_weights = self._saver.model_is_unsaved = True
            self._saver.save_model()
        self._replicas.barrier()  # the other workers must not read before the chief has written

    def _must_stop(self) -> bool:
        """Whether a callback on any worker asked to stop. After a signal to any, save and exit."""
        own = _CALLBACK_STOP if self._callbacks.want_to_stop else 0
        requests = self._replicas.gather(self._signals[0] if self._signals else own).tolist()
        if max(requests) > 0:
            self._save()
            self._replicas.barrier()  # leaving early would abort the chief's write
            note("Saved. Run the same command again to continue.")
            exit_for(max(requests))
        return _CALLBACK_STOP in requests

    def _run_epoch(self) -> None:
        state, recipe, size = self.state, self._recipe, self._recipe.batch_size
        started, first_step = time.monotonic(), state.step
        self._callbacks.on_epoch_begin(state.epoch)
        batches = epoch_batches(self.parts.train, recipe, self._replicas, state.epoch, state.step)
        title = f"Epoch {state.epoch + 1}/{recipe.epochs}"
        with progress(title, self._steps * size, state.step * size) as advance:
            for passes in batches:
                self._callbacks.on_train_batch_begin(state.step)
                self._step(passes)
                self._callbacks.on_train_batch_end(state.step - 1, state.training_means())
                advance(size)
                if self._must_stop():
                    break
                if self._saver.is_due(after_epoch=False):
                    self._save()
        speed = (state.step - first_step) * size / max(time.monotonic() - started, 1e-9)
        row = self._end_epoch()
        if self._saver.model_file:
            validation = f", validation {row['val_accuracy']:.2%}" if "val_accuracy" in row else ""
            note(
                f"{title}: loss {row['loss']:.4f}, accuracy {row['accuracy']:.2%}{validation}, "
                f"{speed:,.0f} images/s"
            )

    def _step(self, passes: list[list[Batch]]) -> None:
        state = self.state
        number = state.epoch * self._steps + state.step + 1
        factor = schedule.rate_factor(self._recipe, state.history, state.step, self._steps)
        result = self._stepper.step(passes, factor, number, state.loss_scale)
        if not math.isfinite(result.loss):
            self._diverged()
        if not result.applied:
            state.loss_scale /= 2
        elif self._recipe.precision == "float16" and number % _LOSS_SCALE_GROWTH_STEPS == 0:
            state.loss_scale *= 2
        state.step += 1
        state.loss_sum += result.loss
        state.accuracy_sum += result.accuracy

    def _end_epoch(self) -> dict[str, float]:
        state, recipe, has_callbacks = self.state, self._recipe, bool(self._callbacks.callbacks)
        batches = epoch_batches(self.parts.train, recipe, self._replicas, state.epoch)
        with self._stepper.averaged(islice(batches, _STATISTICS_BATCHES)):
            history = [*state.history, self._history_row()]
            is_kept = schedule.kept_epoch(recipe, history) == state.epoch
            if (is_kept and self._saver.model_file) or has_callbacks:
                self.network.publish()
        self.state = TrainState(history, loss_scale=state.loss_scale)
        self._saver.model_is_unsaved |= is_kept
        if has_callbacks:  # they are shown every epoch's weights, and may change them
            self._saver.save_model()
        self._callbacks.on_epoch_end(state.epoch, self._epoch_logs())
        if self._saver.is_due(after_epoch=True):
            self._save()
        self._saver.log(history[-1])
        return history[-1]

    def _history_row(self) -> dict[str, float]:
        state = self.state
        row = {"epoch": state.epoch + 1, **state.training_means()}
        if validation := self._measure(self.parts.validation):
            row |= {"val_loss": validation.loss, "val_accuracy": validation.accuracy}
        factor = schedule.rate_factor(self._recipe, state.history, state.step - 1, self._steps)
        row["learning_rate"] = float(self._stepper.optimizer.learning_rate.numpy()) * factor
        if tuning := self._measure(self.parts.tuning):
            row |= {"tuning_loss": tuning.loss, "tuning_recall": tuning.balanced}
        return row

    def _measure(self, samples: Samples) -> Measures | None:
        logits = self.validator.logits(samples)
        if not np.isfinite(logits).all():
            self._diverged()
        return measure(logits, samples.targets, self.network.outputs.kind) if len(logits) else None

    def _epoch_logs(self) -> dict[str, float]:
        return {name: value for name, value in self.state.history[-1].items() if name != "epoch"}

    def _save(self) -> None:
        if not self._saver.save(self.state, self._stepper.variables()):
            self._diverged()
        self._saved_epochs = self.state.epoch

    def _diverged(self) -> NoReturn:
        self._saver.save_model()
        self._saver.save_history(self.state)
        file = self._saver.model_file
        kept = f"The last sound model is {file}. " if file and self.state.history else ""
        raise Diverged(
            f"The loss became NaN or infinite in epoch {self.state.epoch + 1}. {kept}"
            "Try a lower learning_rate, or clip_norm, in a new run."
        )
