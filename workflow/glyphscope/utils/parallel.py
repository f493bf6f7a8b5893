"""The CPU and memory limits of this process, and an ordered map over a thread pool."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import TypeVar

from glyphscope.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")


def _iter_cgroup_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, for cgroup v1 or v2."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, cgroup = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                cgroup_path = Path(cgroup.lstrip("/"))
                yield from (mount / directory for directory in (cgroup_path, *cgroup_path.parents))


def _read_limit_values(directory: Path, *file_names: str) -> list[int]:
    """Return the integers in `file_names`, or an empty list if there is no limit (`max` or -1)."""
    with suppress(OSError, ValueError):
        values = [
            int(token)
            for file_name in file_names
            for token in (directory / file_name).read_text().split()
        ]
        return values if min(values) > 0 else []
    return []


def read_cpu_limits(root: Path = Path("/")) -> list[int]:
    """Return the CPU quota of each enclosing cgroup that has one, rounded up to whole cores."""
    quotas = (
        _read_limit_values(cgroup, "cpu.max")
        or _read_limit_values(cgroup, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for cgroup in _iter_cgroup_directories(root, "cpu")
    )
    return [math.ceil(quota / period) for quota, period in filter(None, quotas)]


def read_memory_limits(root: Path = Path("/")) -> list[int]:
    """Return the memory limit in bytes of each enclosing cgroup that has one."""
    return [
        limit
        for cgroup in _iter_cgroup_directories(root, "memory")
        for limit in _read_limit_values(cgroup, "memory.max")
        or _read_limit_values(cgroup, "memory.limit_in_bytes")
    ]


_get_cached_cpu_limits = cache(read_cpu_limits)


def get_cpu_count() -> int:
    """Return the number of cores that the CPU affinity and cgroup quotas allow."""
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    return min([core_count or 1, *_get_cached_cpu_limits()])


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order.

    At most about 4 items per thread are prefetched, so `items` may be a stream.
    """
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def resolve_thread_count(threads: int | None) -> int:
    """Return `threads` capped at the available core count, or that count if `threads` is None."""
    if threads is not None and (not isinstance(threads, Integral) or threads < 1):
        raise InputError(f"threads must be a positive integer; got {threads!r}")
    return min(threads or get_cpu_count(), get_cpu_count())
