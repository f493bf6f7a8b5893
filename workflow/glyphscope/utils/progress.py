"""Progress reporting within a job, and the events that jobs and Snakemake send to the CLI.

An event is a prefixed line of JSON on standard error, the only stream that every local job
inherits.
"""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any, TypeVar

Event = dict[str, Any]

# Identifies the pipe that the CLI reads. A cluster job inherits the variable but not the pipe.
LISTENER_VARIABLE = "GLYPHSCOPE_LISTENER"
_EVENT_PREFIX = "\x1eglyphscope "

Item = TypeVar("Item")

_SECONDS_BETWEEN_EVENTS = 0.5

job_name: str | None = None
job_log: str | None = None  # the log path, by which the CLI identifies the job


def get_pipe_id(descriptor: int) -> str:
    """Return the device and inode of the file `descriptor`, which identify a pipe."""
    status = os.fstat(descriptor)
    return f"{status.st_dev}:{status.st_ino}"


def has_event_listener() -> bool:
    """Return True if standard error is the pipe that the CLI reads."""
    return LISTENER_VARIABLE in os.environ and os.environ[LISTENER_VARIABLE] == get_pipe_id(2)


def send_event(event_type: str, **payload: Any) -> None:
    """Write an event in one system call, so that the lines of concurrent jobs do not interleave."""
    with suppress(BrokenPipeError):  # the job continues if the listener has exited
        os.write(2, f"{_EVENT_PREFIX}{json.dumps({'kind': event_type, **payload})}\n".encode())


def parse_event(line: str) -> Event:
    """Return the event encoded in `line`, or an event of type `text` if it has none."""
    if _EVENT_PREFIX in line:
        with suppress(ValueError):
            return dict(json.loads(line.rpartition(_EVENT_PREFIX)[2]))
    return {"kind": "text", "text": line}


def _iter_with_events(items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    last_event_time = time.monotonic()
    for done_count, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - last_event_time >= _SECONDS_BETWEEN_EVENTS:
            send_event("working", log=job_log, doing=description, done=done_count, total=total)
            last_event_time = now
    send_event("working", log=job_log, doing=None)


def _iter_with_bar(items: Iterable[Item], description: str, total: int | None) -> Iterable[Item]:
    """Wrap `items` in a progress bar: after 3 s on a terminal, otherwise one line every 20 s."""
    from tqdm import tqdm

    is_terminal = sys.stderr.isatty()
    progress_bar: Iterable[Item] = tqdm(
        items,
        desc=f"{job_name}: {description}",
        total=total,
        delay=3 if is_terminal else 20,
        mininterval=0.2 if is_terminal else 20,
        leave=not is_terminal,
        bar_format=None if is_terminal else "{l_bar}{r_bar}\n",
    )
    return progress_bar


def track_progress(
    items: Iterable[Item], description: str, total: int | None = None
) -> Iterable[Item]:
    """Return `items`, wrapped to report progress as events or a bar if `job_name` is set."""
    if job_name is None:
        return items
    if total is None and isinstance(items, Sized):
        total = len(items)
    return (_iter_with_events if has_event_listener() else _iter_with_bar)(
        items, description, total
    )
