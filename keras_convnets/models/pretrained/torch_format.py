"""timm's and torchvision's state dictionaries, from `.safetensors` or `.pth` files."""

import json
import math
import pickle
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from keras import ops

from keras_convnets.core.architectures import INCEPTION_BLOCKS, OUTPUT_LAYER
from keras_convnets.core.errors import UserError, import_extra, some_of
from keras_convnets.core.specs import ImageSpec
from keras_convnets.models.layers.backend import Tensor
from keras_convnets.models.pretrained.legacy_pth import read_legacy_pth
from keras_convnets.models.pretrained.weights import Arrays

State = dict[str, np.ndarray]  # the functions below remove each tensor that they use

_GOOGLENET_INPUT = ImageSpec(mean=(127.5,) * 3, std=(127.5,) * 3)
_VGG_FIRST, _GOOGLENET_FIRST = "features.0.weight", "conv1.conv.weight"
_BRANCHES = {
    "branch1": "1x1",
    "branch2.0": "3x3_reduce",
    "branch2.1": "3x3",
    "branch3.0": "5x5_reduce",
    "branch3.1": "5x5",
    "branch4.1": "pool_proj",
}
_TIMM_HEAD = ("pre_logits.fc1", "pre_logits.fc2", "head.fc")
_USUAL_WRAPPERS = ("state_dict", "model_state_dict", "model")


def read_safetensors(path: Path) -> tuple[Arrays, ImageSpec]:
    return _convert(safetensors.numpy.load_file(path), path)


def read_safetensors_prefix(path: Path, size: int) -> tuple[Arrays, ImageSpec]:
    """The tensors that lie within the file's first `size` bytes. It may end there."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        values = file.read(size - file.tell())
    header.pop("__metadata__", None)
    kept = {name: x for name, x in header.items() if x["data_offsets"][1] <= len(values)}
    text = json.dumps(kept).encode()
    return _convert(safetensors.numpy.load(len(text).to_bytes(8, "little") + text + values), path)


def read_pth(path: Path) -> tuple[Arrays, ImageSpec]:
    torch = import_extra("torch", "torch")
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    try:
        if is_zip:  # weights_only admits tensors and plain containers, and runs no code
            content = torch.load(path, map_location="cpu", weights_only=True)
        else:
            content = read_legacy_pth(path)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds more than tensors, such as a whole pickled model, so it cannot be "
            "read safely. Save the model's state_dict() instead."
        ) from error
    state = _unwrapped(content, path).items()
    tensors = {k: torch.as_tensor(v) for k, v in state if isinstance(v, torch.Tensor | np.ndarray)}
    return _convert({key: value.detach().float().numpy() for key, value in tensors.items()}, path)


def _first_key(state: Any) -> str | None:
    """The first convolution's key, without the `module.` that DataParallel adds."""
    keys = (_plain(str(key)) for key in state) if isinstance(state, Mapping) else ()
    return next((key for key in keys if key.endswith((_VGG_FIRST, _GOOGLENET_FIRST))), None)


def _plain(key: str) -> str:
    return re.sub(r"(^|(?<=\.))module\.", "", key)


