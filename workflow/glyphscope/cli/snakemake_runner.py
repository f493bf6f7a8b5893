"""Build Snakemake's arguments and environment, run it in a child process, and read its events.

A forked child reuses the loaded libraries and inherits the study's lock. The parent outlives it,
and so can report that it was killed.
"""

import argparse
import atexit
import difflib
import gc
import getpass
import json
import multiprocessing
import os
import select
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

from platformdirs import user_cache_path

from glyphscope.errors import InputError
from glyphscope.pipeline.study_directory import LOCK_OWNER_VARIABLE
from glyphscope.steps.job_logs import OPTIONS_VARIABLE
from glyphscope.utils.paths import WORKFLOW_ROOT, get_user_cache_directory
from glyphscope.utils.progress import LISTENER_VARIABLE, Event, get_pipe_id, parse_event

# Minimum `difflib` similarity for a suggestion; heuristic.
_COMMAND_OPTION_CUTOFF = 0.7
_SNAKEMAKE_OPTION_CUTOFF = 0.8

_TICK_INTERVAL_SECONDS = 0.25


def _raise_input_error(message: str) -> NoReturn:
    raise InputError(" ".join(message.split()))


def parse_snakemake_options(
    snakemake_arguments: list[str], known_options: Iterable[str]
) -> argparse.Namespace:
    """Parse `snakemake_arguments`, raising a one-line InputError instead of printing usage."""
    if not any(argument.startswith("-") for argument in snakemake_arguments):
        return argparse.Namespace(dryrun=False)
    from snakemake.cli import get_argument_parser

    parser = get_argument_parser()
    parser.error = _raise_input_error
    options: argparse.Namespace
    options, unknown_arguments = parser.parse_known_args(snakemake_arguments)
    for option in (
        argument.split("=")[0] for argument in unknown_arguments if argument.startswith("-")
    ):
        suggestions = difflib.get_close_matches(option, known_options, 1, _COMMAND_OPTION_CUTOFF)
        suggestions = suggestions or difflib.get_close_matches(
            option, parser._option_string_actions, 1, _SNAKEMAKE_OPTION_CUTOFF
        )
        hint = f"did you mean {suggestions[0]}?" if suggestions else "see glyphscope run --help"
        _raise_input_error(f"there is no option {option}; {hint}")
    return options


def split_snakemake_options(
    arguments: list[str], unknown_arguments: list[str]
) -> tuple[list[str], list[str]]:
    """Return the command's arguments, and the options of `unknown_arguments` with their values.

    argparse would parse the value of an unknown option as DATA.
    """
    from snakemake.cli import get_argument_parser

    actions = get_argument_parser()._option_string_actions
    command_arguments: list[str] = []
    snakemake_arguments: list[str] = []
    value_count = 0  # the values that the latest Snakemake option can still consume
    for argument in arguments:
        if argument.startswith("-") and argument in unknown_arguments:
            nargs = actions[argument].nargs if argument in actions else 0
            if isinstance(nargs, int):
                value_count = nargs
            else:
                value_count = len(arguments) if nargs in ("+", "*") else 1
            snakemake_arguments.append(argument)
        elif value_count and not argument.startswith("-"):
            value_count -= 1
            snakemake_arguments.append(argument)
        else:
            value_count = 0
            command_arguments.append(argument)
    return command_arguments, snakemake_arguments


def build_snakemake_arguments(options: argparse.Namespace, configs: list[Path]) -> list[str]:
    command = ["--snakefile", str(WORKFLOW_ROOT / "Snakefile")]
    command += ["--workflow-profile", str(WORKFLOW_ROOT / "profiles" / "default")]
    command += ["--configfile", *(str(config.absolute()) for config in configs)]
    if options.profile:
        bundled_profile = WORKFLOW_ROOT / "profiles" / options.profile
        is_bundled = bundled_profile.is_dir() and not Path(options.profile).exists()
        command += ["--profile", str(bundled_profile) if is_bundled else options.profile]
    if options.cores != "all" or not options.profile:  # a profile sets its own core limit
        command += ["--cores", options.cores]
    return [*command, "--directory", str(options.output.absolute()), *options.passed]


def _get_repeated_options(options: argparse.Namespace) -> list[str]:
    """Return the options that the study does not store, which suggested commands must repeat."""
    values_by_option = {
        "--profile": [options.profile] if options.profile else [],
        "--configfile": [str(file.absolute()) for file in options.configfile],
        "--config": options.config + (["papers=true"] if getattr(options, "papers", False) else []),
    }
    return [
        argument
        for name, values in values_by_option.items()
        if values
        for argument in (name, *values)
    ]


