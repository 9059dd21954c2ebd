"""Starting the command line's servers on loopback, and talking to them."""

import http.client
import json
import re
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass

import pytest

from tests.support import ROOT


@dataclass
class Running:
    process: subprocess.Popen
    port: int
    greeting: str

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def request(self, path, body=None, **headers):
        """GET, or POST if there is a body. Return the status, and the JSON or else the bytes."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            return read(connection.getresponse())

    def begin(self, path, length, start=b"", extra=""):
        """Return a socket on which a POST has sent its headers and the `start` of its body."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n{extra}\r\n"
        connection.sendall(head.encode() + start)
        return connection


def read(response):
    is_json = response.getheader("Content-Type") == "application/json"
    return response.status, json.load(response) if is_json else response.read()


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return read(response)


@contextmanager
def running(*arguments, program=("-m", "keras_convnets_cli")):
    """Run a command that serves on a free port. It must stop cleanly, with no error logged."""
    pytest.importorskip("uvicorn")
    command = [sys.executable, *program, *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            greeting = ""
            while not (address := re.search(r"http://\S+?:(\d+)", greeting)):
                line = process.stderr.readline()
                assert line, greeting
                greeting += line
            yield Running(process, int(address[1]), greeting)
            process.terminate()
            assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
        finally:
            process.kill()
