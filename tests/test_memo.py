"""A memo is reused only while its inputs, its code and the packed images are unchanged."""

import os
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from glyphscope.label_issues import evidence
from glyphscope.steps.file_store import FileStore
from glyphscope.steps.step import Job
from glyphscope.utils.memo import load_or_compute


def make_store(code_digest):
    job = Job({"bits": "bits.npy"}, {}, {"name": "a"}, {}, {}, {"code": code_digest}, 1)
    return FileStore(job, {})


@pytest.mark.parametrize("change", [None, "values", "shape", "code", "images"])
def test_memo_is_recomputed_only_after_a_change(change, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bits.npy").touch()
    compute = Mock(return_value=[np.arange(3), np.empty((0, 2))])
    rows = np.arange(4)
    make_store("old").memoize("name", [rows], compute)
    if change == "images":
        os.utime("bits.npy", (1, 1))
    rows = {"values": rows[::-1], "shape": rows.reshape(2, 2)}.get(change, rows)
    arrays = make_store("new" if change == "code" else "old").memoize("name", [rows], compute)
    assert compute.call_count == (2 if change else 1)
    np.testing.assert_equal(arrays, compute.return_value)


def test_changed_label_reuses_search_and_ridge_weights(tmp_path, monkeypatch):
    def memoize(name, inputs, compute):
        return load_or_compute(tmp_path / f"{name}.npz", "", inputs, compute)

    rng = np.random.default_rng(0)
    build_graph = partial(
        evidence.build_neighbor_graph,
        rng.normal(size=(200, 8)).astype(np.float32),
        groups=np.arange(200) % 10,
        copies=np.arange(200),
        threads=1,
    )
    labels = rng.integers(20, size=200)
    build_graph(labels, memoize=memoize)
    labels[0] = (labels[0] + 1) % 20
    expected = build_graph(labels)
    monkeypatch.delattr(evidence, "_search_features")
    monkeypatch.delattr(evidence, "_fit_ridge_weights")
    actual = build_graph(labels, memoize=memoize)
    np.testing.assert_array_equal(actual.indices, expected.indices)
    np.testing.assert_array_equal(actual.variance, expected.variance)
    np.testing.assert_array_equal(actual.ridge_weights.data, expected.ridge_weights.data)
    np.testing.assert_array_equal(actual.vote_weights.data, expected.vote_weights.data)
