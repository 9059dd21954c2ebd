"""A run's whole state, in one file that is replaced atomically."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors
import safetensors.numpy

from keras_convnets.core.errors import UserError
from keras_convnets.core.files import replacing
from keras_convnets.core.specs import FORMAT_VERSION, require_known_format
from keras_convnets.runs.record import CHECKPOINT_FILE

History = Sequence[dict[str, float]]  # a row for each epoch


@dataclass
class TrainState:
    """All that a run needs to continue, besides its variables."""

    history: list[dict[str, float]] = field(default_factory=list)
    step: int = 0  # within the current epoch, as are the sums
    loss_sum: float = 0.0
    accuracy_sum: float = 0.0
    loss_scale: float = 1.0

    @property
    def epoch(self) -> int:
        """The current one, counted from 0."""
        return len(self.history)

    def training_means(self) -> dict[str, float]:
        return {"loss": self.loss_sum / self.step, "accuracy": self.accuracy_sum / self.step}


def save_checkpoint(path: Path, state: TrainState, arrays: Mapping[str, np.ndarray]) -> None:
    header = {"format_version": str(FORMAT_VERSION), "position": json.dumps(asdict(state))}
    tensors = {name: np.asarray(value, order="C") for name, value in arrays.items()}
    with replacing(path) as draft:
        try:
            safetensors.numpy.save_file(tensors, draft, header)
        except safetensors.SafetensorError as error:
            raise OSError(f"Could not write {path}: {error}") from error


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            require_known_format(int(file.metadata()["format_version"]), str(path))
            yield file
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Train into a new folder.") from error


def load_checkpoint(path: Path, variables: Mapping[str, keras.Variable]) -> TrainState:
    """Restore these variables, and return the rest of the state."""
    with _opened(path) as file:
        for name, variable in variables.items():
            variable.assign(file.get_tensor(name))
        return TrainState(**json.loads(file.metadata()["position"]))


def read_history(folder: Path) -> list[dict[str, float]]:
    """A run's epochs. `history.csv` is not read, since people open it and save it again."""
    if not (folder / CHECKPOINT_FILE).is_file():
        return []
    return load_checkpoint(folder / CHECKPOINT_FILE, {}).history
