"""This machine's processors: what they compute fastest in, and how TensorFlow may use them."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import tensorflow as tf

from keras_convnets.runtime import cpu

# What NVIDIA's driver provides on Linux, and under WSL.
_NVIDIA_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1"))


@cache
def fastest_precision() -> str:
    """The quickest of bfloat16, float16 and float32 that every device has hardware for."""
    gpus = tf.config.get_visible_devices("GPU")
    if gpus:
        details = map(tf.config.experimental.get_device_details, gpus)
        oldest = min(detail.get("compute_capability", (0, 0)) for detail in details)
        return "bfloat16" if oldest >= (8, 0) else "float16" if oldest >= (7, 0) else "float32"
    return "bfloat16" if cpu.BFLOAT16_FLAGS & cpu.usable_flags() else "float32"


@cache
def vector_bits() -> int | None:
    """The width of the x86 vectors that networks run on; None on a GPU or another processor."""
    if tf.config.get_visible_devices("GPU") or platform.machine() not in ("x86_64", "AMD64"):
        return None
    return 512 if "avx512f" in cpu.usable_flags() else 256


def has_unusable_gpu() -> bool:
    """Whether there is an NVIDIA GPU that TensorFlow cannot open, and that nobody hid from it."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    is_present = any(file.exists() for file in _NVIDIA_DRIVER_FILES)
    return is_present and not is_hidden and not tf.config.list_physical_devices("GPU")


def take_gpu_memory_as_needed() -> None:
    """TensorFlow would otherwise claim all of it. If the GPUs are set up already, they stay so."""
    with suppress(RuntimeError, ValueError):
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)


@contextmanager
def exact_float32() -> Iterator[None]:
    """Switch off TensorFloat-32, with which recent GPUs round float32 products to 10 bits."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
