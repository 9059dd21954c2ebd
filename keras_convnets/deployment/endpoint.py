"""What the TFLite and ONNX files share: one function from `image` to named outputs."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_convnets.core.architectures import STAGE_HEAD_PREFIX
from keras_convnets.models.description import output_spec
from keras_convnets.runtime.runner import MEANING_SCOPE, Output, Runner

_FLOAT_SCOPES = re.compile(rf"(^|[/;])({STAGE_HEAD_PREFIX}|{MEANING_SCOPE}(_\d+)?/)")


def output_names(model: keras.Model) -> list[str]:
    """In the file's order. A model that only ever answers its likeliest class has one output."""
    outputs, is_map = output_spec(model), len(model.outputs[0].shape) == 4
    names = ["score_map" if is_map else "probabilities"]
    if not is_map and (outputs.novelty_detector or outputs.thresholds or outputs.several_labels):
        names.append("decision")
    if outputs.novelty_detector:
        names.append("novelty")
    return names


def endpoint(model: keras.Model, weights_as_inputs: Sequence[keras.Variable] = ()) -> Any:
    """A `tf.function` of the float32 images, and then of a value for each of those weights."""
    runner = Runner(model, [Output.LOGITS, Output.PROBABILITIES, Output.NOVELTY])
    outputs, names = output_spec(model), output_names(model)

    def run(image: tf.Tensor, *values: tf.Tensor) -> dict[str, tf.Tensor]:
        with keras.StatelessScope(list(zip(weights_as_inputs, values, strict=True))):
            tensors = runner.on_tensors(image)
        probabilities, novelty = tensors[Output.PROBABILITIES], tensors[Output.NOVELTY]
        measured_novelty = novelty if outputs.novelty_detector else None
        results = {
            "score_map": tensors[Output.LOGITS],
            "probabilities": probabilities,
            "decision": outputs.decisions(probabilities, measured_novelty, keras.ops),
            "novelty": novelty,
        }
        return {name: results[name] for name in names}

    return tf.function(run, autograph=False)


def head_nodes[Node](
    nodes: Iterable[Node], describe: Callable[[Node], tuple[str, Iterable[Any], Iterable[Any]]]
) -> list[Node]:
    """The operations that int8 leaves in float: the head on every stage, and all after the scores.

    They are cheap, and their small differences are the very thing that they measure. `nodes` are
    in running order, and `describe` gives a node's name, inputs and outputs.
    """
    kept: list[Node] = []
    their_outputs: set[Any] = set()
    for node in nodes:
        name, inputs, outputs = describe(node)
        if _FLOAT_SCOPES.search(name) or their_outputs.intersection(inputs):
            kept.append(node)
            their_outputs.update(outputs)
    return kept
