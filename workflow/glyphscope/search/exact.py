"""Run an exact search of queries against prototypes, in batches, on the CPU or a GPU."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import numpy as np

from glyphscope.errors import InputError
from glyphscope.search.clustering import MEAN_RUN_LENGTH, build_pivot_tree, cluster_into_runs
from glyphscope.search.patterns import (
    Patterns,
    PrototypeBlocks,
    transpose_patterns,
)
from glyphscope.search.results import Neighbors, compute_expected_error
from glyphscope.search.scan import (
    KTH_NEIGHBOR,
    OTHER_CLASS,
    SAME_CLASS,
    BatchResults,
    HeapFactory,
    NeighborHeaps,
    Snapshot,
    make_empty_heaps,
    make_query_batch,
    merge_heaps,
    scan_blocks,
)
from glyphscope.search.sizes import estimate_pair_count
from glyphscope.utils.parallel import map_in_threads
from glyphscope.utils.progress import track_progress

MAX_K = 1_000
QUERY_BATCH_SIZE = 1024  # queries that share one pass over the prototypes
# Each multiple of this prototype count lengthens a batch by QUERY_BATCH_SIZE, which amortises the
# copying of each block over more queries (heuristic).
_PROTOTYPES_PER_BATCH_INCREMENT = 300_000
_MAX_BATCH_MULTIPLIER = 3
# With fewer prototypes, another k-means iteration costs more time than it saves (heuristic).
_PROTOTYPES_PER_KMEANS_ITERATION = 25_000
_MAX_KMEANS_ITERATIONS = 4
# For so few queries, reading the blocks dominates, so threads divide the prototypes (heuristics).
_MAX_SHARDED_QUERY_COUNT = 256
_MIN_PROTOTYPES_PER_SHARD = 100_000
# Pairs per CPU thread. A smaller search finishes before the GPU kernel would have compiled.
_MIN_GPU_PAIRS_PER_THREAD = 3e10


def _get_counter_layout(bit_count: int) -> tuple[int, int, type]:
    """Return the padded pixel count, the counter's digit count and the offset dtype.

    A count can reach twice the pixel count. The scan is compiled once per layout, so there are
    only two.
    """
    pixel_count = -(-bit_count // 64) * 64
    return (pixel_count, 12, np.uint16) if 2 * pixel_count < 2**12 else (pixel_count, 16, np.uint32)


def build_blocks(prototypes: Patterns, order: np.ndarray, thread_count: int) -> PrototypeBlocks:
    pixel_count, digit_count, offset_type = _get_counter_layout(prototypes.bit_count)
    return transpose_patterns(
        prototypes.words,
        order,
        prototypes.get_metadata(order),
        pixel_count,
        digit_count,
        offset_type,
        thread_count,
    )


def _check_compatible_shapes(queries: Patterns, prototypes: Patterns) -> None:
    if (prototypes.bit_count, len(prototypes.keys)) != (queries.bit_count, len(queries.keys)):
        raise InputError(
            "queries and prototypes must have equal bit and key counts; "
            f"got {queries.bit_count} bits and {len(queries.keys)} keys for queries, "
            f"and {prototypes.bit_count} bits and {len(prototypes.keys)} keys for prototypes"
        )


def scan_batches(
    queries: Patterns,
    query_order: np.ndarray,
    parts: Sequence[PrototypeBlocks],
    thread_count: int,
    make_heaps: HeapFactory,
    take_snapshot: Callable[[NeighborHeaps], Snapshot],
) -> BatchResults[Snapshot]:
    """Search the prototype `parts` cumulatively, in batches of `query_order`.

    Yield each batch's query rows, and the result of `take_snapshot` after each part.
    """
    if len(queries) == 0:
        return
    pixel_count, digit_count, _ = _get_counter_layout(queries.bit_count)
    ranking = max(parts, key=lambda blocks: len(blocks.centres)).ranking
    prototype_count = sum(len(blocks.metadata.rows) for blocks in parts)
    iteration_count = min(
        _MAX_KMEANS_ITERATIONS, prototype_count // _PROTOTYPES_PER_KMEANS_ITERATION
    )

    shard_count = 1
    if len(query_order) <= _MAX_SHARDED_QUERY_COUNT:
        shard_count = max(1, min(thread_count, prototype_count // _MIN_PROTOTYPES_PER_SHARD))

    def search_batch(rows: np.ndarray) -> tuple[np.ndarray, list[Snapshot]]:
        # Reorders `rows` in place.
        run_starts = cluster_into_runs(queries.words, rows, iteration_count)
        tree = build_pivot_tree(queries.words, rows, run_starts, ranking)
        metadata = queries.get_metadata(rows)
        shard_batches = [
            make_query_batch(metadata, tree, make_heaps(len(rows)), pixel_count, digit_count)
            for _ in range(shard_count)
        ]

        def scan_shard(blocks: PrototypeBlocks, shard_index: int) -> NeighborHeaps:
            batch = shard_batches[shard_index]
            if len(blocks.centres):
                scan_blocks(batch, blocks, (0,) * digit_count, shard_index, shard_count)
            return batch.heaps

        snapshots = []
        for blocks in parts:
            heaps = map_in_threads(partial(scan_shard, blocks), range(shard_count), shard_count)
            snapshots.append(take_snapshot(merge_heaps(list(heaps))))
        return rows, snapshots

    max_batch_size = QUERY_BATCH_SIZE * min(
        1 + prototype_count // _PROTOTYPES_PER_BATCH_INCREMENT, _MAX_BATCH_MULTIPLIER
    )
    # Every worker gets the same number of batches.
    worker_count = thread_count // shard_count
    batch_count = worker_count * -(-len(query_order) // (worker_count * max_batch_size))
    batch_size = -(-len(query_order) // batch_count)
    if batch_count > worker_count:  # start each batch at a run boundary of `query_order`
        batch_size += -batch_size % MEAN_RUN_LENGTH
    batches = [
        query_order[offset : offset + batch_size].astype(np.int64)
        for offset in range(0, len(query_order), batch_size)
    ]
    yield from track_progress(
        map_in_threads(search_batch, batches, min(worker_count, len(batches))),
        "searching",
        len(batches),
    )


def _convert_heaps(heaps: NeighborHeaps) -> Neighbors:
    top, best = (
        entries.view(np.int32).reshape(*entries.shape, 2) for entries in (heaps.top, heaps.best)
    )
    return Neighbors(
        index=top[..., 0],
        distance=top[..., 1],
        correct_index=best[:, SAME_CLASS, 0],
        correct_distance=best[:, SAME_CLASS, 1],
        correct_ties=heaps.ties[:, SAME_CLASS],
        incorrect_index=best[:, OTHER_CLASS, 0],
        incorrect_distance=best[:, OTHER_CLASS, 1],
        incorrect_ties=heaps.ties[:, OTHER_CLASS],
        unlisted_ties=heaps.ties[:, KTH_NEIGHBOR],
    )


def should_use_gpu(pair_count: float, thread_count: int) -> bool:
    """Return True if GLYPHSCOPE_GPU=1, `pair_count` is large enough and a GPU is available.

    Cluster nodes without a GPU fall back to the CPU.
    """
    if (
        os.environ.get("GLYPHSCOPE_GPU") != "1"
        or pair_count < _MIN_GPU_PAIRS_PER_THREAD * thread_count
    ):
        return False
    if not find_spec("numba_cuda"):
        raise InputError(
            "GLYPHSCOPE_GPU=1 needs numba-cuda: in the checkout, run pip install '.[gpu]'"
        )
    from numba import cuda

    return bool(cuda.is_available())


def _scan_parts(
    queries: Patterns,
    parts: Sequence[Patterns],
    thread_count: int,
    make_heaps: HeapFactory,
    take_snapshot: Callable[[NeighborHeaps], Snapshot],
) -> BatchResults[Snapshot]:
    """Run `scan_batches` on untransposed prototype `parts`, or its GPU counterpart if enabled."""
    for part in parts:
        _check_compatible_shapes(queries, part)
    query_order = queries.get_order(thread_count)
    if should_use_gpu(
        estimate_pair_count(len(queries), sum(map(len, parts)), queries.bit_count), thread_count
    ):
        from glyphscope.search import gpu

        return gpu.scan_batches_on_gpu(queries, query_order, parts, make_heaps, take_snapshot)
    orders = (query_order if part is queries else part.get_order(thread_count) for part in parts)
    blocks = [
        build_blocks(part, order, thread_count) for part, order in zip(parts, orders, strict=True)
    ]
    return scan_batches(queries, query_order, blocks, thread_count, make_heaps, take_snapshot)


def collect_neighbors(
    run_scan: Callable[..., BatchResults], query_count: int, k: int, by_class: bool
) -> Neighbors:
    """Run `run_scan` and collect the `k` nearest neighbors of each of `query_count` queries.

    If `by_class` is True, also find the nearest prototype of the same class and of any other class.
    """
    if not isinstance(k, int | np.integer) or not 1 <= k <= MAX_K:
        raise InputError(f"k must be an integer from 1 to {MAX_K:,}; got {k!r}")
    neighbors = Neighbors.empty(query_count, k)
    for rows, (batch_neighbors,) in run_scan(
        partial(make_empty_heaps, k=k, by_class=by_class), _convert_heaps
    ):
        neighbors.set_rows(rows, batch_neighbors)
    return neighbors


def search_neighbors(
    queries: Patterns, prototypes: Patterns, k: int, thread_count: int
) -> Neighbors:
    """Return each query's `k` nearest, nearest same-class and nearest other-class prototypes."""
    return collect_neighbors(
        partial(_scan_parts, queries, [prototypes], thread_count), len(queries), k, True
    )


def search_prefixes(
    queries: Patterns, parts: Sequence[Patterns], thread_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find each query's nearest prototype in each prefix of `parts`.

    Each part is searched only within the radius that results from the earlier parts.

    Returns:
        The 1-NN errors, of shape (query_count, part_count), and an upper bound on each query's
        distance to its own class in all `parts`, which is exact unless the last error is 1.
    """

    def take_snapshot(heaps: NeighborHeaps) -> tuple[np.ndarray, np.ndarray]:
        distances, ties = heaps.best.T >> 32, heaps.ties.T
        errors = compute_expected_error(
            distances[SAME_CLASS], ties[SAME_CLASS], distances[OTHER_CLASS], ties[OTHER_CLASS]
        )
        return errors, distances[SAME_CLASS]

    errors = np.empty((len(queries), len(parts)))
    correct_distances = np.empty(len(queries), np.int32)
    make_heaps = partial(make_empty_heaps, k=1, by_class=False)
    for rows, snapshots in _scan_parts(queries, parts, thread_count, make_heaps, take_snapshot):
        errors[rows] = np.transpose([part_errors for part_errors, _ in snapshots])
        correct_distances[rows] = snapshots[-1][1]
    return errors, correct_distances
