"""oneDNN's kernels in our own graphs, on processors where TensorFlow leaves them off.

TensorFlow's switch holds for a whole process, and can stall other people's code. But the kernels
are there either way, as hidden twins of the plain operations. While one of our graphs is traced,
each result is taken from its twin, and the unused plain operation is later pruned. A gradient tape
still sees the plain one. Such a graph must never be exported, or compiled by XLA.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels, op_callbacks

from keras_convnets.runtime import cpu, hardware

AttrValue = tf.compat.v1.AttrValue

_TWINS = {
    "BatchMatMulV2": "_MklBatchMatMulV2",
    "Conv2D": "_MklNativeConv2D",
    "Conv2DBackpropFilter": "_MklNativeConv2DBackpropFilter",
    "Conv2DBackpropInput": "_MklNativeConv2DBackpropInput",
    "Conv3D": "_MklNativeConv3D",
    "FusedBatchNormGradV3": "_MklNativeFusedBatchNormGradV3",
    "FusedBatchNormV3": "_MklNativeFusedBatchNormV3",
    "MatMul": "_MklMatMul",
    "MaxPool": "_MklNativeMaxPool",
    "MaxPoolGrad": "_MklNativeMaxPoolGrad",
}
_FUSED = "_MklNativeFusedConv3D"


@cache
def borrows_kernels() -> bool:
    """A build of TensorFlow that lacks a twin keeps its plain kernels."""
    if not (cpu.overlooks_onednn() and hardware.vector_bits()):
        return False
    return all(kernels.get_registered_kernels_for_op(x).kernel for x in (*_TWINS.values(), _FUSED))


def runs_our_graphs() -> bool:
    """Whether oneDNN does, by TensorFlow's choice or by ours."""
    return hardware.vector_bits() is not None and (cpu.uses_onednn() or borrows_kernels())


@contextmanager
def borrowed_kernels() -> Iterator[None]:
    """For all that this thread traces meanwhile, loops and gradients included.

    It is not reentrant, and a strategy's threads share it. So it goes around `strategy.run`.
    """
    if borrows := borrows_kernels():
        op_callbacks.add_op_callback(_outputs_of_twin)
    try:
        yield
    finally:
        if borrows:
            op_callbacks.remove_op_callback(_outputs_of_twin)


def _outputs_of_twin(
    _kind: str, _inputs: Any, _attrs: Any, outputs: Sequence[tf.Tensor], graph: Any = None, **_: Any
) -> list[tf.Tensor] | None:
    """What replaces a new operation's outputs, or None to keep them."""
    if graph is None or not outputs or outputs[0].dtype != tf.float32:
        return None
    if not (twin := _twin_of(outputs[0].op)):
        return None
    name, inputs, attrs = twin
    attrs["_kernel"] = AttrValue(s=b"MklNameChangeOp")  # the label that the twins' kernels have
    results = graph.create_op(name, inputs, attrs=attrs).outputs[: len(outputs)]
    for result, output in zip(results, outputs, strict=True):
        result.set_shape(output.shape)
    return results


def _twin_of(op: tf.Operation) -> tuple[str, list[tf.Tensor], dict[str, Any]] | None:
    """Its name, inputs and attributes, as in TensorFlow's mkl_layout_pass.cc."""
    inputs = list(op.inputs)
    if op.type in _TWINS:
        attrs = dict(op.node_def.attr)
        if op.type in ("Conv2D", "Conv3D"):
            attrs["is_filter_const"] = AttrValue(b=inputs[1].op.type == "Const")
        if op.type in ("MaxPool", "MaxPoolGrad"):
            attrs["workspace_enabled"] = AttrValue(b=True)
        if op.type == "MaxPoolGrad":  # it reads where the forward pass found the maxima
            inputs.append(inputs[1].op.outputs[1])
        return _TWINS[op.type], inputs, attrs
    # A convolution takes in the bias and then the ReLU that follow it.
    source = inputs[0].op if inputs else op
    if (source.type, op.type) in ((_TWINS["Conv3D"], "BiasAdd"), (_FUSED, "Relu")):
        steps = AttrValue.ListValue(s=[b"BiasAdd", b"Relu"] if op.type == "Relu" else [b"BiasAdd"])
        attrs = {"num_args": AttrValue(i=1), "fused_ops": AttrValue(list=steps)}
        return _FUSED, [*source.inputs, *inputs[1:]], dict(source.node_def.attr) | attrs
    return None
