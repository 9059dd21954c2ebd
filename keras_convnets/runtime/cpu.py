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


def overlooks_onednn() -> bool:
    """Whether TensorFlow leaves oneDNN off where it would be quicker, and nobody chose that."""
    return not os.environ.get("TF_ENABLE_ONEDNN_OPTS") and not uses_onednn() and "avx2" in flags()


def reuse_tensor_memory() -> None:
    """Have TensorFlow keep freed memory for its next tensors, as it does wherever oneDNN is on.

    Fresh pages take a third of a large network's time. This changes no result, and has no effect
    once TensorFlow has made a tensor.
    """
    if overlooks_onednn():
        os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "1")
        os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**24))  # or it stops at 64 GB
