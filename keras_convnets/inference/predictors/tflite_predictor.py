"""The predictor for a TFLite file, in LiteRT."""

import threading
import zipfile
from pathlib import Path

import numpy as np

from keras_convnets.core.errors import import_extra
from keras_convnets.core.parallel import WORKERS
from keras_convnets.inference.manifest import MANIFEST_NAME, Manifest
from keras_convnets.inference.predictors.base import ExportPredictor


class TFLitePredictor(ExportPredictor):
    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            super().__init__(str(path), Manifest.from_json(archive.read(MANIFEST_NAME)))
        litert = import_extra("ai_edge_litert.interpreter", "tflite")
        # From bytes, since Windows cannot replace a file that is mapped.
        self._interpreter = litert.Interpreter(model_content=path.read_bytes(), num_threads=WORKERS)
        self._interpreter.allocate_tensors()
        (self._input,) = self._interpreter.get_input_details()
        self._outputs = {x["name"]: x["index"] for x in self._interpreter.get_output_details()}
        self._lock = threading.Lock()

    def raw_outputs(self, crops: np.ndarray) -> dict[str, np.ndarray]:
        rows: dict[str, list[np.ndarray]] = {name: [] for name in self._outputs}
        with self._lock:
            for crop in crops:
                pixels = crop[None].astype(self._input["dtype"])
                self._interpreter.set_tensor(self._input["index"], pixels)
                self._interpreter.invoke()
                for name, index in self._outputs.items():
                    rows[name].append(self._interpreter.get_tensor(index))
        return {name: np.concatenate(values) for name, values in rows.items()}
