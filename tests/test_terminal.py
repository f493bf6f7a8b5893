"""The command's progress output on a terminal and on a pipe, and its messages when interrupted."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import files
import studies
from glyphscope.cli.logger_plugin import extract_error_cause
from glyphscope.cli.progress import ErrorCollector, LogDisplay, ProgressTracker
from glyphscope.pipeline.study_directory import lock_study
from glyphscope.utils import progress

RUN_ARGUMENTS = "run", "a.npz", "-o", "study", "--config", "analyses=[leakage]", "seeds=0"
EXECUTABLE = Path(sys.executable).parent / "glyphscope"
LABEL_STEP_TARGET = "results/a/cache/summary.json"


@pytest.fixture
def working_directory(tmp_path, small_dataset):
    files.write_npz(tmp_path / "a.npz", *small_dataset)
    return tmp_path


def make_start_event(job_id, rule, name="a"):
    log = f"logs/{job_id}.log"
    return {"kind": "started", "job": job_id, "rule": rule, "wildcards": {"name": name}, "log": log}


class FakeClockDisplay:
    """A `LogDisplay` whose clock the test advances."""

    def __init__(self, capsys, *names):
        self.seconds = 0
        self.capsys = capsys
        self.tracker = ProgressTracker(names)
        self.display = LogDisplay(self.tracker, lambda: self.seconds)

    def advance_clock(self, seconds, *new_events):
        """Add `seconds`, handle `new_events`, and return the lines that were printed."""
        self.seconds += seconds
        for event in new_events or [{"kind": "tick"}]:
            self.tracker.handle_event(event)
            self.display.update()
        return self.capsys.readouterr().err.splitlines()


@pytest.mark.slow
def test_pipe_receives_each_step_once_and_then_the_findings(working_directory):
    dry_run = studies.run_glyphscope(working_directory, *RUN_ARGUMENTS, "-n")
    assert "  Reading a\n" in dry_run.stdout and "  Writing the report\n" in dry_run.stdout
    assert dry_run.stderr == "" and not (working_directory / "study/results").exists()

    first_run = studies.run_glyphscope(working_directory, *RUN_ARGUMENTS)
    lines = first_run.stderr.splitlines()
    assert lines[0] == "Reading a" and len(set(lines)) == len(lines)
    expected_steps = (
        "Searching for neighbours",
        "Data leakage",
        "Writing the report",
    )
    assert tuple(line for line in lines if line in expected_steps) == expected_steps
    assert "\r" not in first_run.stderr and "\x1b" not in first_run.stderr
    assert first_run.stdout.startswith("a: 120 images")
    assert first_run.stdout.endswith("Report: study/results/report.html\n")

    second_run = studies.run_glyphscope(working_directory, *RUN_ARGUMENTS)
    assert (second_run.stdout, second_run.stderr) == (first_run.stdout, "")
    assert (
        studies.run_glyphscope(working_directory, *RUN_ARGUMENTS, "-n").stdout
        == "Nothing to be done.\n"
    )


@pytest.mark.slow
def test_terminal_receives_one_status_line_that_is_cleared(working_directory):
    master_descriptor, slave_descriptor = pty.openpty()
    popen_options = {
        "cwd": working_directory,
        "stderr": slave_descriptor,
        "env": os.environ | {"TERM": "xterm"},
    }
    with subprocess.Popen(
        [EXECUTABLE, *RUN_ARGUMENTS, "--", LABEL_STEP_TARGET], **popen_options
    ) as process:
        os.close(slave_descriptor)
        output = b""
        with contextlib.suppress(OSError):  # Linux raises EIO once the slave end is closed
            while chunk := os.read(master_descriptor, 4096):
                output += chunk
    os.close(master_descriptor)
    assert process.returncode == 0
    assert b"Reading a (0 of 3 jobs done)" in output and b"Checking the labels" in output
    assert b"\n" not in output and output.endswith(b"\r\x1b[K")


@pytest.mark.slow
def test_verbose_shows_snakemake_output(working_directory):
    first_run = studies.run_glyphscope(
        working_directory, *RUN_ARGUMENTS, "--", LABEL_STEP_TARGET, "--verbose"
    )
    assert "checkpoint ingest:" in first_run.stderr and "Reading a" not in first_run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "signal_number", "expected_status", "expected_message"),
    [
        ("all", signal.SIGINT, 130, "glyphscope: stopped; the same command will resume"),
        ("command", signal.SIGINT, 130, "glyphscope: stopped; the same command will resume"),
        ("snakemake", signal.SIGKILL, 1, "glyphscope: Snakemake was killed"),
    ],
)
def test_interrupted_run_prints_one_line_and_releases_the_lock(
    working_directory, target, signal_number, expected_status, expected_message
):
    popen_options = {
        "cwd": working_directory,
        "stderr": subprocess.PIPE,
        "text": True,
        "start_new_session": True,
    }
    with subprocess.Popen(
        [EXECUTABLE, *RUN_ARGUMENTS], preexec_fn=studies.restore_sigint, **popen_options
    ) as process:
        assert process.stderr.readline() == "Reading a\n"
        command = psutil.Process(process.pid)
        [snakemake_process] = [
            child for child in command.children() if child.cmdline() == command.cmdline()
        ]
        os.kill(
            {"all": -process.pid, "command": process.pid, "snakemake": snakemake_process.pid}[
                target
            ],
            signal_number,
        )
        remaining_output = process.stderr.read()
    assert process.returncode == expected_status and remaining_output.splitlines()[-1].startswith(
        expected_message
    )
    assert remaining_output.count("glyphscope: ") == 1 and "Traceback" not in remaining_output
    lock_study(working_directory / "study").close()


def test_lines_are_buffered_until_every_dataset_is_validated(capsys):
    harness = FakeClockDisplay(capsys, "a", "b")
    plan_event = {"kind": "planned", "jobs": {"label": 2, "total": 9}}
    assert (
        harness.advance_clock(60, {"kind": "tick"}, plan_event, make_start_event(1, "label")) == []
    )
    assert (
        harness.advance_clock(1, {"kind": "finished", "job": 1}, make_start_event(2, "shard")) == []
    )
    assert harness.advance_clock(
        1, make_start_event(3, "label", "b"), {"kind": "finished", "job": 3}
    ) == [
        "Checking the labels (a)",
        "Searching for neighbours (a)",
        "Checking the labels (b)",
    ]
    assert (
        harness.advance_clock(1, make_start_event(4, "shard"), make_start_event(5, "merge")) == []
    )


def test_rejected_run_prints_no_steps(capsys):
    harness = FakeClockDisplay(capsys, "a")
    plan_event = {"kind": "planned", "jobs": {"label": 1}}
    assert harness.advance_clock(1, plan_event, make_start_event(1, "label")) == []
    harness.display.close(succeeded=False)
    assert capsys.readouterr().err == ""


def test_long_job_prints_its_progress_periodically(capsys):
    def make_progress_event(done_count):
        return {
            "kind": "working",
            "log": "logs/1.log",
            "doing": "decoding",
            "done": done_count,
            "total": 8,
        }

    harness = FakeClockDisplay(capsys, "a")
    plan_event = {"kind": "planned", "jobs": {"ingest": 1, "total": 9}}
    assert harness.advance_clock(0, plan_event, make_start_event(1, "ingest")) == []
    assert harness.advance_clock(10, make_progress_event(1)) == ["Reading a"]
    assert harness.advance_clock(10, make_progress_event(2)) == []
    assert harness.advance_clock(10, make_progress_event(4)) == [
        "Reading a: decoding, 50% (0 of 9 jobs done)"
    ]
    assert harness.advance_clock(60) == []


def test_job_sends_events_only_if_stderr_is_the_command_pipe(capfd, monkeypatch):
    monkeypatch.setattr(progress, "job_name", "a pack")
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_EVENTS", 0)
    monkeypatch.setenv(progress.LISTENER_VARIABLE, "a pipe of the submitting host")
    assert list(progress.track_progress("xy", "packing")) == ["x", "y"]
    assert capfd.readouterr().err == ""
    monkeypatch.setenv(progress.LISTENER_VARIABLE, progress.get_pipe_id(2))
    assert list(progress.track_progress("xy", "packing")) == ["x", "y"]
    received_events = map(progress.parse_event, capfd.readouterr().err.split("\n")[:2])
    assert [(event["done"], event["total"]) for event in received_events] == [(1, 2), (2, 2)]


def test_error_collector_reports_the_most_specific_message():
    errors = ErrorCollector()
    errors.handle_event(progress.parse_event("Building DAG of jobs..."))
    assert errors.get_messages(1) == ["Building DAG of jobs..."]
    error = 'KeyError in file "x.smk", line 3:\n\'k\'\n  File "x.smk", line 3, in <module>'
    errors.handle_event({"kind": "error", "cause": extract_error_cause(error)})
    assert errors.get_messages(1) == [
        "glyphscope: KeyError in file \"x.smk\", line 3: 'k' (--verbose shows more)"
    ]
    for _ in range(2):
        errors.handle_event(progress.parse_event("OSError: [Errno 28] No space left on device"))
    [line] = errors.get_messages(1)
    assert "the disk is full" in line
