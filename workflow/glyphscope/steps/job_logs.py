"""Job logs: the cost that a finished job records, and the message of a failed one."""

import json
import os
import platform
import re
import resource
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

# The prefixes of a job's log: while it runs, after success, and after an input error.
RUNNING_MARKER = "running\n"
COST_PREFIX = "cost: "
ERROR_PREFIX = "glyphscope: "
KILLED_MESSAGE = "was killed, most likely for lack of memory; give it more, or use fewer --cores"
FULL_DISK_MESSAGE = "the disk is full; make room, and the same command will resume"
OPTIONS_VARIABLE = "GLYPHSCOPE_OPTIONS"  # JSON: the options of the command that started the run


def measure_job_cost(
    step_name: str, wildcards: Mapping[str, str], seconds: float
) -> dict[str, Any]:
    usages = [
        resource.getrusage(process) for process in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    ]
    rss_units_per_mb = 2**20 if sys.platform == "darwin" else 2**10
    return {
        "stage": step_name,
        "data": wildcards.get("name", ""),
        "job": " ".join(value for key, value in wildcards.items() if key != "name"),
        "seconds": round(seconds, 2),
        "cpu_seconds": round(sum(usage.ru_utime + usage.ru_stime for usage in usages), 2),
        "peak_mb": round(usages[0].ru_maxrss / rss_units_per_mb),
        "python": platform.python_version(),
    }


def _read_logs(log_directory: Path) -> Iterator[tuple[Path, str]]:
    for log in sorted(log_directory.rglob("*.log")):
        with suppress(FileNotFoundError):  # Snakemake removes a log as its job starts
            yield log, log.read_text("utf-8", errors="replace")


def read_job_costs(log_directory: Path, names: Collection[str]) -> list[dict[str, Any]]:
    """Return the cost record of the latest run of each job, for the data sets in `names`."""
    first_lines = (text.partition("\n")[0] for _, text in _read_logs(log_directory))
    texts = (text for text in first_lines if text.startswith(COST_PREFIX) and text.endswith("}"))
    jobs = (json.loads(text.removeprefix(COST_PREFIX)) for text in texts)
    return [job for job in jobs if job["data"] in ("", *names)]


def read_logs_since(log_directory: Path, since: float) -> dict[Path, str]:
    return {log: text for log, text in _read_logs(log_directory) if os.path.getmtime(log) >= since}


def _describe_failure(log: Path, job: str, text: str) -> str:
    if text.startswith(ERROR_PREFIX):
        return text.partition("\n")[0]
    if text == RUNNING_MARKER:
        return f"{ERROR_PREFIX}the job {job} {KILLED_MESSAGE}"
    if text.startswith(RUNNING_MARKER):
        return f"{ERROR_PREFIX}the job {job} crashed (see {log})"
    return f"{ERROR_PREFIX}{text.splitlines()[-1]} (see {log})"


def deduplicate_messages(messages: Iterable[str]) -> list[str]:
    """Return `messages` without repeats. One recogniser's failure appears in several logs."""
    causes: dict[str, str] = {}
    for message in messages:
        causes.setdefault(re.sub(r"(the recogniser `\w+` failed).*", r"\1", message), message)
    return list(causes.values())


def describe_failures(log_directory: Path, since: float) -> list[str]:
    """Return a message for each job that failed after the timestamp `since`."""
    messages = (
        _describe_failure(log, str(log.relative_to(log_directory).with_suffix("")), text)
        for log, text in read_logs_since(log_directory, since).items()
        if text.strip() and not text.startswith(COST_PREFIX)
    )
    return deduplicate_messages(messages)
