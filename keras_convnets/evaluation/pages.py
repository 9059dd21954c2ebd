"""Writing one self-contained HTML page from a template, with users' text escaped."""

import base64
import csv
import gzip
import hashlib
import io
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from keras_convnets.core.files import PathLike, require_replaceable, write_text
from keras_convnets.core.spreadsheet import as_text
from keras_convnets.evaluation.galleries import Gallery, Pictures

# Every page of ours has this text, those of format 1 included.
_MARKER = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'"""


def _packed_csv(rows: Iterable[Sequence[object]]) -> str:
    """The bytes that `writing_csv` would write, compressed, since they list every file."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(as_text, row) for row in rows)
    text = buffer.getvalue()
    data = text.encode("utf-8" if text.isascii() else "utf-8-sig", "backslashreplace")
    return base64.b64encode(gzip.compress(data, 6, mtime=0)).decode()


@cache
def _templates() -> Any:
    import jinja2  # most commands write no page

    loader = jinja2.PackageLoader(__package__)
    templates = jinja2.Environment(
        loader=loader,
        autoescape=True,
        extensions=["jinja2.ext.do"],
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "percent": lambda share: "n/a" if share is None else f"{share:.1%}",
        "count_of": "{:,}".format,
        "packed_csv": _packed_csv,
        "file_stem": lambda title: "-".join(re.findall(r"\w+", title.lower()))[:60],
    }
    # The page's policy lets only this very script run.
    script = loader.get_source(templates, "grid.js")[0].replace("\r\n", "\n")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    templates.globals |= {"script": script, "script_digest": digest}
    return templates


def render(template: str, **context: Any) -> str:
    return _templates().get_template(template).render(context)


def require_own_page(path: PathLike) -> None:
    require_replaceable(path, _MARKER, "report")


def write_page(
    path: PathLike, template: str, galleries: Sequence[Gallery], white_level: int, **context: Any
) -> None:
    """`galleries` are all those that the template shows, since they share its pictures."""
    require_own_page(path)
    write_text(path, render(template, pictures=Pictures(galleries, white_level), **context))
