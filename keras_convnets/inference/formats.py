"""The export formats, told apart by their paths."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from keras_convnets.core.errors import UserError
from keras_convnets.deployment import onnx_writer, saved_model_writer, tflite_writer
from keras_convnets.inference.manifest import ExportPredictor


@dataclass(frozen=True)
class Format:
    name: str
    predictor: Callable[[Path], ExportPredictor]

    def open(self, path: Path) -> ExportPredictor:
        try:
            return self.predictor(path)
        except UserError:
            raise
        except Exception as error:  # each runtime has its own errors
            raise UserError(
                f"{path} is damaged, or was not exported by keras_convnets "
                f"({type(error).__name__})."
            ) from error


SAVED_MODEL = Format("savedmodel", saved_model_writer.open_saved_model)
TFLITE = Format("tflite", tflite_writer.TFLitePredictor)
ONNX = Format("onnx", onnx_writer.OnnxPredictor)


def format_for(path: Path) -> Format:
    return {".tflite": TFLITE, ".onnx": ONNX}.get(path.suffix.lower(), SAVED_MODEL)


def format_of_existing(path: Path) -> Format | None:
    kind = format_for(path)
    exists = saved_model_writer.newest_version(path) if kind is SAVED_MODEL else path.is_file()
    return kind if exists else None
