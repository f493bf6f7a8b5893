"""Rows of the benchmark table, and timing helpers."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

Result = TypeVar("Result")


class BenchmarkContext(NamedTuple):
    data_directory: Path  # contains the public datasets
    scratch_directory: Path
    output_directory: Path
    threads: int


class Row(NamedTuple):
    workload: str
    measurement: str
    peer: str = ""
    result: str = ""

    def __str__(self) -> str:
        return f"| {' | '.join(self)} |"


HEADER = "| Work | glyphscope | Peer | Result |\n|---|---|---|---|"


def format_duration(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


def build_comparison_row(workload: str, seconds: float, peer_name: str, peer_seconds: float) -> Row:
    return Row(
        workload,
        format_duration(seconds),
        f"{peer_name} {format_duration(peer_seconds)}",
        f"{peer_seconds / seconds:.1f}x",
    )


def time_call(
    function: Callable[[], Result],
    min_seconds: float = 0,
    clock: Callable[[], float] = time.perf_counter,
) -> tuple[float, Result]:
    """Call `function` repeatedly for `min_seconds`, and return its minimum time and last result."""
    times: list[float] = []
    while not times or sum(times) < min_seconds:
        start_time = clock()
        result = function()
        times.append(clock() - start_time)
    return min(times), result
