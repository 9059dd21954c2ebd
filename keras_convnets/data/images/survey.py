"""One pass over a split that finds its unusable files, duplicates and bit depth."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from keras_convnets.core.console import note, progress
from keras_convnets.core.errors import ImageError, UserError
from keras_convnets.core.parallel import parallel_map
from keras_convnets.core.specs import FULL_16_BIT
from keras_convnets.data.examples import Example, Problem
from keras_convnets.data.images.decoding import Decoded, ImageLike, decode, open_file
from keras_convnets.data.near_duplicates import THUMBNAIL_SIDE, thumbnail_of
from keras_convnets.data.sources.folders import is_sidecar

MAX_UNUSABLE_SHARE = 0.05
_NAMED_PROBLEMS = 20
_DIGEST_BYTES = 8
_WHOLE_READ_BYTES = 64_000_000  # a larger file may be a video, which its header would refuse
_SENSOR_BITS = (8, 10, 12, 14, 16)
# In pixels. Such an image decodes so quickly that threads would only queue for Python's lock.
_TOO_SMALL_FOR_THREADS = 64 * 64


@dataclass(frozen=True, slots=True)
class Checked:
    """An example that decodes."""

    example: Example
    position: int  # in the list that was surveyed
    digest: bytes
    size: tuple[int, int]  # width and height, upright
    peak: int | None
    thumbnail: bytes = b""


def in_memory(source: ImageLike) -> ImageLike:
    """A file's bytes, so that it is read once for its digest and its pixels."""
    if not isinstance(source, str | os.PathLike):
        return source
    with open_file(source) as file:
        return file.read() if os.fstat(file.fileno()).st_size <= _WHOLE_READ_BYTES else source


def content_digest(source: ImageLike) -> bytes:
    if isinstance(source, str | os.PathLike):
        with open_file(source) as file:
            return hashlib.file_digest(file, "sha256").digest()[:_DIGEST_BYTES]  # type: ignore[call-overload]
    content = source if isinstance(source, bytes) else np.asarray(source).tobytes()
    return hashlib.sha256(content).digest()[:_DIGEST_BYTES]


def as_numbers(digests: Sequence[bytes]) -> np.ndarray:
    """The digests as a uint64 array."""
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)


def _smallest(_position: int, source: ImageLike) -> Decoded:
    return decode(source, min_side=4 * THUMBNAIL_SIDE)


def _upright_size(decoded: Decoded) -> tuple[int, int]:
    short, long = sorted(decoded.full_size)
    return (long, short) if decoded.image.width >= decoded.image.height else (short, long)


def survey(
    examples: Sequence[Example], read: Callable[[int, ImageLike], Decoded] | None = None
) -> tuple[list[Checked], list[Problem]]:
    """Decode every example, at the least size or with `read`, which may keep the pixels."""

    def look(position: int) -> Checked | Problem:
        example = examples[position]
        try:
            source = in_memory(example.source())
            decoded = (read or _smallest)(position, source)
        except ImageError as error:
            return Problem(example.name, str(error))
        digest, thumbnail = content_digest(source), thumbnail_of(decoded.image)
        return Checked(example, position, digest, _upright_size(decoded), decoded.peak, thumbnail)

    def results() -> Iterator[Checked | Problem]:
        positions = iter(range(len(examples)))
        for result in map(look, positions):
            yield result
            if isinstance(result, Checked) and math.prod(result.size) > _TOO_SMALL_FOR_THREADS:
                break
        yield from parallel_map(look, positions, min(64, 1 + len(examples) // 64))

    usable, problems = [], []
    with progress("Reading images", len(examples)) as advance:
        for result in results():
            if isinstance(result, Problem):
                problems.append(result)
            else:
                usable.append(result)
            advance(1)
    return usable, problems


def announce_counts(problems: Sequence[Problem], verb: str) -> None:
    """One line for each reason, for images that are left out by the hundred."""
    first = {problem.reason: problem.file for problem in reversed(problems)}
    for reason, count in Counter(problem.reason for problem in problems).items():
        images = f"{count:,} images, such as {first[reason]}" if count > 1 else first[reason]
        note(f"{verb} {images}: {reason}.")


def announce(problems: Sequence[Problem]) -> None:
    for problem in problems[:_NAMED_PROBLEMS]:
        note(f"Skipped {problem}")
    if problems:
        more = " `keras-convnets check` names them all." if problems[_NAMED_PROBLEMS:] else ""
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
