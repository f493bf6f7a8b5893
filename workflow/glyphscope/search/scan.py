"""Filter blocks in all lanes at once, and verify the remaining candidates (steps 3 and 4).

The count C, defined at `PivotTree`, is a sum of non-negative terms, so every partial sum is a lower
bound on it, which allows early termination. Verified candidates go into `NeighborHeaps`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numba import uint64

from glyphscope.search.clustering import MEAN_RUN_LENGTH, PivotTree, argsort_by_distance
from glyphscope.search.patterns import (
    PatternMetadata,
    PrototypeBlocks,
    allocate_aligned_zeros,
)
from glyphscope.search.results import MISSING
from glyphscope.search.simd import (
    LANES,
    MAX_RUN_LENGTH,
    ROWS_PER_STEP,
    SHORT_DIGIT_COUNT,
    WORDS,
    Counter,
    add_scalar,
    add_table_rows,
    compute_hamming_distance,
    copy_row_with_complement,
    count_trailing_zeros,
    get_min_count,
    is_empty,
    is_full,
    load_counter,
    mask_lanes_at_most,
    mask_values_at_least,
    prefetch_row,
    store_vectors,
    truncate_counter,
)
from glyphscope.utils.jit import jit_cached, jit_inline

Snapshot = TypeVar("Snapshot")
# Query rows, and one snapshot per prototype part.
BatchResults = Iterator[tuple[np.ndarray, list[Snapshot]]]

EMPTY_ENTRY = MISSING << 32 | MISSING
# Columns of `NeighborHeaps.ties`; the first two also index `NeighborHeaps.best`.
SAME_CLASS, OTHER_CLASS, KTH_NEIGHBOR = range(3)


# Per side, a run visits its nearest block, then its six nearest, then the rest.
PASS_BLOCK_COUNTS = (1, 6)
# Queries; up to this, testing a block costs less than copying it (heuristic).
MAX_PRETEST_BATCH_SIZE = 3
MAX_SLACK = 2 ** (SHORT_DIGIT_COUNT - 1) - 1  # the maximum of a truncated counter


class NeighborHeaps(NamedTuple):
    """Bounded priority queues of candidates.

    An entry is `distance << 32 | row`, so entries sort by distance and then by row.
    """

    top: np.ndarray  # (query_count, k) entries, ascending
    best: np.ndarray  # (query_count, 2): the minimum entry for SAME_CLASS and OTHER_CLASS
    ties: np.ndarray  # (query_count, 3): ties with each `best`, and unlisted ties with the k-th
    by_class: bool  # if True, `best` is exact even where it is farther than all of `top`


def make_empty_heaps(query_count: int, k: int, by_class: bool) -> NeighborHeaps:
    top = np.full((query_count, k), EMPTY_ENTRY)
    best = np.full((query_count, 2), EMPTY_ENTRY)
    return NeighborHeaps(top, best, np.zeros((query_count, 3), np.int32), by_class)


def merge_heaps(shards: Sequence[NeighborHeaps]) -> NeighborHeaps:
    """Merge the heaps of the same queries against disjoint sets of prototypes."""
    if len(shards) == 1:
        return shards[0]
    tops = [heaps.top for heaps in shards]
    top, dropped = np.hsplit(np.sort(np.hstack(tops)), [tops[0].shape[1]])
    # Each shard's entries that the columns of `ties` refer to.
    tied_entries = np.array([np.column_stack([heaps.best, heaps.top[:, -1]]) for heaps in shards])
    best = tied_entries[..., :KTH_NEIGHBOR].min(axis=0)
    is_tied = tied_entries >> 32 == np.column_stack([best, top[:, -1]]) >> 32
    ties = (is_tied * [heaps.ties for heaps in shards]).sum(axis=0, dtype=np.int32)
    is_dropped_tie = (dropped >> 32 == top[:, -1:] >> 32) & (dropped != EMPTY_ENTRY)
    ties[:, KTH_NEIGHBOR] += is_dropped_tie.sum(axis=1)
    return NeighborHeaps(top.copy(), best, ties, shards[0].by_class)


@jit_inline
def get_search_radius(heaps: NeighborHeaps, query_index: int, side: int) -> int:
    """Return the maximum distance at which a prototype can change a query's result.

    `side` is SAME_CLASS or OTHER_CLASS.
    """
    return (
        max(heaps.top[query_index, -1], heaps.best[query_index, side] if heaps.by_class else 0)
        >> 32
    )


@jit_inline
def push_candidate(
    heaps: NeighborHeaps, query_index: int, side: int, distance: int, row: int
) -> None:
    """Insert prototype `row` into a query's heaps if `distance` qualifies, and count ties."""
    top, best, ties, _ = heaps
    entry = distance << 32 | row
    if distance <= best[query_index, side] >> 32:
        ties[query_index, side] = (
            ties[query_index, side] + 1 if distance == best[query_index, side] >> 32 else 1
        )
        best[query_index, side] = min(best[query_index, side], entry)
    position = top.shape[1] - 1
    kth_entry = top[query_index, uint64(position)]
    if distance > kth_entry >> 32:
        return
    if entry < kth_entry:
        while position and top[query_index, uint64(position - 1)] > entry:
            top[query_index, uint64(position)] = top[query_index, uint64(position - 1)]
            position -= 1
        top[query_index, uint64(position)] = entry
    is_tied = max(entry, kth_entry) >> 32 == top[query_index, -1] >> 32 and kth_entry != EMPTY_ENTRY
    ties[query_index, KTH_NEIGHBOR] = ties[query_index, KTH_NEIGHBOR] + 1 if is_tied else 0


