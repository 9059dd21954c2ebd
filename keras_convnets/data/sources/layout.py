"""Telling class folders from split folders, and reading either."""

import re
from collections import Counter
from pathlib import Path
from typing import NoReturn

from keras_convnets.core.errors import UserError, some_of
from keras_convnets.data.classes import class_key
from keras_convnets.data.examples import SPLIT_NAMES, TRAIN, DataSet, Example, Problem
from keras_convnets.data.sources.folders import (
    Entry,
    entries,
    has_image_suffix,
    is_folder,
    subfolders,
    walk,
)

# Before a folder's path, this states that its folders are classes, whatever they look like.
CLASSES_PREFIX = "classes:"


def read_folder(root: Path, stated_as_classes: bool = False) -> DataSet:
    data = DataSet((CLASSES_PREFIX if stated_as_classes else "") + str(root), {})
    splits = {} if stated_as_classes else _split_folders(root)
    roots = [root.resolve()]
    for split, folder in (splits or {TRAIN: str(root)}).items():
        data.folders.append(Path(folder).resolve())
        examples = []
        for entry in entries(_without_double(folder) if splits else folder):
            if is_folder(entry):
                labels = (entry.name,)
                files = walk(entry.path, [*roots, data.folders[-1]])
                examples += [Example(file, labels) for file in files]
            elif has_image_suffix(entry.name):
                data.strays.append(Problem(entry.path, "not in a class folder"))
        if examples:
            data.splits[split] = examples
    if not data.splits:
        raise UserError(
            f"{root} has no class folders with files in them. Expected {root}/CLASS/IMAGE, "
            f"or {root}/train/CLASS/IMAGE."
        )
    for entry in entries(str(root)) if splits else ():
        if entry.path not in splits.values():
            files = walk(entry.path, roots) if is_folder(entry) else iter([entry.path])
            reason = _why_unused(entry)
            data.unused += [Problem(file, reason) for file in files if has_image_suffix(file)]
    data.folders += roots
    return data


def _why_unused(entry: Entry) -> str:
    if not is_folder(entry):
        return "beside the split folders, not in one"
    if entry.name.lower() in SPLIT_NAMES:
        return f"{entry.path} has no class folders, so its images have no labels"
    return f"{entry.path} is not called train, val or test; to validate on it, use --validation"


def _holds_images(folder: str) -> bool:
    return any(has_image_suffix(entry.name) and not is_folder(entry) for entry in entries(folder))


def _without_double(folder: str) -> str:
    """Unpacking an archive often gives train/train/CLASS."""
    inside = subfolders(folder)
    is_double = [entry.name for entry in inside] == [Path(folder).name]
    return inside[0].path if is_double and subfolders(inside[0].path) else folder


def _split_folders(root: Path) -> dict[str, str]:
    """The split folders under `root`, or nothing if its folders are plainly classes."""
    folders = subfolders(str(root))
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    splits: dict[str, str] = {}
    for folder in named:
        split = SPLIT_NAMES[folder.name.lower()]
        if not subfolders(folder.path):  # a class called "train", or an unlabelled test set
            continue
        if split in splits:
            raise UserError(f"Both {splits[split]} and {folder.path} could be the {split} split.")
        splits[split] = folder.path
    if len(named) == len(folders) > 1 and not splits:
        raise UserError(
            f"{named[0].path} has no class folders. Put each class's images in a folder of its "
            "own, or pass a CSV file of path and label."
        )
    if splits and (len(named) > 1 or len(folders) == 1):
        return splits
    if alike := _with_same_subfolders(folders) or _named_like_splits(folders):
        _ask(root, alike)
    if splits and not _holds_images(named[0].path):
        _ask(root, named)
    return {}


def _inner_names(folder: str) -> set[str]:
    """The names of a folder's sub-folders, from below any lone folder that only wraps them."""
    inside = subfolders(folder)
    if len(inside) == 1 and not inside[0].is_symlink() and not _holds_images(folder):
        return _inner_names(inside[0].path) or {class_key(inside[0].name)}
    return {class_key(entry.name) for entry in inside}


def _with_same_subfolders(folders: list[Entry]) -> list[Entry]:
    """The folders whose sub-folders recur in the others, if half of all the folders do so."""
    inner = [_inner_names(folder.path) for folder in folders]
    uses = Counter(name for names in inner for name in names)
    alike = [
        (folder, names)
        for folder, names in zip(folders, inner, strict=True)
        if any(uses[name] > 1 for name in names)
    ]
    could_hold_classes = any(len(names) > 1 for _, names in alike)
    return (
        [folder for folder, _ in alike]
        if could_hold_classes and 2 * len(alike) >= len(folders)
        else []
    )


def _split_in(name: str) -> str | None:
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)


def _named_like_splits(folders: list[Entry]) -> list[Entry]:
    """Such as training_set beside an unlabelled test_set, which share no sub-folders."""
    hinted = [folder for folder in folders if _split_in(folder.name)]
    splits = {_split_in(folder.name) for folder in hinted}
    return hinted if TRAIN in splits and len(splits) > 1 and 2 * len(hinted) >= len(folders) else []


def _ask(root: Path, folders: list[Entry]) -> NoReturn:
    first, *others = sorted(folders, key=lambda folder: _split_in(folder.name) != TRAIN)
    validation = f" --validation {_without_double(others[0].path)}" if others else ""
    raise UserError(
        f"In {root}, {some_of([folder.name for folder in folders], 3)} could be a split or a "
        f"class. For splits, pass {_without_double(first.path)}{validation}; "
        f"for classes, pass {CLASSES_PREFIX}{root}"
    )
