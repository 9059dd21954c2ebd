"""The predictor for an ONNX file, in ONNX Runtime."""

from pathlib import Path

import numpy as np

from keras_convnets.core.errors import import_extra
from keras_convnets.core.parallel import WORKERS
from keras_convnets.inference.manifest import MANIFEST_NAME, Manifest
from keras_convnets.inference.predictors.base import ExportPredictor


class OnnxPredictor(ExportPredictor):
    def __init__(self, path: Path) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = WORKERS, 3
        self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        text = self._session.get_modelmeta().custom_metadata_map[MANIFEST_NAME]
        super().__init__(str(path), Manifest.from_json(text))
        self._names = [output.name for output in self._session.get_outputs()]

    def raw_outputs(self, crops: np.ndarray) -> dict[str, np.ndarray]:
        values = self._session.run(self._names, {"image": crops.astype(np.float32)})
        return dict(zip(self._names, values, strict=True))

    def score_map(self, images: np.ndarray) -> np.ndarray:
        if "score_map" in self._names:
            return self.raw_outputs(images)["score_map"]
        return super().score_map(images)