def build_snakemake_environment(options: argparse.Namespace) -> dict[str, str]:
    """Return the environment variables for Snakemake.

    Snakemake needs a writable cache directory, so one in the study is used if the user's is not.
    """
    study_directory = options.output
    environment = os.environ | {LOCK_OWNER_VARIABLE: os.path.realpath(study_directory)}
    environment[OPTIONS_VARIABLE] = json.dumps(_get_repeated_options(options))
    try:
        getpass.getuser()  # Snakemake calls it
    except (KeyError, OSError):  # a user id without a passwd entry, as under `docker run -u`
        environment["USER"] = str(os.getuid())
    try:
        (cache_directory := user_cache_path("snakemake")).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_directory).close()
    except OSError:
        if os.path.isdir(get_user_cache_directory()):  # it may contain downloads
            environment["GLYPHSCOPE_CACHE"] = str(get_user_cache_directory())
        environment["XDG_CACHE_HOME"] = str(study_directory.absolute() / ".snakemake" / "cache")
        environment.setdefault("MPLCONFIGDIR", environment["XDG_CACHE_HOME"] + "/matplotlib")
    return environment


def _interrupt_once(*_: object) -> None:
    """Raise KeyboardInterrupt, and ignore any later SIGINT.

    Both the terminal and the parent send one, and the second must not interrupt cleanup.
    """
    signal.signal(signal.SIGINT, lambda *_: None)
    raise KeyboardInterrupt


def _register_logger_plugin(arguments: list[str]) -> list[str]:
    """Register the logger plugin, and return `arguments` with the option that selects it.

    Snakemake does not discover the plugin, since it is not a separate package.
    """
    from snakemake_interface_logger_plugins.registry import LoggerPluginRegistry

    from glyphscope.cli import logger_plugin

    registry = LoggerPluginRegistry()
    registry.register_plugin(f"{registry.module_prefix}glyphscope", logger_plugin)
    return ["--logger", "glyphscope", *arguments]


def _run_snakemake_child(
    arguments: list[str], environment: Mapping[str, str], pipe: tuple[Connection, Connection] | None
) -> None:
    signal.signal(signal.SIGINT, _interrupt_once)
    os.environ.update(environment)
    gc.set_threshold(100_000)  # collections while Snakemake loads free nothing and cost time
    if pipe:
        os.dup2(pipe[1].fileno(), 2)
        for connection in pipe:
            connection.close()
        os.environ[LISTENER_VARIABLE] = get_pipe_id(2)
        arguments = _register_logger_plugin(arguments)
    from snakemake.cli import main

    try:
        main(arguments)
    finally:
        atexit._run_exitfuncs()  # a forked child skips exit handlers, where executors clean up


def _read_events(
    process: BaseProcess, pipe_descriptor: int, handle_event: Callable[[Event], None]
) -> None:
    """Pass events to `handle_event` until `process` exits, even if a job keeps the pipe open."""
    partial_line = b""
    while True:
        was_alive = process.is_alive()
        timeout = _TICK_INTERVAL_SECONDS if was_alive else 0
        if select.select([pipe_descriptor], [], [], timeout)[0]:
            if not (chunk := os.read(pipe_descriptor, 2**16)):
                return
            *lines, partial_line = (partial_line + chunk).split(b"\n")
            for line in lines:
                handle_event(parse_event(line.decode(errors="replace")))
        elif was_alive:
            handle_event({"kind": "tick"})
        else:
            return


def run_snakemake(
    arguments: list[str],
    environment: Mapping[str, str],
    handle_event: Callable[[Event], None] | None = None,
) -> int:
    """Return Snakemake's exit status. If `handle_event` is None, it writes to the terminal."""
    pipe = multiprocessing.Pipe(duplex=False) if handle_event else None
    # macOS's system libraries are not fork-safe. A `Connection` also works with `spawn`.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    process = context.Process(target=_run_snakemake_child, args=(arguments, environment, pipe))  # type: ignore[attr-defined]

    def wait_for_exit() -> None:
        if pipe and handle_event:
            _read_events(process, pipe[0].fileno(), handle_event)
        process.join()

    sys.stdout.flush()
    process.start()
    if pipe:
        pipe[1].close()
    try:
        wait_for_exit()
    except KeyboardInterrupt:
        if process.pid and process.is_alive():
            os.kill(process.pid, signal.SIGINT)
        wait_for_exit()  # for Snakemake to cancel its jobs; a second Ctrl-C interrupts this
        raise
    finally:
        process.kill()
        if pipe:
            pipe[0].close()
    return process.exitcode or 0
