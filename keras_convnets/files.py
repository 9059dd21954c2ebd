"""Where files go, and writing them so that a crash or a full disk never leaves half of one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_dir

PathLike = str | os.PathLike[str]

_STAGING_PREFIX = ".partial-"


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder on `parent`'s file system, from which a rename is atomic.

    After a failure, the folders that were made to hold it are removed too.
    """
    created = [folder for folder in (parent, *parent.parents) if not folder.exists()]
    parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parent) as staging:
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


def remove_drafts(folder: Path) -> None:
    """Clear what a killed process left. Call it only while holding the folder's lock."""
    for staging in folder.glob(f"{_STAGING_PREFIX}*"):
        shutil.rmtree(staging)


def cache_folder() -> Path:
    """Where downloaded weights and temporary pixel caches go."""
    return Path(os.environ.get("KERAS_CONVNETS_CACHE") or user_cache_dir("keras_convnets"))
