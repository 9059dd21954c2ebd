"""Telling class folders from split folders, and reading either."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NoReturn

from keras_convnets.core.errors import UserError, some_of
from keras_convnets.data.classes import class_key, in_class_order, labels_in
from keras_convnets.data.examples import SPLIT_NAMES, TRAIN, DataSet, Example, LabelHint, Problem
from keras_convnets.data.sources.class_folders import NO_LABEL, class_of_folder, means_unlabelled
from keras_convnets.data.sources.companions import (
    are_images_and_masks,
    companions,
    endings_of_variants,
    is_named_as_companion,
)
from keras_convnets.data.sources.folders import (
    Entry,
    entries,
    has_image_suffix,
    is_folder,
    subfolders,
    walk,
)
from keras_convnets.data.sources.tables.headings import words

# Before a folder's path, this states that its folders are classes, whatever they look like.
CLASSES_PREFIX = "classes:"

_COMPANION = "a mask or another companion of an image"


def read_folder(root: Path, hint: LabelHint, stated_as_classes: bool = False) -> DataSet:
    data = DataSet((CLASSES_PREFIX if stated_as_classes else "") + str(root), {})
    data.several_labels = bool(hint.several)
    splits = {} if stated_as_classes else _split_folders(root)
    roots = [root.resolve()]
    for split, folder in (splits or {TRAIN: str(root)}).items():
        data.folders.append(Path(folder).resolve())
        examples = []
        for entry in entries(_without_double(folder) if splits else folder):
            if is_folder(entry):
                files = _without_companions(entry, [*roots, data.folders[-1]], data)
                labels = (entry.name,) if stated_as_classes else _labels_of(entry.name, hint)
                if labels is None:
                    data.unlabelled += [
                        Example(file, ()) for file in files if has_image_suffix(file)
                    ]
                else:
                    examples += [Example(file, labels) for file in files]
                    data.several_labels |= bool(files) and not labels
            elif has_image_suffix(entry.name):
                data.strays.append(Problem(entry.path, "not in a class folder"))
        if not stated_as_classes:
            _require_no_folder_of_masks(examples, folder)
        if examples:
            data.splits[split] = examples
    if data.several_labels:
        data.splits = {split: _with_copies_joined(own) for split, own in data.splits.items()}
    if data.unlabelled and not data.splits:
        raise UserError(f"All images in {root} are unlabelled. Move some into class folders.")
    if not data.splits:
        raise UserError(
            f"{root} has no class folders with files in them. Expected {root}/CLASS/IMAGE, "
            f"or {root}/train/CLASS/IMAGE."
        )
    for entry in entries(str(root)) if splits else ():
        if entry.path not in splits.values():
            files = list(walk(entry.path, roots)) if is_folder(entry) else [entry.path]
            files, reason = list(filter(has_image_suffix, files)), _why_unused(entry)
            if means_unlabelled(entry.name):
                data.unlabelled += [Example(file, ()) for file in files]
            else:
                data.unused += [Problem(file, reason) for file in files]
    data.folders += roots
    data.reading += _notes_on_names(data)
    return data


def _labels_of(folder: str, hint: LabelHint) -> tuple[str, ...] | None:
    """The labels of the images in a folder, or None if they are unlabelled."""
    if folder in hint.names:
        return (folder,)
    if folder == NO_LABEL:  # only a model for several labels answers so
        return None if hint.several is False else ()
    return None if means_unlabelled(folder) else (class_of_folder(folder),)


def _without_companions(folder: Entry, roots: list[Path], data: DataSet) -> list[str]:
    files = {file[len(folder.path) :]: file for file in walk(folder.path, roots)}
    left_out = companions(list(files), folder.name)
    data.unused += [Problem(files.pop(name), _COMPANION) for name in sorted(left_out)]
    return list(files.values())


def _require_no_folder_of_masks(examples: list[Example], folder: str) -> None:
    """`masks` beside `images`, or `benign_mask` beside `benign`, with files of the same names."""
    if not any(map(is_named_as_companion, labels_in(examples))):
        return
    labels = {example.name[len(folder) :]: example.label for example in examples}
    masks = Counter(labels[file] for file in companions(list(labels), ""))
    for label, count in Counter(labels.values()).items():
        if is_named_as_companion(label) and 2 * masks[label] > count:
            raise UserError(
                f"In {folder}, {label!r} could be a class or the masks of other images. Move masks "
                f"out; for a class, pass {CLASSES_PREFIX}{folder}"
            )


def _with_copies_joined(examples: list[Example]) -> list[Example]:
    """`--sort-into` gives an image several labels by copying it into each one's folder."""
    alike = defaultdict(list)
    for example in examples:
        stem = re.sub(r"-\d+$", "", Path(example.name).stem)  # a name that was taken has a number
        is_file = os.path.isfile(example.name)  # noqa: PTH113
        alike[(stem, os.path.getsize(example.name)) if is_file else example.name].append(example)  # noqa: PTH202
    joined = []
    for group in alike.values():
        copies = defaultdict(list)
        for example in group:
            content = Path(example.name).read_bytes() if len(group) > 1 else b""
            copies[hashlib.sha256(content).digest()].append(example)
        for same in copies.values():
            labels = in_class_order({label for example in same for label in example.labels})
            joined.append(Example(same[0].name, tuple(labels)))
    return joined


def _notes_on_names(data: DataSet) -> list[str]:
    """Count the companions, and the images that may be companions under an unknown word."""
    masks = [problem.file for problem in data.unused if problem.reason == _COMPANION]
    notes = [f"Masks and other companions, left out: {len(masks):,}."] if masks else []
    files = [example.name for examples in data.splits.values() for example in examples]
    for ending, count in endings_of_variants(files).most_common(3):
        if count > 1:
            notes.append(
                f"{count:,} files are named as another but for {ending!r}, and are used as images. "
                "If they are annotations, move them away."
            )
    return notes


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
    names = {class_key(entry.name) for entry in inside}
    return set() if are_images_and_masks(names) else names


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
    return next((SPLIT_NAMES[word] for word in words(name) if word in SPLIT_NAMES), None)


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
