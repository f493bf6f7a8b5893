"""The hooks around a run: config validation, locking, provenance and failure messages."""

import atexit
import csv
import gc
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from glyphscope._version import get_package_versions
from glyphscope.config.fields import validate_yaml_file
from glyphscope.errors import InputError
from glyphscope.pipeline.forkserver import run_fork_server
from glyphscope.pipeline.jobs import uses_worker
from glyphscope.pipeline.study import Study
from glyphscope.pipeline.study_directory import check_no_overlap, lock_study
from glyphscope.steps import job_logs
from glyphscope.utils.atomic import open_atomic


def choose_status_command(executor_settings: Any) -> None:
    """Fall back to `squeue` if Slurm has no accounting database for `sacct` to query."""
    if getattr(executor_settings, "status_command", None) == "sacct":
        try:
            subprocess.run(["sacct", "-nX"], check=True, capture_output=True, timeout=60)
        except subprocess.TimeoutExpired:
            pass  # the database exists, but is slow
        except (OSError, subprocess.CalledProcessError):
            executor_settings.status_command = "squeue"


_LOG_DIRECTORY = Path("logs")
_PROVENANCE_DIRECTORY = Path("results/provenance")
_hold_lock = cache(lock_study)  # acquired once, and held until the process exits


def _check_study_paths(study: Study) -> None:
    try:
        inputs = [path for sources in study.sources.values() for path in sources.inputs]
        check_no_overlap(Path.cwd(), study.names, inputs)
    except InputError:
        # Snakemake just created this directory, and readers would skip the images beside it.
        if {path.name for path in Path(".snakemake").glob("*")} <= {"log"}:
            shutil.rmtree(".snakemake", ignore_errors=True)
        raise


def _disable_job_rate_limit(workflow: Any) -> None:
    """Remove Snakemake's default limit on jobs per second, in a local run.

    Each finished job leaves a timer that wakes the scheduler every second and delays the exit.
    """
    limit = workflow.scheduling_settings.max_jobs_per_timespan
    if limit and (limit.max_jobs, limit.timespan) == (100, 1) and uses_worker(workflow):
        workflow.scheduler.job_rate_limiter = None


def load_study(
    config: Mapping[str, Any], workflow: Any, get_checkpoint_outputs: Callable[[str, str], Any]
) -> Study:
    """Return the study, or exit with a one-line error about its config or sources."""
    try:
        for file in workflow.overwrite_configfiles or []:
            validate_yaml_file(Path(file))
        study = Study(config, get_checkpoint_outputs)
        if workflow.is_main_process:
            _check_study_paths(study)
            gc.freeze()  # otherwise every collection traverses all imported objects
            if not workflow.modifier.is_main_snakefile() and not workflow.output_settings.dryrun:
                _hold_lock(Path.cwd())  # a module's `onstart` is never called
            for sources in study.sources.values():
                sources.save_digests()
                sources.invalidate_missing_cache()
        else:
            for sources in study.sources.values():
                sources.load_digests()
    except InputError as error:
        sys.exit(f"{job_logs.ERROR_PREFIX}{error}")
    return study


def get_command_options(workflow: Any, defaults: Path) -> list[str]:
    """Return the options that a command must repeat to run this study as it is."""
    if job_logs.OPTIONS_VARIABLE in os.environ:
        return list(json.loads(os.environ[job_logs.OPTIONS_VARIABLE]))
    if Path("config.yaml").is_file():
        return []
    # Snakemake lists the command line's first, although they overrule those of a Snakefile.
    command_line_files = list(workflow.overwrite_configfiles or [])
    files = map(Path, [*workflow.configfiles[len(command_line_files) :], *command_line_files])
    user_files = [file for file in files if file != defaults and ".snakemake" not in file.parts]
    return ["--configfile", *(os.path.relpath(file) for file in user_files or [defaults])]


def build_run_record(study: Study) -> dict[str, Any]:
    inputs = {name: sources.digests for name, sources in study.sources.items()}
    return {"config": study.config.model_dump(mode="json"), "inputs": inputs}


class RunHandlers:
    def __init__(self, study: Study, workflow: Any) -> None:
        self.study = study
        self.workflow = workflow
        self.start_time = time.time()

    def on_start(self) -> None:
        try:
            _hold_lock(Path.cwd())
        except InputError as error:
            sys.exit(f"{job_logs.ERROR_PREFIX}{error}")
        choose_status_command(self.workflow.executor_settings)
        _disable_job_rate_limit(self.workflow)
        if uses_worker(self.workflow):
            atexit.register((exit_stack := ExitStack()).close)
            os.environ.update(exit_stack.enter_context(run_fork_server(Path.cwd(), os.environ)))

    def on_success(self) -> None:
        _PROVENANCE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        provenance_record = build_run_record(self.study) | {"versions": get_package_versions()}
        with open_atomic(_PROVENANCE_DIRECTORY / "run.json") as file:
            print(json.dumps(provenance_record, indent=1), file=file)
        if costs := job_logs.read_job_costs(_LOG_DIRECTORY, self.study.names):
            with open_atomic(_PROVENANCE_DIRECTORY / "costs.csv") as file:
                writer = csv.DictWriter(file, costs[0], extrasaction="ignore", lineterminator="\n")
                writer.writeheader()
                writer.writerows(costs)

    def on_error(self) -> None:
        """Print each job's failure after Snakemake's own output, where users will see it."""
        for message in job_logs.describe_failures(_LOG_DIRECTORY, self.start_time):
            print(message, file=sys.stderr)
