"""Finding the files that a table's cells mean, which may lack a folder or an extension."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from pathlib import Path

from keras_convnets.core.errors import UserError, some_of
from keras_convnets.data.classes import plain_number
from keras_convnets.data.sources.folders import entries, has_image_suffix, walk

Index = dict[str, list[str]]  # files by `_loose_key`

_SEARCH_DEPTH = 3
_MOST = 0.9  # a folder with this share of a table's images is where they are


class MissingFile(str):
    """The path of a file that does not exist, with the existing one that it nearly names."""

    nearly: str | None = None


def locate(cells: Sequence[str], folder: Path, hints: Collection[str], source: str) -> list[str]:
    """Each cell's path: in `folder` itself if most are there, or else in the folders below it.

    `hints` are words, such as the split's name, that choose between folders with equal names.
    """
    index_of = cache(_folder_index)
    paths = [os.path.join(folder, cell.replace("\\", "/")) for cell in cells]  # noqa: PTH118  (far quicker)
    found = [_existing(path, index_of, source) for path in paths]
    if 2 * found.count(None) > len(found):
        below = _index(walk(str(folder), depth=_SEARCH_DEPTH))
        matches = [_matches(cell, below) for cell in cells]
        home = _home_folder(matches, folder, hints, source)
        for row, (cell, files) in enumerate(zip(cells, matches, strict=True)):
            files = [file for file in files if home is None or Path(file).is_relative_to(home)]
            found[row] = found[row] or _only(files, cell, source)
        return [file or _missing(path, below) for file, path in zip(found, paths, strict=True)]
    return [
        file or _missing(path, index_of(str(Path(path).parent)))
        for file, path in zip(found, paths, strict=True)
    ]


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if has_image_suffix(name) else name


def _loose_key(path: str) -> str:
    """Equal across letter case, extension and the leading zeros that a spreadsheet drops."""
    name = _without_suffix(path.replace("\\", "/").rpartition("/")[2])
    return _composed(name).casefold().removesuffix(".0").lstrip("0")


def _index(files: Iterable[str]) -> Index:
    index = defaultdict(list)
    for file in filter(has_image_suffix, files):
        index[_loose_key(file)].append(file)
    return dict(index)


def _folder_index(folder: str) -> Index:
    return _index(entry.path for entry in entries(folder)) if Path(folder).is_dir() else {}


def _matches(cell: str, index: Index) -> list[str]:
    """The files whose path ends in the cell, with or without their extension."""
    # In a table with gaps, the id 1001 is saved as 1001.0.
    forms = (cell, plain_number(cell))
    ending = tuple("/" + _composed(form.replace("\\", "/")).removeprefix("./") for form in forms)
    return [
        file
        for file in index.get(_loose_key(cell), ())
        for path in ["/" + _composed(file.replace("\\", "/"))]
        if path.endswith(ending) or _without_suffix(path).endswith(ending)
    ]


def _existing(path: str, index_of: Callable[[str], Index], source: str) -> str | None:
    if os.path.isfile(path):  # noqa: PTH113
        return path
    parent, name = os.path.split(path)
    return _only(_matches(name, index_of(parent)), name, source)


def _only(files: list[str], cell: str, source: str) -> str | None:
    if len(files) > 1:
        raise UserError(
            f"In {source}, {cell!r} could be {some_of(files, 2)}. Write more of its path, or "
            "name the images' folder with --images."
        )
    return files[0] if files else None


def _home_folder(
    matches: list[list[str]], folder: Path, hints: Collection[str], source: str
) -> Path | None:
    """The one sub-folder that holds nearly all the images, unless they are spread over several."""
    start = len(folder.parts)
    counts = Counter(top for files in matches for top in {Path(f).parts[start] for f in files})
    homes = [top for top, count in counts.items() if count >= _MOST * len(matches)]
    if len(homes) > 1:
        homes = [top for top in homes if any(hint in top.lower() for hint in hints)] or homes
    if len(homes) > 1:
        raise UserError(
            f"The images of {source} could be in {some_of(sorted(homes))}. Say which with --images."
        )
    if not homes:
        return None
    # Where folders reuse names, as train/1.jpg and test/1.jpg do, no other folder can stand in.
    names_recur = any(len({Path(file).parts[start] for file in files}) > 1 for files in matches)
    return folder / homes[0] if names_recur else None


def _missing(path: str, index: Index) -> MissingFile:
    missing = MissingFile(path)
    missing.nearly = next(iter(index.get(_loose_key(path), ())), None)
    return missing
