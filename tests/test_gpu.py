"""The GPU search. Without a GPU, numba's CUDA simulator runs the kernel on small inputs."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import glyphscope
import naive
from awkward import make_edge_case_search
from glyphscope.search import exact

needs_gpu = pytest.mark.skipif(
    not exact.should_use_gpu(np.inf, 1), reason="needs GLYPHSCOPE_GPU=1 and a GPU"
)


@mock.patch.object(exact, "build_blocks", None)  # fails if the CPU search runs
@mock.patch.object(exact, "should_use_gpu", lambda pair_count, thread_count: True)
def assert_gpu_matches_brute_force(queries, prototypes, k):
    actual = exact.search_neighbors(queries, prototypes, k, 1)
    naive.assert_neighbors_equal(actual, naive.search_neighbors(queries, prototypes, k))
    prefix_sizes = [len(prototypes) // 9, len(prototypes) // 2, len(prototypes)]
    parts = [prototypes[rows] for rows in np.split(np.arange(len(prototypes)), prefix_sizes[:-1])]
    expected = [
        naive.search_neighbors(queries, prototypes[np.arange(prefix_size)], 1).error
        for prefix_size in prefix_sizes
    ]
    np.testing.assert_allclose(exact.search_prefixes(queries, parts, 1)[0].T, expected, atol=1e-6)


def check_simulated_kernel():
    from glyphscope.search import gpu

    gpu.THREADS_PER_BLOCK = 4
    gpu._QUERIES_PER_LAUNCH = 6
    gpu._TILE_WORDS = 512
    for seed in range(15):
        queries, prototypes, k = make_edge_case_search(seed)
        assert_gpu_matches_brute_force(queries[:9], prototypes[:70], k)


@pytest.mark.slow
def test_simulated_kernel_matches_brute_force():
    command = [sys.executable, "-c", "import test_gpu; test_gpu.check_simulated_kernel()"]
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    process = subprocess.run(
        command, cwd=Path(__file__).parent, env=environment, capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()


@pytest.mark.slow
@needs_gpu
def test_gpu_search_matches_brute_force():
    for seed in range(150):
        assert_gpu_matches_brute_force(*make_edge_case_search(seed))


@pytest.mark.slow
@needs_gpu
def test_multiple_kernel_launches_match_cpu_search(mnist_glyphs, monkeypatch):
    expected = glyphscope.neighbors(mnist_glyphs.bits, mnist_glyphs.labels)
    monkeypatch.setattr(exact, "_MIN_GPU_PAIRS_PER_THREAD", 0)
    monkeypatch.setattr("glyphscope.search.gpu._QUERIES_PER_LAUNCH", 1700)
    monkeypatch.setattr(exact, "build_blocks", None)
    naive.assert_neighbors_equal(
        glyphscope.neighbors(mnist_glyphs.bits, mnist_glyphs.labels), expected
    )


def test_gpu_requires_opt_in_and_a_large_search(monkeypatch):
    monkeypatch.setattr(exact, "find_spec", lambda name: None)
    monkeypatch.delenv("GLYPHSCOPE_GPU", raising=False)
    assert not exact.should_use_gpu(832_612**2, 2)
    monkeypatch.setenv("GLYPHSCOPE_GPU", "1")
    assert not exact.should_use_gpu(70_000**2, 2)
    with pytest.raises(glyphscope.InputError, match="needs numba-cuda"):
        exact.should_use_gpu(832_612**2, 2)
