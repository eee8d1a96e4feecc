"""The client, with one method for each thing that can be asked of the monitor."""

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import Any

from ._claim import Claim, take
from ._events import Filter, read_events
from ._transport import Transport, default_sockets, session_route
from ._types import (
    Cursor,
    Event,
    ListedClaim,
    Listing,
    Process,
    Processes,
    Session,
    State,
    Waiter,
    parse,
)
from ._waits import Deadline, wait_for_ending


class Client:
    """A client of one monitor. It connects only when it is used.

    With no `socket`, it finds the monitor as the `presenced` command does: at
    PRESENCED_SOCKET, or else this user's own, or else the system's.
    """

    def __init__(self, socket: str | os.PathLike[str] | None = None) -> None:
        sockets = default_sockets() if socket is None else [os.fspath(socket)]
        self._transport = Transport(sockets)

    def sessions(
        self, registry: str | None = None, state: State | None = None
    ) -> list[Session]:
        """Lists sessions. With no `state`, it lists those that have not ended."""
        return self.listing(registry, state).sessions

    def listing(
        self, registry: str | None = None, state: State | None = None
    ) -> Listing:
        """Lists as `sessions` does, with the cursor from which to follow changes."""
        query = {"registry": registry, "state": state}
        reply, log = self._transport.call("GET", "/v1/sessions", query)
        sessions = [parse(Session, raw) for raw in reply["sessions"]]
        return Listing(sessions, Cursor(reply["seq"], log))

    def session(self, registry: str, id: str) -> Session:
        """Checks one session now. If there is none, the code is `unknown-session`."""
        reply, _ = self._transport.call("GET", session_route(registry, id))
        return parse(Session, reply)

    def wait(
        self, registry: str, id: str, timeout: float | None = None
    ) -> Session | None:
        """Returns the session once it has ended, or once `timeout` seconds have passed.

        It goes on waiting while the monitor restarts, and returns `None` if that has
        then forgotten the session.
        """
        deadline = Deadline(timeout)
        reply, log = self._transport.call("GET", session_route(registry, id))
        return wait_for_ending(self._transport, parse(Session, reply), log, deadline)

    def whoami(self) -> Session | None:
        """Returns the session of this process, or else of its nearest ancestor."""
        reply, _ = self._transport.call("GET", "/v1/whoami")
        return parse(Session, reply["session"]) if reply["session"] else None

    def processes(
        self, registry: str | None = None, id: str | None = None, orphans: bool = False
    ) -> Processes:
        """Lists the processes in the sessions' trees, or only the orphans."""
        query = {"registry": registry, "id": id, "orphans": "true" if orphans else None}
        reply, _ = self._transport.call("GET", "/v1/processes", query)
        processes = [parse(Process, raw) for raw in reply["processes"]]
        return Processes(processes, reply["complete"])

    def claims(self) -> list[ListedClaim]:
        """Lists who holds each claim, and who waits for it."""
        reply, _ = self._transport.call("GET", "/v1/claims")
        claims = []
        for raw in reply["claims"]:
            holders = [parse(Session, holder) for holder in raw["holders"]]
            waiters = [parse(Waiter, waiter) for waiter in raw["waiters"]]
            claims.append(parse(ListedClaim, raw, holders=holders, waiters=waiters))
        return claims

    def claim(
        self,
        name: str | None = None,
        *,
        path: str | os.PathLike[str] | None = None,
        slots: int | None = None,
        wait: bool = False,
        timeout: float | None = None,
        meta: Any = None,
        on_lost: Callable[[Claim], object] | None = None,
    ) -> Claim:
        """Takes a claim on a name or a path for this process, or raises `Held`.

        Two claims from one process exclude each other, as two threads would expect.

        Args:
            path: a file or directory. It also covers the paths above and below it.
            slots: how many may hold the name at once.
            wait: wait in turn if it is held, also while the monitor restarts.
            timeout: wait in the same way, but for at most this many seconds.
            meta: JSON for peers to read, at most 4 KiB.
            on_lost: this is called on another thread if the claim is lost.
        """
        body = {"slots": slots, "meta": meta}
        if name is None and path is not None:
            body["path"] = resolve_path(path)
            name = f"path:{body['path']}"
        elif name is None or path is not None:
            raise ValueError("give either a name or a path")
        deadline = Deadline(timeout) if wait or timeout is not None else None
        return take(self._transport, name, body, deadline, on_lost)

    def events(
        self,
        since: Cursor | int | None = None,
        *,
        follow: bool = False,
        registry: str | None = None,
        id: str | None = None,
        types: str | Iterable[str] | None = None,
    ) -> Generator[Event, None, None]:
        """Gives the events after `since`, each once and in order.

        With `follow`, it goes on for ever, also across restarts of the monitor, and by
        default starts now. If events were lost, it raises `EventsLost`.
        """
        if types is not None and not isinstance(types, str):
            types = ",".join(types)
        cursor = Cursor(since) if isinstance(since, int) else since
        return read_events(self._transport, Filter(registry, id, types), cursor, follow)


def resolve_path(path: str | os.PathLike[str]) -> str:
    """Resolves the links, since the monitor compares paths only as text."""
    if not os.fspath(path):
        raise ValueError("a path cannot be empty")
    # `realpath` ignores a loop of links and a directory that it may not read.
    with suppress(FileNotFoundError, NotADirectoryError):
        os.stat(path)
    return os.path.realpath(path)
