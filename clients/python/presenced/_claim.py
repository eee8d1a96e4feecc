"""Takes a claim, watches it and gives it up, all across restarts of the monitor.

Each claim has a *ticket*, a random text that tells it from this process's other claims.
A request that is repeated with the same ticket keeps its place in the queue.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ._errors import (
    ClaimLost,
    Error,
    Refused,
    is_temporary,
    may_have_had_effect,
)
from ._transport import REPLY_TIMEOUT, RETRY_INTERVAL, Transport, session_route
from ._types import LastHolder, Session, parse
from ._waits import Deadline, fetch_same_session, wait_for_ending


class Claim:
    """A claim that this process holds, until it releases it or exits.

    A `with` block releases it at its end, and raises `ClaimLost` if it was lost before.
    """

    session: Session
    generation: int
    """The fencing token, which is higher than that of any earlier holder."""
    slot: int | None
    """Its slot, from 0, if it was taken with `slots`."""
    last_holder: LastHolder | None
    """How the last holder ended, so that its work can be finished or undone."""

    def __init__(
        self, transport: Transport, ticket: str, grant: dict[str, Any], log: str | None
    ) -> None:
        self.session = parse(Session, grant)
        self.generation = self.session.generation
        self.slot = self.session.slot
        last = grant.get("last_holder")
        self.last_holder = parse(LastHolder, last) if last else None
        self._transport = transport
        self._ticket = ticket
        self._log = log
        self._holder_pid = os.getpid()
        self._is_released = False

    def is_lost(self) -> bool:
        """Asks whether someone has released it, or the monitor has lost its state."""
        return self._shows_loss(
            fetch_same_session(self._transport, self.session, self._log)
        )

    def wait_lost(self, timeout: float | None = None) -> bool:
        """Waits until it is lost, or released, or `timeout` seconds have passed.

        Returns whether it is lost. A restart of the monitor is no loss, since nobody
        else can get the claim while the monitor is down. If the time runs out while
        it is down, this raises `Unreachable`.
        """
        deadline = Deadline(timeout)
        latest = wait_for_ending(self._transport, self.session, self._log, deadline)
        return self._shows_loss(latest)

    def _shows_loss(self, latest: Session | None) -> bool:
        return (latest is None or latest.state == "dead") and not self._is_released

    def release(self) -> None:
        """Gives it up, or raises `ClaimLost`. After a release, this does nothing."""
        # A forked child has a copy of this object, but the claim is still its parent's.
        if self._is_released or os.getpid() != self._holder_pid:
            return
        self._is_released = True
        try:
            release_ticket(self._transport, self.session.id, self._ticket)
        except BaseException:
            self._is_released = False
            raise

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if error is None:
            self.release()
        else:
            # The block's own error is the one to report.
            with suppress(Error):
                self.release()


def take(
    transport: Transport,
    id: str,
    body: dict[str, Any],
    deadline: Deadline | None,
    on_lost: Callable[[Claim], object] | None,
) -> Claim:
    route = session_route("local", id)
    ticket = os.urandom(16).hex()
    body = {**body, "ticket": ticket}
    try:
        claim = Claim(
            transport, ticket, *ask_until_answered(transport, route, body, deadline)
        )
        if on_lost is not None:
            in_background(lambda: report_loss(claim, on_lost))
        return claim
    except BaseException as error:
        # A request that was interrupted or cut off may have been granted just then.
        if not isinstance(error, Error) or may_have_had_effect(error):
            in_background(lambda: release_if_held(transport, id, ticket))
        raise


def in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


def release_if_held(transport: Transport, id: str, ticket: str) -> None:
    with suppress(Error):
        release_ticket(transport, id, ticket)


def report_loss(claim: Claim, on_lost: Callable[[Claim], object]) -> None:
    if claim.wait_lost():
        on_lost(claim)


def ask_until_answered(
    transport: Transport, route: str, body: dict[str, Any], deadline: Deadline | None
) -> tuple[Any, str | None]:
    # A request that was cut off may have been granted, so it is repeated for a while
    # even if it is not to wait.
    give_up = deadline or Deadline(REPLY_TIMEOUT)
    first_error: Error | None = None
    while True:
        try:
            if deadline is None:
                return transport.call("PUT", route, {"wait": "false"}, body)
            query = {"wait": "true", "timeout": deadline.for_monitor()}
            return transport.call("PUT", route, query, body, deadline.for_socket())
        except Error as error:
            if not is_temporary(error):
                raise
            if first_error is None:
                is_busy = isinstance(error, Refused) and deadline is not None
                if not is_busy and not may_have_had_effect(error):
                    raise
                first_error = error
        if give_up.has_passed():
            raise first_error
        time.sleep(RETRY_INTERVAL)


def release_ticket(transport: Transport, id: str, ticket: str) -> None:
    give_up = Deadline(REPLY_TIMEOUT)
    may_have_released = False
    while True:
        try:
            transport.call("DELETE", session_route("local", id), {"ticket": ticket})
            return
        except Error as error:
            if isinstance(error, Refused) and error.code in ("unknown-session", "held"):
                if may_have_released:
                    return
                cause = "someone else released it, or the monitor lost its state"
                raise ClaimLost(f"the claim was lost: {cause}") from None
            if not is_temporary(error) or give_up.has_passed():
                raise
            if may_have_had_effect(error):
                may_have_released = True
        time.sleep(RETRY_INTERVAL)
