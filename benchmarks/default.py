"""Time the default study: with an empty JIT cache, as a no-op, and against an earlier commit."""

import io
import os
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.row import BenchmarkContext, Row, build_comparison_row, format_duration
from benchmarks.running import time_snakemake
from glyphscope.utils.paths import WORKFLOW_ROOT

BASELINE_COMMIT = "0af7679"


class _StudyTimes(NamedTuple):
    cold_seconds: float  # with an empty JIT cache
    warm_seconds: float
    no_op_seconds: float


def _extract_commit(commit: str, output_directory: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", commit], cwd=WORKFLOW_ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(output_directory, filter="data")
    return output_directory


def _time_study(checkout: Path, scratch_directory: Path) -> _StudyTimes:
    """Time the default study of `checkout`, whose Snakefile imports that checkout's code."""
    environment = os.environ | {"GLYPHSCOPE_CACHE": str(scratch_directory / "cache")}

    def time_run(directory_name: str) -> float:
        (study_directory := scratch_directory / directory_name).mkdir(parents=True, exist_ok=True)
        return time_snakemake(study_directory, checkout=checkout, env=environment)

    return _StudyTimes(time_run("cold"), time_run("warm"), min(map(time_run, ["warm"] * 3)))


def run(bench: BenchmarkContext) -> Iterator[Row]:
    times = _time_study(WORKFLOW_ROOT, bench.scratch_directory / "current")
    yield Row("The default study, with compiling", format_duration(times.cold_seconds))
    yield Row("The same, with nothing to do", format_duration(times.no_op_seconds))
    checkout = _extract_commit(BASELINE_COMMIT, bench.scratch_directory / "checkout")
    baseline_times = _time_study(checkout, bench.scratch_directory / "baseline")
    yield build_comparison_row(
        "The default study, with a warm JIT cache",
        times.warm_seconds,
        BASELINE_COMMIT,
        baseline_times.warm_seconds,
    )
