"""What this machine computes fastest in."""

from functools import cache
from pathlib import Path

import tensorflow as tf

_CPU_INFO = Path("/proc/cpuinfo")
_CPU_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16"}


@cache
def fastest_precision() -> str:
    """The quickest of bfloat16, float16 and float32 that every device has hardware for."""
    gpus = tf.config.get_visible_devices("GPU")
    if gpus:
        details = map(tf.config.experimental.get_device_details, gpus)
        oldest = min(detail.get("compute_capability", (0, 0)) for detail in details)
        return "bfloat16" if oldest >= (8, 0) else "float16" if oldest >= (7, 0) else "float32"
    flags = _CPU_INFO.read_text().split() if _CPU_INFO.exists() else []
    return "bfloat16" if _CPU_BFLOAT16_FLAGS.intersection(flags) else "float32"
