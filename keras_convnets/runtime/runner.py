"""A network's forward pass, for everything but a training step."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_convnets.core.errors import UserError, suggest
from keras_convnets.core.outputs import Kind
from keras_convnets.models.description import ending_of, output_spec
from keras_convnets.models.graph import Call, Rule, all_layers, walk
from keras_convnets.models.layers.backend import require_tensorflow
from keras_convnets.models.layers.scores import ClassScores, dense_logits
from keras_convnets.models.rewrites import for_inference
from keras_convnets.runtime.kernels import InferenceKernels, run_plainly
from keras_convnets.runtime.onednn import borrowed_kernels
from keras_convnets.runtime.stalls import with_min_batch

# The name scope of all that follows the class scores, which int8 exports leave in float.
MEANING_SCOPE = "meaning"

_LEAST_PROBABILITY = 1e-7


class Output(StrEnum):
    """What can be asked for besides a layer's name. The brackets keep the two apart."""

    LOGITS = "<logits>"  # (batch, scores), or for a score map (batch, rows, columns, scores)
    PROBABILITIES = "<probabilities>"  # (batch, classes); a score map is averaged first
    EMBEDDING = "<embedding>"  # what the class scores are made from; without a top, the output
    NOVELTY = "<novelty>"  # (batch, 1): above 1 for an image unlike the training data


class _StopWalk(Exception):
    """Ends a walk early. The later layers may not even take an input of this size."""


class Runner:
    """Computes the `wanted` outputs of a model, as a dict with those keys.

    With a `precision` it runs a copy, rewritten for inference. Without, it runs the model's own
    layers, and follows later changes to their weights; but not to its convolutions and batch
    norms, if those are said to be `frozen`, which is quicker.
    """

    def __init__(
        self,
        model: keras.Model,
        wanted: Sequence[str],
        precision: str | None = None,
        frozen: bool = False,
    ) -> None:
        require_tensorflow()
        self.model = for_inference(model, precision) if precision else model
        self._frozen = frozen or precision is not None
        self._wanted, self._ending = list(wanted), ending_of(self.model)
        self._layers = {name for name in wanted if not isinstance(name, Output)}
        known = [layer.name for layer in all_layers(self.model)]
        for name in self._layers.difference(known):
            hint = suggest(name, known) or " model.summary() lists them."
            raise UserError(f"{model.name} has no layer {name!r}.{hint}")
        if {Output.LOGITS, Output.PROBABILITIES, Output.NOVELTY}.intersection(wanted):
            self._output_spec = output_spec(self.model)
        self._graph: Any = None
        self._lock = threading.Lock()

    def __call__(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """Return float32 arrays for a (batch, height, width, 3) uint8 array, of any valid size."""
        tensors = None
        with self._lock:
            if self._graph is None:
                run = borrowed_kernels()(self.in_float32)
                self._graph = tf.function(run, autograph=False).get_concrete_function(
                    tf.TensorSpec((None, *self.model.inputs[0].shape[1:]), tf.uint8)
                )
                # The first call optimises the graph, and threads would each do so on a copy.
                tensors = self._graph(tf.constant(images))
        tensors = tensors or self._graph(tf.constant(images))
        return {name: value.numpy() for name, value in tensors.items()}

    def in_float32(self, inputs: Any) -> dict[str, tf.Tensor]:
        """Return float32 tensors for a batch inside a graph, by the quickest kernels."""
        kernels = InferenceKernels(self.model, self._frozen, self._layers)
        run = partial(self.on_tensors, run_layer=kernels)
        tensors = run(inputs) if kernels.has_only_constants else with_min_batch(run, inputs)
        return {name: tf.cast(y, tf.float32) for name, y in tensors.items()}

    def on_tensors(self, inputs: Any, run_layer: Rule = run_plainly) -> dict[str, tf.Tensor]:
        """Return tensors by the layers' own operations, for a gradient tape or an export."""
        tensors: dict[str, tf.Tensor] = {}
        only_layers = len(self._layers) == len(self._wanted)

        def rule(call: Call) -> tf.Tensor:
            y = self._run_ending(call, tensors)
            y = run_layer(call) if y is None else y
            if call.layer.name in self._layers:
                tensors.setdefault(call.layer.name, y)
            if only_layers and len(tensors.keys() & self._layers) == len(self._layers):
                raise _StopWalk
            return y

        with suppress(_StopWalk):
            pixels = tf.nest.map_structure(pixels_as_floats, inputs)
            output = tf.nest.flatten(walk(self.model, pixels, rule))[0]
            with tf.name_scope(MEANING_SCOPE):
                self._complete(tensors, output)
        return {name: tensors[name] for name in self._wanted}

    def _run_ending(self, call: Call, tensors: dict[str, tf.Tensor]) -> tf.Tensor | None:
        """Note the embedding and the logits. Return the layer's output, if that took running it."""
        layer, ending = call.layer, self._ending
        if layer is ending.scorer and ending.gives_logits is not None:
            tensors[Output.EMBEDDING] = call.input
        if layer is ending.last and ending.activation in ("softmax", "sigmoid"):
            if type(layer) in (keras.layers.Dense, ClassScores):
                tensors[Output.LOGITS] = dense_logits(layer, call.input)
                return layer.activation(tensors[Output.LOGITS])
            if not isinstance(layer, keras.layers.Dense):
                tensors[Output.LOGITS] = call.input
        return None

    def _complete(self, tensors: dict[str, tf.Tensor], output: tf.Tensor) -> None:
        """Add the logits, probabilities and novelty that follow from the model's first output."""
        tensors.setdefault(Output.EMBEDDING, output)
        if set(self._wanted) <= tensors.keys() - {Output.LOGITS}:
            return
        kind = self._output_spec.kind
        if Output.LOGITS not in tensors:
            tensors[Output.LOGITS] = (
                output if self._ending.gives_logits else _logits_of(output, kind)
            )
        tensors[Output.LOGITS] = tf.cast(tensors[Output.LOGITS], tf.float32)
        tensors[Output.PROBABILITIES] = _probabilities_of(_as_rows(tensors[Output.LOGITS]), kind)
        if Output.NOVELTY in self._wanted:
            tensors[Output.NOVELTY] = self._novelty(tensors)

    def _novelty(self, tensors: dict[str, tf.Tensor]) -> tf.Tensor:
        if self._output_spec.novelty_detector is None:
            return 0 * tensors[Output.PROBABILITIES][:, :1]
        embedding = _as_rows(tf.cast(tensors[Output.EMBEDDING], tf.float32))
        detector = self._output_spec.novelty_detector
        return detector.novelty(embedding, tensors[Output.PROBABILITIES], keras.ops)


def pixels_as_floats(x: tf.Tensor) -> tf.Tensor:
    return x if x.dtype.is_floating else tf.cast(x, tf.float32)


def _as_rows(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(values, (1, 2)) if values.shape.rank == 4 else values


def _probabilities_of(logits: tf.Tensor, kind: Kind) -> tf.Tensor:
    if kind is Kind.ONE_CLASS:
        return tf.nn.softmax(logits)
    return tf.sigmoid(tf.concat([-logits, logits], -1) if kind is Kind.YES_OR_NO else logits)


def _logits_of(output: tf.Tensor, kind: Kind) -> tf.Tensor:
    """For a model whose probabilities come from no activation that we know."""
    clipped = tf.clip_by_value(
        tf.cast(output, tf.float32), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY
    )
    return tf.math.log(clipped if kind is Kind.ONE_CLASS else clipped / (1 - clipped))
