"""SavedModels for TF Serving."""

import io
import math
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from keras_convnets.core.errors import ImageError, UserError
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.images.geometry import cover_box, decoding_side, scaled_size
from keras_convnets.deployment.serving_graph.decoding import decode_in_graph
from keras_convnets.deployment.serving_graph.protocol_graph import TOO_LONG, Decoder, ProtocolGraph
from keras_convnets.inference.ensemble import class_orders
from keras_convnets.inference.manifest import MANIFEST_NAME, ExportPredictor, Manifest
from keras_convnets.inference.predictors.base import Scores
from keras_convnets.inference.protocols import Protocol
from keras_convnets.inference.views import MAX_DENSE_PIXELS, Views
from keras_convnets.runtime.stalls import accompanied

_GRAPH_FILE = "saved_model.pb"
_EXTRA = "assets.extra"
_TOP = 5


def _version_numbers(base: Path) -> list[int]:
    children = base.iterdir() if base.is_dir() else ()
    return [int(child.name) for child in children if child.name.isascii() and child.name.isdigit()]


def newest_version(path: Path) -> Path | None:
    """The SavedModel that `path` is, or the one that TF Serving would take from under it."""
    candidates = [path, *(path / str(n) for n in sorted(_version_numbers(path), reverse=True))]
    return next((folder for folder in candidates if (folder / _GRAPH_FILE).is_file()), None)


def next_version(base: Path) -> Path:
    """The folder for a new export. TF Serving would try to load every numbered folder here."""
    numbers = _version_numbers(base)
    for folder in (base / str(number) for number in numbers):
        if not (folder / _GRAPH_FILE).is_file():
            raise UserError(
                f"{base} holds {folder.name}, which is no SavedModel. Export to a folder of the "
                f"model's own, such as {base / 'model'}."
            )
    return base / str(max(numbers, default=0) + 1)


def _takes_whole_images(manifest: Manifest) -> bool:
    return manifest.members > 1 or manifest.protocol != Protocol(manifest.spec.protocol)


def encoded(pixels: np.ndarray, kind: str = "PNG") -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind)
    return buffer.getvalue()


def _texts(texts: Sequence[str]) -> tf.Tensor:
    return tf.constant([text.encode(errors="backslashreplace") for text in texts])


def _response(
    outputs: OutputSpec, probabilities: tf.Tensor, novelty: tf.Tensor, errors: tf.Tensor
) -> dict[str, tf.Tensor]:
    """What both signatures return. A refused image gets zeros and empty texts."""
    fine = (errors == "")[:, None]
    decision = tf.where(fine, outputs.decisions(probabilities, novelty, keras.ops), 0.0)
    probabilities = tf.where(fine, probabilities, 0.0)
    scores, best = tf.math.top_k(probabilities, min(_TOP, len(outputs.classes)))
    names, labels = _texts(outputs.classes.names), _texts(outputs.classes.labels)
    answered = tf.strings.reduce_join(tf.where(decision > 0, names + "|", ""), 1)
    lengths = tf.maximum(tf.strings.length(answered) - 1, 0)
    return {
        "probabilities": probabilities,
        "labels": tf.where(fine, tf.gather(labels, best), ""),
        "classes": tf.where(fine, tf.gather(names, best), ""),
        "scores": scores,
        "answer": tf.strings.substr(answered, tf.zeros_like(lengths), lengths),
        "decision": decision,
        "novelty": tf.where(fine, novelty, 0.0),
        "error": errors,
    }


