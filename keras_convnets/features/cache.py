"""Arrays kept between runs, under a key that names everything they were computed from."""

import hashlib
import os
import secrets
import time
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from keras_convnets.core.array_store import GIGABYTE
from keras_convnets.core.files import cache_folder
from keras_convnets.core.specs import FORMAT_VERSION

_CHECKSUM_BYTES = 4


class EmbeddingCache:
    """One file for each array, which appears whole or not at all, so runs can share the folder.

    Past the limit, the files that were used longest ago make room, but never this run's own. A
    file that is damaged or has vanished is a miss, and a full disk only ends the keeping.
    """

    def __init__(self, limit_gb: float, source: str = "") -> None:
        """`source` names what all the arrays come from, such as the weights and the geometry."""
        self._source = f"{FORMAT_VERSION} {source}"
        self._folder, self._limit = cache_folder() / "embeddings", limit_gb * GIGABYTE
        self._started = time.time_ns()
        self._oldest_last: list[tuple[int, int, str]] | None = None  # time of use, size and path
        self._size = 0

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(f"{self._source} {key}".encode()).hexdigest()[:32]
        return self._folder / name[:2] / name[2:]

    def get(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
        path = self._path(key)
        with suppress(OSError, ValueError):
            content = memoryview(path.read_bytes() if self._limit else b"")
            values, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
            if checksum == _checksum(values):
                with suppress(OSError):
                    os.utime(path, ns=(self._started, self._started))
                return np.frombuffer(values, dtype).reshape(shape)
        return None

    def put(self, key: str, array: np.ndarray) -> None:
        path, values = self._path(key), array.tobytes()
        with suppress(OSError):
            if self._limit and self._make_room(len(values) + _CHECKSUM_BYTES):
                path.parent.mkdir(parents=True, exist_ok=True)
                # A draft that a kill leaves behind ages, and is evicted like any other file.
                draft = path.with_suffix(f".{secrets.token_hex(4)}")
                try:
                    draft.write_bytes(values + _checksum(values))
                    draft.replace(path)
                finally:
                    draft.unlink(missing_ok=True)

    def _make_room(self, size: int) -> bool:
        if self._oldest_last is None:
            self._oldest_last = sorted(self._files(), reverse=True)
            self._size = sum(size for _, size, _ in self._oldest_last)
        while self._size + size > self._limit:
            if not self._oldest_last or self._oldest_last[-1][0] >= self._started:
                return False
            _, freed, path = self._oldest_last.pop()
            Path(path).unlink(missing_ok=True)
            self._size -= freed
        self._size += size
        return True

    def _files(self) -> list[tuple[int, int, str]]:
        files = []
        for path in self._folder.glob("*/*"):
            with suppress(FileNotFoundError):  # another run may be evicting too
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, str(path)))
        return files


def _checksum(values: bytes | memoryview) -> bytes:
    return zlib.crc32(values).to_bytes(_CHECKSUM_BYTES)
