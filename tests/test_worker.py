"""A job behaves the same under the fork server and in a process of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from glyphscope.pipeline.forkserver import CLIENT, run_fork_server
from glyphscope.pipeline.forkserver.client import ADDRESS_VARIABLE
from glyphscope.steps.job_logs import COST_PREFIX, RUNNING_MARKER

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the fork server"),
]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def list_servers(parent_pid):
    return [
        child
        for child in psutil.Process(parent_pid).children()
        if "server.py" in str(child.cmdline())
    ]


def start_job(directory, environment):
    """Start a `compare` job whose only input is `in.csv`."""
    job_spec = {
        "step": "compare",
        "input": {"tables": ["in.csv"]},
        "output": {"table": "out.csv"},
        "settings": {"datasets": ["a"]},
        "threads": 1,
    } | {key: {} for key in ("wildcards", "config", "context", "requested")}
    (directory / "job.json").write_text(json.dumps(job_spec))
    with (directory / "job.json").open() as description:
        command = [sys.executable, "-P", "-S", CLIENT, "compare", "job.log"]
        return subprocess.Popen(
            command,
            stdin=description,
            stderr=subprocess.PIPE,
            cwd=directory,
            env=environment,
            text=True,
        )


def wait_for_exit(client):
    with client:
        return client.stderr.read(), client.wait()


@pytest.fixture(scope="module")
def server_environment(tmp_path_factory):
    with run_fork_server(tmp_path_factory.mktemp("study"), os.environ) as environment:
        yield environment


@pytest.fixture
def blocked_job(server_environment, tmp_path):
    """A client, and the server's child, which blocks on reading a FIFO."""
    os.mkfifo(tmp_path / "in.csv")
    client = start_job(tmp_path, server_environment)
    log = tmp_path / "job.log"
    wait_until(lambda: log.exists() and log.read_text() == RUNNING_MARKER)
    children = (child for server in list_servers(os.getpid()) for child in server.children())
    [job] = (child for child in children if not has_exited(child) and child.cwd() == str(tmp_path))
    with client:
        yield client, job
        client.kill()


@pytest.mark.parametrize("address", ["the worker's", "none", "a dead worker's"])
def test_job_outcome_is_independent_of_the_server(server_environment, tmp_path, address):
    environment = {
        "the worker's": server_environment,
        "none": os.environ,
        "a dead worker's": os.environ | {ADDRESS_VARIABLE: str(tmp_path / "gone")},
    }[address]
    message, status = wait_for_exit(start_job(tmp_path, environment))
    assert status == 1 and message.startswith("glyphscope: ") and "in.csv" in message
    (tmp_path / "in.csv").write_text("x\n1\n")
    assert wait_for_exit(start_job(tmp_path, environment)) == ("", 0)
    assert (tmp_path / "out.csv").read_text("utf-8-sig").split() == ["data,x", "a,1"]
    assert (tmp_path / "job.log").read_text().startswith(COST_PREFIX)


def test_a_killed_job_kills_its_client(blocked_job):
    client, job = blocked_job
    job.kill()
    assert client.wait() == -signal.SIGKILL


def test_a_killed_client_kills_its_job(blocked_job):
    client, job = blocked_job
    client.kill()
    wait_until(lambda: has_exited(job))


def test_the_worker_has_no_threads_when_it_forks():
    script = (
        "import psutil; from glyphscope.pipeline.forkserver import preload\n"
        "for load in *preload.STARTUP_PRELOADS, preload.preload_papers: load()\n"
        "print(psutil.Process().num_threads())"
    )
    with run_fork_server(Path(), os.environ):
        environment = wait_until(lambda: list_servers(os.getpid()))[-1].environ()
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"1\n"


def test_server_exits_when_its_parent_is_killed():
    script = (
        "import os; from glyphscope.pipeline.forkserver import ADDRESS_VARIABLE, run_fork_server\n"
        "with run_fork_server('.', os.environ) as env: input(env[ADDRESS_VARIABLE] + '\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        address = Path(parent.stdout.readline().strip())
        assert address.parent.stat().st_mode & 0o077 == 0
        [server] = wait_until(lambda: list_servers(parent.pid))
        parent.kill()
    wait_until(lambda: has_exited(server))
    assert not address.parent.exists()


def test_the_next_run_removes_the_directory_of_a_killed_worker(tmp_path):
    with run_fork_server(tmp_path, os.environ) as environment:
        stale_directory = Path(environment[ADDRESS_VARIABLE]).parent
    stale_directory.mkdir()  # as when the whole process group is killed
    with run_fork_server(tmp_path, os.environ):
        assert not stale_directory.exists()
