"""`glyphscope run` and `compare`: write a study's config, run Snakemake, and print the findings."""

import argparse
import json
import re
import shlex
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from glyphscope.cli.progress import ErrorCollector, ProgressTracker, create_display
from glyphscope.cli.snakemake_runner import (
    build_snakemake_arguments,
    build_snakemake_environment,
    parse_snakemake_options,
    run_snakemake,
)
from glyphscope.cli.study_config import (
    ConfigTransaction,
    ConfigUpdate,
    DatasetOptions,
    StudyRequest,
    plan_request,
)
from glyphscope.errors import InputError
from glyphscope.pipeline.forkserver import run_fork_server
from glyphscope.steps import paths
from glyphscope.steps.corrections_store import get_remembered_file
from glyphscope.steps.job_logs import ERROR_PREFIX, FULL_DISK_MESSAGE, read_logs_since
from glyphscope.utils.progress import Event

_STUDY_PLACEHOLDER_PATTERN = r"(?m)(^ +\$ glyphscope (?:run -o|export) )STUDY"

_COMPARE_SECTIONS = "transfer, differences, kinds, recognisers, duplicates, label_next"


def resolve_labels_option(labels: str | None, is_unlabelled: bool) -> str | bool | None:
    if labels and is_unlabelled:
        raise InputError(f"--no-labels cannot be combined with labels; got `{labels}`")
    return False if is_unlabelled else labels


def build_request(
    options: argparse.Namespace, data: list[str], dataset_options: list[DatasetOptions]
) -> StudyRequest:
    return StudyRequest(
        options.output,
        data,
        dataset_options,
        options.configfile,
        options.config,
        options.corrections,
        options.forget_corrections,
    )


def _run_with_progress(
    arguments: list[str], environment: dict[str, str], update: ConfigUpdate, is_dry_run: bool
) -> int:
    tracker = ProgressTracker(update.dataset_names)
    errors = ErrorCollector()
    display = create_display(tracker, is_dry_run)
    exit_status = 1

    def handle_event(event: Event) -> None:
        tracker.handle_event(event)
        errors.handle_event(event)
        display.update()

    try:
        exit_status = run_snakemake(arguments, environment, handle_event)
    finally:
        display.close(succeeded=exit_status == 0)
    if exit_status:
        errors.print_messages(exit_status)
    return exit_status


def run_workflow(options: argparse.Namespace, update: ConfigUpdate, is_dry_run: bool) -> int:
    """Run Snakemake on the study, and return its exit status."""
    arguments = build_snakemake_arguments(options, update.configs)
    environment = build_snakemake_environment(options)
    with ExitStack() as exit_stack:
        if not is_dry_run and not options.profile:  # the worker preloads while Snakemake plans
            environment = exit_stack.enter_context(run_fork_server(options.output, environment))
        if "--verbose" in options.passed:
            return run_snakemake(arguments, environment)
        return _run_with_progress(arguments, environment, update, is_dry_run)


def _print_findings(
    results_directory: Path, snakemake_arguments: list[str], start_time: float
) -> None:
    """Print the findings, unless `snakemake_arguments` chose a target that left them stale."""
    findings_path = results_directory / "findings.txt"
    if findings_path.exists() and (
        not snakemake_arguments or findings_path.stat().st_mtime >= start_time
    ):
        quoted_directory = shlex.quote(str(results_directory.parent))
        text = findings_path.read_text("utf-8")
        print(re.sub(_STUDY_PLACEHOLDER_PATTERN, lambda match: match[1] + quoted_directory, text))
        print(f"Report: {results_directory / 'report.html'}")


def _read_correction_warnings(study_directory: Path, dataset_names: list[str]) -> list[str]:
    files = {
        name: study_directory / paths.LABELLED["summary"].format(name=name)
        for name in dataset_names
    }
    return [
        f"{name}: {warning}"
        for name, file in files.items()
        if file.exists()
        for warning in json.loads(file.read_text("utf-8")).get("correction_warnings", [])
    ]


def _migrate_before_rewrite(study_directory: Path, update: ConfigUpdate) -> None:
    """Migrate version 1 corrections before `update` is written.

    A rollback restores the stored corrections files, but not the cache that their migration needs.
    """
    for name in update.dataset_names:
        if (
            update.file_contents.get(file := get_remembered_file(study_directory, name))
            and file.exists()
        ):
            from glyphscope.steps.correction_bindings import migrate_version_1

            with suppress(InputError):  # --forget-corrections replaces a malformed file
                migrate_version_1(study_directory, name, [file])


def execute_request(options: argparse.Namespace, request: StudyRequest) -> int:
    """Apply `request` and run Snakemake, rolling back after a dry run or an input error."""
    is_dry_run = parse_snakemake_options(options.passed, options.known_options).dryrun
    study_directory = options.output
    is_study = (study_directory / ".snakemake").is_dir()
    # Locking creates `.snakemake`, so a new study's request is validated first.
    update = None if is_study else plan_request(request)
    with ConfigTransaction(study_directory) as transaction:
        update = update or plan_request(request)
        start_time = time.time()
        try:
            _migrate_before_rewrite(study_directory, update)
            transaction.write_files(update.file_contents)
        except OSError:
            transaction.roll_back(keep_first_config=False)
            raise
        exit_status = run_workflow(options, update, is_dry_run)
        logs = read_logs_since(study_directory / "logs", start_time)
        is_input_error = not logs or any(
            text.startswith(ERROR_PREFIX) and FULL_DISK_MESSAGE not in text
            for text in logs.values()
        )
        if is_dry_run or (exit_status and is_input_error):
            transaction.roll_back(keep_first_config=bool(logs) or not exit_status)
        elif not exit_status:
            for note in [
                *update.notes,
                *_read_correction_warnings(study_directory, update.dataset_names),
            ]:
                print(note)
            _print_findings(study_directory / "results", options.passed, start_time)
    return 1 if exit_status else 0


def _is_target(name: str, study_directory: Path) -> bool:
    """Return True for a path under the study's `results/`, which cannot be data."""
    path = Path(name)
    is_in_study = not path.exists() or study_directory.resolve() == Path.cwd()
    return path.parts[:1] == ("results",) and is_in_study


def execute_run(options: argparse.Namespace) -> int:
    targets = [name for name in options.data if _is_target(name, options.output)]
    options.data = [name for name in options.data if name not in targets]
    if targets:
        options.passed += ["--", *targets]
    labels = resolve_labels_option(options.labels, options.no_labels)
    dataset_options: DatasetOptions = {
        "labels": labels,
        "groups": options.groups,
        "encoding": options.encoding,
        "infer_groups": options.infer_groups,
    }
    request = build_request(options, options.data, [dataset_options] * max(len(options.data), 1))
    request.papers = options.papers
    return execute_request(options, request)


def execute_compare(options: argparse.Namespace) -> int:
    common_settings = {"encoding": options.encoding, "infer_groups": options.infer_groups}
    reference_settings = common_settings | {"labels": options.labels, "groups": options.groups}
    labels = resolve_labels_option(options.field_labels, options.no_labels)
    field_settings = common_settings | {
        "labels": labels,
        "groups": options.field_groups,
        "reference": True,
    }
    request = build_request(
        options, [options.reference, options.field], [reference_settings, field_settings]
    )
    request.defaults = ["papers=false", f"analyses=[{_COMPARE_SECTIONS}]"]
    return execute_request(options, request)
