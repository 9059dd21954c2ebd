"""Listing the files in people's folders."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from keras_convnets.data.images.decoding import IMAGE_SUFFIXES

Entry = os.DirEntry[str]

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}
_SIDECAR_SUFFIXES = (".aae", ".csv", ".json", ".md", ".txt", ".xml", ".xmp", ".yaml", ".yml")


def is_sidecar(name: str) -> bool:
    """Whether a file is of a kind that people keep beside their images on purpose."""
    return name.lower().endswith(_SIDECAR_SUFFIXES)


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def entries(folder: str) -> list[Entry]:
    """What a folder holds, by name, without hidden files and operating systems' litter."""
    with os.scandir(folder) as found:
        visible = (e for e in found if not (e.name.startswith(".") or e.name.lower() in _LITTER))
        return sorted(visible, key=lambda entry: entry.name)


def is_folder(entry: Entry) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def subfolders(folder: str) -> list[Entry]:
    return [entry for entry in entries(folder) if is_folder(entry)]


def walk(
    folder: str, roots: Sequence[Path] = (), depth: float = math.inf, skipped: Collection[Path] = ()
) -> Iterator[str]:
    """Every file below a folder, following links.

    No folder is entered twice, and no link is followed that leads back up: to a folder that
    holds the link itself or one of the resolved `roots`. The resolved `skipped` folders are
    passed over, unless the walk starts at one.
    """
    entered = set(skipped) - {Path(folder).resolve()} if skipped else set()

    def files(folder: str, above: tuple[Path, ...], depth: float) -> Iterator[str]:
        real = Path(folder).resolve()
        if real in entered or any(inner.is_relative_to(real) for inner in above):
            return
        entered.add(real)
        for entry in entries(folder):
            if is_folder(entry):
                if depth:
                    yield from files(entry.path, (*above, real), depth - 1)
            elif entry.is_symlink() or entry.is_file():  # a broken link is reported, a pipe is not
                yield entry.path

    return files(folder, tuple(roots), depth)


def is_flat_folder(path: Path) -> bool:
    return path.is_dir() and not subfolders(str(path)) and not (path / "features.json").exists()


def files_in(folder: Path, skipped: Collection[Path] = ()) -> list[str]:
    """The files that may be images, in a folder without labels."""
    return [file for file in walk(str(folder), skipped=skipped) if not is_sidecar(file)]
