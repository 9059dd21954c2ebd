"""Writing one self-contained HTML page from a template, with users' text escaped."""

import base64
import io
import math
from functools import cache, partial
from typing import Any, NamedTuple

from PIL import Image

from keras_convnets.core.errors import ImageError
from keras_convnets.core.files import PathLike, require_replaceable, write_text
from keras_convnets.data.examples import Example
from keras_convnets.data.images.decoding import decode

# Every page of ours has this line, those of format 1 included.
_MARKER = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""
_THUMBNAIL_PIXELS = 280**2
_LONGEST_SIDE = 900


class Thumbnail(NamedTuple):
    url: str
    aspect: float  # width over height


def data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _thumbnail(white_level: int, example: Example) -> Thumbnail | None:
    """The whole image, at the same area whatever its proportions."""
    try:
        image = decode(example.source(), math.isqrt(_THUMBNAIL_PIXELS), white_level).image
    except ImageError:  # moved since it was scored
        return None
    scale = min(
        1, math.sqrt(_THUMBNAIL_PIXELS / math.prod(image.size)), _LONGEST_SIDE / max(image.size)
    )
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    small, buffer = image.resize(size, Image.Resampling.BILINEAR), io.BytesIO()
    small.info.clear()  # the page may be shared, the photo's comments were not
    small.save(buffer, "JPEG", quality=80)
    return Thumbnail(data_url(buffer.getvalue(), "jpeg"), image.width / image.height)


@cache
def _templates() -> Any:
    import jinja2  # most commands write no page

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["percent"] = lambda share: "n/a" if share is None else f"{share:.1%}"
    templates.filters["count_of"] = "{:,}".format
    return templates


def require_own_page(path: PathLike) -> None:
    require_replaceable(path, _MARKER, "report")


def write_page(path: PathLike, template: str, white_level: int, **context: Any) -> None:
    require_own_page(path)
    thumbnail = partial(_thumbnail, white_level)
    write_text(path, _templates().get_template(template).render(thumbnail=thumbnail, **context))
