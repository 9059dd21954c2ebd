"""Passing predictions on to people: as a spreadsheet, or as copies in class folders."""

import filecmp
import itertools
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from keras_convnets.core.errors import UserError
from keras_convnets.core.files import PathLike
from keras_convnets.core.specs import Classes
from keras_convnets.core.spreadsheet import require_own_csv, writing_csv
from keras_convnets.inference.prediction import Prediction

NOT_SURE_FOLDER, NO_LABEL_FOLDER = "_not_sure", "_no_label"

_FIRST_HEADINGS = ("file", "answer", "error")
# What some file system forbids, or reads as a path; and the dots and spaces that Windows drops.
_UNSAFE = re.compile(r'[\x00-\x1f<>:"/\\|?*%]|^[.]|[. ]$')


def written_to_csv(
    results: Iterable[Prediction], classes: Classes, path: PathLike
) -> Iterator[Prediction]:
    """Pass the results through, writing each one's answer and every class's probability."""
    require_own_csv(path, _FIRST_HEADINGS)
    with writing_csv(path, [*_FIRST_HEADINGS, *classes.names]) as write:
        for result in results:
            answer = "|".join(result.answer) if isinstance(result.answer, list) else result.answer
            shares = [None] * len(classes) if result.probabilities is None else result.probabilities
            write([result.file, answer, result.error, *(p and round(float(p), 6) for p in shares)])
            yield result


def sorted_into(results: Iterable[Prediction], folder: PathLike) -> Iterator[Prediction]:
    """Pass the results through, copying each file into the folder of each class answered."""
    for result in results:
        if result.file is None:
            raise UserError(
                "Only files can be sorted into folders, and an image was given in memory."
            )
        for name in () if result.error else _folder_names(result.answer):
            _copy_beside_others(Path(result.file), Path(folder, name))
        yield result


def _folder_names(answer: str | list[str] | None) -> list[str]:
    if answer is None:
        return [NOT_SURE_FOLDER]
    names = [answer] if isinstance(answer, str) else answer
    return [_UNSAFE.sub(lambda m: f"%{ord(m[0]):02X}", name) for name in names] or [NO_LABEL_FOLDER]


def _copy_beside_others(source: Path, folder: Path) -> None:
    """Under the first free name, unless an identical copy is there already."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        target = folder / (source.name if number == 1 else f"{source.stem}-{number}{source.suffix}")
        try:
            target.touch(exist_ok=False)  # claims the name, even against another process
        except FileExistsError:
            if target.is_file() and filecmp.cmp(source, target, shallow=False):
                return
            continue
        try:
            shutil.copy2(source, target)
        except BaseException:
            target.unlink()
            raise
        return
