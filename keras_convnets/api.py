"""The public functions that take any kind of model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_convnets.data.sources import Data, open_data
from keras_convnets.deployment.exporting import DEFAULT_BUDGET, DEFAULT_FLOOR, Export, export_models
from keras_convnets.evaluation.results import Evaluation
from keras_convnets.evaluation.scoring import score
from keras_convnets.files import PathLike
from keras_convnets.inference.ensemble import Ensemble
from keras_convnets.inference.features import embedding_layer, layer_features
from keras_convnets.inference.prediction import Images, Prediction, predictions
from keras_convnets.inference.protocols import Protocol
from keras_convnets.opening import Model, Models, as_list, load_model, open_predictor, run_folder_of
from keras_convnets.training.logs import read_history
from keras_convnets.training.run_folder import HISTORY_FILE, training_data_of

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
) -> list[Prediction]:
    """Classify images, and return one `Prediction` for each, in order.

    Args:
        model: A Keras model, a pretrained name, a `.keras` file, a run folder or an export.
            A list of them is an ensemble.
        images: Paths, folders, bytes, Pillow images or arrays in 0-255; one or several.
        protocol: Which views to average. By default "center", or the one baked into an export.
        scales: The short sides to test at, in place of the protocol's own.
        top: How many classes each prediction lists.
        precision: "float32", "bfloat16", or "auto" for bfloat16 on long jobs where it is quicker.
    """
    members = [open_predictor(member) for member in as_list(model)]
    return list(predictions(Ensemble(members, protocol, scales, precision), images, top))


def evaluate(
    model: Models,
    data: Data,
    *,
    protocol: str | Sequence[str] | None = None,
    scales: Sequence[int] | None = None,
    split: str | None = None,
    precision: str = "auto",
) -> Evaluation:
    """Score a model, or an ensemble and each of its members, on labelled images.

    Args:
        model: As for `predict`, like `scales` and `precision`.
        data: As for `train`. Its validation split is scored; without one, the part that the
            model held out, or everything if the model was trained on other data.
        protocol: One protocol, or several to compare.
        split: "train", "val" or "test", to score all of that split instead.
    """
    dataset, models = open_data(data), as_list(model)
    members = [open_predictor(member) for member in models]
    names: Sequence[str | None] = [protocol] if isinstance(protocol, str) else protocol or [None]
    result = score([Ensemble(members, name, scales, precision) for name in names], dataset, split)
    run = run_folder_of(models[0]) if len(models) == 1 else None
    if run and (run / HISTORY_FILE).is_file():
        return replace(result, history=read_history(run / HISTORY_FILE))
    return result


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
    protocol: str = "center",
    scales: Sequence[int] | None = None,
) -> Any:
    """Return a layer's activations with a row per image, or for a list of layers, a dict.

    Args:
        model: A Keras model, a pretrained name, a `.keras` file or a run folder.
        images: As for `predict`. A TensorFlow tensor is not resized, and gradients reach it.
        layers: By default the last layer before the class scores.
        protocol: "center", or "dense" for the VGG paper's L2-normalised descriptor.
        scales: The short sides to test at, in place of the protocol's own.
    """
    network = load_model(model)
    wanted = layers or embedding_layer(network)
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    features = layer_features(network, images, names, Protocol.parse(protocol, scales))
    return features[wanted] if isinstance(wanted, str) else features


def export(
    model: Models,
    path: PathLike,
    *,
    quantize: str | None = None,
    calibration: Data | None = None,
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
        protocol: Baked into a SavedModel. For ONNX, "dense" gives a score map of any size.
        scales: The protocol's short sides.
        compress: Whether to factorise VGG's dense layers.
        budget: The points of top-1 accuracy that `compress` may cost.
        min_agreement: The share of images on which a lossy export must agree with the model.
    """
    models = [load_model(member) for member in as_list(model)]
    if calibration is None and (compress or quantize == "int8"):
        calibration = training_data_of(run_folder_of(models[0]))
    return export_models(
        models,
        Path(path),
        Protocol.parse(protocol, scales),
        quantize,
        calibration,
        budget if compress else None,
        min_agreement,
    )
