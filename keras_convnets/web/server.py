"""Listening on an address, and running an application there until a signal stops it."""

import os
import signal
import socket
from collections.abc import Collection, Sequence
from ipaddress import ip_address

import uvicorn
from starlette.routing import BaseRoute

from keras_convnets.core.console import note
from keras_convnets.core.errors import UserError
from keras_convnets.web.guards import MAX_BODY_BYTES, AllowedHosts, guarded_app

SHUTDOWN_SECONDS = 60


class Server:
    """Takes its port at once, so that a busy one is reported before any slow loading.

    Args:
        port: 0 takes any free one.
        names: Further names by which clients may call it, as behind a proxy.
    """

    def __init__(self, host: str, port: int, names: Collection[str] = ()) -> None:
        self._socket = _listen(host, port)
        bound, port = self._socket.getsockname()[:2]
        address = ip_address(bound)
        self._is_public = not address.is_loopback
        shown = "localhost" if address.is_unspecified else host
        self.url = f"http://[{shown}]:{port}" if ":" in shown else f"http://{shown}:{port}"
        self._address = f"{host}, port {port}"
        machine = [socket.gethostname(), f"{socket.gethostname()}.local"] if self._is_public else []
        self._hosts = AllowedHosts({x.lower() for x in (host, *machine, *names)}, self._is_public)

    def run(
        self, routes: Sequence[BaseRoute], greeting: str, max_body: int = MAX_BODY_BYTES
    ) -> None:
        """Serve until SIGTERM or Ctrl-C, and return when the requests that have begun are done."""
        config = uvicorn.Config(
            guarded_app(routes, self._hosts, max_body),
            lifespan="off",
            ws="none",
            log_config=None,  # its own would close the log streams of the whole process
            log_level="error",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        server = uvicorn.Server(config)
        # uvicorn sets these only once it runs, and on stopping raises the signal again.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        if self._is_public:
            note(
                f"Warning: listening on {self._address}, which other machines can reach. "
                "There is no password and no encryption."
            )
        note(greeting)
        server.run([self._socket])


def _listen(host: str, port: int) -> socket.socket:
    if not host or not 0 <= port <= 65535:  # to a socket, an empty host means every address
        raise UserError(f"Give a host, and a port from 0 to 65535; got {host!r} and {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        listener = socket.create_server(address, family=family)
    except (socket.gaierror, UnicodeError) as error:
        raise UserError(f"{host!r} is no known host. Give an address of this machine.") from error
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0).lower()}. "
            "Choose another --port or --host."
        ) from error
    # Connections inherit this. Without it each answer waits 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
