"""PyTorch's file format from before 1.6, in which torchvision's GoogLeNet is published.

Since 2.16, torch reads it only by a pickle that may run any code. The file is five pickles (a magic
number, a version, the machine, the content, its storages' keys) and then each storage's values.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np

_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "Float": "<f4",
    "Double": "<f8",
    "Half": "<f2",
    "Long": "<i8",
    "Int": "<i4",
    "Byte": "u1",
}


class _TensorUnpickler(pickle.Unpickler):
    """Admits only arrays and plain containers. The arrays are views of `storages`, yet unfilled."""

    def __init__(self, file: IO[bytes], storages: dict[str, np.ndarray]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 wrote the earliest
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _view(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name.removesuffix("Storage") in _DTYPES:
                return name.removesuffix("Storage")
        raise pickle.UnpicklingError(f"{module}.{name} is no tensor")

    def persistent_load(self, reference: Any) -> np.ndarray:
        _, kind, key, _device, size, _ = reference
        return self._storages.setdefault(key, np.zeros(size, _DTYPES[kind]))


def _view(storage: np.ndarray, offset: int, shape: tuple, steps: tuple) -> np.ndarray:
    """Unlike `as_strided`, this refuses to reach outside the storage."""
    strides = [step * storage.itemsize for step in steps]
    return np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, strides)


def read_legacy_pth(path: Path) -> Any:
    """What `torch.load` would give, with NumPy arrays for tensors."""
    storages: dict[str, np.ndarray] = {}
    with path.open("rb") as file:
        if not file.peek().startswith(pickle.PROTO) or _TensorUnpickler(file, {}).load() != _MAGIC:
            raise ValueError("it is not a PyTorch file")
        *_, content, keys = (_TensorUnpickler(file, storages).load() for _ in range(4))
        for storage in map(storages.__getitem__, keys):
            size = int.from_bytes(file.read(8), "little")
            if size != storage.size or file.readinto(storage.data) != storage.nbytes:
                raise ValueError("it is cut short")
    return content
