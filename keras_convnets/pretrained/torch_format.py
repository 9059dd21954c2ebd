"""timm's and torchvision's state dictionaries, from `.safetensors` or `.pth` files."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from keras_convnets.errors import import_extra
from keras_convnets.pretrained.weights import OUTPUT_LAYER
from keras_convnets.specs import ImageSpec

Arrays = dict[str, list[Any]]
State = Mapping[str, Any]

_SLAB = 32
_GOOGLENET_INPUT = ImageSpec(mean=(127.5,) * 3, std=(127.5,) * 3)
_BRANCHES = {
    "branch1": "1x1",
    "branch2.0": "3x3_reduce",
    "branch2.1": "3x3",
    "branch3.0": "5x5_reduce",
    "branch3.1": "5x5",
    "branch4.1": "pool_proj",
}
# Ours: timm's, torchvision's.
_VGG_HEAD = {
    "fc1": ("pre_logits.fc1", "classifier.0"),
    "fc2": ("pre_logits.fc2", "classifier.3"),
    OUTPUT_LAYER: ("head.fc", "classifier.6"),
}


def read_safetensors(path: Path) -> tuple[Arrays, ImageSpec]:
    return _convert(safetensors.numpy.load_file(path))


def read_pth(path: Path) -> tuple[Arrays, ImageSpec]:
    # weights_only admits tensors and plain containers, and runs no code from the file.
    state = import_extra("torch", "torch").load(path, map_location="cpu", weights_only=True)
    return _convert({key: tensor.detach().float().numpy() for key, tensor in state.items()})


def _convert(state: State) -> tuple[Arrays, ImageSpec]:
    if "features.0.weight" in state:
        return _vgg(state), ImageSpec()
    return _googlenet(state), _GOOGLENET_INPUT


def _kernel(weight: np.ndarray) -> np.ndarray:
    """From (out, in, height, width) or (out, in), in slabs that stay in the processor's cache."""
    turned = weight.transpose((2, 3, 1, 0) if weight.ndim == 4 else (1, 0))
    kernel = np.empty(turned.shape, weight.dtype)
    for start in range(0, len(weight), _SLAB):
        kernel[..., start : start + _SLAB] = turned[..., start : start + _SLAB]
    return kernel


def _batch_norm(state: State, prefix: str) -> list[Any]:
    return [state[f"{prefix}.{key}"] for key in ("weight", "bias", "running_mean", "running_var")]


def _vgg(state: State) -> Arrays:
    arrays: Arrays = {}
    matches = (re.fullmatch(r"features\.(\d+)\.weight", key) for key in state)
    positions = sorted(int(match[1]) for match in matches if match and state[match[0]].ndim == 4)
    batch_norm = "features.1.running_mean" in state
    block, index, next_in_block = 0, 0, None
    for position in positions:
        block, index = (block, index + 1) if position == next_in_block else (block + 1, 1)
        next_in_block = position + (3 if batch_norm else 2)  # a pool would take one more place
        name, prefix = f"block{block}_conv{index}", f"features.{position}"
        arrays[name] = [_kernel(state[f"{prefix}.weight"]), state[f"{prefix}.bias"]]
        if batch_norm:
            arrays[f"{name}_bn"] = _batch_norm(state, f"features.{position + 1}")
    channels = len(state[f"features.{positions[-1]}.bias"])
    for name, prefixes in _VGG_HEAD.items():
        for prefix in (prefix for prefix in prefixes if f"{prefix}.weight" in state):
            weight, bias = state[f"{prefix}.weight"], state[f"{prefix}.bias"]
            if name == "fc1":  # torch flattens channels first
                side = math.isqrt(weight[0].size // channels)
                weight = weight.reshape(len(bias), channels, side, side)
            arrays[name] = [_kernel(weight).reshape(-1, len(bias)), bias]
    return arrays


def _googlenet(state: State) -> Arrays:
    """The auxiliary heads are left out: the published ones are untrained."""
    units = {"conv1": "conv1", "conv2": "conv2_reduce", "conv3": "conv2"}
    for block in {key.split(".")[0] for key in state if key.startswith("inception")}:
        for branch, part in _BRANCHES.items():
            units[f"{block}.{branch}"] = f"inception_{block[-2:]}_{part}"
    arrays: Arrays = {OUTPUT_LAYER: [_kernel(state["fc.weight"]), state["fc.bias"]]}
    for theirs, ours in units.items():
        arrays[ours] = [_kernel(state[f"{theirs}.conv.weight"])]
        arrays[f"{ours}_bn"] = _batch_norm(state, f"{theirs}.bn")
    return arrays
