"""Class folders, and the parent of split folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from keras_convnets.data.examples import SPLIT_NAMES, TRAIN, DataSet, Example, Problem
from keras_convnets.errors import UserError

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}
_SIDECAR_SUFFIXES = (".aae", ".csv", ".json", ".md", ".txt", ".xml", ".xmp", ".yaml", ".yml")


def is_sidecar(name: str) -> bool:
    """Whether a file is of a kind that people keep beside their images on purpose."""
    return name.lower().endswith(_SIDECAR_SUFFIXES)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = (e for e in entries if not (e.name.startswith(".") or e.name.lower() in _LITTER))
        return sorted(visible, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def _subfolders(folder: str) -> list[os.DirEntry[str]]:
    return [entry for entry in _entries(folder) if _is_folder(entry)]


def walk(folder: str, seen: set[str] | None = None) -> Iterator[str]:
    """Every file below a folder, following links but entering no folder twice or from below."""
    seen = set() if seen is None else seen
    real = Path(folder).resolve()
    if str(real) in seen:
        return
    seen.update(map(str, (real, *real.parents)))
    for entry in _entries(folder):
        if _is_folder(entry):
            yield from walk(entry.path, seen)
        elif entry.is_symlink() or entry.is_file():  # a broken link is reported, a pipe is not read
            yield entry.path


def is_flat_folder(path: Path) -> bool:
    return path.is_dir() and not _subfolders(str(path)) and not (path / "features.json").exists()


def files_in(folder: Path) -> list[str]:
    """The files that may be images, in a folder without labels."""
    return [file for file in walk(str(folder)) if not is_sidecar(file)]


def _split_folders(root: str) -> dict[str, str]:
    """The split folders under `root`, or nothing if its folders are classes."""
    folders = _subfolders(root)
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    splits: dict[str, str] = {}
    for folder in named:
        split = SPLIT_NAMES[folder.name.lower()]
        if not _subfolders(folder.path):  # a class called "train", or an unlabelled test set
            continue
        if split in splits:
            raise UserError(f"Both {splits[split]} and {folder.path} could be the {split} split.")
        splits[split] = folder.path
    if len(named) == len(folders) > 1 and not splits:
        raise UserError(
            f"{named[0].path} has no class folders. Put each class's images in a folder of its "
            "own, or pass a CSV file of path and label."
        )
    if len(named) == 1 and len(folders) > 1 and splits:
        if all(map(_is_folder, _entries(named[0].path))):
            raise UserError(
                f"{named[0].path} could be a split or a class. If it is a split, pass that folder; "
                "if it is a class, rename it or put some of its images directly in it."
            )
        return {}
    return splits


def read_folder(root: Path) -> DataSet:
    data = DataSet(str(root), {})
    suffixes = tuple(Image.registered_extensions())
    for split, folder in (_split_folders(str(root)) or {TRAIN: str(root)}).items():
        data.folders.append(Path(folder).resolve())
        examples = []
        for entry in _entries(folder):
            if _is_folder(entry):
                files = walk(entry.path, {str(data.folders[-1]), str(root.resolve())})
                examples += [Example(file, entry.name) for file in files]
            elif entry.name.lower().endswith(suffixes):
                data.strays.append(Problem(entry.path, "not in a class folder"))
        if examples:
            data.splits[split] = examples
    if not data.splits:
        raise UserError(
            f"{root} has no class folders with files in them. Expected {root}/CLASS/IMAGE, "
            f"or {root}/train/CLASS/IMAGE."
        )
    data.folders.append(root.resolve())
    return data
