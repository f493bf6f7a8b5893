"""Time the audit of a directory of PNG files against cleanlab's Datalab with its image checks.

Each run is a new process, so its time includes interpreter startup, imports and file reading.
"""

import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks import sets
from benchmarks.row import BenchmarkContext, Row, build_comparison_row, format_duration
from benchmarks.running import time_cli, time_subprocess

_AUDIT_SCRIPT = "import glyphscope; print(glyphscope.audit(glyphscope.load('digits')))"
_DATALAB_SCRIPT_PATH = Path(__file__).with_name("datalab.py")


def _write_digits(bench: BenchmarkContext, image_count: int) -> list[str]:
    images, labels = sets.load_real_dataset(bench.data_directory, "MNIST")
    names = [f"{label}/{row}.png" for row, label in enumerate(labels[:image_count])]
    for name, image in zip(names, images[:image_count], strict=True):
        (path := bench.scratch_directory / "digits" / name).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(255 - image).save(path)
    return names


def measure_audit(bench: BenchmarkContext, image_count: int, repeat_count: int) -> Iterator[Row]:
    """Yield the minimum times over `repeat_count` runs on `image_count` MNIST images."""
    working_directory = bench.scratch_directory
    first_id = _write_digits(bench, image_count)[0]
    correction = f"{first_id},,relabel,{(int(first_id[0]) + 1) % 10}"
    (working_directory / "corrections.csv").write_text(f"id,label,action,new_label\n{correction}\n")
    environment = os.environ | {"GLYPHSCOPE_CACHE": str(working_directory / "cache")}
    run_cli = partial(time_cli, working_directory, "run", env=environment)
    first_run_seconds = run_cli("digits", "-o", "first_study")
    offline_environment = os.environ | {
        "HF_HOME": str(working_directory / "hf"),
        "HF_HUB_OFFLINE": "1",
    }
    times = [
        (
            time_subprocess(
                [sys.executable, "-P", _DATALAB_SCRIPT_PATH, "digits"],
                working_directory,
                env=offline_environment,
            ),
            run_cli("digits", "-o", f"study{repeat}"),
            time_subprocess(
                [sys.executable, "-c", _AUDIT_SCRIPT], working_directory, env=environment
            ),
            run_cli("-o", f"study{repeat}", "--corrections", "corrections.csv"),
        )
        for repeat in range(repeat_count)
    ]
    datalab_seconds, cli_seconds, api_seconds, rerun_seconds = map(min, zip(*times, strict=True))
    yield build_comparison_row(
        f"`glyphscope run`, {image_count:,} PNG files", cli_seconds, "Datalab", datalab_seconds
    )
    yield build_comparison_row(
        "The same by `load` and `audit`", api_seconds, "Datalab", datalab_seconds
    )
    yield Row(
        "The same study, after one corrected label",
        format_duration(rerun_seconds),
        f"a full run {format_duration(cli_seconds)}",
        f"{rerun_seconds / cli_seconds:.0%} of it",
    )
    yield Row(
        "A first run, with an empty JIT cache",
        format_duration(first_run_seconds),
        f"a later run {format_duration(cli_seconds)}",
        f"{first_run_seconds / cli_seconds:.1f} times as long",
    )


def run(bench: BenchmarkContext) -> Iterator[Row]:
    return measure_audit(bench, 5000, repeat_count=3)
