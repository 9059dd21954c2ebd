"""A run's whole state in one file that is replaced atomically."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import keras
import numpy as np
import safetensors
import safetensors.numpy

from keras_convnets.errors import UserError
from keras_convnets.evaluation.metrics import Answers
from keras_convnets.files import replacing
from keras_convnets.specs import FORMAT_VERSION, require_known_format

CHECKPOINT_FILE = "checkpoint.safetensors"
_BEST = ("best/classes", "best/probabilities")


@dataclass
class Position:
    """How far a run has come."""

    history: list[dict[str, float]] = field(default_factory=list)
    step: int = 0  # within the current epoch, as are the sums
    loss_sum: float = 0.0
    accuracy_sum: float = 0.0
    loss_scale: float = 1.0


def save_checkpoint(
    path: Path, position: Position, arrays: Mapping[str, np.ndarray], best: Answers | None
) -> None:
    tensors = {**arrays, **dict(zip(_BEST, best or (), strict=False))}
    header = {"format_version": str(FORMAT_VERSION), "position": json.dumps(asdict(position))}
    tensors = {name: np.asarray(value, order="C") for name, value in tensors.items()}
    with replacing(path) as draft:
        try:
            safetensors.numpy.save_file(tensors, draft, header)
        except safetensors.SafetensorError as error:
            raise OSError(f"Could not write {path}: {error}") from error


def load_checkpoint(
    path: Path, variables: Mapping[str, keras.Variable]
) -> tuple[Position, Answers | None]:
    """Restore the variables; return the position and the best epoch's validation answers."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata()
            require_known_format(int(header["format_version"]), str(path))
            for name, variable in variables.items():
                variable.assign(file.get_tensor(name))
            position = Position(**json.loads(header["position"]))
            return position, Answers(*map(file.get_tensor, _BEST)) if position.history else None
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Train into a new folder.") from error
