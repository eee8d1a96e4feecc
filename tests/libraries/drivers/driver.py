"""Makes the calls that ../driver.rs asks for, through the Python library."""

import json
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import presenced

Call = dict[str, Any]

ERROR_KINDS = {
    presenced.Unreachable: "unreachable",
    presenced.Refused: "refused",
    presenced.Held: "held",
    presenced.ClaimLost: "claim-lost",
    presenced.EventsLost: "events-lost",
    KeyboardInterrupt: "cancelled",
}

client = presenced.Client()
claims: dict[int, presenced.Claim] = {}
losses: dict[int, threading.Event] = {}
output_lock = threading.Lock()
# A wait is cancelled by Ctrl-C, which only the main thread gets.
for_main_thread: queue.Queue[Call] = queue.Queue()


def take_claim(call: Call) -> dict[str, Any]:
    lost = losses[call["number"]] = threading.Event()
    options = {name: call.get(name) for name in ("path", "slots", "meta")}
    if "timeout_ms" in call:
        options["timeout"] = call["timeout_ms"] / 1000
    claim = client.claim(
        call.get("name"),
        wait=call.get("wait", False),
        on_lost=lambda _: lost.set(),
        **options,
    )
    claims[call["number"]] = claim
    return {
        "generation": claim.generation,
        "slot": claim.slot,
        "last_holder": claim.last_holder and claim.last_holder.reason,
    }


def follow(call: Call) -> Iterator[Any]:
    since = call.get("since")
    if call.get("from_listing"):
        since = client.listing().cursor
        yield since.seq
    for event in client.events(since, follow=True, types=call.get("type")):
        yield {"seq": event.seq, "type": event.type, "id": event.id}


def results(call: Call) -> Iterator[Any]:
    match call["op"]:
        case "sessions":
            yield [session.id for session in client.sessions()]
        case "session":
            session = client.session(call["registry"], call["id"])
            yield {"state": session.state, "pid": session.pid}
        case "wait":
            yield client.wait("reg", call["id"]).state
        case "whoami":
            own = client.whoami()
            yield own and own.id
        case "processes":
            yield [it.pid for it in client.processes("reg", call["id"]).processes]
        case "claims":
            yield {it.id: [one.pid for one in it.holders] for it in client.claims()}
        case "claim":
            yield take_claim(call)
        case "release":
            with claims[call["claim"]]:
                pass
            yield None
        case "lost":
            losses[call["claim"]].wait()
            yield claims[call["claim"]].is_lost() and "lost"
        case "history":
            yield [event.id for event in client.events(types=[call["type"]])]
        case "follow":
            yield from follow(call)


def send(call: Call, **result: Any) -> None:
    with output_lock:
        print(json.dumps({"number": call["number"], **result}), flush=True)


def run(call: Call) -> None:
    try:
        for value in results(call):
            send(call, value=value)
    except (presenced.Error, KeyboardInterrupt) as error:
        holder = getattr(error, "holder", None)
        described = {
            "kind": ERROR_KINDS[type(error)],
            "message": str(error),
            "code": getattr(error, "code", None),
            "holder": holder and holder.generation,
        }
        send(call, error=described)


def read_calls() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    for call in map(json.loads, sys.stdin):
        if "cancellable" in call:
            for_main_thread.put(call)
        else:
            threading.Thread(target=run, args=(call,)).start()


signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=read_calls).start()
while True:
    run(for_main_thread.get())