@jit_inline
def add_tie_counts(
    heaps: NeighborHeaps, query_index: int, side: int, distance: int, candidate_count: int
) -> None:
    """Count `candidate_count` prototypes at `distance` as ties; all must sort after the k-th."""
    heaps.ties[query_index, side] += candidate_count * (
        distance == heaps.best[query_index, side] >> 32
    )
    heaps.ties[query_index, KTH_NEIGHBOR] += candidate_count * (
        distance == heaps.top[query_index, -1] >> 32
    )


class QueryBatch(NamedTuple):
    """Queries that are scanned together, with their scratch buffers."""

    metadata: PatternMetadata
    tree: PivotTree
    heaps: NeighborHeaps
    limits: np.ndarray  # (2, query_count): the search radius of each side, as a maximum count C
    table: np.ndarray  # the current block's mismatch table
    offsets: np.ndarray  # scratch space for row offsets into `table`
    block_limits: np.ndarray  # each query's maximum count C in the current block
    digits: np.ndarray  # a counter, stored so that single lanes can be read
    lane_masks: np.ndarray  # two masks: the lanes within the limit, and the lanes already pushed
    is_eligible: np.ndarray  # one flag per lane: 1 unless the lane shares a key with the query


def make_query_batch(
    metadata: PatternMetadata,
    tree: PivotTree,
    heaps: NeighborHeaps,
    pixel_count: int,
    digit_count: int,
) -> QueryBatch:
    return QueryBatch(
        metadata,
        tree,
        heaps,
        limits=np.full((2, len(metadata.rows)), 2**digit_count - 1, np.int32),
        table=allocate_aligned_zeros(2 * pixel_count + 1, WORDS),
        offsets=np.empty(pixel_count + ROWS_PER_STEP, tree.offsets.dtype),
        block_limits=np.zeros(len(metadata.rows) + MAX_RUN_LENGTH, np.uint16),
        digits=allocate_aligned_zeros(digit_count, WORDS),
        lane_masks=allocate_aligned_zeros(2, WORDS),
        is_eligible=np.empty(LANES, np.uint8),
    )


@jit_inline
def _get_label_range(blocks: PrototypeBlocks, block: int) -> tuple[int, int]:
    """Return the minimum and the maximum label in `block`."""
    labels = blocks.metadata.labels
    last_index = min((block + 1) * LANES, len(labels)) - 1
    return labels[uint64(block * LANES)], labels[uint64(last_index)]


@jit_inline
def _get_count_limit(batch: QueryBatch, query_index: int, label_range: tuple[int, int]) -> int:
    """Return the maximum count C that can change a query's result in a block of `label_range`."""
    label = batch.metadata.labels[query_index]
    min_label, max_label = label_range
    has_same_class = (min_label <= label) & (label <= max_label)
    has_other_class = (min_label != label) | (label != max_label)
    # A vector holds twice as many int32 values as of numba's default int64.
    same_class_limit = np.int32(batch.limits[SAME_CLASS, query_index] * has_same_class)
    other_class_limit = np.int32(batch.limits[OTHER_CLASS, query_index] * has_other_class)
    return max(same_class_limit, other_class_limit)  # type: ignore[return-value]


