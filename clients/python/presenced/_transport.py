"""Finds the monitor's socket, and sends it HTTP requests."""

import http.client
import json
import math
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import quote, urlencode

from ._errors import Held, Refused, Unreachable
from ._types import Session, parse

SYSTEM_SOCKET = "/run/presenced/presenced.sock"
LOG_HEADER = "Presenced-Log"

# A reply may take this many seconds, unless the request is one that waits.
REPLY_TIMEOUT = 30.0
# This many seconds pass between attempts to reach a monitor that is restarting.
RETRY_INTERVAL = 0.1

Query = Mapping[str, str | int | None]


def default_sockets() -> list[str]:
    """Returns the sockets that the `presenced` command tries, in its order."""
    if named := os.environ.get("PRESENCED_SOCKET"):
        return [named]
    if os.geteuid() == 0:
        return [SYSTEM_SOCKET]
    own = (
        xdg_directory("XDG_RUNTIME_DIR")
        or xdg_directory("XDG_STATE_HOME")
        or os.path.expanduser("~/.local/state")
    )
    return [os.path.join(own, "presenced/presenced.sock"), SYSTEM_SOCKET]


def xdg_directory(variable: str) -> str | None:
    # The XDG specification says to ignore a relative path.
    path = os.environ.get(variable, "")
    return path if os.path.isabs(path) else None


def session_route(registry: str, id: str) -> str:
    if not registry or not id:
        raise ValueError("a name cannot be empty")
    return f"/v1/sessions/{quote(registry, safe='')}/{quote(id, safe='')}"


def duration(seconds: float) -> str:
    return f"{math.ceil(max(seconds, 0) * 1000)}ms"


@contextmanager
def errors_as_unreachable() -> Iterator[None]:
    """Turns whatever goes wrong on an open connection into `Unreachable`."""
    try:
        yield
    except TimeoutError as error:
        raise Unreachable("cannot reach the monitor: it has not answered") from error
    except (OSError, http.client.HTTPException) as error:
        cause = "it closed the connection before it had answered"
        raise Unreachable(f"cannot reach the monitor: {cause}") from error
    except json.JSONDecodeError as error:
        raise Unreachable(f"cannot read the monitor's reply: {error}") from error


class Transport:
    def __init__(self, sockets: list[str]) -> None:
        self._sockets = sockets

    def call(
        self,
        method: str,
        route: str,
        query: Query | None = None,
        body: Mapping[str, Any] | None = None,
        timeout: float | None = REPLY_TIMEOUT,
    ) -> tuple[Any, str | None]:
        """Returns the reply's JSON, and the id of the event log that it belongs to."""
        with (
            self.open(method, route, query, body, timeout) as response,
            errors_as_unreachable(),
        ):
            return json.loads(response.read() or "null"), response.getheader(LOG_HEADER)

    @contextmanager
    def open(
        self,
        method: str,
        route: str,
        query: Query | None = None,
        body: Mapping[str, Any] | None = None,
        timeout: float | None = REPLY_TIMEOUT,
    ) -> Iterator[http.client.HTTPResponse]:
        """Gives a successful response, whose body is still to be read."""
        target = f"{route}?{urlencode(without_nones(query or {}))}"
        content = None
        if body is not None:
            content = json.dumps(without_nones(body), allow_nan=False).encode()
        with closing(http.client.HTTPConnection("presenced")) as connection:
            connection.sock = self._connect()
            connection.sock.settimeout(timeout)
            with errors_as_unreachable():
                # A monitor may refuse a connection and close it before we have written.
                with suppress(BrokenPipeError):
                    connection.request(method, target, content)
                response = connection.getresponse()
            with response:
                if response.status >= 300:
                    raise refusal_in(response)
                yield response

    def _connect(self) -> socket.socket:
        failures = {}
        for path in self._sockets:
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(REPLY_TIMEOUT)
            try:
                connection.connect(path)
            except OSError as error:
                connection.close()
                failures[path] = error
                continue
            # Another monitor would know nothing of this one's sessions and claims.
            self._sockets = [path]
            return connection
        raise cannot_connect(failures)


def without_nones(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def cannot_connect(failures: dict[str, OSError]) -> Unreachable:
    causes = [f"{path}: {error.strerror or error}" for path, error in failures.items()]
    message = f"cannot reach the monitor: {'; '.join(causes)}"
    absent = (FileNotFoundError, ConnectionRefusedError)
    if any(isinstance(error, PermissionError) for error in failures.values()):
        message += (
            ". A sandbox or the socket's permissions forbid this process to connect"
        )
    elif all(isinstance(error, absent) for error in failures.values()):
        message += ". Is `presenced run` running?"
    unreachable = Unreachable(message)
    unreachable.may_have_had_effect = False
    return unreachable


def refusal_in(response: http.client.HTTPResponse) -> Refused | Unreachable:
    with errors_as_unreachable():
        body = json.loads(response.read() or "{}")
    code = body.get("error", "")
    message = body.get(
        "message", f"the monitor said {response.status} {response.reason}"
    )
    if code == "stopping":
        return Unreachable("cannot reach the monitor: it is stopping")
    refusal = Refused(message)
    if code in ("held", "reserved"):
        refusal = Held(message)
        refusal.holder = parse(Session, body["holder"]) if "holder" in body else None
    refusal.status = response.status
    refusal.code = code
    return refusal
