"""A TFLite file, run one operation at a time in the float16 of a phone's GPU.

Every weight and every operation's result is rounded to float16, with subnormals flushed to zero,
and so is each product within a matrix product. Sums within one operation are in float32. An int8
tensor is held as the float that it stands for, as in the GPU delegate.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

_TYPES = {0: "<f4", 1: "<f2", 2: "<i4", 3: "u1", 4: "<i8", 6: "?", 9: "i1"}  # `TensorType`
_PADDINGS = {schema.Padding.SAME: "SAME", schema.Padding.VALID: "VALID"}
_PLAIN = {
    "ABS": np.abs,
    "ADD": np.add,
    "CAST": np.float32,
    "DEQUANTIZE": np.asarray,
    "DIV": np.divide,
    "GREATER_EQUAL": np.greater_equal,
    "LESS_EQUAL": np.less_equal,
    "LOGISTIC": tf.sigmoid,
    "MAXIMUM": np.maximum,
    "MUL": np.multiply,
    "PAD": np.pad,
    "QUANTIZE": np.asarray,
    "RESHAPE": np.reshape,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "SOFTMAX": tf.nn.softmax,
    "SQRT": np.sqrt,
    "SQUARE": np.square,
    "SUB": np.subtract,
    "TRANSPOSE": np.transpose,
}
_REDUCTIONS = {"MEAN": np.mean, "REDUCE_MAX": np.max, "SUM": np.sum}
_WITH_OPTIONS = (
    "BATCH_MATMUL CONCATENATION CONV_2D FULLY_CONNECTED GATHER MAX_POOL_2D STRIDED_SLICE"
)
# Each has its case in the delegate's `gpu_compatibility.cc`. Look there before adding one.
OPERATIONS = {*_PLAIN, *_REDUCTIONS, *_WITH_OPTIONS.split()}


def in_float16(values):
    normal = values * ~(np.abs(values) < np.finfo(np.float16).smallest_normal)
    with np.errstate(over="ignore"):
        return normal.astype(np.float16).astype(np.float32)


def operations_of(path):
    """The file's (name, options, inputs' ranks) for each operation."""
    flat = flatbuffer_utils.convert_bytearray_to_object(Path(path).read_bytes())
    graph = flat.subgraphs[0]
    return [
        (
            flatbuffer_utils.opcode_to_name(flat, x.opcodeIndex),
            x.builtinOptions,
            [len(graph.tensors[i].shape) for i in x.inputs if graph.tensors[i].shape is not None],
        )
        for x in graph.operators
    ]


class SimulatedGpu:
    def __init__(self, path, rounded=in_float16):
        self._flat = flatbuffer_utils.convert_bytearray_to_object(Path(path).read_bytes())
        self._graph, self._rounded = self._flat.subgraphs[0], rounded
        self._constants = {-1: np.float32(0)}  # an absent bias
        for index, tensor in enumerate(self._graph.tensors):
            if (data := self._flat.buffers[tensor.buffer].data) is not None:
                shape = () if tensor.shape is None else tensor.shape
                values = np.frombuffer(data, _TYPES[tensor.type]).reshape(shape)
                if grid := _grid_of(tensor):
                    values = (values - grid[1]) * grid[0]
                self._constants[index] = rounded(values) if values.dtype.kind == "f" else values

    def __call__(self, image):
        """The outputs by name, for one (height, width, 3) image."""
        graph = self._graph
        values = {**self._constants, graph.inputs[0]: np.float32(image[None])}
        for operation in graph.operators:
            name = flatbuffer_utils.opcode_to_name(self._flat, operation.opcodeIndex)
            options, (output,) = operation.builtinOptions, operation.outputs
            with np.errstate(all="ignore"):
                y = np.float32(self._run(name, options, *(values[i] for i in operation.inputs)))
            if activation := getattr(options, "fusedActivationFunction", 0):
                assert activation == schema.ActivationFunctionType.RELU
                y = np.maximum(y, 0)
            if grid := _grid_of(graph.tensors[output]):
                y = (np.clip(np.round(y / grid[0]) + grid[1], -128, 127) - grid[1]) * grid[0]
            values[output] = self._rounded(y)
        return {graph.tensors[i].name.decode(): values[i] for i in graph.outputs}

    def _run(self, name, options, *inputs):
        if name in _PLAIN:
            return _PLAIN[name](*inputs)
        x, *others = inputs
        if name in _REDUCTIONS:
            return _REDUCTIONS[name](x, tuple(np.ravel(others[0])), keepdims=options.keepDims)
        if name in ("CONV_2D", "MAX_POOL_2D"):
            strides, padding = (options.strideH, options.strideW), _PADDINGS[options.padding]
            if name == "CONV_2D":
                kernel = others[0].transpose(1, 2, 3, 0)
                return tf.nn.conv2d(x, kernel, strides, padding) + others[1]
            return tf.nn.max_pool2d(
                x, (options.filterHeight, options.filterWidth), strides, padding
            )
        if name == "FULLY_CONNECTED":
            return self._product(x, others[0].T) + others[1]
        if name == "BATCH_MATMUL":
            y = others[0].swapaxes(-1, -2) if options.adjY else others[0]
            return self._product(x.swapaxes(-1, -2) if options.adjX else x, y)
        if name == "CONCATENATION":
            return np.concatenate(inputs, options.axis)
        if name == "GATHER":
            return np.take(x, others[0], options.axis)
        assert name == "STRIDED_SLICE", name
        return tf.strided_slice(x, *others, options.beginMask, options.endMask)

    def _product(self, x, y):
        return self._rounded(x[..., None] * y[..., None, :, :]).sum(-2)


def _grid_of(tensor):
    """A quantised tensor's scale and zero point, shaped to broadcast."""
    grid = tensor.quantization
    if grid is None or grid.scale is None:
        return None
    shape = np.where(np.arange(len(tensor.shape)) == grid.quantizedDimension, -1, 1)
    return np.float32(grid.scale).reshape(shape), np.float32(grid.zeroPoint).reshape(shape)
