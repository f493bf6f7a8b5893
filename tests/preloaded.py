"""Run a command's entry point in a fork of a process that has already imported Snakemake.

That import is a third of a short run. This module does not import glyphscope, so a copy of the
checkout plans with its own code.
"""

import atexit
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pkgutil import resolve_name

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["snakemake.cli"])


def _call_entry_point(entry_point, argv, directory, environment, output_paths):
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    try:
        sys.exit(resolve_name(entry_point)())
    finally:
        atexit._run_exitfuncs()  # a forked child skips them


def run_entry_point(entry_point, arguments, directory, environment):
    """Return the `CompletedProcess` of `MODULE:FUNCTION`, as if it had been run as a script."""
    argv = [entry_point.partition(".")[0], *map(os.fspath, arguments)]
    with tempfile.TemporaryDirectory() as output_directory:
        output_paths = [Path(output_directory, name) for name in ("stdout", "stderr")]
        process = _CONTEXT.Process(
            target=_call_entry_point, args=(entry_point, argv, directory, environment, output_paths)
        )
        process.start()
        process.join()
        outputs = [path.read_text() for path in output_paths]
    return subprocess.CompletedProcess(argv, process.exitcode, *outputs)
