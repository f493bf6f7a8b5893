"""The fork server's process. It runs as a script, with its listening socket's descriptor."""

import gc
import marshal
import os
import select
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

_IMPORT_ROOT = Path(__file__).parents[3]  # as in launch.py
sys.path.insert(0 if (_IMPORT_ROOT / "Snakefile").exists() else len(sys.path), str(_IMPORT_ROOT))

from glyphscope.pipeline import launch
from glyphscope.pipeline.forkserver import precompile, preload
from glyphscope.pipeline.forkserver.client import STEP_NAME_BYTES
from glyphscope.utils.parallel import get_cpu_count


def _exit_on_eof(descriptor: int) -> None:
    def wait_for_eof() -> None:
        select.select([descriptor], [], [])
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=wait_for_eof, daemon=True).start()


def _run_job(client: socket.socket, streams: list[int]) -> None:
    """Run the job with the client's streams, arguments, working directory and environment."""
    for descriptor, stream in enumerate(streams):
        os.dup2(stream, descriptor)
    sys.argv, working_directory, environment = marshal.load(client.makefile("rb"))
    os.chdir(working_directory)
    os.environ.update(environment)
    if numpy_random := sys.modules.get("numpy.random"):  # a fork inherits its global state
        numpy_random.seed()
    client.sendall(b".")
    _exit_on_eof(client.fileno())
    status = launch.main()
    sys.stdout.flush()
    sys.stderr.flush()
    client.sendall(bytes([status]))


def _run_compile_tasks(tasks: list[precompile.CompileTask]) -> None:
    _exit_on_eof(sys.stdin.fileno())
    for task in tasks:
        task()


def _run_in_child(function: Callable[[], None], listener: socket.socket) -> None:
    gc.freeze()  # otherwise a collection in the child would copy every page
    if os.fork() == 0:
        try:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            gc.enable()
            function()
        finally:
            os._exit(0)


def _start_compilation(listener: socket.socket) -> None:
    for tasks in precompile.plan_compilation(get_cpu_count()):
        _run_in_child(partial(_run_compile_tasks, tasks), listener)


def _accept_job(listener: socket.socket) -> None:
    with listener.accept()[0] as client:
        step_name, streams, *_ = socket.recv_fds(client, STEP_NAME_BYTES, 3)
        preload.preload_for_step(step_name.decode().strip())
        _run_in_child(partial(_run_job, client, streams), listener)
    for stream in streams:
        os.close(stream)


def serve_jobs(listener: socket.socket) -> None:
    """Accept jobs until standard input closes. A queued job takes priority over preloading."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # children report to their clients
    pending_preloads: list[Callable[[], None]] = [
        partial(_start_compilation, listener),
        *preload.STARTUP_PRELOADS,
    ]
    while True:
        ready = select.select([sys.stdin, listener], [], [], 0 if pending_preloads else None)[0]
        if sys.stdin in ready:
            return
        if ready:
            _accept_job(listener)
        else:
            pending_preloads.pop(0)()


if __name__ == "__main__":
    gc.set_threshold(100_000)
    gc.disable()
    with socket.socket(fileno=int(sys.argv[1])) as listening:
        try:
            serve_jobs(listening)
        finally:
            shutil.rmtree(Path(listening.getsockname()).parent, ignore_errors=True)
    os._exit(0)
