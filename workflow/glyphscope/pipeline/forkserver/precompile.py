"""Calls that compile an audit's numba kernels, before the jobs that need them start.

Each has the argument types of the real call. A job that needs a kernel earlier waits for its lock.
"""

from collections.abc import Callable
from pkgutil import resolve_name

import numpy as np

from glyphscope.utils.jit import is_cached

CompileTask = Callable[[], None]


def _compile_scan() -> None:
    """Search too few patterns to cluster, so that `_compile_clustering` can run in parallel."""
    from glyphscope.search.api import neighbors

    bits = np.random.default_rng(0).integers(256, size=(32, 128), dtype=np.uint8)
    neighbors(bits, np.arange(len(bits)) % 2, 20, 1)


def _compile_clustering() -> None:
    from glyphscope.search.clustering import order_by_similarity

    order_by_similarity(np.zeros((256, 16), np.uint64), np.zeros(256, np.int32), 1)


def _compile_resizing() -> None:
    from glyphscope.preprocessing.resize import crop_and_resize

    crop_and_resize(np.zeros(64, np.uint8), np.array([[8, 8]]), 32, "aspect", erase_borders=False)


def _compile_alignment() -> None:
    from glyphscope.duplicates.kernels import (
        align_pairs,
        correlate_harmonics,
        count_shared_midtones,
    )

    images = np.empty((0, 0, 0), np.float32)
    table = np.empty((0, 0), np.float32)
    warps = np.empty((0, 0))
    vector = np.empty(0)
    align_pairs(images, images, table, warps, vector, 0.0, (table, table, warps, vector), table)
    indices = np.empty(0, np.int64)
    correlate_harmonics(images.astype(np.complex64), indices, indices, table.astype(np.complex64))
    grey = images.astype(np.uint8)
    count_shared_midtones(grey, grey, table, table, images)


def _compile_splitter() -> None:
    from glyphscope.model_selection.stratify import split_groups

    split_groups(np.arange(2), np.arange(2), np.array([0.25, 0.75]), np.array([0.5, 0.5]))


# The slowest tasks come first. Alternate entries have about equal costs, which suits two cores.
TASKS_BY_KERNEL: dict[str, CompileTask] = {
    "glyphscope.search.scan:scan_blocks": _compile_scan,
    "glyphscope.preprocessing.resize:_crop_and_resize_images": _compile_resizing,
    "glyphscope.search.clustering:_split_recursively": _compile_clustering,
    "glyphscope.duplicates.kernels:align_pairs": _compile_alignment,
    "glyphscope.model_selection.stratify:_minimise_loss": _compile_splitter,
}


def plan_compilation(core_count: int) -> list[list[CompileTask]]:
    """Return a list of tasks for each process, for the kernels that the disk cache lacks."""
    tasks = [task for name, task in TASKS_BY_KERNEL.items() if not is_cached(resolve_name(name))]
    return [tasks[offset::core_count] for offset in range(min(core_count, len(tasks)))]
