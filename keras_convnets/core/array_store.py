"""A cache of arrays: in memory up to one budget, then on disk up to another."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Hashable
from typing import IO

import numpy as np

from keras_convnets.core.errors import UserError
from keras_convnets.core.files import cache_folder

GIGABYTE = 10**9


class ArrayStore:
    """Arrays under any keys, for the life of this object.

    The file has no name, so it vanishes however the process ends and can never be stale.
    """

    def __init__(self, memory_gb: float, disk_gb: float) -> None:
        self._memory_left = memory_gb * GIGABYTE
        self._disk_left = disk_gb * GIGABYTE
        self._in_memory: dict[Hashable, np.ndarray] = {}
        self._on_disk: dict[Hashable, tuple[int, tuple[int, ...], np.dtype]] = {}
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def put(self, key: Hashable, array: np.ndarray) -> bool:
        """Keep a copy if there is room, and say whether there was."""
        with self._lock:
            if array.nbytes <= self._memory_left:
                self._memory_left -= array.nbytes
                self._in_memory[key] = array.copy()
                return True
            try:
                return self._spill(key, array)
            except OSError:  # a full or read-only disk only ends the caching
                self._disk_left = 0
                return False

    def add(self, key: Hashable, array: np.ndarray, what: str = "The features") -> None:
        """Keep a copy of something that cannot be made again."""
        if not self.put(key, array):
            raise UserError(
                f"{what} would not fit in half the free space of {cache_folder()}. "
                "Set KERAS_CONVNETS_CACHE to a larger disk."
            )

    def __getitem__(self, key: Hashable) -> np.ndarray:
        array = self.get(key)
        if array is None:
            raise KeyError(key)
        return array

    def _spill(self, key: Hashable, array: np.ndarray) -> bool:
        if self._file is None and self._disk_left:
            folder = cache_folder()
            folder.mkdir(parents=True, exist_ok=True)
            self._disk_left = min(self._disk_left, shutil.disk_usage(folder).free / 2)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        if self._file is None or array.nbytes > self._disk_left:
            return False
        offset = self._file.seek(0, 2)
        if self._file.write(array.tobytes()) != array.nbytes:
            raise OSError("short write")
        self._disk_left -= array.nbytes
        self._on_disk[key] = offset, array.shape, array.dtype
        return True

    def get(self, key: Hashable) -> np.ndarray | None:
        if self._file is None or key not in self._on_disk:
            return self._in_memory.get(key)
        offset, shape, dtype = self._on_disk[key]
        array = np.empty(shape, dtype)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(array.view(np.uint8))  # type: ignore[attr-defined]
        return array
