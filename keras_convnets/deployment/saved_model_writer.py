"""Writing SavedModels for TF Serving."""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.images.geometry import decoding_side
from keras_convnets.deployment.serving_graph.decoding import decode_in_graph
from keras_convnets.deployment.serving_graph.protocol_graph import Decoder, ProtocolGraph
from keras_convnets.inference.ensemble import class_orders
from keras_convnets.inference.formats import EXTRA_ASSETS
from keras_convnets.inference.manifest import MANIFEST_NAME, Manifest
from keras_convnets.inference.protocols import Protocol

_TOP = 5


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
    is_usable = (errors == "")[:, None]
    decision = tf.where(is_usable, outputs.decisions(probabilities, novelty, keras.ops), 0.0)
    probabilities = tf.where(is_usable, probabilities, 0.0)
    scores, best = tf.math.top_k(probabilities, min(_TOP, len(outputs.classes)))
    names, labels = _texts(outputs.classes.names), _texts(outputs.classes.labels)
    answered = tf.strings.reduce_join(tf.where(decision > 0, names + "|", ""), 1)
    lengths = tf.maximum(tf.strings.length(answered) - 1, 0)
    return {
        "probabilities": probabilities,
        "labels": tf.where(is_usable, tf.gather(labels, best), ""),
        "classes": tf.where(is_usable, tf.gather(names, best), ""),
        "scores": scores,
        "answer": tf.strings.substr(answered, tf.zeros_like(lengths), lengths),
        "decision": decision,
        "novelty": tf.where(is_usable, novelty, 0.0),
        "error": errors,
    }


def _file_decoder(graph: ProtocolGraph) -> Decoder:
    side = decoding_side(graph.spec, max(graph.scales))
    return partial(decode_in_graph, min_side=side, white_level=graph.spec.white_level)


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
    detectors = max(1, sum(graph.outputs.novelty_detector is not None for graph in graphs))

    def run(batch: tf.Tensor, decoders: Sequence[Decoder]) -> dict[str, tf.Tensor]:
        total, total_novelty, errors = 0.0, 0.0, tf.fill(tf.shape(batch)[:1], "")
        for graph, order, decode in zip(graphs, orders, decoders, strict=True):
            probabilities, novelty, own_errors = graph(batch, decode)
            total += tf.gather(probabilities, order, axis=1)
            total_novelty += novelty
            errors = tf.where(errors == "", own_errors, errors)
        return _response(manifest.outputs, total / len(graphs), total_novelty / detectors, errors)

    def serve(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        return run(image_bytes, list(map(_file_decoder, graphs)))

    def pixels(image: tf.Tensor) -> dict[str, tf.Tensor]:
        if manifest.takes_whole_images:
            return run(image, [lambda one: (one, tf.constant(""))] * len(graphs))
        probabilities, novelty = graphs[0].network(image)
        return _response(manifest.outputs, probabilities, novelty, tf.fill(tf.shape(image)[:1], ""))

    shape = (None, None, None, 3) if manifest.takes_whole_images else models[0].inputs[0].shape
    inputs = {
        "serving_default": (serve, tf.TensorSpec([None], tf.string, "image_bytes")),
        "pixels": (pixels, tf.TensorSpec(shape, tf.float32, "image")),
    }
    # Plain variables only: tracking the Keras objects stores weights twice, and upsets the
    # Session loader that TF Serving uses.
    root = tf.Module()
    root.weights = [weight.value for graph in graphs for weight in graph.variables]
    signatures = {
        name: tf.function(function, autograph=False).get_concrete_function(spec)
        for name, (function, spec) in inputs.items()
    }
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(folder), signatures, options)
    (folder / EXTRA_ASSETS).mkdir()
    text = replace(manifest, constant_kernels=True).to_json()
    (folder / EXTRA_ASSETS / MANIFEST_NAME).write_text(text, "utf-8")
    _write_warmup(folder / EXTRA_ASSETS / "tf_serving_warmup_requests", encoded(sample, "JPEG"))


def _write_warmup(path: Path, image: bytes) -> None:
    from tensorflow_serving.apis import prediction_log_pb2

    log = prediction_log_pb2.PredictionLog()
    request = log.predict_log.request
    request.model_spec.signature_name = "serving_default"
    request.inputs["image_bytes"].CopyFrom(tf.make_tensor_proto([image]))
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(log.SerializeToString())
