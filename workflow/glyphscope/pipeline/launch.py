"""Run one job. Its specification is JSON on standard input, and its log path is the argument.

This file runs as a script, so it works in any Python that has the dependencies, such as conda's.
"""

import errno
import faulthandler
import gc
import json
import os
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

# A checkout takes precedence over an installed copy. The site-packages around an installed copy
# come last, so that they do not shadow the packages of the job's own environment.
_IMPORT_ROOT = Path(__file__).parents[2]
sys.path.insert(0 if (_IMPORT_ROOT / "Snakefile").exists() else len(sys.path), str(_IMPORT_ROOT))

from glyphscope.errors import (
    NOT_POSSIBLE,
    InputError,
    NotPossible,
    RecogniserError,
)
from glyphscope.steps.job_logs import (
    COST_PREFIX,
    ERROR_PREFIX,
    FULL_DISK_MESSAGE,
    RUNNING_MARKER,
    measure_job_cost,
)
from glyphscope.utils import progress
from glyphscope.utils.atomic import replace_all_atomic
from glyphscope.utils.parallel import get_cpu_count


def _set_blas_threads(threads: int) -> None:
    for library in "OMP", "OPENBLAS", "MKL":  # each reads its variable when it loads
        os.environ[f"{library}_NUM_THREADS"] = str(threads)
    if threads > 1 and "numpy" in sys.modules:  # the fork server loaded them with one thread
        from threadpoolctl import threadpool_limits

        threadpool_limits(threads)


def _run_step(job_spec: dict[str, Any], output_paths: dict[str, Path]) -> None:
    threads = min(job_spec["threads"], get_cpu_count())
    _set_blas_threads(threads)
    from glyphscope.steps.file_store import FileStore, write_output
    from glyphscope.steps.graph import STEPS, STEPS_BY_KEY_TYPE
    from glyphscope.steps.step import Job

    step = STEPS[job_spec["step"]]
    field_names = "input", "wildcards", "config", "settings", "context"
    job = Job(output=output_paths, threads=threads, **{key: job_spec[key] for key in field_names})
    try:
        if step.key_type:
            [output_name] = output_paths
            key = step.parse_key(job.wildcards)
            outputs = {output_name: step.function(FileStore(job, STEPS_BY_KEY_TYPE), key)}
        elif step.uses_store:
            outputs = step.function(job, FileStore(job, STEPS_BY_KEY_TYPE))
        else:
            outputs = step.function(job)
        for name, value in outputs.items():
            write_output(value, output_paths[name])
    except NotPossible as reason:
        for path in output_paths.values():
            write_output({NOT_POSSIBLE: str(reason)}, path)


def _run_atomically(job_spec: dict[str, Any]) -> None:
    outputs = {name: Path(path) for name, path in job_spec["output"].items()}
    with replace_all_atomic(outputs.values()) as temporary_paths:
        _run_step(job_spec, dict(zip(outputs, temporary_paths, strict=True)))


def is_full_disk(error: BaseException | None) -> bool:
    """Return True if `error` or its context is a full disk. Cleanup code can mask the original."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return True
    return error is not None and is_full_disk(error.__context__)


def _write_log_header(log_path: Path, message: str) -> None:
    """Write `message` at the top of `log_path`, above any output of the user's recogniser."""
    job_output = (
        log_path.read_bytes().removeprefix(RUNNING_MARKER.encode()) if log_path.exists() else b""
    )
    log_path.write_bytes(message.encode() + job_output)


def main() -> int:
    start_time = time.monotonic()
    job_spec = json.load(sys.stdin)
    log_path = Path(sys.argv[1])
    name = job_spec["wildcards"].get("name")
    progress.job_name = " ".join(filter(None, [name, job_spec["step"]]))
    progress.job_log = str(log_path)
    try:
        log_path.write_text(RUNNING_MARKER, "utf-8")  # the only trace that a killed job leaves
        faulthandler.enable(os.open(log_path, os.O_WRONLY | os.O_APPEND))
        _run_atomically(job_spec)
        cost = measure_job_cost(
            job_spec["step"], job_spec["wildcards"], time.monotonic() - start_time
        )
        _write_log_header(log_path, COST_PREFIX + json.dumps(cost | job_spec["requested"]) + "\n")
        return 0
    except KeyboardInterrupt:
        log_path.write_text("")
        return 130
    except Exception as error:
        if is_full_disk(error):
            message = f"{ERROR_PREFIX}{FULL_DISK_MESSAGE}\n"
        elif isinstance(error, MemoryError):
            message = f"the job {progress.job_name} ran out of memory\n"
        elif isinstance(error, RecogniserError):
            message = f"{ERROR_PREFIX}{name}: {error} (see {log_path})\n"
        elif isinstance(error, InputError | OSError):
            message = f"{ERROR_PREFIX}{name}: {error}\n" if name else f"{ERROR_PREFIX}{error}\n"
        else:
            message = traceback.format_exc()
    sys.stderr.write(message)
    with suppress(OSError):  # the disk may be full
        _write_log_header(log_path, message)
    return 1


if __name__ == "__main__":
    # Garbage collection during imports and at exit took a sixth of a short job's time.
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()
    sys.exit(status)