@jit_inline
def _update_count_limits(batch: QueryBatch, query_index: int) -> None:
    """Lower a query's count limits to match its current search radii."""
    for side in (SAME_CLASS, OTHER_CLASS):
        limit = (
            get_search_radius(batch.heaps, query_index, side) + batch.tree.path_lengths[query_index]
            >> 1
        )
        batch.limits[side, query_index] = min(batch.limits[side, query_index], limit)


@jit_inline
def _push_lanes(
    batch: QueryBatch, query_index: int, blocks: PrototypeBlocks, block: int, digit_count: int
) -> None:
    """Push the prototypes whose lanes are within the limit and have not been pushed yet."""
    queries = batch.metadata
    prototypes = blocks.metadata
    lanes = batch.lane_masks
    for word_index in range(WORDS):
        word = lanes[0, word_index] & ~lanes[1, word_index]
        lanes[1, word_index] = lanes[0, word_index]
        while word:
            bit = uint64(count_trailing_zeros(word))
            word &= word - uint64(1)
            prototype_index = uint64(block * LANES + 64 * word_index) + bit
            if prototype_index >= uint64(len(prototypes.rows)):
                return
            total = blocks.bit_counts[block, 0, word_index] >> bit & uint64(1)
            for digit_index in range(digit_count):
                total |= (batch.digits[digit_index, word_index] >> bit & uint64(1)) << uint64(
                    digit_index + 1
                )
            is_excluded = False
            for key in range(len(queries.keys)):
                is_excluded |= (
                    queries.keys[key, query_index] == prototypes.keys[key, prototype_index]
                )
            if not is_excluded:
                side = uint64(queries.labels[query_index] != prototypes.labels[prototype_index])
                distance = np.int64(total) - batch.tree.path_lengths[query_index]
                push_candidate(
                    batch.heaps, query_index, side, distance, prototypes.rows[prototype_index]
                )


@jit_inline
def _push_uniform_block(
    batch: QueryBatch, query_index: int, blocks: PrototypeBlocks, block: int, mismatch_count: int
) -> None:
    """Push a block of identical prototypes until the heap is full, then count the rest as ties."""
    prototypes = blocks.metadata
    start = block * LANES
    is_eligible = batch.is_eligible[: min(LANES, len(prototypes.rows) - start)]
    for lane in range(len(is_eligible)):
        is_eligible[lane] = 1
    for key in range(len(prototypes.keys)):
        query_key = batch.metadata.keys[key, query_index]
        keys = prototypes.keys[key, start:]
        for lane in range(len(is_eligible)):
            is_eligible[lane] &= keys[lane] != query_key
    remaining_count = np.int32(0)
    for lane in range(len(is_eligible)):
        remaining_count = np.int32(remaining_count + is_eligible[lane])
    side = uint64(batch.metadata.labels[query_index] != prototypes.labels[start])
    distance = (
        2 * mismatch_count
        + np.int64(blocks.bit_counts[block, 0, 0] & uint64(1))
        - batch.tree.path_lengths[query_index]
    )
    for lane in range(len(is_eligible) if remaining_count else 0):
        if is_eligible[lane]:
            row = prototypes.rows[start + lane]
            push_candidate(batch.heaps, query_index, side, distance, row)
            remaining_count -= 1
            if distance << 32 | row >= batch.heaps.top[query_index, -1]:
                add_tie_counts(batch.heaps, query_index, side, distance, remaining_count)
                return


@jit_inline
def verify_candidates(
    batch: QueryBatch, query_index: int, blocks: PrototypeBlocks, block: int, counter: Counter
) -> None:
    """Push the lanes of `counter` by increasing distance, so that the limit shrinks early."""
    threshold = get_min_count(counter)
    stride = 2
    if blocks.is_uniform[block]:
        _push_uniform_block(batch, query_index, blocks, block, threshold)
        _update_count_limits(batch, query_index)
        return
    store_vectors(batch.digits, counter)
    for word_index in range(WORDS):
        batch.lane_masks[1, word_index] = 0
    label_range = _get_label_range(blocks, block)
    limit = _get_count_limit(batch, query_index, label_range)
    while True:
        threshold = min(threshold + stride, limit)
        stride *= 2
        store_vectors(batch.lane_masks, (mask_lanes_at_most(counter, threshold),))
        _push_lanes(batch, query_index, blocks, block, len(counter))
        _update_count_limits(batch, query_index)
        limit = _get_count_limit(batch, query_index, label_range)
        if threshold >= limit:
            return


