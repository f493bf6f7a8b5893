"""Whatever stops a run, the same command resumes it and gives the same results."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

import files
import studies
from glyphscope.pipeline import launch
from glyphscope.steps.file_store import write_output
from glyphscope.utils.atomic import open_atomic

pytestmark = pytest.mark.slow
KILL_COUNT = int(os.environ.get("GLYPHSCOPE_TEST_KILLS", 3))
TARGETS = "results/a/tables/error_curve.csv", "results/a/tables/outlier_counts.csv"


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory, mnist_arrays):
    """The inputs, the results, and the jobs that made them."""
    inputs = studies.write_config(
        tmp_path_factory.mktemp("inputs"),
        datasets=[{"name": "a", "path": "a.npz"}],
        fractions=[1],
        seeds=[0],
        search={"shard_pairs": 8e6},
    )
    files.write_npz(inputs / "a.npz", mnist_arrays[0][:1000], mnist_arrays[1][:1000])
    study_directory = shutil.copytree(inputs, tmp_path_factory.mktemp("unbroken") / "study")
    jobs = studies.run_snakemake(study_directory, *TARGETS)
    assert sum("shard" in job for job in jobs) == 3
    return inputs, studies.read_results(study_directory), jobs


@pytest.fixture
def study_directory(reference_run, tmp_path):
    return shutil.copytree(reference_run[0], tmp_path / "study")


@contextlib.contextmanager
def start_study(study_directory):
    output_redirection = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    arguments = studies.build_command(study_directory, *TARGETS)
    with subprocess.Popen(
        arguments,
        cwd=study_directory,
        start_new_session=True,
        preexec_fn=studies.restore_sigint,
        **output_redirection,
    ) as process:
        yield process


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.005)


def wait_until_finished(rule, study_directory, process):
    """Wait for the line that Snakemake logs once it has recorded a job of `rule`."""

    def is_finished():
        return any(
            f"(Rule: {rule})" in log.read_text() for log in study_directory.glob(".snakemake/log/*")
        )

    wait_until(is_finished, process)


def assert_resumes(study_directory, reference_run):
    jobs = studies.run_snakemake(study_directory, *TARGETS)
    assert studies.list_differences(studies.read_results(study_directory), reference_run[1]) == []
    for name in "a.npz", "config.yaml":
        assert (study_directory / name).read_bytes() == (reference_run[0] / name).read_bytes()
    return jobs


@pytest.mark.parametrize("seed", range(KILL_COUNT))
def test_run_resumes_after_random_kill(study_directory, reference_run, seed):
    """In turn: kill -9 of everything, of Snakemake alone, which leaves orphans, and Ctrl-C."""
    kill_methods = (
        (os.killpg, signal.SIGKILL),
        (os.kill, signal.SIGKILL),
        (os.killpg, signal.SIGINT),
    )
    send_signal, signal_number = kill_methods[seed % 3]
    rng = np.random.default_rng(seed)
    log_count = rng.integers(
        1, len(reference_run[2]) - 3
    )  # the last jobs cannot have begun by then
    with start_study(study_directory) as process:
        wait_until(lambda: len(list(study_directory.glob("logs/**/*.log"))) >= log_count, process)
        time.sleep(rng.uniform(0, 0.05))
        send_signal(process.pid, signal_number)
    assert process.returncode != 0 and not all(
        (study_directory / name).exists() for name in TARGETS
    )
    assert assert_resumes(study_directory, reference_run)


def test_finished_shards_are_kept(study_directory, reference_run):
    with start_study(study_directory) as process:
        wait_until_finished("shard", study_directory, process)
        os.killpg(process.pid, signal.SIGKILL)
    jobs = assert_resumes(study_directory, reference_run)
    assert sum("shard" in job for job in jobs) < 3 and "a/ingest" not in jobs


def test_killed_job_is_reported_in_one_line(study_directory):
    """The estimator ends its job as the kernel does when memory runs out."""
    (study_directory / "greedy.py").write_text(
        "import signal\nsignal.raise_signal(signal.SIGKILL)\n"
    )
    path = os.pathsep.join([str(study_directory), os.environ.get("PYTHONPATH", "")])
    model = "classifiers.models.mine.estimator=greedy.Model"
    arguments = (
        "run",
        "-o",
        ".",
        "-C",
        model,
        "--",
        "results/a/cache/classifiers/mine/plain_tuning.json",
    )
    failed = studies.run_glyphscope(
        study_directory, *arguments, status=1, env=os.environ | {"PYTHONPATH": path}
    )
    [line] = [text for text in failed.stderr.splitlines() if text.startswith("glyphscope: ")]
    assert "a/tune/mine_plain was killed" in line and "memory" in line


def test_run_resumes_after_full_disk(study_directory, reference_run):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    failed = studies.run_and_check(
        studies.build_command(study_directory, *TARGETS),
        study_directory,
        1,
        preexec_fn=limit_file_size,
    )
    assert "the disk is full" in failed.stderr and "Traceback" not in failed.stderr
    assert_resumes(study_directory, reference_run)


@contextlib.contextmanager
def limit_file_size_to(size):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def test_failed_atomic_write_preserves_existing_file(tmp_path):
    record = tmp_path / "run.json"
    record.write_text("earlier")
    with pytest.raises(OSError), limit_file_size_to(3), open_atomic(record) as file:
        file.write("later")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_full_disk_at_last_byte_raises(tmp_path):
    array = np.arange(3000).reshape(3, -1).T
    path = tmp_path / "array.npy"
    write_output(array, path)
    np.testing.assert_array_equal(np.load(path), array)
    with pytest.raises(OSError, match="too large"), limit_file_size_to(path.stat().st_size - 1):
        write_output(array, path)


def test_full_disk_is_detected_in_exception_context(tmp_path):
    with pytest.raises(FileNotFoundError) as raised, limit_file_size_to(3):
        try:
            (tmp_path / "figure.pdf").write_text("a figure")
        finally:
            (tmp_path / "never made").unlink()
    assert launch.is_full_disk(raised.value)
    assert not launch.is_full_disk(FileNotFoundError(*raised.value.args))


def test_concurrent_run_is_refused(study_directory, reference_run):
    """The first run also shards duplicate detection, which must not change its results."""
    settings = {"datasets": [{"name": "a", "path": "a.npz"}], "fractions": [1], "seeds": [0]}
    studies.write_config(study_directory, **settings, search={"shard_images": 500})
    with start_study(study_directory) as process:
        wait_until_finished("ingest", study_directory, process)
        os.killpg(process.pid, signal.SIGSTOP)
        try:
            second = studies.run_and_check(
                studies.build_command(study_directory, *TARGETS), study_directory, 1
            )
        finally:
            os.killpg(process.pid, signal.SIGCONT)
    assert "another run is working" in second.stderr and process.returncode == 0
    assert len(list(study_directory.glob("logs/a/copies_stage/*_1of2.log"))) == 6
    assert studies.list_differences(studies.read_results(study_directory), reference_run[1]) == []


def test_a_cluster_and_other_shards_give_the_same_results(study_directory, reference_run):
    """bash acts as the scheduler."""
    settings = {"datasets": [{"name": "a", "path": "a.npz"}], "fractions": [1], "seeds": [0]}
    studies.write_config(study_directory, **settings, search={"shard_pairs": 2e7})
    profile = ["--profile", studies.ROOT / "profiles" / "cluster-generic"]
    submit = ["--cluster-generic-submit-cmd", "echo submitted >> submissions; bash"]
    status = ["--cluster-generic-status-cmd", "echo success #"]  # bash returns when the job ends
    studies.run_snakemake(study_directory, *TARGETS, *profile, *submit, *status)
    assert studies.list_differences(studies.read_results(study_directory), reference_run[1]) == []
    assert 0 < len((study_directory / "submissions").read_text().split()) <= 5
    assert studies.run_snakemake(study_directory, *TARGETS) == set()
