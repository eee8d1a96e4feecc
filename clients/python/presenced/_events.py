"""Reads the events, and opens the stream again whenever it is cut off."""

import json
import time
from collections.abc import Generator

from ._errors import Error, EventsLost, Refused, is_temporary
from ._transport import LOG_HEADER, RETRY_INTERVAL, Query, Transport, reading
from ._types import Cursor, Event, parse

LOST = "events were lost: the log no longer has all that came after the last one"


def read_events(
    transport: Transport, filters: Query, cursor: Cursor | None, follow: bool
) -> Generator[Event, None, None]:
    """Opens the stream now, so that `follow` starts from this call."""
    stream = read_stream(transport, filters, cursor, follow)
    start = next(stream)
    assert isinstance(start, Cursor)
    return resume_streams(transport, filters, start, follow, stream)


def resume_streams(
    transport: Transport,
    filters: Query,
    cursor: Cursor,
    follow: bool,
    stream: Generator[Cursor | Event, None, None],
) -> Generator[Event, None, None]:
    while True:
        start = cursor
        try:
            for item in stream:
                if isinstance(item, Event):
                    cursor = item.cursor
                    yield item
            if not follow:
                return
        except Error as error:
            # Without `follow`, only a stream that has given something is worth another.
            if not is_temporary(error) or (not follow and cursor == start):
                raise
        finally:
            stream.close()
        time.sleep(RETRY_INTERVAL)
        stream = read_stream(transport, filters, cursor, follow)


def read_stream(
    transport: Transport, filters: Query, cursor: Cursor | None, follow: bool
) -> Generator[Cursor | Event, None, None]:
    """Gives the place at which one stream starts, and then its events."""
    query = {
        **filters,
        "since": cursor.seq if cursor else None,
        "follow": "true" if follow else None,
    }
    try:
        with transport.open("GET", "/v1/events", query, timeout=None) as response:
            log = response.getheader(LOG_HEADER)
            if cursor is not None and cursor.log not in (None, log):
                raise EventsLost(LOST)
            yield Cursor(int(response.getheader("Presenced-Since", "0")), log)
            with reading():
                for line in response:
                    raw = json.loads(line)
                    yield parse(Event, raw, cursor=Cursor(raw["seq"], log))
    except Refused as error:
        if error.code == "gone":
            raise EventsLost(LOST) from None
        raise
