"""Where files go, and writing them so that a crash or a full disk never leaves half of one."""

import json
import mmap
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from platformdirs import user_cache_dir

from keras_convnets.core.errors import UserError

PathLike = str | os.PathLike[str]
RUN_MODEL_FILE = "model.keras"

_STAGING_PREFIX = ".partial-"
_OWNER_LOCK = ".owner"
_SECONDS_TO_LOCK = 1


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder on `parent`'s file system, from which a rename is atomic.

    After a failure, the folders that were made to hold it are removed too.
    """
    created = [folder for folder in (parent, *parent.parents) if not folder.exists()]
    parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parent) as staging,
            filelock.FileLock(Path(staging, _OWNER_LOCK)),
        ):
            yield Path(staging)
    finally:
        for folder in created:
            if not any(folder.iterdir()):
                folder.rmdir()


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a draft's path; if the block succeeds, the draft becomes `path` in one step."""
    target = Path(path)
    with staging_folder(target.parent) as staging:
        draft = staging / target.name
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as draft:
        # File names that are not valid Unicode arrive as lone surrogates.
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, fields: dict[str, Any]) -> None:
    write_text(path, json.dumps(fields, indent=2) + "\n")


def read_json(path: Path, keys: Collection[str]) -> dict[str, Any]:
    """Read one of our own records, which must have these keys."""
    with suppress(ValueError, FileNotFoundError):
        fields = json.loads(path.read_text("utf-8-sig"))
        if isinstance(fields, dict) and fields.keys() >= set(keys):
            return fields
    raise _damaged(path)


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is missing, damaged or cut short. Restore it, or use a new folder.")


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def read_arrays(path: Path, names: Collection[str]) -> dict[str, np.ndarray]:
    """All of the file's arrays, which must include these."""
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return {name: arrays[name] for name in {*names, *arrays}}
    except (ValueError, KeyError, EOFError, FileNotFoundError, zipfile.BadZipFile) as error:
        raise _damaged(path) from error


def remove_drafts(folder: Path) -> None:
    """Clear what killed processes left. A living process holds its draft's lock."""
    for staging in folder.glob(f"{_STAGING_PREFIX}*"):
        with suppress(filelock.Timeout, OSError):
            if time.time() - staging.stat().st_mtime > _SECONDS_TO_LOCK:
                with filelock.FileLock(staging / _OWNER_LOCK, blocking=False):
                    pass
                shutil.rmtree(staging)


def require_replaceable(path: PathLike, marker: bytes, kind: str) -> None:
    """Refuse to write over a file, unless it is empty or holds our `marker` for this kind."""
    target = Path(path)
    if target.is_dir():
        raise UserError(f"{target} is a folder. Name a file for the {kind}.")
    if not target.exists() or (target.is_file() and not target.stat().st_size):
        return
    if target.is_file():
        with (
            target.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            if data.rfind(marker) >= 0:
                return
    raise UserError(f"{target} exists and is not an earlier {kind}. Choose another name.")


def run_folder_at(path: Path) -> Path | None:
    """The run folder that this is, or whose model it is."""
    folder = path.parent if path.name == RUN_MODEL_FILE else path
    return folder if (folder / RUN_MODEL_FILE).is_file() else None


def cache_folder() -> Path:
    """Where downloaded weights, embeddings and temporary pixel caches go."""
    return Path(os.environ.get("KERAS_CONVNETS_CACHE") or user_cache_dir("keras_convnets"))