def _unwrapped(content: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    """A training checkpoint keeps the state dictionary under a key, beside its other state."""
    networks = [key for key, value in content.items() if _first_key(value)]
    if len(networks) > 1:
        networks = [key for key in networks if key in _USUAL_WRAPPERS] or networks
    if len(networks) > 1:
        raise UserError(f"{path} holds several networks, {some_of(networks)}. Save one alone.")
    return content[networks[0]] if networks else content


def _convert(tensors: State, path: Path) -> tuple[Arrays, ImageSpec]:
    first = _first_key(tensors)
    if first is None:
        raise UserError(
            f"{path} is not timm's or torchvision's VGG or GoogLeNet: its tensors are "
            f"{some_of(tensors, 3) or 'missing'}."
        )
    prefix = first.removesuffix(_VGG_FIRST).removesuffix(_GOOGLENET_FIRST)
    state = {
        _plain(key).removeprefix(prefix): value
        for key, value in tensors.items()
        if not key.endswith("num_batches_tracked")
    }
    is_vgg = _VGG_FIRST in state
    try:
        arrays = _vgg(state) if is_vgg else _googlenet(state)
    except KeyError as error:
        raise UserError(f"{path} lacks the tensor {error}.") from error
    if strays := [key for key in state if key.startswith(("features.", "conv", "inception"))]:
        raise UserError(f"{path} has tensors that our networks do not: {some_of(strays, 3)}.")
    arrays |= {key: [value] for key, value in state.items()}
    return arrays, ImageSpec() if is_vgg else _GOOGLENET_INPUT


def _kernel(weight: np.ndarray) -> Tensor:
    """From (out, in, height, width) or (out, in). The back end does this quicker than NumPy."""
    return ops.transpose(weight, (2, 3, 1, 0) if weight.ndim == 4 else (1, 0))


def _batch_norm(state: State, prefix: str) -> list[np.ndarray]:
    keys = ("weight", "bias", "running_mean", "running_var")
    return [state.pop(f"{prefix}.{key}") for key in keys]


def _dense(state: State, prefix: str, channels: int | None = None) -> list[Tensor]:
    """`channels` is given for a layer on a flattened map, which torch lays out channels first."""
    weight, bias = state.pop(f"{prefix}.weight"), state.pop(f"{prefix}.bias")
    if channels:
        side = math.isqrt(weight[0].size // channels)
        weight = weight.reshape(len(bias), channels, side, side)
    return [ops.reshape(_kernel(weight), (-1, len(bias))), bias]


def _numbers(state: State, container: str, dimensions: int) -> list[int]:
    """The places in a Sequential of the layers whose weight has this many dimensions."""
    matches = (re.fullmatch(rf"{container}\.(\d+)\.weight", key) for key in state)
    return sorted(int(m[1]) for m in matches if m and state[m[0]].ndim == dimensions)


def _vgg(state: State) -> Arrays:
    arrays: Arrays = {}
    batch_norm = "features.1.running_mean" in state
    block, index, next_in_block = 0, 0, None
    for position in _numbers(state, "features", 4):
        block, index = (block, index + 1) if position == next_in_block else (block + 1, 1)
        next_in_block = position + (3 if batch_norm else 2)  # a pool would take one more place
        name, prefix = f"block{block}_conv{index}", f"features.{position}"
        arrays[name] = [_kernel(state.pop(f"{prefix}.weight")), state.pop(f"{prefix}.bias")]
        if batch_norm:
            arrays[f"{name}_bn"] = _batch_norm(state, f"features.{position + 1}")
    channels = len(arrays[name][1])
    for name, prefix in _vgg_head(state, channels).items():
        arrays[name] = _dense(state, prefix, channels if name == "fc1" else None)
    return arrays


def _vgg_head(state: State, channels: int) -> dict[str, str]:
    """Our dense layers' prefixes in the file. Nothing, for a head unlike any of ours."""
    names = ("fc1", "fc2", OUTPUT_LAYER)
    if timm := {n: p for n, p in zip(names, _TIMM_HEAD, strict=True) if f"{p}.weight" in state}:
        return timm
    numbers = _numbers(state, "classifier", 2)
    prefixes = [f"classifier.{number}" for number in numbers]
    if "classifier.weight" in state:
        prefixes = ["classifier"]
    others = [key for key in state if key.rpartition(".")[0] not in prefixes]
    no_room_for_relu = any(after - before < 2 for before, after in pairwise(numbers))
    if others or no_room_for_relu or not 1 <= len(prefixes) <= len(names):
        return {}
    first, last = (state[f"{prefix}.weight"] for prefix in (prefixes[0], prefixes[-1]))
    if len(prefixes) == 1 and first.shape[1] != channels:
        return {}
    if len(prefixes) == 2 and len(last) == len(first):  # the output layer was taken off
        return dict(zip(names, prefixes, strict=False))
    return {**dict(zip(names, prefixes[:-1], strict=False)), OUTPUT_LAYER: prefixes[-1]}


def _googlenet(state: State) -> Arrays:
    units = {"conv1": "conv1", "conv2": "conv2_reduce", "conv3": "conv2"}
    for block in INCEPTION_BLOCKS:
        for branch, part in _BRANCHES.items():
            units[f"inception{block}.{branch}"] = f"inception_{block}_{part}"
    arrays: Arrays = {OUTPUT_LAYER: _dense(state, "fc")} if "fc.weight" in state else {}
    for theirs, ours in (("aux1", "aux_4a"), ("aux2", "aux_4d")):
        if f"{theirs}.fc2.weight" in state:
            units[f"{theirs}.conv"] = f"{ours}_conv"
            channels = len(state[f"{theirs}.conv.conv.weight"])
            arrays[f"{ours}_fc"] = _dense(state, f"{theirs}.fc1", channels)
            arrays[ours] = _dense(state, f"{theirs}.fc2")
    for theirs, ours in units.items():
        arrays[ours] = [_kernel(state.pop(f"{theirs}.conv.weight"))]
        arrays[f"{ours}_bn"] = _batch_norm(state, f"{theirs}.bn")
    return arrays
