#!/usr/bin/env python3
"""A hook that puts a dead agent's task back in the queue.

    presenced events --follow --type dead,exited --cursor FILE \\
        --exec 'release-task.py QUEUE'

An agent takes a task by renaming QUEUE/open/TASK to QUEUE/taken/TASK.PID, once it
has named the task in its record. Its registry has `fields = { task = "/task" }`.
"""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def release(queue: Path, event: dict[str, Any]) -> None:
    # An agent that has only closed its socket may yet finish the task.
    is_gone = event.get("reason") in ("process-exit", "found-dead")
    # Root and observers also get the events of other users, who can name any task.
    if not (is_gone or event["type"] == "exited") or event["uid"] != os.getuid():
        return
    meta = event.get("meta")
    task = meta.get("task") if isinstance(meta, dict) else None
    # The agent wrote this text, so it is checked before it becomes a path.
    if not isinstance(task, str) or not re.fullmatch(r"\w[\w.-]{0,200}", task, re.A):
        return
    # An event can come twice, and by then another agent may have the task.
    with suppress(FileNotFoundError):
        (queue / "taken" / f"{task}.{event['pid']}").rename(queue / "open" / task)
        print(f"released {task}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    queue = Path(sys.argv[1])
    if not (queue / "open").is_dir():
        sys.exit(f"{queue / 'open'} is not a directory")
    release(queue, json.load(sys.stdin))