def write_saved_model(
    members: Sequence[tuple[keras.Model, Protocol]],
    manifest: Manifest,
    folder: Path,
    sample: np.ndarray,
) -> None:
    """`sample` is one uint8 image, for the warm-up request."""
    models = [model for model, _ in members]
    graphs = [ProtocolGraph(model, protocol) for model, protocol in members]
    orders = class_orders([(m.name, g.outputs) for m, g in zip(models, graphs, strict=True)])
    judges = max(1, sum(graph.outputs.novelty_detector is not None for graph in graphs))

    def run(batch: tf.Tensor, decoders: Sequence[Decoder]) -> dict[str, tf.Tensor]:
        total, total_novelty, errors = 0.0, 0.0, tf.fill(tf.shape(batch)[:1], "")
        for graph, order, decode in zip(graphs, orders, decoders, strict=True):
            probabilities, novelty, own_errors = graph(batch, decode)
            total += tf.gather(probabilities, order, axis=1)
            total_novelty += novelty
            errors = tf.where(errors == "", own_errors, errors)
        return _response(manifest.outputs, total / len(graphs), total_novelty / judges, errors)

    def serve(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        return run(
            image_bytes,
            [
                partial(
                    decode_in_graph,
                    min_side=decoding_side(g.spec, max(g.scales)),
                    white_level=g.spec.white_level,
                )
                for g in graphs
            ],
        )

    def pixels(image: tf.Tensor) -> dict[str, tf.Tensor]:
        if _takes_whole_images(manifest):
            return run(image, [lambda one: (one, tf.constant(""))] * len(graphs))
        probabilities, novelty = graphs[0].network(image)
        return _response(manifest.outputs, probabilities, novelty, tf.fill(tf.shape(image)[:1], ""))

    shape = (None, None, None, 3) if _takes_whole_images(manifest) else models[0].inputs[0].shape
    inputs = {
        "serving_default": (serve, tf.TensorSpec([None], tf.string, "image_bytes")),
        "pixels": (pixels, tf.TensorSpec(shape, tf.float32, "image")),
    }
    # Plain variables only: tracking the Keras objects stores weights twice, and upsets the
    # Session loader that TF Serving uses.
    root = tf.Module()
    root.weights = [weight.value for model in models for weight in model.weights]
    signatures = {
        name: tf.function(function, autograph=False).get_concrete_function(spec)
        for name, (function, spec) in inputs.items()
    }
    tf.saved_model.save(
        root,
        str(folder),
        signatures,
        tf.saved_model.SaveOptions(experimental_custom_gradients=False),
    )
    (folder / _EXTRA).mkdir()
    (folder / _EXTRA / MANIFEST_NAME).write_text(manifest.to_json(), "utf-8")
    _write_warmup(folder / _EXTRA / "tf_serving_warmup_requests", encoded(sample, "JPEG"))


def _write_warmup(path: Path, image: bytes) -> None:
    from tensorflow_serving.apis import prediction_log_pb2

    log = prediction_log_pb2.PredictionLog()
    request = log.predict_log.request
    request.model_spec.signature_name = "serving_default"
    request.inputs["image_bytes"].CopyFrom(tf.make_tensor_proto([image]))
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(log.SerializeToString())


class SavedModelPredictor(ExportPredictor):
    """Runs through the Session loader, as TF Serving does."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(str(folder), manifest)
        graph = tf.Graph()
        self._session = tf.compat.v1.Session(graph=graph)
        weakref.finalize(self, self._session.close)
        with graph.as_default():
            meta_graph = tf.compat.v1.saved_model.loader.load(self._session, ["serve"], str(folder))
        self._signatures = meta_graph.signature_def

    def call(self, signature_name: str, batch: np.ndarray | list[bytes]) -> dict[str, np.ndarray]:
        signature = self._signatures[signature_name]
        (source,) = signature.inputs.values()
        fetches = {name: tensor.name for name, tensor in signature.outputs.items()}
        found = self._session.run(fetches, {source.name: batch})
        if error := next(filter(None, found["error"]), None):
            raise UserError(f"{self.name} refused an image: {error.decode()}.")
        return found

    def raw_outputs(self, crops: np.ndarray) -> dict[str, np.ndarray]:
        found = self.call("pixels", np.asarray(accompanied(crops)))
        return {name: rows[: len(crops)] for name, rows in found.items()}


class BakedPredictor(SavedModelPredictor):
    """An export that cuts its own views."""

    def views(self, image: Image.Image, protocol: Protocol) -> Views:
        baked = self.default_protocol
        if protocol.name != baked.name or protocol.scales not in (None, baked.scales):
            raise UserError(
                f"{self.name} has the protocol {baked.name} built in, and takes no other."
            )
        box = cover_box(self.spec.crop, max(baked.scales_for(self.spec)))
        if (
            baked.is_dense
            and math.prod(scaled_size(image.height, image.width, box)) > MAX_DENSE_PIXELS
        ):
            raise ImageError(TOO_LONG)
        return Views([np.asarray(image)], [1])

    def score(self, images: Sequence[Views]) -> Scores:
        return Scores.joined([self.run(views.crops[0][None]) for views in images])


def open_saved_model(path: Path) -> SavedModelPredictor:
    folder = newest_version(path) or path
    manifest = Manifest.from_json((folder / _EXTRA / MANIFEST_NAME).read_bytes())
    kind = BakedPredictor if _takes_whole_images(manifest) else SavedModelPredictor
    return kind(folder, manifest)
