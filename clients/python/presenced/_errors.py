"""The ways in which a call can fail."""

import re

from ._types import Session

# These characters could control a terminal, and a message may quote another program.
CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class Error(Exception):
    """The base of this package's errors."""

    def __str__(self) -> str:
        return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], super().__str__())


class Unreachable(Error):
    """The monitor gave no answer. A restart looks like this too."""

    may_have_had_effect: bool = True
    """This is false if the request was never sent."""


class Refused(Error):
    """The monitor answered with an error."""

    status: int
    code: str
    """One of the codes in docs/api.md, such as `unknown-session`."""


class Held(Refused):
    """Someone else holds the claim, or is ahead in its queue."""

    holder: Session | None
    """This is `None` while the claim is only being kept for an earlier waiter."""


class ClaimLost(Error):
    """The claim had ended before it was released, so another may have held it since."""


class EventsLost(Error):
    """The events that were to come next are no longer kept. List the sessions again."""


def is_temporary(error: Error) -> bool:
    """Whether the same request may succeed once the monitor is back, or less busy."""
    if isinstance(error, Refused):
        return error.status >= 500 or error.code == "too-many-connections"
    return isinstance(error, Unreachable)


def may_have_had_effect(error: Error) -> bool:
    return isinstance(error, Unreachable) and error.may_have_had_effect
