"""`export`."""

import os
from collections.abc import Sequence
from pathlib import Path

from keras_convnets.api.evaluation import provenance_of
from keras_convnets.api.opening import Models, as_list, load_model
from keras_convnets.core.files import PathLike
from keras_convnets.data.examples import TRAIN, DataSet, Example, LabelHint
from keras_convnets.data.sources.folders import files_in, is_flat_folder
from keras_convnets.data.sources.opening import Data, open_data
from keras_convnets.data.sources.tables.columns import ColumnsLike
from keras_convnets.deployment.exporting import DEFAULT_BUDGET, DEFAULT_FLOOR, Export, export_models
from keras_convnets.inference.protocols import Protocol
from keras_convnets.models.description import image_spec, output_spec


def export(
    model: Models,
    path: PathLike,
    *,
    quantize: str | None = None,
    calibration: Data | None = None,
    images: PathLike | None = None,
    columns: ColumnsLike | None = None,
    protocol: str | None = None,
    scales: Sequence[int] | None = None,
    compress: bool = False,
    budget: float = DEFAULT_BUDGET,
    min_agreement: float = DEFAULT_FLOOR,
) -> Export:
    """Write an export, check it in its own runtime, and only then move it into place.

    Args:
        model: A Keras model, a pretrained name, a `.keras` file or a run folder. For TF Serving,
            a list of them is an ensemble.
        path: A `.tflite` or `.onnx` file, or else a TF Serving base folder.
        quantize: "float16" or "int8", for TFLite and ONNX.
        calibration: Real images, for int8 and `compress`. By default the model's training data.
        images: The folder of a calibration table's images.
        columns: The roles of that table's columns.
        protocol: Baked into a SavedModel. For ONNX, "dense" gives a score map of any size.
        scales: The protocol's short sides.
        compress: Whether to factorise VGG's dense layers.
        budget: The points of top-1 accuracy that int8 and `compress` may cost together.
        min_agreement: The share of images on which a lossy export must agree with the model.
    """
    models = [load_model(member) for member in as_list(model)]
    outputs, chosen = output_spec(models[0]), None
    if protocol or scales is not None:
        chosen = Protocol.parse(protocol or image_spec(models[0]).protocol, scales)
    origin = provenance_of(models[0]) if compress or quantize == "int8" else None
    record = origin.record if origin else {}
    if calibration is None:
        calibration, images = record.get("data"), record.get("images")
    dataset = None
    if isinstance(calibration, str | os.PathLike) and is_flat_folder(Path(calibration)):
        dataset = DataSet(
            str(calibration), {TRAIN: [Example(f, ()) for f in files_in(Path(calibration))]}
        )
    elif calibration is not None:  # its labels are optional, so a doubt about them is no error
        hint = LabelHint(True, outputs.classes.names)
        dataset = open_data(calibration, None, images, hint, columns, record.get("columns"))
    return export_models(
        models, Path(path), chosen, quantize, dataset, origin, compress, budget, min_agreement
    )
