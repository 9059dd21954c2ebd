"""When and what a training loop writes."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from keras_convnets.models.model_files import write_keras_model
from keras_convnets.runs.checkpoint import TrainState, save_checkpoint
from keras_convnets.runs.history import log_to_tensorboard, write_history
from keras_convnets.runs.record import HISTORY_FILE
from keras_convnets.runtime.replicas import Replicas

# Epochs much shorter than a save are saved a few at a time.
_WORK_PER_SAVE = 4


class LoopFiles(NamedTuple):
    checkpoint: Path
    model: Path | None = None  # the kept epoch's, with the logs beside it. A trial has none.


class Saver:
    """Only the chief writes."""

    def __init__(
        self, files: LoopFiles, model: keras.Model, replicas: Replicas, minutes: float
    ) -> None:
        own = replicas.on_chief(lambda: files)
        self._checkpoint = own.checkpoint if own else None
        self.model_file = own.model if own else None
        self._inference_model, self._longest_gap = model, 60 * minutes
        self._saved_at, self._seconds_per_save = time.monotonic(), 0.0
        self.model_is_unsaved = False

    def is_due(self, after_epoch: bool) -> bool:
        gap = _WORK_PER_SAVE * self._seconds_per_save if after_epoch else self._longest_gap
        return time.monotonic() - self._saved_at > gap

    def save(self, state: TrainState, variables: Mapping[str, keras.Variable]) -> bool:
        """Write everything, unless the variables are no longer finite. Say whether they were."""
        started = time.monotonic()
        if self._checkpoint:
            self.save_model()  # first, so that a kill in between only repeats some work
            arrays = {name: variable.numpy() for name, variable in variables.items()}
            if not all(np.isfinite(array).all() for array in arrays.values()):
                return False
            save_checkpoint(self._checkpoint, state, arrays)
            self.save_history(state)
        self._saved_at = time.monotonic()
        self._seconds_per_save = self._saved_at - started
        return True

    def save_model(self) -> None:
        if self.model_file and self.model_is_unsaved:
            write_keras_model(self._inference_model, self.model_file)
        self.model_is_unsaved = False

    def save_history(self, state: TrainState) -> None:
        if self.model_file and state.history:
            write_history(self.model_file.with_name(HISTORY_FILE), state.history)

    def log(self, row: dict[str, float]) -> None:
        if self.model_file:
            log_to_tensorboard(self.model_file.with_name("tensorboard"), row)
