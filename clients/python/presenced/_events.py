"""Reads the events, and opens the stream again whenever it is cut off."""

import json
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPResponse

from ._errors import Error, EventsLost, Refused, is_temporary
from ._transport import (
    LOG_HEADER,
    RETRY_INTERVAL,
    Transport,
    errors_as_unreachable,
)
from ._types import Cursor, Event, parse

LOST = "events were lost: the log no longer has all that came after the last one"


@dataclass(frozen=True)
class Filter:
    registry: str | None = None
    id: str | None = None
    types: str | None = None
    """The wanted types, separated by commas."""

    def admits(self, event: Event) -> bool:
        """Decides as the monitor would. A `gap` may concern any session."""
        if self.types and event.type not in self.types.split(","):
            return False
        if event.type == "gap":
            return True
        if self.registry and self.registry != event.registry:
            return False
        return not self.id or self.id in (event.id, f"{event.registry}/{event.id}")


def read_events(
    transport: Transport, wanted: Filter, cursor: Cursor | None, follow: bool
) -> Generator[Event, None, None]:
    # This first stream lets the monitor refuse the filter, and says where to start.
    # It is opened here, so that `follow` starts from this call.
    with closing(read_stream(transport, wanted, cursor, follow)) as stream:
        start = next(stream)
    assert isinstance(start, Cursor)
    return resume_streams(transport, wanted, start, follow)


def resume_streams(
    transport: Transport, wanted: Filter, cursor: Cursor, follow: bool
) -> Generator[Event, None, None]:
    # A follower filters by itself, so that its cursor also moves past unwanted events.
    # Otherwise the log could rotate past it, though no wanted event was missed.
    monitors_filter = Filter() if follow else wanted
    while True:
        start = cursor
        stream = read_stream(transport, monitors_filter, cursor, follow)
        try:
            for item in stream:
                if isinstance(item, Event):
                    cursor = item.cursor
                    if wanted.admits(item):
                        yield item
            if not follow:
                return
        except Error as error:
            # Without `follow`, reconnect only if the last stream gave an event.
            if not is_temporary(error) or (not follow and cursor == start):
                raise
        finally:
            stream.close()
        time.sleep(RETRY_INTERVAL)


def read_stream(
    transport: Transport, wanted: Filter, cursor: Cursor | None, follow: bool
) -> Generator[Cursor | Event, None, None]:
    """Gives the place at which one stream starts, and then its events."""
    query = {
        "registry": wanted.registry,
        "id": wanted.id,
        "type": wanted.types,
        "since": cursor.seq if cursor else None,
        "follow": "true" if follow else None,
    }
    try:
        with transport.open("GET", "/v1/events", query, timeout=None) as response:
            log = response.getheader(LOG_HEADER)
            if cursor is not None and cursor.log not in (None, log):
                raise EventsLost(LOST)
            yield Cursor(int(response.getheader("Presenced-Since", "0")), log)
            with errors_as_unreachable():
                for line in lines_in(response):
                    raw = json.loads(line)
                    yield parse(Event, raw, cursor=Cursor(raw["seq"], log))
    except Refused as error:
        if error.code == "gone":
            raise EventsLost(LOST) from None
        raise


def lines_in(response: HTTPResponse) -> Iterator[bytes]:
    """The response's own iterator would take a cut connection for the proper end."""
    unfinished_line = b""
    while chunk := response.read1():
        *lines, unfinished_line = (unfinished_line + chunk).split(b"\n")
        yield from lines
