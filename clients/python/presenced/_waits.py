"""Waits for a session's ending, and goes on waiting while the monitor restarts."""

import time

from ._errors import Error, Refused, is_temporary
from ._transport import (
    REPLY_TIMEOUT,
    RETRY_INTERVAL,
    Transport,
    duration,
    session_route,
)
from ._types import Session, parse

# The monitor takes no timeout of more seconds than this, so it counts as none.
LONGEST_WAIT = 3650 * 24 * 3600


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        """With `None`, it never passes."""
        self._end = None
        if seconds is not None and seconds <= LONGEST_WAIT:
            self._end = time.monotonic() + seconds

    def has_passed(self) -> bool:
        return self._end is not None and time.monotonic() >= self._end

    def for_monitor(self) -> str | None:
        """Returns the `timeout` of a request that is to wait until then."""
        return None if self._end is None else duration(self._end - time.monotonic())

    def for_socket(self) -> float | None:
        """The monitor enforces the timeout. This longer one catches a hung monitor."""
        if self._end is None:
            return None
        return max(self._end - time.monotonic(), 0) + REPLY_TIMEOUT


def fetch_same_session(
    transport: Transport,
    session: Session,
    log: str | None,
    wait_until: Deadline | None = None,
) -> Session | None:
    """Returns this very session as it is now, or `None` if it has been forgotten."""
    route = session_route(session.registry, session.id)
    query: dict[str, str | int | None] = {"generation": session.generation, "log": log}
    timeout: float | None = REPLY_TIMEOUT
    if wait_until is not None:
        query.update(wait="ended", timeout=wait_until.for_monitor())
        timeout = wait_until.for_socket()
    try:
        reply, _ = transport.call("GET", route, query, timeout=timeout)
    except Refused as error:
        if error.code == "unknown-session":
            return None
        raise
    return parse(Session, reply)


def wait_for_ending(
    transport: Transport, session: Session, log: str | None, deadline: Deadline
) -> Session | None:
    """Waits for an ending or the deadline, and returns as `fetch_same_session` does."""
    while True:
        try:
            latest = fetch_same_session(transport, session, log, deadline)
            if latest is None or latest.state == "dead" or deadline.has_passed():
                return latest
        except Error as error:
            if not is_temporary(error) or deadline.has_passed():
                raise
        time.sleep(RETRY_INTERVAL)
