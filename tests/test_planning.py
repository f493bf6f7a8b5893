"""How planning detects changes to inputs and code, and the limits of the machine."""

import os
import shutil
from types import SimpleNamespace

import pytest

from glyphscope.io import hashing
from glyphscope.pipeline.code_digest import hash_estimator_code
from glyphscope.pipeline.lifecycle import choose_status_command
from glyphscope.utils import parallel


def write_files(root, texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        os.utime(root / name, (1e9, 1e9))
    return root


def test_listing_hashes_contents_and_caches_them(tmp_path, monkeypatch):
    def hash_directory(directory="scans"):
        read_paths.clear()
        return hashing.hash_source_files(tmp_path / directory, "utf-8", tmp_path / "memory")

    read_paths, read_contents = [], hashing._hash_file
    monkeypatch.setattr(
        hashing, "_hash_file", lambda path: read_paths.append(path) or read_contents(path)
    )
    scans = write_files(tmp_path / "scans", {"0/a.png": "00", "1/b.png": "11", "1/c.png": "22"})
    (scans / "1/dangling.png").symlink_to("nothing")
    monkeypatch.setattr(hashing, "_TIMESTAMP_RESOLUTION_NS", 10**12)
    first = hash_directory()
    assert (
        hash_directory() == first and first[1] == 6 and len(read_paths) == 3
    )  # mtimes too recent to cache
    monkeypatch.setattr(hashing, "_TIMESTAMP_RESOLUTION_NS", -(10**12))
    assert hash_directory() == hash_directory() == first and read_paths == []
    shutil.copytree(scans, tmp_path / "copy", symlinks=True, copy_function=shutil.copy)
    assert hash_directory("copy") == hash_directory() == first

    for old, new in ("0/a.png", "t"), ("1/b.png", "0/a.png"), ("t", "1/b.png"):
        (scans / old).rename(scans / new)
    assert (swapped := hash_directory()) != first and len(read_paths) == 2
    ctime_ns = (scans / "1/c.png").stat().st_ctime_ns
    while (scans / "1/c.png").stat().st_ctime_ns == ctime_ns:
        write_files(scans, {"1/c.png": "33"})
    assert hash_directory() not in (first, swapped) and len(read_paths) == 1


def test_listing_distinguishes_files_with_equal_metadata(tmp_path):
    write_files(tmp_path, {"a/set.npz": "one", "b/set.npz": "two"})
    first_digest, second_digest = (
        hashing.hash_source_files(tmp_path / name / "set.npz", "utf-8") for name in "ab"
    )
    assert first_digest != second_digest


@pytest.mark.parametrize("edited", ["own_model.py", "own_parts/inner.py", "unrelated.py"])
def test_estimator_digest_covers_its_imports(tmp_path, monkeypatch, edited):
    code = "import numpy\nfrom own_parts.inner import x\nraise SystemExit"
    write_files(
        tmp_path, {"own_model.py": code, "own_parts/__init__.py": "", "own_parts/inner.py": ""}
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before = hash_estimator_code.__wrapped__("own_model:Model")
    write_files(tmp_path, {edited: code + "\ny = 2"})
    assert (hash_estimator_code.__wrapped__("own_model.Model") == before) == (
        edited == "unrelated.py"
    )


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        (
            "0::/pod/job",
            {
                "pod/cpu.max": "150000 100000",
                "pod/job/cpu.max": "max 100000",
                "pod/memory.max": "max",
                "pod/job/memory.max": "4096",
            },
        ),
        (
            "4:memory:/job\n2:cpu,cpuacct:/job\n0::/",
            {
                "cpu/cpu.cfs_quota_us": "200000",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/job/cpu.cfs_quota_us": "-1",
                "cpu/job/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4096",
            },
        ),
    ],
)
def test_cgroup_limits_are_read(tmp_path, groups, limits):
    assert parallel.read_cpu_limits(tmp_path) == parallel.read_memory_limits(tmp_path) == []
    write_files(tmp_path, {"proc/self/cgroup": groups})
    write_files(tmp_path / "sys/fs/cgroup", limits)
    assert (parallel.read_cpu_limits(tmp_path), parallel.read_memory_limits(tmp_path)) == (
        [2],
        [4096],
    )


@pytest.mark.parametrize(("status", "expected"), [(0, "sacct"), (1, "squeue")])
def test_status_command_falls_back_to_squeue(tmp_path, monkeypatch, status, expected):
    (write_files(tmp_path, {"sacct": f"#!/bin/sh\nexit {status}\n"}) / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    choose_status_command(settings := SimpleNamespace(status_command="sacct"))
    assert settings.status_command == expected
