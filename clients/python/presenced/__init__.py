"""A client for presenced, which tells which agents run and lets them take turns.

    client = presenced.Client()
    names = [session.id for session in client.sessions()]
    with client.claim("build", slots=2, wait=True) as claim:
        print(claim.generation)
    for event in client.events(follow=True):
        print(event.type, event.id)

Every call blocks. One client can be used from several threads at once.
"""

from ._claim import Claim
from ._client import Client
from ._errors import ClaimLost, Error, EventsLost, Held, Refused, Unreachable
from ._types import (
    Cursor,
    Event,
    LastHolder,
    ListedClaim,
    Listing,
    Process,
    Processes,
    Session,
    Waiter,
)

__all__ = [
    "Claim",
    "ClaimLost",
    "Client",
    "Cursor",
    "Error",
    "Event",
    "EventsLost",
    "Held",
    "LastHolder",
    "ListedClaim",
    "Listing",
    "Process",
    "Processes",
    "Refused",
    "Session",
    "Unreachable",
    "Waiter",
]
