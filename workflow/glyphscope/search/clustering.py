"""Cluster similar patterns into blocks and runs, and build a query batch's pivot tree (step 2)."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numba import uint64

from glyphscope.search.simd import (
    LANES,
    MAX_RUN_LENGTH,
    ROWS_PER_STEP,
    WORDS,
    compute_hamming_distance,
    count_trailing_zeros,
)
from glyphscope.utils.jit import jit_cached, jit_inline
from glyphscope.utils.parallel import map_in_threads

MEAN_RUN_LENGTH = 32  # queries that share a pivot
MAX_MAJORITY_SAMPLE_SIZE = 63  # patterns; the capacity of the 6-bit counters in `compute_majority`
SPLIT_SAMPLE_SIZE = 96  # patterns from which a split's two centroids are estimated (heuristic)
SPLIT_ITERATIONS = 2  # 2-means iterations per split (heuristic)
# Patterns; in a smaller set, refining the blocks costs more time than it saves (heuristic).
MIN_REFINEMENT_SIZE = 200_000
REFINEMENT_NEIGHBOR_COUNT = 12  # the blocks with which each block exchanges patterns (heuristic)


@jit_inline
def compute_majority(patterns: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Write the bitwise majority of `patterns[rows]` to `out`, using a strided sample of `rows`."""
    rows = rows[:: (len(rows) + MAX_MAJORITY_SAMPLE_SIZE - 1) // MAX_MAJORITY_SAMPLE_SIZE]
    # The 6-bit counter overflows exactly when over half are set.
    initial_count = 63 - len(rows) // 2
    for word_index in range(patterns.shape[1]):
        a, b, c = (
            uint64(-(initial_count & 1)),
            uint64(-(initial_count >> 1 & 1)),
            uint64(-(initial_count >> 2 & 1)),
        )
        d, e, f = (
            uint64(-(initial_count >> 3 & 1)),
            uint64(-(initial_count >> 4 & 1)),
            uint64(-(initial_count >> 5 & 1)),
        )
        overflow = uint64(0)
        for row in rows:
            carry = patterns[uint64(row), word_index]
            a, carry = a ^ carry, a & carry
            b, carry = b ^ carry, b & carry
            c, carry = c ^ carry, c & carry
            d, carry = d ^ carry, d & carry
            e, carry = e ^ carry, e & carry
            f, carry = f ^ carry, f & carry
            overflow |= carry
        out[word_index] = overflow


@jit_cached
def argsort_by_counting(values: np.ndarray) -> np.ndarray:
    """Return a stable argsort of `values`, which must be integers in a small range."""
    low, high = values[0], values[0]
    for value in values:
        low, high = min(low, value), max(high, value)
    starts = np.zeros(high - low + 2, np.int64)
    for value in values:
        starts[value - low + 1] += 1
    for i in range(1, len(starts)):
        starts[i] += starts[i - 1]
    order = np.empty(len(values), np.int64)
    for i in range(len(values)):
        order[starts[values[i] - low]] = i
        starts[values[i] - low] += 1
    return order


@jit_cached
def argsort_by_distance(patterns: np.ndarray, row: int, centres: np.ndarray) -> np.ndarray:
    """Return the indices of `centres` by ascending distance from `patterns[row]`."""
    distances = np.empty(len(centres), np.int64)
    for i in range(len(centres)):
        distances[i] = compute_hamming_distance(patterns, row, centres, i, centres.shape[1])
    return argsort_by_counting(distances)


@jit_cached
def _sort_by_centroids(patterns: np.ndarray, rows: np.ndarray, centroids: np.ndarray) -> int:
    """Sort `rows` in place by the difference of their distances to the two `centroids`.

    Return how many are nearer the first.
    """
    word_count = patterns.shape[1]
    first_cluster_size = 0
    # With identical centroids, sorting by distance makes duplicates of the centroid adjacent.
    has_distinct_centroids = compute_hamming_distance(centroids, 0, centroids, 1, word_count) > 0
    distance_differences = np.empty(len(rows), np.int64)
    original_rows = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        row = original_rows[i] = rows[i]
        distance_differences[i] = compute_hamming_distance(patterns, row, centroids, 0, word_count)
        distance_differences[i] -= has_distinct_centroids * compute_hamming_distance(
            patterns, row, centroids, 1, word_count
        )
        first_cluster_size += distance_differences[i] < 0
    for i, source in enumerate(argsort_by_counting(distance_differences)):
        rows[i] = original_rows[source]
    return first_cluster_size


@jit_cached
def _split_recursively(
    patterns: np.ndarray, order: np.ndarray, start: int, stop: int, leaf_size: int
) -> None:
    """Reorder `order[start:stop]` by recursive 2-means, splitting at block and run boundaries.

    `leaf_size` is LANES or MEAN_RUN_LENGTH.
    """
    centroids = np.empty((2, patterns.shape[1]), np.uint64)
    sample_buffer = np.empty(SPLIT_SAMPLE_SIZE, np.int64)
    stack = np.empty((256, 2), np.int64)
    stack[0, 0], stack[0, 1] = start, stop
    stack_size = 1
    while stack_size:
        stack_size -= 1
        start, stop = stack[stack_size, 0], stack[stack_size, 1]
        alignment = LANES if (stop - 1) // LANES > start // LANES else leaf_size
        if (stop - 1) // alignment <= start // alignment:
            continue
        rows = order[start:stop]
        sample_rows = sample_buffer[: min(len(rows), SPLIT_SAMPLE_SIZE)]
        for i in range(len(sample_rows)):
            sample_rows[i] = rows[i * len(rows) // len(sample_rows)]
        cluster_size = max(1, len(sample_rows) // 8)
        for iteration in range(SPLIT_ITERATIONS + 1):
            compute_majority(patterns, sample_rows[:cluster_size], centroids[0])
            compute_majority(patterns, sample_rows[len(sample_rows) - cluster_size :], centroids[1])
            if iteration < SPLIT_ITERATIONS:
                _sort_by_centroids(patterns, sample_rows, centroids)
                cluster_size = len(sample_rows) // 2
        split_index = min(
            max(_sort_by_centroids(patterns, rows, centroids), len(rows) // 4), 3 * len(rows) // 4
        )
        split_index = (start + split_index + alignment // 2) // alignment
        split_index = alignment * min(
            max(split_index, start // alignment + 1), (stop - 1) // alignment
        )
        stack[stack_size, 0], stack[stack_size, 1] = start, split_index
        stack[stack_size + 1, 0], stack[stack_size + 1, 1] = split_index, stop
        stack_size += 2


@jit_cached
def _refine_blocks(patterns: np.ndarray, block_rows: np.ndarray) -> None:
    """Exchange patterns between near blocks, by a balanced 2-means step on each pair of them.

    `block_rows`, of shape (block_count, LANES), is updated in place. Recursive splitting alone
    never moves a pattern back across an earlier split.
    """
    centres = np.empty((len(block_rows), patterns.shape[1]), np.uint64)
    pair_centres = np.empty((2, patterns.shape[1]), np.uint64)
    pair_rows = np.empty(2 * LANES, np.int64)
    for block in range(len(block_rows)):
        compute_majority(patterns, block_rows[block], centres[block])
    for block in range(len(block_rows)):
        nearest_blocks = argsort_by_distance(centres, block, centres)
        for neighbor in nearest_blocks[: REFINEMENT_NEIGHBOR_COUNT + 1]:
            if not compute_hamming_distance(centres, block, centres, neighbor, patterns.shape[1]):
                continue
            for side, member in enumerate((block, neighbor)):
                for word_index in range(patterns.shape[1]):
                    pair_centres[side, word_index] = centres[member, word_index]
                for lane in range(LANES):
                    pair_rows[side * LANES + lane] = block_rows[member, lane]
            _sort_by_centroids(patterns, pair_rows, pair_centres)
            for side, member in enumerate((block, neighbor)):
                for lane in range(LANES):
                    block_rows[member, lane] = pair_rows[side * LANES + lane]
                compute_majority(patterns, block_rows[member], centres[member])


def _cluster_class(patterns: np.ndarray, order: np.ndarray, start: int, stop: int) -> None:
    """Reorder `order[start:stop]`, the rows of one class, into blocks and runs."""
    if len(order) < MIN_REFINEMENT_SIZE or stop - start < 3 * LANES:
        _split_recursively(patterns, order, start, stop, MEAN_RUN_LENGTH)
        return
    _split_recursively(patterns, order, start, stop, LANES)
    block_boundaries = range(-(-start // LANES) * LANES, stop + 1, LANES)
    _refine_blocks(patterns, order[block_boundaries[0] : block_boundaries[-1]].reshape(-1, LANES))
    for block_start, block_stop in pairwise([start, *block_boundaries, stop]):
        _split_recursively(patterns, order, block_start, block_stop, MEAN_RUN_LENGTH)


def order_by_similarity(patterns: np.ndarray, labels: np.ndarray, thread_count: int) -> np.ndarray:
    """Return row indices sorted by class, so that each block and run holds similar patterns."""
    order = np.argsort(labels, kind="stable")
    boundaries = [0, *(np.flatnonzero(np.diff(labels[order])) + 1).tolist(), len(order)]
    class_ranges = [
        (start, stop) for start, stop in pairwise(boundaries) if stop - start > MEAN_RUN_LENGTH
    ]
    list(
        map_in_threads(
            lambda bounds: _cluster_class(patterns, order, *bounds), class_ranges, thread_count
        )
    )
    return order


@jit_cached
def cluster_into_runs(words: np.ndarray, rows: np.ndarray, iteration_count: int) -> np.ndarray:
    """Reorder `rows` in place into runs by k-means. Return the run_count + 1 run boundaries."""
    run_count = (len(rows) + MEAN_RUN_LENGTH - 1) // MEAN_RUN_LENGTH
    word_count = words.shape[1]
    starts = np.empty(run_count + 1, np.int64)
    sizes = np.empty(run_count, np.int64)
    pivots = np.empty((run_count, word_count), np.uint64)
    assignments = np.empty(len(rows), np.int64)
    original_rows = np.empty(len(rows), np.int64)
    for run in range(run_count + 1):
        starts[run] = run * len(rows) // run_count
    for _ in range(iteration_count):
        for run in range(run_count):
            compute_majority(words, rows[starts[run] : starts[run + 1]], pivots[run])
            sizes[run] = starts[run + 1] - starts[run]
        for current_run in range(run_count):
            for query_index in range(starts[current_run], starts[current_run + 1]):
                nearest_run = current_run
                min_distance = compute_hamming_distance(
                    words, rows[query_index], pivots, current_run, word_count
                )
                for run in range(run_count if sizes[current_run] > 1 else 0):
                    distance = compute_hamming_distance(
                        words, rows[query_index], pivots, run, word_count
                    )
                    if distance < min_distance and sizes[run] < MAX_RUN_LENGTH:
                        nearest_run = run
                        min_distance = distance
                sizes[current_run] -= 1
                sizes[nearest_run] += 1
                assignments[query_index] = nearest_run
                original_rows[query_index] = rows[query_index]
        for query_index, source in enumerate(argsort_by_counting(assignments)):
            rows[query_index] = original_rows[source]
        for run in range(run_count):
            starts[run + 1] = starts[run] + sizes[run]
    return starts


class RowRanking(NamedTuple):
    """The rows of a mismatch table, by descending expected number of mismatches."""

    offsets: np.ndarray  # the word offset of the row of each rank, followed by the zero row's
    ranks: np.ndarray  # the rank of each row


class PivotTree(NamedTuple):
    """Step 2: each query of a batch, encoded by the pixels in which it differs from a pivot.

    The nodes are the queries, then the pivot of each run, then the root.

    If x differs from y at n pixels, and a prototype p differs from x at S of them, then
    `d(x, p) = d(y, p) - n + 2 S`. The scan applies this three times: from the all-zero pattern to
    the root, from the root to a pivot, and from the pivot to a query. With C = |p| // 2 plus the
    three sums S, and `path_length` the sum of the three counts n,
    `d(query, p) = 2 C - path_length + |p| % 2`.

    S is summed from a block's mismatch table. With P pixels, its row i marks the lanes that
    differ from 0 at pixel i, row P + i marks those that differ from 1, and row 2 P is zero.
    """

    patterns: np.ndarray  # one row per node
    run_starts: np.ndarray  # run i holds the queries from run_starts[i] to run_starts[i + 1]
    offsets: np.ndarray  # the word offsets of the mismatch-table rows to add
    starts: np.ndarray  # node i uses offsets[starts[i] : starts[i + 1]], padded to ROWS_PER_STEP
    # The summed distances along the path from the zero pattern to each node.
    path_lengths: np.ndarray


def rank_mismatch_rows(words: np.ndarray, pixel_count: int, offset_type: type) -> RowRanking:
    """Rank mismatch-table rows by descending mismatch rate, so the lower bound rises fastest."""
    sample = np.ascontiguousarray(words[:: len(words) // 512 + 1]).view(np.uint8)
    pixels = np.unpackbits(sample, axis=1, count=pixel_count, bitorder="little")
    foreground_counts = pixels.sum(axis=0, dtype=np.int16)
    mismatch_counts = np.concatenate([foreground_counts, len(sample) - foreground_counts])
    rows = np.argsort(-mismatch_counts, kind="stable")
    return RowRanking(
        (np.append(rows, 2 * pixel_count) * WORDS).astype(offset_type), np.argsort(rows)
    )


@jit_inline
def _write_node_offsets(
    tree: PivotTree, node: int, parent: int, ranking: RowRanking, rank_bitset: np.ndarray
) -> None:
    """Write the offsets of the rows where `node` differs from `parent`, in rank order.

    `rank_bitset` is scratch space, zero on entry and exit.
    """
    pixel_count = uint64(len(ranking.ranks) // 2)
    for word_index in range(tree.patterns.shape[1]):
        node_word = tree.patterns[node, word_index]
        difference_bits = node_word ^ tree.patterns[parent, word_index]
        while difference_bits:
            bit = uint64(count_trailing_zeros(difference_bits))
            rank = ranking.ranks[
                uint64(64 * word_index) + bit + pixel_count * (node_word >> bit & uint64(1))
            ]
            rank_bitset[uint64(rank >> 6)] |= uint64(1) << uint64(rank & 63)
            difference_bits &= difference_bits - uint64(1)
    position = tree.starts[node]
    for word_index in range(len(rank_bitset)):
        word = rank_bitset[word_index]
        rank_bitset[word_index] = 0
        while word:
            tree.offsets[uint64(position)] = ranking.offsets[
                uint64(64 * word_index + count_trailing_zeros(word))
            ]
            word &= word - uint64(1)
            position += 1
    for padding_index in range(position, tree.starts[node + 1]):
        tree.offsets[padding_index] = ranking.offsets[-1]


@jit_cached
def build_pivot_tree(
    words: np.ndarray, query_rows: np.ndarray, run_starts: np.ndarray, ranking: RowRanking
) -> PivotTree:
    """Return the pivot tree of the queries `words[query_rows]`."""
    query_count = len(query_rows)
    word_count = words.shape[1]
    root = query_count + len(run_starts) - 1
    zero_node = root + 1
    patterns = np.zeros((zero_node + 1, word_count), np.uint64)
    parents = np.empty(zero_node, np.int64)
    for query_index in range(query_count):
        for word_index in range(word_count):
            patterns[query_index, word_index] = words[query_rows[query_index], word_index]
    for run in range(root - query_count):
        parents[query_count + run] = root
        compute_majority(
            words, query_rows[run_starts[run] : run_starts[run + 1]], patterns[query_count + run]
        )
        for query_index in range(run_starts[run], run_starts[run + 1]):
            parents[query_index] = query_count + run
    parents[root] = zero_node
    compute_majority(words, query_rows, patterns[root])

    starts = np.zeros(zero_node + 1, np.int64)
    path_lengths = np.zeros(zero_node + 1, np.int64)
    for node in range(root, -1, -1):
        path_lengths[node] = path_lengths[parents[node]] + compute_hamming_distance(
            patterns, node, patterns, parents[node], word_count
        )
    for node in range(zero_node):
        difference_count = max(1, path_lengths[node] - path_lengths[parents[node]])
        starts[node + 1] = (
            starts[node] + (difference_count + ROWS_PER_STEP - 1) // ROWS_PER_STEP * ROWS_PER_STEP
        )

    tree = PivotTree(
        patterns, run_starts, np.empty(starts[-1], ranking.offsets.dtype), starts, path_lengths
    )
    rank_bitset = np.zeros(2 * word_count, np.uint64)
    for node in range(zero_node):
        _write_node_offsets(tree, node, parents[node], ranking, rank_bitset)
    return tree
