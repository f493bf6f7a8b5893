"""Time the audit against Datalab, on all of MNIST as PNG files."""

from collections.abc import Iterator

from benchmarks import audit
from benchmarks.row import BenchmarkContext, Row


def run(bench: BenchmarkContext) -> Iterator[Row]:
    return audit.measure_audit(bench, 70_000, repeat_count=1)
