"""One pass over a split that finds its unusable files, duplicates and bit depth."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from keras_convnets.console import note, progress
from keras_convnets.data.decoding import Decoded, ImageLike, decode, open_file
from keras_convnets.data.examples import Example, Problem
from keras_convnets.data.folders import is_sidecar
from keras_convnets.data.parallel import parallel_map
from keras_convnets.errors import ImageError, UserError
from keras_convnets.specs import FULL_16_BIT

MAX_UNUSABLE_SHARE = 0.05
_NAMED_PROBLEMS = 20
_DIGEST_BYTES = 8
_READ_BYTES = 1 << 16
_SENSOR_BITS = (8, 10, 12, 14, 16)


@dataclass(frozen=True, slots=True)
class Checked:
    """An example that decodes."""

    example: Example
    position: int  # in the list that was surveyed
    digest: bytes
    size: tuple[int, int]
    peak: int | None


def content_digest(source: ImageLike) -> bytes:
    digest = hashlib.sha256()
    if isinstance(source, str | os.PathLike):
        with open_file(source) as file:
            while block := file.read(_READ_BYTES):
                digest.update(block)
    else:
        digest.update(source if isinstance(source, bytes) else np.asarray(source).tobytes())
    return digest.digest()[:_DIGEST_BYTES]


def _smallest(_position: int, source: ImageLike) -> Decoded:
    return decode(source, min_side=1)


def survey(
    examples: Sequence[Example], read: Callable[[int, ImageLike], Decoded] = _smallest
) -> tuple[list[Checked], list[Problem]]:
    """Decode every example with `read`, which may keep the pixels."""

    def look(position: int) -> Checked | Problem:
        example = examples[position]
        try:
            source = example.source()
            decoded = read(position, source)
            return Checked(
                example, position, content_digest(source), decoded.full_size, decoded.peak
            )
        except ImageError as error:
            return Problem(example.name, str(error))

    usable, problems = [], []
    chunk = min(64, 1 + len(examples) // 64)
    with progress("Reading images", len(examples)) as advance:
        for result in parallel_map(look, range(len(examples)), chunk):
            if isinstance(result, Problem):
                problems.append(result)
            else:
                usable.append(result)
            advance(1)
    return usable, problems


def announce(problems: Sequence[Problem]) -> None:
    for problem in problems[:_NAMED_PROBLEMS]:
        note(f"Skipped {problem}")
    if problems:
        more = " `keras-convnets check` names them all." * (len(problems) > _NAMED_PROBLEMS)
        note(f"Unusable files skipped: {len(problems)}.{more}")


def require_mostly_usable(usable: int, problems: Sequence[Problem], what: str) -> None:
    broken = [problem for problem in problems if not is_sidecar(problem.file)]
    total = usable + len(broken)
    if not usable or len(broken) > max(1, MAX_UNUSABLE_SHARE * total):
        example = f" For example, {(broken or problems)[0]}." if problems else ""
        raise UserError(
            f"Only {usable} of the {total} images in {what} are usable; at most "
            f"{MAX_UNUSABLE_SHARE:.0%} may be skipped.{example}"
        )


def white_level(images: Sequence[Checked]) -> int:
    """The full scale of the shallowest common sensor that could have made the 16-bit images."""
    peak = max((image.peak for image in images if image.peak is not None), default=FULL_16_BIT)
    return next(2**bits - 1 for bits in _SENSOR_BITS if peak < 2**bits)
