"""Finding the files that a table's cells mean, which may lack a folder or an extension."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path

from keras_convnets.core.errors import UserError, some_of
from keras_convnets.data.classes import plain_number
from keras_convnets.data.sources.folders import entries, has_image_suffix, walk

_SEARCH_DEPTH = 3
_MOST = 0.9  # a folder with this share of a table's images is where they are
_SAMPLE = 50


class MissingFile(str):
    """The path of a file that does not exist, with the existing one that it nearly names."""

    nearly: str | None = None


class _Index:
    """Image files by how their paths end. Thousands may share a name, so no list is searched."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files = list(filter(has_image_suffix, files))
        self._by_ending = cache(self._index_endings)

    def _index_endings(self, parts: int) -> dict[str, list[str]]:
        index = defaultdict(list)
        for file in self._files:
            ending = "/".join(_composed(file.replace("\\", "/")).split("/")[-parts:])
            index[ending].append(file)
            index[_without_suffix(ending)].append(file)
        return index

    def matches(self, cell: str) -> list[str]:
        """The files whose path ends in the cell, with or without their extension."""
        ending = _composed(cell.replace("\\", "/")).removeprefix("./")
        index = self._by_ending(ending.count("/") + 1)
        # In a table with gaps, the id 1001 is saved as 1001.0.
        return index.get(ending) or index.get(plain_number(ending), [])

    @cached_property
    def _by_loose_key(self) -> dict[str, str]:
        return {_loose_key(file): file for file in reversed(self._files)}

    def missing(self, path: str) -> MissingFile:
        missing = MissingFile(path)
        missing.nearly = self._by_loose_key.get(_loose_key(path))
        return missing


class ImageFinder:
    """Finds a table's images in `folder`, or else below it.

    Unless the folder was stated, paths may also start above it or in the working folder.
    """

    def __init__(self, folder: Path, is_stated: bool) -> None:
        self.folder = folder
        self._other_starts = [] if is_stated else [*folder.resolve().parents[:2], Path()]
        self._index_of = cache(_folder_index)

    @cached_property
    def _below(self) -> _Index:
        return _Index(walk(str(self.folder), depth=_SEARCH_DEPTH))

    def count(self, cells: Sequence[str]) -> int:
        """How many of the first few cells name an image."""
        sample = list(filter(None, cells[:_SAMPLE]))
        return self._count_inside(sample) or max(
            (_count_files(sample, start) for start in self._other_starts), default=0
        )

    def _count_inside(self, sample: Sequence[str]) -> int:
        return _count_files(sample, self.folder) or sum(map(bool, map(self._below.matches, sample)))

    def locate(self, cells: Sequence[str], hints: Collection[str], source: str) -> list[str]:
        """Each cell's path: in the folder itself if most are there, or else below it.

        `hints` are words, such as the split's name, that choose between folders with equal names.
        """
        folder, sample = self.folder, cells[:_SAMPLE]
        if not self._count_inside(sample):
            starts = (s for s in self._other_starts if 2 * _count_files(sample, s) > len(sample))
            folder = next(starts, folder)
        paths = {cell: _joined(folder, cell) for cell in cells}
        found = {cell: self._existing(path, source) for cell, path in paths.items()}
        look_below = 2 * list(found.values()).count(None) > len(found)
        if look_below:
            matches = {cell: self._below.matches(cell) for cell in paths}
            home = _home_folder(list(matches.values()), self.folder, hints, source)
            for cell, files in matches.items():
                files = [file for file in files if home in (None, _top(file, self.folder))]
                found[cell] = found[cell] or _only(files, cell, source)
        for cell, path in paths.items():
            if not found[cell]:
                index = self._below if look_below else self._index_of(os.path.split(path)[0])
                paths[cell] = index.missing(path)
        return [found[cell] or paths[cell] for cell in cells]

    def _existing(self, path: str, source: str) -> str | None:
        if os.path.isfile(path):  # noqa: PTH113
            return path
        parent, name = os.path.split(path)
        return _only(self._index_of(parent).matches(name), name, source)


def _joined(folder: Path, cell: str) -> str:
    return os.path.join(folder, cell.replace("\\", "/"))  # noqa: PTH118  (far quicker)


def _count_files(cells: Sequence[str], folder: Path) -> int:
    return sum(os.path.isfile(_joined(folder, cell)) for cell in cells)  # noqa: PTH113


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if has_image_suffix(name) else name


def _loose_key(path: str) -> str:
    """Equal across letter case, extension and the leading zeros that a spreadsheet drops."""
    name = _without_suffix(path.replace("\\", "/").rpartition("/")[2])
    return _composed(name).casefold().removesuffix(".0").lstrip("0")


def _folder_index(folder: str) -> _Index:
    return _Index([e.path for e in entries(folder)] if os.path.isdir(folder) else [])  # noqa: PTH112


def _only(files: list[str], cell: str, source: str) -> str | None:
    if len(files) > 1:
        raise UserError(
            f"In {source}, {cell!r} could be {some_of(files, 2)}. Write more of its path, or "
            "name the images' folder with --images."
        )
    return files[0] if files else None


def _top(file: str, folder: Path) -> str:
    """The entry of `folder` that holds a file which was found by walking it."""
    return file[len(str(folder)) :].lstrip(os.sep).partition(os.sep)[0]


def _home_folder(
    matches: list[list[str]], folder: Path, hints: Collection[str], source: str
) -> str | None:
    """The one sub-folder that holds nearly all the images, unless they are spread over several."""
    tops = [{_top(file, folder) for file in files} for files in matches]
    counts = Counter(top for own in tops for top in own)
    homes = [top for top, count in counts.items() if count >= _MOST * len(matches)]
    if len(homes) > 1:
        homes = [top for top in homes if any(hint in top.lower() for hint in hints)] or homes
    if len(homes) > 1:
        raise UserError(
            f"The images of {source} could be in {some_of(sorted(homes))}. Say which with --images."
        )
    # Where folders reuse names, as train/1.jpg and test/1.jpg do, no other folder can stand in.
    return homes[0] if homes and any(len(own) > 1 for own in tops) else None
