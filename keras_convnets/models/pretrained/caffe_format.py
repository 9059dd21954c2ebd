"""BVLC's GoogLeNet, as the ONNX model zoo converted it from Caffe."""

from pathlib import Path

from keras_convnets.core.architectures import OUTPUT_LAYER
from keras_convnets.core.errors import UserError
from keras_convnets.core.specs import ImageSpec
from keras_convnets.models.pretrained.weights import Arrays

_INPUT = ImageSpec(mean=(104.0, 117.0, 123.0), std=(1.0, 1.0, 1.0), bgr=True)
_STEM = {"conv1/7x7_s2": "conv1", "conv2/3x3_reduce": "conv2_reduce", "conv2/3x3": "conv2"}
_CLASSIFIER = "loss3/classifier"


def read_onnx(path: Path) -> tuple[Arrays, ImageSpec]:
    import onnx  # slow to import, and most programs never need it

    graph = onnx.load(path, load_external_data=False).graph
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    if f"{_CLASSIFIER}_b_0" not in tensors:
        raise UserError(f"{path} is not BVLC's GoogLeNet, the only ONNX file that gives weights.")
    arrays: Arrays = {"lrn1": [], "lrn2": []}
    for node in graph.node:
        if node.op_type == "Conv":
            kernel, bias = (tensors[name] for name in node.input[1:])
            theirs = node.input[1].removesuffix("_w_0")
            arrays[_STEM.get(theirs, theirs.replace("/", "_"))] = [
                kernel.transpose(2, 3, 1, 0),
                bias,
            ]
    bias = tensors[f"{_CLASSIFIER}_b_0"]
    # Caffe stores it as 1 x 1 x classes x features, and graph optimisers rename it.
    product = next(node for node in graph.node if node.op_type == "Gemm")
    kernel = tensors[product.input[1] if product.input[1] in tensors else f"{_CLASSIFIER}_w_0"]
    arrays[OUTPUT_LAYER] = [kernel.reshape(len(bias), -1).T, bias]
    return arrays, _INPUT
