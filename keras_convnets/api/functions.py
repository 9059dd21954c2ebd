"""The public functions that take any kind of model."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_convnets.api.opening import (
    Model,
    Models,
    as_list,
    load_model,
    open_candidate,
    open_predictor,
    run_behind,
    run_folder_of,
)
from keras_convnets.core.files import PathLike
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.examples import TRAIN, DataSet, Example, LabelHint
from keras_convnets.data.sources.folders import files_in, is_flat_folder
from keras_convnets.data.sources.opening import Data, open_data
from keras_convnets.deployment.exporting import DEFAULT_BUDGET, DEFAULT_FLOOR, Export, export_models
from keras_convnets.evaluation.comparison import Comparison, compare_models
from keras_convnets.evaluation.report import Evaluation
from keras_convnets.evaluation.scoring import score
from keras_convnets.inference import filing
from keras_convnets.inference.ensemble import Ensemble
from keras_convnets.inference.features import layer_features
from keras_convnets.inference.prediction import Images, Prediction, predictions
from keras_convnets.inference.protocols import Protocol
from keras_convnets.models.description import image_spec, output_spec
from keras_convnets.runs.checkpoint import read_history
from keras_convnets.runs.folder import read_record
from keras_convnets.runtime.runner import Output

if TYPE_CHECKING:
    from keras_convnets.inference.grad_cam import Explanation


def predict(
    model: Models,
    images: Images,
    *,
    protocol: str | None = None,
    scales: Sequence[int] | None = None,
    top: int = 5,
    precision: str = "auto",
    csv: PathLike | None = None,
    sort_into: PathLike | None = None,
) -> list[Prediction]:
    """Classify images, and return one `Prediction` for each, in order.

    Args:
        model: A Keras model, a pretrained name, a `.keras` file, a run folder or an export.
            A list of them is an ensemble.
        images: Paths, folders, bytes, Pillow images or arrays in 0-255; one or several.
        protocol: Which views to average. By default the model's own, "whole" or "center".
        scales: The short sides to test at, in place of the protocol's own.
        top: How many classes each prediction lists.
        precision: "float32", "bfloat16", or "auto" for bfloat16 on long jobs where it is quicker.
        csv: A file for each image's answer and every class's probability.
        sort_into: A folder in which to copy each file into the folder of its answer.
    """
    return list(stream_predictions(model, images, protocol, scales, top, precision, csv, sort_into))


def stream_predictions(
    model: Models,
    images: Images,
    protocol: str | None,
    scales: Sequence[int] | None,
    top: int,
    precision: str,
    csv: PathLike | None,
    sort_into: PathLike | None,
) -> Iterator[Prediction]:
    """`predict`, giving each result as soon as it is there."""
    ensemble = Ensemble(
        [open_predictor(member) for member in as_list(model)], protocol, scales, precision
    )
    results = predictions(ensemble, images, top)
    if sort_into is not None:
        results = filing.sorted_into(results, sort_into)
    return results if csv is None else filing.written_to_csv(results, ensemble.outputs.classes, csv)


def _data_for(data: Data, images: PathLike | None, models: Sequence[OutputSpec]) -> DataSet:
    """Open the data, and where its labels could be read in two ways, read them as the models do."""
    names = tuple(name for outputs in models for name in outputs.classes.names)
    return open_data(data, images=images, hint=LabelHint(models[0].several_labels, names))


def evaluate(
    model: Models,
    data: Data,
    *,
    protocol: str | Sequence[str] | None = None,
    scales: Sequence[int] | None = None,
    split: str | None = None,
    images: PathLike | None = None,
    precision: str = "auto",
) -> Evaluation:
    """Score a model, or an ensemble and each of its members, on labelled images.

    Args:
        model: As for `predict`, like `scales` and `precision`.
        data: As for `train`, like `images`. Its validation split is scored, or else all of it,
            but in either case no image that the model learned from.
        protocol: One protocol, or several to compare.
        split: "train", "val" or "test", to score all of that split instead.
    """
    models = as_list(model)
    candidates = [open_candidate(member) for member in models]
    members = [candidate.predictor for candidate in candidates]
    dataset = _data_for(data, images, [member.outputs for member in members])
    names: Sequence[str | None] = [protocol] if isinstance(protocol, str) else protocol or [None]
    result = score(
        candidates, [Ensemble(members, name, scales, precision) for name in names], dataset, split
    )
    run = run_folder_of(models[0]) if len(models) == 1 else None
    return replace(result, history=read_history(run)) if run else result


def compare(
    models: Sequence[Model],
    data: Data,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    precision: str = "auto",
) -> Comparison:
    """Score models on the images that none of them learned from, and test each against the first.

    The models may have different classes. The other arguments are as for `evaluate`.
    """
    candidates = [open_candidate(member) for member in as_list(models)]
    dataset = _data_for(data, images, [candidate.predictor.outputs for candidate in candidates])
    return compare_models(candidates, dataset, split, precision)


def explain(
    model: Model, images: Images, output: PathLike, *, target: str | None = None
) -> list["Explanation"]:
    """Write a Grad-CAM overlay of each image into `output`, for `target` or its likeliest class."""
    from keras_convnets.inference.grad_cam import explanations  # matplotlib is slow to import

    return list(explanations(load_model(model), images, Path(output), target))


def extract_features(
    model: Model,
    images: Images,
    layers: str | Sequence[str] | None = None,
    *,
    protocol: str | None = None,
    scales: Sequence[int] | None = None,
) -> Any:
    """Return a layer's activations with a row per image, or for a list of layers, a dict.

    The array's `files` names each row's file. An unusable file's row is NaN, and `errors` says why.

    Args:
        model: A Keras model, a pretrained name, a `.keras` file or a run folder.
        images: As for `predict`. A TensorFlow tensor is not resized, and gradients reach it.
        layers: By default the last layer before the class scores.
        protocol: "whole" or "center", by default the model's own; or "dense" for the VGG paper's
            L2-normalised descriptor.
        scales: The short sides to test at, in place of the protocol's own.
    """
    network = load_model(model)
    wanted = layers or Output.EMBEDDING
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    views = Protocol.parse(protocol or image_spec(network).protocol, scales)
    features = layer_features(network, images, names, views)
    return features[wanted] if isinstance(wanted, str) else features


def export(
    model: Models,
    path: PathLike,
    *,
    quantize: str | None = None,
    calibration: Data | None = None,
    images: PathLike | None = None,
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
    if calibration is None and (compress or quantize == "int8"):
        run = run_behind(models[0], outputs.run_id)
        record = read_record(run) if run else {}
        calibration, images = record.get("data"), record.get("images")
    dataset = None
    if isinstance(calibration, str | os.PathLike) and is_flat_folder(Path(calibration)):
        dataset = DataSet(
            str(calibration), {TRAIN: [Example(f, ()) for f in files_in(Path(calibration))]}
        )
    elif calibration is not None:  # its labels are optional, so a doubt about them is no error
        hint = LabelHint(True, outputs.classes.names)
        dataset = open_data(calibration, images=images, hint=hint)
    return export_models(
        models, Path(path), chosen, quantize, dataset, compress, budget, min_agreement
    )