@jit_inline
def _add_node_rows(counter: Counter, batch: QueryBatch, node: int) -> Counter:
    """Return `counter` plus the mismatch-table rows of `node`."""
    starts = batch.tree.starts
    for position in range(starts[uint64(node)], starts[uint64(node) + uint64(1)], ROWS_PER_STEP):
        counter = add_table_rows(counter, batch.table, batch.tree.offsets, position)
    return counter


@jit_inline
def _has_lane_within_slack(
    counter: Counter, slack: int, batch: QueryBatch, query_index: int
) -> bool:
    """Return True if a lane of the truncated `counter` plus the query's rows may be <= `slack`."""
    if slack > MAX_SLACK:
        return True
    # With this bias, the top digit marks exactly the lanes that exceed `slack`.
    counter = add_scalar(counter, MAX_SLACK - slack)
    position = batch.tree.starts[query_index]
    end = batch.tree.starts[query_index + uint64(1)]
    # A failed test costs a branch misprediction, so the first is delayed until most lanes exceed.
    first_test_position = min(end, position + (3 * slack >> 1))
    while True:
        counter = add_table_rows(counter, batch.table, batch.tree.offsets, position)
        position += ROWS_PER_STEP
        if position >= first_test_position:
            if is_full(counter[-1]):
                return False
            if position >= end:
                return True


@jit_inline
def _scan_block_for_run(
    batch: QueryBatch,
    run: int,
    blocks: PrototypeBlocks,
    block: int,
    root_counter: Counter,
    next_pixels: np.ndarray,
) -> None:
    """Search `block` for the queries of `run`, and prefetch part of `next_pixels`."""
    pivot_counter = _add_node_rows(root_counter, batch, len(batch.metadata.rows) + run)
    min_count = get_min_count(pivot_counter)
    start = uint64(batch.tree.run_starts[run])
    stop = batch.tree.run_starts[run + 1]
    for row in range(0, MEAN_RUN_LENGTH, 2):
        prefetch_row(next_pixels, run * MEAN_RUN_LENGTH + row)

    # Both filters record their survivors in bit masks, which avoids unpredictable branches.
    coarse_mask = mask_values_at_least(batch.block_limits, start, stop, min_count)
    if not coarse_mask:
        return
    short_counter = truncate_counter(pivot_counter, min_count)
    fine_mask = uint64(0)
    while coarse_mask:
        query_offset = uint64(count_trailing_zeros(coarse_mask))
        coarse_mask &= coarse_mask - uint64(1)
        slack = np.int64(batch.block_limits[start + query_offset]) - min_count
        fine_mask |= (
            uint64(_has_lane_within_slack(short_counter, slack, batch, start + query_offset))
            << query_offset
        )

    while fine_mask:
        query_index = start + uint64(count_trailing_zeros(fine_mask))
        fine_mask &= fine_mask - uint64(1)
        counter = _add_node_rows(pivot_counter, batch, query_index)
        if not is_empty(mask_lanes_at_most(counter, batch.block_limits[query_index])):
            verify_candidates(batch, query_index, blocks, block, counter)


