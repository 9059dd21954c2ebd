"""Routes for the package's own page files. No part of a request ever becomes a path."""

from collections.abc import Mapping
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

STATIC = Path(__file__).parent / "static"

# Not `mimetypes`, which on Windows follows the registry and may call a script plain text.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def page_routes(files: Mapping[str, Path]) -> list[Route]:
    """A route for each URL path, to its file."""
    return [_route(path, file) for path, file in files.items()]


def _route(path: str, file: Path) -> Route:
    content = file.read_bytes()

    async def respond(_request: Request) -> Response:
        return Response(content, media_type=_MEDIA_TYPES[file.suffix])

    return Route(path, respond)
