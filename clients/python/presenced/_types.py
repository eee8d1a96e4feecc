"""The monitor's replies as Python objects. docs/api.md says what their fields mean."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

State = Literal["alive", "indeterminate", "dead"]


@dataclass(frozen=True)
class Reply:
    """A JSON object from the monitor."""

    raw: dict[str, Any] = field(repr=False, compare=False)
    """All of its fields, also those that have no attribute."""


AnyReply = TypeVar("AnyReply", bound=Reply)


def parse(kind: type[AnyReply], raw: dict[str, Any], **parsed: Any) -> AnyReply:
    """Fills in each attribute from `parsed`, or else from the field of its name."""
    values = {attribute.name: raw.get(attribute.name) for attribute in fields(kind)}
    values.update(parsed, raw=raw)
    return kind(**values)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Cursor:
    """A place in the event log."""

    seq: int
    """The number of the last event before this place."""
    log: str | None = None
    """The id of the log, since a new log counts from 1 again."""


@dataclass(frozen=True)
class Session(Reply):
    """One running program that the monitor watches, or one claim."""

    registry: str
    id: str
    generation: int
    state: State
    reason: str | None
    since: str
    uid: int
    pid: int | None
    comm: str | None
    cwd: str | None
    started: str | None
    endpoint: str | None
    record: str | None
    meta: Any
    predecessor: int | None
    slot: int | None
    unresponsive: str | None
    exit: dict[str, Any] | None
    outcome: str | None


@dataclass(frozen=True)
class Listing:
    sessions: list[Session]
    cursor: Cursor
    """Following the events from here gives exactly the changes since this listing."""


@dataclass(frozen=True)
class Event(Reply):
    """One line of the event log. The fields that only some types have are in `raw`."""

    seq: int
    time: str
    type: str
    registry: str | None
    id: str | None
    generation: int | None
    uid: int | None
    pid: int | None
    comm: str | None
    reason: str | None
    meta: Any
    exit: dict[str, Any] | None
    outcome: str | None
    cursor: Cursor
    """The place after this event, from which a later run can go on."""


@dataclass(frozen=True)
class Process(Reply):
    """One member of a session's tree."""

    registry: str
    id: str
    generation: int
    pid: int
    ppid: int | None
    uid: int | None
    comm: str | None
    command: str | None
    rss_bytes: int | None
    listening: list[str] | None
    orphan: bool
    spared: str | None


@dataclass(frozen=True)
class Processes:
    processes: list[Process]
    complete: bool
    """This is false if a fork may have been missed."""


@dataclass(frozen=True)
class LastHolder(Reply):
    """How a claim's last holder ended."""

    id: str
    generation: int
    reason: str | None
    outcome: str | None
    meta: Any

    @property
    def may_have_left_work(self) -> bool:
        """Whether it neither released the claim nor exited with 0."""
        return self.reason != "withdrawn" and self.outcome != "clean"


@dataclass(frozen=True)
class Waiter(Reply):
    """A process in the queue for a claim."""

    pid: int
    comm: str | None
    meta: Any
    since: str


@dataclass(frozen=True)
class ListedClaim(Reply):
    """A claim that someone holds or waits for. The oldest is first in both lists."""

    id: str
    uid: int
    slots: int
    holders: list[Session]
    waiters: list[Waiter]
