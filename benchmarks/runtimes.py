"""Exports in their own runtimes, without TensorFlow in the process."""

import os

import numpy as np

from benchmarks.work import Work, repeated


def litert(path: str, times: int) -> Work:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=os.cpu_count())
    interpreter.allocate_tensors()
    (source,) = interpreter.get_input_details()
    image = np.random.default_rng(0).integers(0, 256, source["shape"], np.uint8)
    interpreter.set_tensor(source["index"], image)
    return repeated(interpreter.invoke, times)


def onnx_runtime(path: str, times: int) -> Work:
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    shape = [size if isinstance(size, int) else 1 for size in session.get_inputs()[0].shape]
    image = np.random.default_rng(0).uniform(0, 255, shape).astype("float32")
    return repeated(lambda: session.run(None, {"image": image}), times, shape[0])
