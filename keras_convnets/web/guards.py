"""What a request must pass before any route sees it.

A server on loopback is still within reach of each page that its user opens: through a form that
posts to it, or through a name that its owner points at 127.0.0.1 (DNS rebinding).
"""

import asyncio
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 32_000_000
UPLOAD_SECONDS = 60

_BODIES_IN_MEMORY = 8  # of the largest size, for all requests together
_LINGER_SECONDS = 5
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'self'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """In ASCII, unlike Starlette's: a name from a file system may not be valid Unicode."""
    return Response(json.dumps(content) + "\n", status, headers, "application/json")


def busy() -> HTTPException:
    return HTTPException(503, "The server is busy. Try again shortly.", {"Retry-After": "1"})


def _error_response(_request: Request | None, error: Any) -> Response:
    return json_response({"error": error.detail}, error.status_code, error.headers)


@dataclass(frozen=True)
class AllowedHosts:
    """The `Host` headers that mean this server. Only a name can be rebound, never an address."""

    names: Collection[str] = ()  # in lower case, besides localhost
    any_address: bool = False  # or only those of loopback

    def __contains__(self, header: str) -> bool:
        try:
            host = urlsplit(f"//{header}").hostname or ""
            if host == "localhost" or host in self.names:
                return True
            return ip_address(host).is_loopback or self.any_address
        except ValueError:
            return False


def guarded_app(
    routes: Sequence[BaseRoute], hosts: AllowedHosts, max_body: int = MAX_BODY_BYTES
) -> ASGIApp:
    """An application behind the guards. A route's `HTTPException` becomes `{"error": ...}`."""
    app = Starlette(routes=routes, exception_handlers={HTTPException: _error_response})
    return _Guards(app, hosts, max_body)


class _Guards:
    """ASGI middleware that checks the headers, and reads the whole body for the application."""

    def __init__(self, app: ASGIApp, hosts: AllowedHosts, max_body: int) -> None:
        self._app, self._hosts, self._max_body = app, hosts, max_body
        self._bytes_held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        request, body = Request(scope, receive), bytearray()
        try:
            self._check_headers(request.method, request.headers)
            await self._read(request, body)
            unread = [{"type": "http.request", "body": body}]
            await self._app(scope, replay, send_with_headers)
            return
        except ClientDisconnect:
            return
        except HTTPException as error:
            refusal = _error_response(request, error)
        finally:
            self._bytes_held -= len(body)
            del body
        await _refuse(refusal, receive, send_with_headers)

    def _check_headers(self, method: str, headers: Headers) -> None:
        host = headers.get("host", "")
        if host not in self._hosts:
            raise HTTPException(403, f"This server does not answer to the host {host!r}.")
        # Browsers name the origin of every write. Other programs send none, and need none.
        own_origins = (None, f"http://{host}", f"https://{host}")
        if method not in ("GET", "HEAD") and headers.get("origin") not in own_origins:
            raise HTTPException(403, "A page from another origin may not write to this server.")
        self._check_size(int(headers.get("content-length", 0)))

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            limit = f"{self._max_body / 1e6:g} MB"
            raise HTTPException(413, f"The request is larger than the limit of {limit}.")

    async def _read(self, request: Request, body: bytearray) -> None:
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    self._check_size(len(body) + len(chunk))  # a chunked body declares no length
                    if self._bytes_held + len(chunk) > _BODIES_IN_MEMORY * self._max_body:
                        raise busy()
                    body += chunk
                    self._bytes_held += len(chunk)
        except TimeoutError:
            raise HTTPException(408, f"The upload took over {UPLOAD_SECONDS} seconds.") from None


async def _refuse(response: Response, receive: Receive, send: Send) -> None:
    """Answer at once, then discard the upload for a while, and close the connection.

    Most clients read only once they have sent everything. An earlier close would show them a
    broken pipe in place of the reason.
    """
    headers = [*response.raw_headers, (b"connection", b"close")]
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
