"""Writing TFLite files for LiteRT, with built-in operations only."""

import contextlib
import copy
import io
import re
import tempfile
import warnings
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_convnets.core.errors import import_extra
from keras_convnets.deployment.bias_correction import round_kernels
from keras_convnets.deployment.endpoint import endpoint, head_nodes, output_names
from keras_convnets.deployment.tflite_metadata import (
    LABELS_FILE,
    METADATA_NAME,
    NOVELTY_LABEL_FILE,
    classifier_metadata,
)
from keras_convnets.inference.manifest import MANIFEST_NAME, Manifest
from keras_convnets.models.graph import all_layers
from keras_convnets.models.layers.normalization import LocalResponseNorm

_WEIGHT_LEVELS = 127
_LEAST_HALVED_VALUES = 4096


def _litert(module: str) -> Any:
    return import_extra(f"ai_edge_litert.{module}", "tflite")


def write_tflite(
    model: keras.Model, manifest: Manifest, path: Path, calibration: np.ndarray
) -> dict[str, int]:
    """Write the file. int8 changes `model`, and returns a count of the operations left in float."""
    tools, schema = _litert("tools.flatbuffer_utils"), _litert("schema_py_generated")
    if manifest.precision == "int8":
        round_kernels(model, calibration, _WEIGHT_LEVELS)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        # Through a SavedModel: from a bare function the converter loses the weights.
        root = tf.Module()
        root.weights = [weight.value for weight in model.weights]
        spec = tf.TensorSpec((None, *manifest.spec.crop, 3), tf.float32, "image")
        tf.saved_model.save(root, folder, endpoint(model).get_concrete_function(spec))
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            content = _convert(folder, manifest.precision, calibration, _lrn_scopes(model))
    flat = tools.convert_bytearray_to_object(content)
    graph = flat.subgraphs[0]
    source = graph.tensors[graph.inputs[0]]
    source.name, names = "image", output_names(model)
    by_name = {output.name.decode(): output.tensorIndex for output in flat.signatureDefs[0].outputs}
    graph.outputs = [by_name[name] for name in names]
    for name in names:
        graph.tensors[by_name[name]].name = name
    if manifest.precision == "int8":
        # The first operation quantises its input, and takes plain pixels just as well.
        source.type, source.quantization = schema.TensorType.UINT8, schema.QuantizationParametersT()
        source.quantization.scale, source.quantization.zeroPoint = [1.0], [0]
        _store_floats_as_float16(flat)

    entry, buffer = schema.MetadataT(), schema.BufferT()
    entry.name, entry.buffer = METADATA_NAME, len(flat.buffers)
    buffer.data = np.frombuffer(classifier_metadata(model.name, names), np.uint8)
    flat.buffers.append(buffer)
    flat.metadata.append(entry)
    path.write_bytes(tools.convert_object_to_bytearray(flat))
    with zipfile.ZipFile(path, "a") as archive:  # the convention for files that go with a model
        lines = (" ".join(label.splitlines()) + "\n" for label in manifest.outputs.classes.labels)
        archive.writestr(LABELS_FILE, "".join(lines).encode(errors="backslashreplace"))
        if "novelty" in names:
            archive.writestr(NOVELTY_LABEL_FILE, "novelty\n")
        archive.writestr(MANIFEST_NAME, manifest.to_json())
    if manifest.precision != "int8":
        return {}
    in_float = Counter(
        tools.opcode_to_name(flat, operation.opcodeIndex)
        for operation in graph.operators
        if graph.tensors[operation.outputs[0]].type == schema.TensorType.FLOAT32
    )
    del in_float["DEQUANTIZE"]
    return dict(in_float)


def _store_floats_as_float16(flat: Any) -> None:
    """Halve the weights of what int8 leaves in float. The runtime widens them once, on loading."""
    schema, graph = _litert("schema_py_generated"), flat.subgraphs[0]
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.DEQUANTIZE
    code.version = 3  # the first that takes float16
    flat.operatorCodes.append(code)
    halved: set[int] = set()  # equal tensors share a buffer
    for index, tensor in enumerate(list(graph.tensors)):
        buffer = flat.buffers[tensor.buffer]
        if tensor.type != schema.TensorType.FLOAT32 or buffer.data is None:
            continue
        if np.prod(tensor.shape) < _LEAST_HALVED_VALUES:
            continue
        if tensor.buffer not in halved:
            halved.add(tensor.buffer)
            buffer.data = np.frombuffer(buffer.data, "<f4").astype("<f2").view(np.uint8)
        half, widen = copy.copy(tensor), schema.OperatorT()
        half.type, half.name, tensor.buffer = schema.TensorType.FLOAT16, tensor.name + b"_half", 0
        widen.opcodeIndex = len(flat.operatorCodes) - 1
        widen.inputs, widen.outputs = [len(graph.tensors)], [index]
        graph.tensors.append(half)
        graph.operators.insert(0, widen)


def _lrn_scopes(model: keras.Model) -> str:
    """A pattern for the operations of LRN layers, whose squares span too wide a range for int8."""
    layers = (layer for layer in all_layers(model) if isinstance(layer, LocalResponseNorm))
    return "|".join(rf"(^|[/;]){re.escape(layer.name)}(_\d+)?/" for layer in layers)


def _convert(folder: str, precision: str, calibration: np.ndarray, lrn_scopes: str) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(folder)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    if precision != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if precision == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if precision != "int8":
        return converter.convert()
    converter.representative_dataset = lambda: ([x[None].astype(np.float32)] for x in calibration)
    return _quantise(converter, lrn_scopes)


def _quantise(converter: tf.lite.TFLiteConverter, lrn_scopes: str) -> bytes:
    """The debugger is the converter's public way to leave chosen operations in float."""
    tools = _litert("tools.flatbuffer_utils")
    # An int8 softmax would round every probability below 1/512 to zero.
    options = tf.lite.experimental.QuantizationDebugOptions(denylisted_ops=["SOFTMAX"])
    debugger = tf.lite.experimental.QuantizationDebugger(converter=converter, debug_options=options)
    flat = tools.convert_bytearray_to_object(debugger.calibrated_model)
    graph = flat.subgraphs[0]
    outputs = [graph.tensors[operation.outputs[0]] for operation in graph.operators]

    def name_of(operation: Any) -> str:
        return graph.tensors[operation.outputs[0]].name.decode()

    head = head_nodes(graph.operators, lambda op: (name_of(op), op.inputs, op.outputs))
    lrn = [op for op in graph.operators if lrn_scopes and re.search(lrn_scopes, name_of(op))]
    options.denylisted_nodes = list(map(name_of, head + lrn))
    # A branch that never fired would get a scale so small that XNNPACK refuses the model.
    ranges = (x.quantization for x in outputs if x.quantization and x.quantization.max is not None)
    if dead := [limits for limits in ranges if limits.max[0] - limits.min[0] < 1e-6]:
        for limits in dead:
            limits.max = limits.min + 1
        debugger.calibrated_model = bytes(tools.convert_object_to_bytearray(flat))
    return debugger.get_nondebug_quantized_model()
