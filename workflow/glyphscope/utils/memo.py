"""Memoise the label-independent parts of a job, which Snakemake reruns when any label changes."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from glyphscope.utils.atomic import replace_all_atomic

Arrays = Sequence[np.ndarray]
# Takes a memo's name, the arrays on which its value depends, and the function that computes it.
Memoizer = Callable[[str, Arrays, Callable[[], Arrays]], Arrays]


def compute_uncached(name: str, inputs: Arrays, compute: Callable[[], Arrays]) -> Arrays:
    """The `Memoizer` that stores nothing."""
    return compute()


def _hash_arrays(salt: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(repr([salt, *((a.dtype.str, a.shape) for a in arrays)]).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def load_or_compute(path: Path, salt: str, inputs: Arrays, compute: Callable[[], Arrays]) -> Arrays:
    """Return `compute()`, or the arrays at `path` if they came from equal `salt` and `inputs`."""
    digest = _hash_arrays(salt, inputs)
    if path.exists():
        with np.load(path) as memo:
            if str(memo["digest"]) == digest:
                return [memo[f"arr_{index}"] for index in range(len(memo) - 1)]
    arrays = compute()
    with replace_all_atomic([path]) as [temporary_path]:
        np.savez(temporary_path, *arrays, digest=digest)
    return arrays
