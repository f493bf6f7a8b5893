"""A fork server: it imports the libraries once, and forks a child for each job of a local run.

The imports take longer than most jobs of a small data set. If no `server` accepts a job, its
`client` runs it directly.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from glyphscope.pipeline.forkserver.client import ADDRESS_VARIABLE

CLIENT = Path(__file__).with_name("client.py")
_SERVER = Path(__file__).with_name("server.py")
# A process must be single-threaded when it forks, and these libraries start threads on import.
_SINGLE_THREAD_ENVIRONMENT = {
    f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")
} | {"JE_ARROW_MALLOC_CONF": "background_thread:false"}


def _start_server(
    study_directory: Path, environment: Mapping[str, str], exit_stack: ExitStack
) -> str:
    prefix = f"glyphscope-{zlib.crc32(os.fsencode(os.path.realpath(study_directory))):08x}-"
    for stale_directory in Path(tempfile.gettempdir()).glob(
        f"{prefix}*"
    ):  # the study's lock is held
        shutil.rmtree(stale_directory, ignore_errors=True)
    address = exit_stack.enter_context(tempfile.TemporaryDirectory(prefix=prefix)) + "/jobs"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()  # jobs can queue while the server starts
        server = subprocess.Popen(
            [sys.executable, "-P", _SERVER, str(listener.fileno())],
            stdin=subprocess.PIPE,  # the server exits on EOF, however its parent ended
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            cwd=study_directory,
            env={**environment, **_SINGLE_THREAD_ENVIRONMENT},
        )
    exit_stack.enter_context(server)
    exit_stack.callback(server.kill)
    return address


@contextmanager
def run_fork_server(
    study_directory: Path, environment: Mapping[str, str]
) -> Iterator[dict[str, str]]:
    """Yield `environment` with a server's address. One is started unless it already has one."""
    with ExitStack() as exit_stack:
        address_variable = {}
        # macOS's own libraries do not survive a fork.
        if sys.platform == "linux" and ADDRESS_VARIABLE not in environment:
            with suppress(OSError):
                address_variable[ADDRESS_VARIABLE] = _start_server(
                    study_directory, environment, exit_stack
                )
        yield {**environment, **address_variable}
