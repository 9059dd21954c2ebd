"""The lists of images on a page, and their thumbnails, within a budget for the whole page."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import median
from typing import NamedTuple

from PIL import Image

from keras_convnets.core.errors import ImageError
from keras_convnets.core.parallel import parallel_map
from keras_convnets.data.examples import Example
from keras_convnets.data.images.decoding import decode

MAX_PICTURES = 500  # enough for one in each cell of the largest confusion matrix

# The pictures that are visible at first are stored large. The others share the page's pixels.
_PAGE_PIXELS = 20_000_000
_PICTURE_PIXELS = 480**2
_LONGEST_SIDE = 1200
_NAMED_LABELS = 8


class Entry(NamedTuple):
    """An image in a list."""

    example: Example
    caption: Sequence[str]  # lines of plain text, the main one first
    cells: Sequence[object]  # its row in the CSV file, after the file's name


@dataclass(frozen=True, eq=False)
class Gallery:
    """A whole list. Its start is pictured, and all of it can be saved as CSV."""

    title: str
    headings: Sequence[str]  # of the entries' cells
    entries: Sequence[Entry]
    visible: int = 0  # how many to show when the page opens; 0 for a list that a click opens
    limit: int = MAX_PICTURES  # how many are worth picturing

    def table(self) -> Iterator[Sequence[object]]:
        yield "file", *self.headings
        for entry in self.entries:
            yield entry.example.name, *entry.cells


def label_errors(missing: Sequence[str], extra: Sequence[str]) -> list[str]:
    """A caption's lines for an image with several labels."""
    lines = []
    for kind, names in (("missing", missing), ("extra", extra)):
        rest = f" and {len(names) - _NAMED_LABELS:,} more" if names[_NAMED_LABELS:] else ""
        lines += [f"{kind}: {', '.join(names[:_NAMED_LABELS])}{rest}"] if names else []
    return lines


def data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


class Thumbnail(NamedTuple):
    url: str
    aspect: float  # width over height


class Pictures:
    """The thumbnails of one page."""

    def __init__(self, galleries: Sequence[Gallery], white_level: int) -> None:
        examples = _within_budget(galleries)
        pixels = min(_PICTURE_PIXELS, _PAGE_PIXELS // max(1, len(examples)))
        visible = {entry.example for own in galleries for entry in own.entries[: own.visible]}
        thumbnails = parallel_map(
            lambda x: _thumbnail(x, _PICTURE_PIXELS if x in visible else pixels, white_level),
            examples,
        )
        self._thumbnails = dict(zip(examples, thumbnails, strict=True))
        self._numbers: dict[str, int] = {}
        # The tiles take the usual shape, so that a wide strip is not shrunk to a sliver.
        self.aspect = median([own.aspect for own in self._thumbnails.values() if own] or [1])

    def start_of(self, gallery: Gallery) -> list[Entry]:
        """The entries that are pictured."""
        entries = gallery.entries[: gallery.limit]
        return list(takewhile(lambda entry: entry.example in self._thumbnails, entries))

    def attributes(self, example: Example) -> dict[str, object]:
        """For an <img>. Only the first use holds the pixels, which the script hands to the rest."""
        if not (thumbnail := self._thumbnails[example]):
            return {"alt": "The file could not be read"}
        source = None if thumbnail.url in self._numbers else thumbnail.url
        number = self._numbers.setdefault(thumbnail.url, len(self._numbers))
        return {"alt": "", "data-picture": number, "src": source}


def _within_budget(galleries: Sequence[Gallery]) -> list[Example]:
    """What is visible at first; then every list's first image, every list's second, and so on."""
    ranked = [
        (rank >= gallery.visible, rank, entry.example)
        for gallery in galleries
        for rank, entry in enumerate(gallery.entries[: gallery.limit])
    ]
    ranked.sort(key=lambda item: item[:2])
    return list(dict.fromkeys(example for *_, example in ranked))[:MAX_PICTURES]


def _thumbnail(example: Example, pixels: int, white_level: int) -> Thumbnail | None:
    """The whole image, at the same area whatever its proportions."""
    try:
        image = decode(example.source(), math.isqrt(pixels), white_level).image
    except ImageError:  # moved since it was scored
        return None
    scale = min(1, math.sqrt(pixels / math.prod(image.size)), _LONGEST_SIDE / max(image.size))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    small, buffer = image.resize(size, Image.Resampling.BILINEAR), io.BytesIO()
    small.info.clear()  # the page may be shared, the photo's comments were not
    small.save(buffer, "JPEG", quality=75, optimize=True)
    return Thumbnail(data_url(buffer.getvalue(), "jpeg"), image.width / image.height)
