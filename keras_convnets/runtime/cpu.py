"""The CPU's instructions, and the choices that follow from them. It needs no TensorFlow."""

import os
import platform
from functools import cache
from pathlib import Path

BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16"}

_INFO = Path("/proc/cpuinfo")
_ONEDNN_FLAGS = {"avx_vnni", "avx512_vnni", *BFLOAT16_FLAGS}


@cache
def flags() -> set[str]:
    """What the processor has, as far as Linux tells."""
    return set(_INFO.read_text().split()) if _INFO.exists() else set()


def usable_flags() -> set[str]:
    is_limited = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith("AVX2")
    return set() if is_limited else flags()


@cache
def uses_onednn() -> bool:
    """Whether TensorFlow runs oneDNN's kernels on an x86 processor, by its rule in port.cc."""
    if choice := os.environ.get("TF_ENABLE_ONEDNN_OPTS"):
        return choice.lower() in ("1", "true")
    return platform.system() == "Windows" or bool(_ONEDNN_FLAGS & flags())
