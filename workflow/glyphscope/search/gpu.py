"""The search on an NVIDIA GPU, with one thread per query and prototype tiles in shared memory."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from glyphscope.search.patterns import PatternMetadata, Patterns
from glyphscope.search.scan import (
    OTHER_CLASS,
    SAME_CLASS,
    BatchResults,
    HeapFactory,
    NeighborHeaps,
    Snapshot,
    get_search_radius,
    push_candidate,
)
from glyphscope.utils.progress import track_progress

THREADS_PER_BLOCK = 128
_TILE_WORDS = 1024  # 64-bit words of shared memory per tile
_QUERIES_PER_LAUNCH = 2**18
WORDS_PER_POPCOUNT = 4  # words combined by OR before each population count of the lower bound

_push_candidate = cuda.jit(device=True)(push_candidate.py_func)
_get_search_radius = cuda.jit(device=True)(get_search_radius.py_func)


@cuda.jit(device=True)
def _is_excluded(
    queries: PatternMetadata, query_index: int, prototypes: PatternMetadata, prototype_index: int
) -> bool:
    for key in range(queries.keys.shape[0]):
        if queries.keys[key, query_index] == prototypes.keys[key, prototype_index]:
            return True
    return False


@cache
def _build_kernel(word_count: int) -> Any:
    """Return the CUDA kernel for patterns of `word_count` words.

    A compile-time `word_count` keeps each query in registers.
    """
    tile_row_count = _TILE_WORDS // word_count
    stride = word_count // WORDS_PER_POPCOUNT

    @cuda.jit(device=True)
    def compute_lower_bound(query: np.ndarray, tile: np.ndarray, row: int) -> int:
        """Return a lower bound on the distance.

        Population counts are slow, so words are first combined by OR.
        """
        total = 0
        for word_index in range(stride):
            merged = np.uint64(0)
            for fold in range(WORDS_PER_POPCOUNT):
                merged |= query[word_index + fold * stride] ^ tile[row, word_index + fold * stride]
            total += int(cuda.popc(merged))
        return total

    @cuda.jit(device=True)
    def compute_distance(query: np.ndarray, tile: np.ndarray, row: int) -> int:
        total = 0
        for word_index in range(word_count):
            total += int(cuda.popc(query[word_index] ^ tile[row, word_index]))
        return total

    @cuda.jit
    def scan_tiles(
        query_words: np.ndarray,
        queries: PatternMetadata,
        words: np.ndarray,
        metadata: PatternMetadata,
        heaps: NeighborHeaps,
    ) -> None:
        tile = cuda.shared.array((tile_row_count, word_count), np.uint64)
        labels = cuda.shared.array(tile_row_count, np.int32)
        query = cuda.local.array(word_count, np.uint64)
        is_padding_thread = cuda.grid(1) >= len(query_words)
        query_index = min(cuda.grid(1), len(query_words) - 1)
        for word_index in range(word_count):
            query[word_index] = query_words[query_index, word_index]
        label = queries.labels[query_index]
        same_class_radius = _get_search_radius(heaps, query_index, SAME_CLASS)
        other_class_radius = _get_search_radius(heaps, query_index, OTHER_CLASS)
        for start in range(0, len(words), tile_row_count):
            loaded_row_count = min(tile_row_count, len(words) - start)
            cuda.syncthreads()
            for offset in range(cuda.threadIdx.x, loaded_row_count * word_count, THREADS_PER_BLOCK):
                tile[offset // word_count, offset % word_count] = words[
                    start + offset // word_count, offset % word_count
                ]
            for row in range(cuda.threadIdx.x, loaded_row_count, THREADS_PER_BLOCK):
                labels[row] = metadata.labels[start + row]
            cuda.syncthreads()
            for row in range(0 if is_padding_thread else loaded_row_count):
                max_distance = same_class_radius if labels[row] == label else other_class_radius
                if compute_lower_bound(query, tile, row) > max_distance:
                    continue
                distance = compute_distance(query, tile, row)
                prototype_index = start + row
                if distance <= max_distance and not _is_excluded(
                    queries, query_index, metadata, prototype_index
                ):
                    _push_candidate(
                        heaps,
                        query_index,
                        int(labels[row] != label),
                        distance,
                        int(metadata.rows[prototype_index]),
                    )
                    same_class_radius = _get_search_radius(heaps, query_index, SAME_CLASS)
                    other_class_radius = _get_search_radius(heaps, query_index, OTHER_CLASS)

    return scan_tiles


def _copy_to_device(patterns: Patterns, rows: np.ndarray) -> tuple[Any, PatternMetadata]:
    return cuda.to_device(patterns.words[rows]), PatternMetadata(
        *map(cuda.to_device, patterns.get_metadata(rows))
    )


def _transfer_heaps(heaps: NeighborHeaps, transfer_array: Callable[[Any], Any]) -> NeighborHeaps:
    return NeighborHeaps(
        transfer_array(heaps.top),
        transfer_array(heaps.best),
        transfer_array(heaps.ties),
        heaps.by_class,
    )


def scan_batches_on_gpu(
    queries: Patterns,
    query_order: np.ndarray,
    parts: Sequence[Patterns],
    make_heaps: HeapFactory,
    take_snapshot: Callable[[NeighborHeaps], Snapshot],
) -> BatchResults[Snapshot]:
    """Run the GPU counterpart of `exact.scan_batches`.

    `query_order` keeps similar queries adjacent, which reduces branch divergence.
    """
    kernel = _build_kernel(queries.words.shape[1])
    rng = np.random.default_rng(0)
    # Shuffling the prototypes makes the search radii shrink early for queries of every class.
    prototypes = [_copy_to_device(part, rng.permutation(len(part))) for part in parts]
    for start in track_progress(range(0, len(query_order), _QUERIES_PER_LAUNCH), "searching"):
        rows = query_order[start : start + _QUERIES_PER_LAUNCH]
        batch = _copy_to_device(queries, rows)
        heaps = _transfer_heaps(make_heaps(len(rows)), cuda.to_device)
        snapshots = []
        for part in prototypes:
            kernel[-(-len(rows) // THREADS_PER_BLOCK), THREADS_PER_BLOCK](*batch, *part, heaps)
            snapshots.append(
                take_snapshot(_transfer_heaps(heaps, lambda array: array.copy_to_host()))
            )
        yield rows, snapshots
