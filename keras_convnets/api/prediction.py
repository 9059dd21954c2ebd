"""`predict`, `explain` and `extract_features`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_convnets.api.opening import Model, Models, as_list, kept_predictor, load_model
from keras_convnets.core.files import PathLike
from keras_convnets.inference import filing
from keras_convnets.inference.ensemble import Ensemble
from keras_convnets.inference.prediction import Images, Prediction, predictions
from keras_convnets.inference.protocols import Protocol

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
        [kept_predictor(member) for member in as_list(model)], protocol, scales, precision
    )
    results = predictions(ensemble, images, top, sort_into)
    if sort_into is not None:
        results = filing.sorted_into(results, sort_into)
    return results if csv is None else filing.written_to_csv(results, ensemble.outputs.classes, csv)


def explain(
    model: Model, images: Images, output: PathLike | None = None, *, target: str | None = None
) -> list[Explanation]:
    """Return each image's Grad-CAM `heatmap`, an array of the image's own height and width.

    Args:
        model: A Keras model, a pretrained name, a `.keras` file or a run folder.
        images: As for `predict`.
        output: A folder in which to write each image's overlay.
        target: The class to explain. By default the likeliest.
    """
    from keras_convnets.inference.grad_cam import explanations  # it imports TensorFlow

    folder = None if output is None else Path(output)
    return list(explanations(load_model(model), images, folder, target))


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
    from keras_convnets.inference.activations import layer_features  # these import TensorFlow
    from keras_convnets.models.description import image_spec
    from keras_convnets.runtime.runner import Output

    network = load_model(model)
    wanted = layers or Output.EMBEDDING
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    views = Protocol.parse(protocol or image_spec(network).protocol, scales)
    features = layer_features(network, images, names, views)
    return features[wanted] if isinstance(wanted, str) else features
