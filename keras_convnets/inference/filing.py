"""Passing predictions on to people: as a spreadsheet, or as copies in class folders."""

import hashlib
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from keras_convnets.core.errors import UserError
from keras_convnets.core.files import PathLike
from keras_convnets.core.specs import Classes
from keras_convnets.core.spreadsheet import require_own_csv, writing_csv
from keras_convnets.data.sources.class_folders import NO_LABEL, NOT_SURE, folder_name
from keras_convnets.data.sources.tables.own_predictions import HEADINGS, NOVELTY
from keras_convnets.inference.prediction import Prediction


def written_to_csv(
    results: Iterable[Prediction], classes: Classes, path: PathLike
) -> Iterator[Prediction]:
    """Pass the results through, writing each one's answer, novelty and probabilities."""
    require_own_csv(path, HEADINGS)
    with writing_csv(path, [*HEADINGS, NOVELTY, *classes.names]) as write:
        for result in results:
            answer = "|".join(result.answer) if isinstance(result.answer, list) else result.answer
            shares = [None] * len(classes) if result.probabilities is None else result.probabilities
            numbers = (x if x is None else round(float(x), 6) for x in (result.novelty, *shares))
            write([result.file, answer, result.error, *numbers])
            yield result


def sorted_into(results: Iterable[Prediction], folder: PathLike) -> Iterator[Prediction]:
    """Pass the results through, copying each file into the folder of each class answered."""
    namesakes: dict[Path, _Namesakes] = defaultdict(_Namesakes)
    for result in results:
        if result.file is None:
            raise UserError(
                "Only files can be sorted into folders, and an image was given in memory."
            )
        for name in () if result.error else _folder_names(result.answer):
            target = Path(folder, name, Path(result.file).name)
            namesakes[target].add(Path(result.file), target)
        yield result


def _folder_names(answer: str | list[str] | None) -> list[str]:
    if answer is None:
        return [NOT_SURE]
    return list(map(folder_name, [answer] if isinstance(answer, str) else answer)) or [NO_LABEL]


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class _Namesakes:
    """The files a.jpg, a-2.jpg and so on of one folder, each of which is read only once."""

    def __init__(self) -> None:
        self._count = 0
        self._digests: set[bytes] = set()

    def add(self, source: Path, first: Path) -> None:
        """Copy it under the first free name, unless an identical copy is there already."""
        first.parent.mkdir(parents=True, exist_ok=True)
        digest = _digest(source)
        while digest not in self._digests:
            self._count += 1
            target = first.with_stem(f"{first.stem}-{self._count}") if self._count > 1 else first
            if _copy_if_free(source, target):
                self._digests.add(digest)
            elif target.is_file():
                self._digests.add(_digest(target))


def _copy_if_free(source: Path, target: Path) -> bool:
    try:
        target.touch(exist_ok=False)  # claims the name, even against another process
    except FileExistsError:
        return False
    try:
        shutil.copy2(source, target)
    except BaseException:
        target.unlink()
        raise
    return True