@jit_inline
def _has_prototype_within_radius(
    batch: QueryBatch,
    query_index: int,
    blocks: PrototypeBlocks,
    block: int,
    digits: tuple[int, ...],
) -> bool:
    """Return True if `block` has a prototype within the query's search radius.

    The block's centre is the pivot, so only the rows where the query differs from it are read.
    """
    patterns = batch.tree.patterns
    offsets = batch.offsets
    pixel_count = blocks.pixels.shape[1]
    max_distance = min(
        max(
            get_search_radius(batch.heaps, query_index, SAME_CLASS),
            get_search_radius(batch.heaps, query_index, OTHER_CLASS),
        ),
        pixel_count,
    )
    if (
        compute_hamming_distance(patterns, query_index, blocks.centres, block, patterns.shape[1])
        > max_distance + blocks.radii[block]
    ):
        return False
    source = blocks.pixels[block]
    difference_count = 0
    for word_index in range(pixel_count // 64):
        difference_bits = patterns[query_index, word_index] ^ blocks.centres[block, word_index]
        while difference_bits:
            bit = uint64(count_trailing_zeros(difference_bits))
            difference_bits &= difference_bits - uint64(1)
            row = 64 * word_index + np.int64(bit)
            prefetch_row(source, row)
            offsets[difference_count] = (
                row + pixel_count * np.int64(patterns[query_index, word_index] >> bit & uint64(1))
            ) * WORDS
            difference_count += 1
    for position in range(difference_count):
        row = np.int64(offsets[position]) // WORDS
        row -= pixel_count * (row >= pixel_count)
        copy_row_with_complement(source, row, batch.table, pixel_count + row)
    for padding_index in range(ROWS_PER_STEP):
        offsets[difference_count + padding_index] = 2 * pixel_count * WORDS
    counter = load_counter(blocks.centre_distances[block, 1:], digits)
    for position in range(0, difference_count, ROWS_PER_STEP):
        counter = add_table_rows(counter, batch.table, offsets, position)
    return not is_empty(mask_lanes_at_most(counter, max_distance + difference_count >> 1))


@jit_cached
def _schedule_blocks(batch: QueryBatch, blocks: PrototypeBlocks) -> np.ndarray:
    """Return the pass in which each run visits each block, of shape (block_count, run_count).

    Near blocks are first, to shrink the radii early.
    """
    query_count = len(batch.metadata.rows)
    schedule = np.empty((len(blocks.centres), len(batch.tree.run_starts) - 1), np.uint8)
    for run in range(schedule.shape[1]):
        same_class_count = other_class_count = 0
        for block in argsort_by_distance(batch.tree.patterns, query_count + run, blocks.centres):
            is_same_class = (
                blocks.metadata.labels[block * LANES]
                == batch.metadata.labels[batch.tree.run_starts[run]]
            )
            block_rank = same_class_count if is_same_class else other_class_count
            schedule[block, run] = (block_rank >= PASS_BLOCK_COUNTS[0]) + (
                block_rank >= PASS_BLOCK_COUNTS[1]
            )
            same_class_count += is_same_class
            other_class_count += not is_same_class
    return schedule


@jit_cached
def scan_blocks(
    batch: QueryBatch,
    blocks: PrototypeBlocks,
    digits: tuple[int, ...],
    shard_index: int,
    shard_count: int,
) -> None:
    """Update `batch.heaps` with the prototypes in one of `shard_count` shards of `blocks`.

    `len(digits)` sets the counter width at compile time.
    """
    schedule = _schedule_blocks(batch, blocks)
    run_count = schedule.shape[1]
    pixel_count = blocks.pixels.shape[1]
    root = len(batch.metadata.rows) + run_count
    order = argsort_by_distance(batch.tree.patterns, root, blocks.centres)[shard_index::shard_count]
    for pass_index in range(len(PASS_BLOCK_COUNTS) + 1):
        for block_rank, block in enumerate(order):
            is_scheduled = False
            for run in range(run_count):
                is_scheduled |= schedule[block, run] == pass_index
            if is_scheduled and len(batch.metadata.rows) <= MAX_PRETEST_BATCH_SIZE:
                is_scheduled = False
                for query_index in range(len(batch.metadata.rows)):
                    is_scheduled = is_scheduled or _has_prototype_within_radius(
                        batch, query_index, blocks, block, digits
                    )
            if not is_scheduled:
                continue
            source = blocks.pixels[block]
            for row in range(pixel_count):
                copy_row_with_complement(source, row, batch.table, pixel_count + row)
            root_counter = _add_node_rows(
                load_counter(blocks.bit_counts[block, 1:], digits), batch, root
            )
            label_range = _get_label_range(blocks, block)
            for query_index in range(len(batch.metadata.rows)):
                batch.block_limits[query_index] = _get_count_limit(batch, query_index, label_range)
            next_pixels = blocks.pixels[
                order[min(block_rank + (pass_index == len(PASS_BLOCK_COUNTS)), len(order) - 1)]
            ]
            for run in range(run_count):
                if schedule[block, run] == pass_index:
                    _scan_block_for_run(batch, run, blocks, block, root_counter, next_pixels)


HeapFactory = Callable[[int], NeighborHeaps]  # maps a query count to empty heaps
