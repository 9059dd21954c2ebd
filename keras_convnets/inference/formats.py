"""The export formats: which one a path is, and which predictor opens it."""

from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from keras_convnets.core.errors import UserError
from keras_convnets.inference.predictors.base import ExportPredictor

EXTRA_ASSETS = "assets.extra"  # a SavedModel's folder for files that its graph does not read
GRAPH_FILE = "saved_model.pb"


@dataclass(frozen=True)
class Format:
    name: str
    predictor: str  # "module:callable", so that no format imports another one's runtime

    def open(self, path: Path) -> ExportPredictor:
        predictor = resolve_name(f"keras_convnets.inference.predictors.{self.predictor}")
        try:
            return predictor(path)
        except UserError:
            raise
        except Exception as error:  # each runtime has its own errors
            raise UserError(
                f"{path} is damaged, or was not exported by keras_convnets "
                f"({type(error).__name__})."
            ) from error


SAVED_MODEL = Format("savedmodel", "saved_model_predictor:open_saved_model")
TFLITE = Format("tflite", "tflite_predictor:TFLitePredictor")
ONNX = Format("onnx", "onnx_predictor:OnnxPredictor")


def format_for(path: Path) -> Format:
    return {".tflite": TFLITE, ".onnx": ONNX}.get(path.suffix.lower(), SAVED_MODEL)


def format_of_existing(path: Path) -> Format | None:
    kind = format_for(path)
    exists = newest_version(path) if kind is SAVED_MODEL else path.is_file()
    return kind if exists else None


def _version_numbers(base: Path) -> list[int]:
    children = base.iterdir() if base.is_dir() else ()
    return [int(child.name) for child in children if child.name.isascii() and child.name.isdigit()]


def newest_version(path: Path) -> Path | None:
    """The SavedModel that `path` is, or the one that TF Serving would take from under it."""
    candidates = [path, *(path / str(n) for n in sorted(_version_numbers(path), reverse=True))]
    return next((folder for folder in candidates if (folder / GRAPH_FILE).is_file()), None)


def next_version(base: Path) -> Path:
    """The folder for a new export. TF Serving would try to load every numbered folder here."""
    numbers = _version_numbers(base)
    for folder in (base / str(number) for number in numbers):
        if not (folder / GRAPH_FILE).is_file():
            raise UserError(
                f"{base} holds {folder.name}, which is no SavedModel. Export to a folder of the "
                f"model's own, such as {base / 'model'}."
            )
    return base / str(max(numbers, default=0) + 1)
