"""Convert a run's events to progress output and error messages."""

import errno
import os
import signal
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from glyphscope.sections.registry import load_all_sections
from glyphscope.steps.graph import STEPS, get_analysis_rule
from glyphscope.steps.job_logs import (
    ERROR_PREFIX,
    FULL_DISK_MESSAGE,
    KILLED_MESSAGE,
    deduplicate_messages,
)
from glyphscope.utils.progress import Event

# Until these steps have finished, a dataset can still be rejected.
_INPUT_STEPS = "download", "ingest", "pack", "copies", "label"

Clock = Callable[[], float]

_MAX_BUFFERING_SECONDS = 10  # for which lines are buffered while the input may be rejected
_HEARTBEAT_SECONDS = 15  # without output, after which the current status is printed
_CLEAR_LINE = "\r\x1b[K"
_DISABLE_WRAP = "\x1b[?7l"
_ENABLE_WRAP = "\x1b[?7h"

_MAX_TAIL_LINES = 40


@dataclass
class _RunningJob:
    rule: str
    step_label: str
    log: str
    progress: str = ""


class ProgressTracker:
    def __init__(self, dataset_names: Sequence[str]) -> None:
        self._has_multiple_datasets = len(dataset_names) > 1
        self._section_titles = {
            get_analysis_rule(analysis.name): section.title
            for section in load_all_sections().values()
            for analysis in section.analyses
        }
        self._running_jobs: dict[int, _RunningJob] = {}
        self._done_count = 0
        self._total_count = 0
        self._pending_input_job_count = 0
        self.started_job_counts: Counter[str] = Counter()  # by step label, in order of first start

    def _get_step_label(self, rule: str, wildcards: Mapping[str, str]) -> str:
        if rule.endswith(("_figures", "_pdf")):
            template = STEPS["draw"].description
        elif rule.endswith("_table"):
            template = STEPS["compare"].description
        else:
            template = STEPS[rule].description if rule in STEPS else ""
        default_label = f"Working on {rule.removesuffix('_tables')}"
        step_label = template.format_map(wildcards) or self._section_titles.get(rule, default_label)
        needs_no_suffix = "{name}" in template or "name" not in wildcards
        return (
            f"{step_label} ({wildcards['name']})"
            if self._has_multiple_datasets and not needs_no_suffix
            else step_label
        )

    def handle_event(self, event: Event) -> None:
        match event["kind"]:
            case "planned":
                self._total_count = event["jobs"].get("total", 0)
                self._pending_input_job_count = sum(
                    event["jobs"].get(rule, 0) for rule in _INPUT_STEPS
                )
            case "counted":
                self._done_count = event["done"]
                self._total_count = event["total"]
            case "started" if event["log"]:  # a rule without a log is only a named target
                step_label = self._get_step_label(event["rule"], event["wildcards"])
                self._running_jobs[event["job"]] = _RunningJob(
                    event["rule"], step_label, event["log"]
                )
                self.started_job_counts[step_label] += 1
            case "finished" if event["job"] in self._running_jobs:
                job = self._running_jobs.pop(event["job"])
                if job.rule in _INPUT_STEPS:
                    self._pending_input_job_count -= 1
            case "working":
                for job in self._running_jobs.values():
                    if job.log == event["log"]:
                        job.progress = _format_progress(event)

    @property
    def is_reading_input(self) -> bool:
        return self._pending_input_job_count > 0

    @property
    def status_text(self) -> str:
        """The status of the longest-running job, with the run's job counts."""
        latest_job = _RunningJob("", next(reversed(self.started_job_counts), "Planning"), "")
        job = next(iter(self._running_jobs.values()), latest_job)
        job_counts = (
            f" ({self._done_count} of {self._total_count} jobs done)" if self._total_count else ""
        )
        return job.step_label + job.progress + job_counts


def _format_progress(event: Event) -> str:
    if not event["doing"]:
        return ""
    done_count = event["done"]
    total_count = event["total"]
    return f": {event['doing']}, " + (
        f"{100 * done_count // total_count}%" if total_count else f"{done_count:,} so far"
    )


