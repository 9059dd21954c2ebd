"""Importing TensorFlow only when a command needs it, and without its banners."""

import faulthandler
import gc
import logging
import os
import sys
import warnings
from functools import cache
from pathlib import Path
from types import ModuleType

import keras_convnets
from keras_convnets.runtime import cpu

_IS_QUIET = os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0"
# Keras imports these if they are installed, which takes seconds, though no command needs that.
_HIDDEN_FROM_KERAS = ("jax", "matplotlib", "pandas", "sklearn")


def _silence_native_logs() -> None:
    """Native code writes to descriptor 2 at any log level, so Python gets a copy of its own."""
    if sys.stderr is not sys.__stderr__:
        return
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    faulthandler.enable(sys.stderr, all_threads=False)  # a crash must still say something


@cache
def _configure_process() -> None:
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # TensorFlow leaves oneDNN off on plain AVX2. The library borrows it for its own graphs, but
    # a SavedModel or Grad-CAM needs it switched on for the process.
    if "tensorflow" not in sys.modules and "avx2" in cpu.flags():
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if _IS_QUIET:
        _silence_native_logs()


@cache
def _import_tensorflow() -> None:
    hidden = [name for name in _HIDDEN_FROM_KERAS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()  # imports make millions of objects and no garbage
    try:
        with warnings.catch_warnings(action="ignore" if _IS_QUIET else None):
            import keras  # noqa: F401

            from keras_convnets.runtime.hardware import take_gpu_memory_as_needed
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]
    take_gpu_memory_as_needed()
    if _IS_QUIET:
        for name in ("tensorflow", "absl", "tf2onnx", "huggingface_hub"):
            logging.getLogger(name).setLevel(logging.ERROR)


def library(*models: str) -> ModuleType:
    """Return `keras_convnets`, with TensorFlow unless `models` are all ONNX or TFLite files."""
    from keras_convnets.inference.formats import ONNX, TFLITE, format_of_existing

    _configure_process()
    if not models or any(format_of_existing(Path(x)) not in (ONNX, TFLITE) for x in models):
        _import_tensorflow()
    return keras_convnets
