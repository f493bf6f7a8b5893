"""Run studies as users do, and inspect their jobs and results."""

import atexit
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import yaml

from glyphscope.cli.study_config import ConfigTransaction, StudyRequest, plan_request
from glyphscope.config.dataset import Role
from glyphscope.pipeline.forkserver import run_fork_server
from glyphscope.pipeline.forkserver.client import ADDRESS_VARIABLE
from glyphscope.sections.registry import load_all_sections
from preloaded import run_entry_point

LABELLED_SECTIONS = [
    section for section in load_all_sections().values() if Role.LABELLED in section.roles
]
ROOT = Path(__file__).parents[1]
_PYTEST = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["pytest"]["ini_options"]
os.environ["PYTHONWARNINGS"] = ",".join(_PYTEST["filterwarnings"])
LATEST_RELEASE = "0af7679"
_SNAKEMAKE = sys.executable, "-m", "snakemake"


def extract_release(commit, directory, *paths):
    """Extract `paths` of a released `commit` into `directory`, or skip if git lacks it."""
    archive = subprocess.run(["git", "archive", commit, *paths], cwd=ROOT, capture_output=True)
    if archive.returncode:
        assert not os.environ.get("CI"), f"the history must reach back to {commit}"
        pytest.skip(f"this copy of the project lacks the commit {commit}")
    directory.mkdir(parents=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=directory, check=True)
    return directory


def list_example_versions(name):
    """Return the distinct versions of an example: the latest release's, and any changed one."""
    diff = ["git", "diff", "--quiet", LATEST_RELEASE, "--", f"examples/{name}"]
    is_changed = subprocess.run(diff, cwd=ROOT, capture_output=True).returncode
    return [LATEST_RELEASE, "current"] if is_changed else [LATEST_RELEASE]


def copy_example(name, version, directory):
    if version == "current":
        return shutil.copytree(ROOT / "examples" / name, directory)
    return extract_release(f"{version}:examples/{name}", directory)


def write_config(directory, **settings):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.yaml").write_text(yaml.safe_dump(settings, allow_unicode=True), "utf-8")
    return directory


def read_config(directory):
    return yaml.safe_load((directory / "config.yaml").read_text("utf-8"))


def prepare_study(*data, study_directory="study", **options):
    """Write the study's config as the command does before it starts Snakemake."""
    plan = plan_request(StudyRequest(Path(study_directory), data, **options))
    with ConfigTransaction(Path(study_directory)) as changes:
        changes.write_files(plan.file_contents)
    return plan


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def build_command(directory, *arguments, checkout=ROOT):
    config = ["--configfile", "config.yaml"] if (directory / "config.yaml").exists() else []
    snakefile = ["--snakefile", checkout / "Snakefile", "--cores", "16"]
    return [*_SNAKEMAKE, *arguments, *config, *snakefile]


def _check_status(process, status):
    assert process.returncode == status, process.stderr[-4000:]
    return process


def run_and_check(arguments, directory, status=0, **options):
    """Run a command in a new interpreter, with a fork server of its own."""
    process = subprocess.run(arguments, cwd=directory, capture_output=True, text=True, **options)
    return _check_status(process, status)


@cache
def _start_shared_server():
    atexit.register((exit_stack := ExitStack()).close)
    directory = exit_stack.enter_context(tempfile.TemporaryDirectory())
    return exit_stack.enter_context(run_fork_server(directory, os.environ)).get(ADDRESS_VARIABLE)


def _run_preloaded(entry_point, arguments, directory, status=0):
    """Run a command without its imports, which take seconds: tests share one fork server."""
    address = _start_shared_server()
    environment = os.environ | ({ADDRESS_VARIABLE: address} if address else {})
    return _check_status(run_entry_point(entry_point, arguments, directory, environment), status)


def call_snakemake(directory, *arguments, checkout=ROOT, status=0):
    arguments = build_command(directory, *arguments, checkout=checkout)[len(_SNAKEMAKE) :]
    return _run_preloaded("snakemake.cli:main", arguments, directory, status)


def _get_log_mtimes(directory):
    logs = directory / "logs"
    return {str(log.relative_to(logs))[:-4]: log.stat().st_mtime_ns for log in logs.rglob("*.log")}


def run_snakemake(directory, *arguments, checkout=ROOT):
    """Run Snakemake, and return the log names of the jobs that ran."""
    before = _get_log_mtimes(directory)
    call_snakemake(directory, *arguments, checkout=checkout)
    return {
        job for job, mtime_ns in _get_log_mtimes(directory).items() if before.get(job) != mtime_ns
    }


def list_pending_jobs(directory, *arguments, checkout=ROOT):
    """Return the jobs of a dry run, which stops at a checkpoint that has yet to run."""
    dry_run = call_snakemake(directory, *arguments, "--dry-run", checkout=checkout)
    return set(re.findall(r"^ +log: logs/(.*)\.log$", dry_run.stdout, re.MULTILINE))


def run_glyphscope(directory, *arguments, status=0, env=None):
    """Run the command. Imports depend on the environment, so `env` needs a new interpreter."""
    if env:
        program = Path(sys.executable).parent / "glyphscope"
        return run_and_check([program, *map(os.fspath, arguments)], directory, status, env=env)
    return _run_preloaded("glyphscope.cli.main:main", arguments, directory, status)


def read_results(directory, *patterns):
    """Return the bytes of the results that match `patterns`; by default tables and lists."""
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for pattern in patterns or ("*/tables/*.csv", "claims.csv", "*/cache/neighbors/*/*.npz")
        for path in (directory / "results").glob(pattern)
    }


def list_differences(actual, expected):
    assert actual, "there is nothing to compare"
    return sorted(name for name in actual | expected if actual.get(name) != expected.get(name))


def restore_sigint():
    """Restore the default SIGINT handler, which a shell disables for background processes."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