class StatusLineDisplay:
    """A status line that is cleared on close, which leaves only the findings or the error."""

    def __init__(self, tracker: ProgressTracker, clock: Clock = time.monotonic) -> None:
        self._tracker = tracker
        self._clock = clock
        self._start_time = clock()
        self._displayed_line = ""

    def update(self) -> None:
        minutes, seconds = divmod(int(self._clock() - self._start_time), 60)
        if (line := f"{minutes}:{seconds:02} {self._tracker.status_text}") != self._displayed_line:
            self._displayed_line = line
            print(
                _CLEAR_LINE + _DISABLE_WRAP + line + _ENABLE_WRAP,
                end="",
                file=sys.stderr,
                flush=True,
            )

    def close(self, succeeded: bool) -> None:
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


class LogDisplay:
    """Prints each step once. Lines cannot be erased, so it buffers them until input is valid."""

    def __init__(self, tracker: ProgressTracker, clock: Clock = time.monotonic) -> None:
        self._tracker = tracker
        self._clock = clock
        self._last_print_time = clock()
        self._printed_lines: set[str] = set()

    def _print_once(self, *lines: str) -> None:
        for line in lines:
            if line not in self._printed_lines:
                print(line, file=sys.stderr, flush=True)
                self._printed_lines.add(line)
                self._last_print_time = self._clock()

    def update(self) -> None:
        if not self._tracker.started_job_counts:
            self._last_print_time = self._clock()
        idle_seconds = self._clock() - self._last_print_time
        if (
            self._printed_lines
            or not self._tracker.is_reading_input
            or idle_seconds >= _MAX_BUFFERING_SECONDS
        ):
            self._print_once(*self._tracker.started_job_counts)
        if self._clock() - self._last_print_time >= _HEARTBEAT_SECONDS:
            self._print_once(self._tracker.status_text)

    def close(self, succeeded: bool) -> None:
        if succeeded:
            self._print_once(*self._tracker.started_job_counts)


class DryRunDisplay:
    """Lists the steps of a dry run."""

    def __init__(self, tracker: ProgressTracker) -> None:
        self._tracker = tracker

    def update(self) -> None:
        """Do nothing: `close` lists the steps, once their job counts are known."""

    def close(self, succeeded: bool) -> None:
        if not succeeded:
            return
        print(
            "A run would take these steps:"
            if self._tracker.started_job_counts
            else "Nothing to be done."
        )
        for step_label, job_count in self._tracker.started_job_counts.items():
            print(f"  {step_label}, in {job_count} jobs" if job_count > 1 else f"  {step_label}")
        if self._tracker.is_reading_input:
            print("Searches and other steps may be added once the images and labels are read.")


def create_display(
    tracker: ProgressTracker, is_dry_run: bool
) -> StatusLineDisplay | LogDisplay | DryRunDisplay:
    if is_dry_run:
        return DryRunDisplay(tracker)
    is_interactive = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return StatusLineDisplay(tracker) if is_interactive else LogDisplay(tracker)


class ErrorCollector:
    def __init__(self) -> None:
        self._workflow_messages: dict[str, None] = {}  # the workflow's messages, as an ordered set
        self._snakemake_errors: list[str] = []
        self._output_tail: deque[str] = deque(maxlen=_MAX_TAIL_LINES)

    def handle_event(self, event: Event) -> None:
        text = event.get("text") or event.get("cause") or ""
        if text.startswith(ERROR_PREFIX):
            self._workflow_messages[text] = None
        elif f"[Errno {errno.ENOSPC}]" in text:  # while Snakemake writes its log or metadata
            self._workflow_messages[ERROR_PREFIX + FULL_DISK_MESSAGE] = None
        elif text:
            (self._snakemake_errors if event["kind"] == "error" else self._output_tail).append(text)

    def get_messages(self, exit_status: int) -> list[str]:
        """Return the most specific error messages, falling back to Snakemake's raw output."""
        if exit_status == -signal.SIGKILL:
            return [*self._workflow_messages, f"{ERROR_PREFIX}Snakemake {KILLED_MESSAGE}"]
        if self._workflow_messages:
            return deduplicate_messages(self._workflow_messages)
        if self._snakemake_errors:
            return [f"{ERROR_PREFIX}{self._snakemake_errors[0]} (--verbose shows more)"]
        return list(self._output_tail) or [
            f"{ERROR_PREFIX}Snakemake exited with status {exit_status}"
        ]

    def print_messages(self, exit_status: int) -> None:
        print(*self.get_messages(exit_status), sep="\n", file=sys.stderr)
