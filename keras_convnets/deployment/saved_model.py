"""SavedModels for TF Serving."""

import io
import math
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from keras_convnets.data.geometry import cover_box, decoding_side, scaled_size
from keras_convnets.deployment.graph_decoding import decode_in_graph
from keras_convnets.deployment.graph_protocols import TOO_LONG, Decoder, ProtocolGraph
from keras_convnets.deployment.manifest import MANIFEST_NAME, ExportPredictor, Manifest
from keras_convnets.description import classes_of
from keras_convnets.errors import ImageError, UserError
from keras_convnets.inference.ensemble import class_orders
from keras_convnets.inference.protocols import Protocol
from keras_convnets.inference.views import MAX_DENSE_PIXELS, Views

_GRAPH_FILE = "saved_model.pb"
_EXTRA = "assets.extra"
_TOP = 5


def version_numbers(base: Path) -> list[int]:
    children = base.iterdir() if base.is_dir() else ()
    return [int(child.name) for child in children if child.name.isascii() and child.name.isdigit()]


def newest_version(path: Path) -> Path | None:
    """The SavedModel that `path` is, or the one that TF Serving would take from under it."""
    candidates = [path, *(path / str(n) for n in sorted(version_numbers(path), reverse=True))]
    return next((folder for folder in candidates if (folder / _GRAPH_FILE).is_file()), None)


def _takes_whole_images(manifest: Manifest) -> bool:
    return manifest.members > 1 or manifest.protocol != Protocol()


def encoded(pixels: np.ndarray, kind: str = "PNG") -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind)
    return buffer.getvalue()


def write_saved_model(
    models: Sequence[keras.Model], manifest: Manifest, folder: Path, sample: np.ndarray
) -> None:
    graphs = [ProtocolGraph(model, manifest.protocol) for model in models]
    orders = class_orders([(model.name, classes_of(model)) for model in models])

    def answer(probabilities: tf.Tensor, errors: tf.Tensor) -> dict[str, tf.Tensor]:
        fine = (errors == "")[:, None]
        probabilities = tf.where(fine, probabilities, 0.0)
        scores, best = tf.math.top_k(probabilities, min(_TOP, len(manifest.classes)))
        names, labels = (
            tf.where(
                fine,
                tf.gather([text.encode(errors="backslashreplace") for text in texts], best),
                "",
            )
            for texts in (manifest.classes.names, manifest.classes.labels)
        )
        return {
            "probabilities": probabilities,
            "labels": labels,
            "classes": names,
            "scores": scores,
            "error": errors,
        }

    def run(batch: tf.Tensor, decoders: Sequence[Decoder]) -> dict[str, tf.Tensor]:
        total, errors = 0.0, tf.fill(tf.shape(batch)[:1], "")
        for graph, order, decode in zip(graphs, orders, decoders, strict=True):
            probabilities, own_errors = graph(batch, decode)
            total += tf.gather(probabilities, order, axis=1)
            errors = tf.where(errors == "", own_errors, errors)
        return answer(total / len(graphs), errors)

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
        return answer(graphs[0].network(image), tf.fill(tf.shape(image)[:1], ""))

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

    def call(self, signature_name: str, batch: np.ndarray | list[bytes]) -> np.ndarray:
        signature = self._signatures[signature_name]
        (source,) = signature.inputs.values()
        fetches = [signature.outputs[name].name for name in ("probabilities", "error")]
        probabilities, errors = self._session.run(fetches, {source.name: batch})
        if error := next(filter(None, errors), None):
            raise UserError(f"{self.name} refused an image: {error.decode()}.")
        return probabilities

    def run(self, crops: np.ndarray) -> np.ndarray:
        return self.call("pixels", crops)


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

    def probabilities(self, images: Sequence[Views]) -> Iterator[np.ndarray]:
        return (self.run(views.crops[0][None])[0] for views in images)


def open_saved_model(path: Path) -> SavedModelPredictor:
    folder = newest_version(path) or path
    manifest = Manifest.from_json((folder / _EXTRA / MANIFEST_NAME).read_bytes())
    kind = BakedPredictor if _takes_whole_images(manifest) else SavedModelPredictor
    return kind(folder, manifest)
