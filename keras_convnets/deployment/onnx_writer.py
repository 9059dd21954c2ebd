"""Writing ONNX files, through tf2onnx."""

import logging
import math
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf

from keras_convnets.core.errors import UserError, import_extra
from keras_convnets.deployment.bias_correction import round_kernels
from keras_convnets.deployment.endpoint import endpoint, head_nodes, output_names
from keras_convnets.inference.manifest import MANIFEST_NAME, Manifest

_OPSET = 17
_WEIGHT_LEVELS = 64  # with `reduce_range`
# tf2onnx copies every constant many times over, so larger kernels join after the conversion.
_LARGE_KERNEL_SIZE = 100_000
_QUANTISED = [
    "Add", "Concat", "Conv", "Gemm", "GlobalAveragePool", "MatMul", "MaxPool", "Pad", "Relu"
]  # fmt: skip
_NOT_ARITHMETIC = {
    "Cast", "Constant", "DequantizeLinear", "Gather", "QuantizeLinear", "Reshape", "Shape",
    "Slice", "Squeeze", "Transpose", "Unsqueeze",
}  # fmt: skip


def write_onnx(
    model: keras.Model, manifest: Manifest, path: Path, calibration: np.ndarray
) -> dict[str, int]:
    """Write the file. int8 changes `model`, and returns a count of the operations left in float."""
    if manifest.precision == "int8":
        round_kernels(model, calibration, _WEIGHT_LEVELS)
    proto = _convert(model)
    onnx.helper.set_model_props(proto, {MANIFEST_NAME: manifest.to_json()})
    if manifest.precision == "float16":
        _store_as_float16(proto.graph)
    head = head_nodes(proto.graph.node, lambda node: (node.name, node.input, node.output))
    excluded = _lrn_sums(proto.graph) + [node.name for node in head]
    onnx.save(proto, path)
    if manifest.precision != "int8":
        return {}
    del proto, head
    _quantise(path, calibration, excluded)
    return _float_operations(onnx.load(path).graph)


def _lrn_sums(graph: Any) -> list[str]:
    """The convolutions over squares, which span too wide a range for int8."""
    squares = {n.output[0] for n in graph.node if n.op_type == "Mul" and n.input[0] == n.input[1]}
    return [node.name for node in graph.node if node.op_type == "Conv" and node.input[0] in squares]


def _float_operations(graph: Any) -> dict[str, int]:
    """In QDQ form, an operation runs in int8 if it lies between a dequantise and a quantise."""
    dequantised = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    requantised = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    arithmetic = [node for node in graph.node if node.op_type not in _NOT_ARITHMETIC]
    in_float = Counter(
        node.op_type
        for node in arithmetic
        if node.op_type not in _QUANTISED
        or not (node.input[0] in dequantised and node.output[0] in requantised)
    )
    return dict(in_float)


def _convert(model: keras.Model) -> Any:
    tf2onnx = import_extra("tf2onnx", "onnx")
    large = {
        f"kernel_{i}": w
        for i, w in enumerate(model.weights)
        if math.prod(w.shape) > _LARGE_KERNEL_SIZE
    }
    signature = [tf.TensorSpec(model.inputs[0].shape, tf.float32, "image")]
    signature += [tf.TensorSpec(weight.shape, tf.float32, name) for name, weight in large.items()]
    proto, _ = tf2onnx.convert.from_function(
        endpoint(model, list(large.values())), signature, _OPSET
    )
    graph = proto.graph
    if unmapped := {node.op_type for node in graph.node if not onnx.defs.has(node.op_type)}:
        raise UserError(f"ONNX has no equivalent of {', '.join(sorted(unmapped))}.")
    del graph.input[1:]
    for name, weight in large.items():
        (user,) = (node for node in graph.node if name in node.input)
        value = tf.convert_to_tensor(weight.value)
        if user.op_type in ("Transpose", "Reshape"):  # to ONNX's layout; runtimes want it stored so
            value = tf.transpose(value, (3, 2, 0, 1))
            name = user.output[0]
            graph.node.remove(user)
        graph.initializer.add(
            name=name,
            data_type=onnx.TensorProto.FLOAT,
            dims=value.shape,
            raw_data=memoryview(value).tobytes(),
        )
    graph.output.sort(key=lambda value: output_names(model).index(value.name))
    for value in (graph.input[0], *graph.output):
        axes = (
            ("batch", "height", "width") if value.name == "image" else ("batch", "rows", "columns")
        )
        for dimension, axis in zip(value.type.tensor_type.shape.dim, axes, strict=False):
            if not dimension.dim_value:
                dimension.dim_param = axis
    return proto


def _store_as_float16(graph: Any) -> None:
    """Halve the kernels, as TFLite's float16 does. The arithmetic stays float32."""
    kernels = {node.input[1] for node in graph.node if node.op_type in ("Conv", "MatMul", "Gemm")}
    for tensor in (tensor for tensor in graph.initializer if tensor.name in kernels):
        name, half = tensor.name, onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(half, f"{name}_half"))
        graph.node.insert(
            0, onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
        )


def _quantise(path: Path, calibration: np.ndarray, excluded: list[str]) -> None:
    quantization = import_extra("onnxruntime.quantization", "onnx")
    batches = ({"image": image[None].astype(np.float32)} for image in calibration)
    logging.disable(logging.WARNING)  # it advises a pre-processing step that tf2onnx has done
    try:
        quantization.quantize_static(
            path,
            path,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            op_types_to_quantize=_QUANTISED,
            nodes_to_exclude=excluded,
            per_channel=True,
            reduce_range=True,  # without VNNI, x86 saturates on sums of full 8-bit products
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
    finally:
        logging.disable(logging.NOTSET)
