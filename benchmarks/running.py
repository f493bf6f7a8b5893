"""Time complete studies in subprocesses."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from benchmarks.row import time_call
from glyphscope.utils.paths import WORKFLOW_ROOT


def time_subprocess(command: list[Any], working_directory: Path, **options: Any) -> float:
    seconds, process = time_call(
        lambda: subprocess.run(
            command, cwd=working_directory, capture_output=True, text=True, **options
        )
    )
    if process.returncode:
        sys.exit(process.stderr[-3000:])
    return seconds


def time_snakemake(
    working_directory: Path,
    *targets: str,
    config: Any = None,
    checkout: Path = WORKFLOW_ROOT,
    **options: Any,
) -> float:
    command = [
        sys.executable,
        "-m",
        "snakemake",
        *targets,
        "-s",
        checkout / "Snakefile",
        "-c",
        "16",
    ]
    if config:
        (working_directory / "config.yaml").write_text(yaml.safe_dump(config))
        command += ["--configfile", "config.yaml"]
    return time_subprocess(command, working_directory, **options)


def time_cli(working_directory: Path, *arguments: Any, **options: Any) -> float:
    executable = shutil.which("glyphscope", path=Path(sys.executable).parent)
    return time_subprocess([executable or "glyphscope", *arguments], working_directory, **options)


def read_job_costs(working_directory: Path) -> pd.DataFrame:
    return pd.read_csv(working_directory / "results" / "provenance" / "costs.csv")
