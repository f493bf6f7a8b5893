"""Packed patterns, and their transposition into bit-sliced blocks (step 1)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba import uint64

from glyphscope.errors import InputError
from glyphscope.search.clustering import (
    RowRanking,
    compute_majority,
    order_by_similarity,
    rank_mismatch_rows,
)
from glyphscope.search.simd import LANES, WORDS, compute_hamming_distance, count_set_bits
from glyphscope.utils.jit import jit_cached, jit_inline
from glyphscope.utils.parallel import map_in_threads

MAX_BITS = 16_384

BLOCKS_PER_TASK = 16


class PatternMetadata(NamedTuple):
    """The metadata of N patterns, as int32 arrays."""

    rows: np.ndarray  # (N,): the index that results report for each pattern
    labels: np.ndarray  # (N,)
    keys: np.ndarray  # (key_count, N): a query excludes prototypes that share any of its keys


class PrototypeBlocks(NamedTuple):
    """Bit-sliced prototypes, sorted by class, with LANES prototypes per block."""

    metadata: PatternMetadata
    pixels: np.ndarray  # (block_count, pixel_count, WORDS): one vector per pixel
    bit_counts: np.ndarray  # one counter per block: each prototype's number of set bits
    centres: np.ndarray  # each block's bitwise majority pattern
    centre_distances: np.ndarray  # one counter per block: each prototype's distance from the centre
    radii: np.ndarray  # each block's maximum distance from its centre
    is_uniform: np.ndarray  # True if a block repeats one pattern and label, with ascending rows
    ranking: RowRanking


def allocate_aligned_zeros(*shape: int) -> np.ndarray:
    """Return uint64 zeros aligned to a 64-byte cache line, so that no vector spans two lines."""
    size = math.prod(shape)
    buffer = np.zeros(size + 8, np.uint64)
    return buffer[-buffer.ctypes.data % 64 // 8 :][:size].reshape(shape)


@jit_inline
def _transpose_bit_matrices(table: np.ndarray, first_row: int) -> None:
    """Transpose in place each 64 x 64 bit matrix in the 64 rows of `table` from `first_row`."""
    width = 32
    mask = uint64(0xFFFFFFFF)
    while width:
        for row in range(first_row, first_row + 64):
            if not row & width:
                upper, lower = table[uint64(row)], table[uint64(row + width)]
                for word_index in range(WORDS):
                    swap = (upper[word_index] >> uint64(width) ^ lower[word_index]) & mask
                    upper[word_index] ^= swap << uint64(width)
                    lower[word_index] ^= swap
        width >>= 1
        mask ^= mask << uint64(width)


@jit_inline
def _is_uniform_block(
    words: np.ndarray, members: np.ndarray, metadata: PatternMetadata, start: int
) -> bool:
    """Return True if `members` have identical bits and labels, and ascending row indices."""
    for lane in range(1, min(LANES, len(metadata.rows) - start)):
        prototype_index = start + lane
        if (
            metadata.labels[prototype_index] != metadata.labels[start]
            or metadata.rows[prototype_index] < metadata.rows[prototype_index - 1]
        ):
            return False
        if compute_hamming_distance(words, members[0], words, members[lane], words.shape[1]):
            return False
    return True


@jit_inline
def _set_lane(counter: np.ndarray, lane: int, value: int) -> None:
    for digit in range(len(counter)):
        counter[digit, lane // 64] |= uint64(value >> digit & 1) << uint64(lane % 64)


@jit_cached
def _fill_blocks(
    words: np.ndarray, order: np.ndarray, blocks: PrototypeBlocks, start: int, stop: int
) -> None:
    """Populate `blocks` from index `start` up to `stop` with the patterns `words[order]`."""
    members = np.empty(LANES, np.int64)
    for block in range(start, stop):
        table = blocks.pixels[block]
        for lane in range(LANES):
            # Padding lanes repeat the last prototype, which keeps the block's bounds tight.
            members[lane] = member = order[min(block * LANES + lane, len(order) - 1)]
            bit_count = 0
            for word_index in range(len(table) // 64):
                table[64 * word_index + lane % 64, lane // 64] = words[member, word_index]
                bit_count += count_set_bits(words[member, word_index])
            _set_lane(blocks.bit_counts[block], lane, bit_count)
        for row in range(0, len(table), 64):
            _transpose_bit_matrices(table, row)
        compute_majority(words, members, blocks.centres[block])
        for lane in range(LANES):
            distance = compute_hamming_distance(
                words, members[lane], blocks.centres, block, words.shape[1]
            )
            _set_lane(blocks.centre_distances[block], lane, distance)
            blocks.radii[block] = max(blocks.radii[block], distance)
        blocks.is_uniform[block] = _is_uniform_block(words, members, blocks.metadata, block * LANES)


def transpose_patterns(
    words: np.ndarray,
    order: np.ndarray,
    metadata: PatternMetadata,
    pixel_count: int,
    digit_count: int,
    offset_type: type,
    thread_count: int,
) -> PrototypeBlocks:
    """Return the blocks of `words[order]`. `metadata` must already be sorted by `order`."""
    block_count = -(-len(order) // LANES)
    blocks = PrototypeBlocks(
        metadata,
        pixels=allocate_aligned_zeros(block_count, pixel_count, WORDS),
        bit_counts=allocate_aligned_zeros(block_count, 1 + digit_count, WORDS),
        centres=allocate_aligned_zeros(block_count, words.shape[1]),
        centre_distances=allocate_aligned_zeros(block_count, 1 + digit_count, WORDS),
        radii=np.zeros(block_count, np.int64),
        is_uniform=np.zeros(block_count, bool),
        ranking=rank_mismatch_rows(words, pixel_count, offset_type),
    )

    def fill_block_range(start: int) -> None:
        _fill_blocks(words, order, blocks, start, min(start + BLOCKS_PER_TASK, block_count))

    list(map_in_threads(fill_block_range, range(0, block_count, BLOCKS_PER_TASK), thread_count))
    return blocks


@dataclass(frozen=True)
class Patterns:
    """Packed bit patterns with their metadata: the queries or the prototypes of a search."""

    bits: np.ndarray  # (N, byte_count) uint8
    labels: np.ndarray  # (N,) integers
    keys: np.ndarray  # (key_count, N) integers: a query excludes prototypes that share any key
    rows: np.ndarray  # (N,) integers: the index that results report for each pattern
    precomputed_order: np.ndarray | None = None  # if set, `get_order` returns it

    def __post_init__(self) -> None:
        if self.bits.dtype != np.uint8 or self.bits.ndim != 2:
            raise InputError(
                "bits must be a 2-D uint8 array with one row per pattern, as from numpy.packbits; "
                f"got {self.bits.dtype} of shape {self.bits.shape}"
            )
        if not 0 < 8 * self.bits.shape[1] <= MAX_BITS:
            raise InputError(
                f"bits must have 8 to {MAX_BITS:,} bits per row; got {self.bit_count:,}"
            )
        for name, shape in ("labels", self.labels.shape), ("keys", self.keys.shape[1:]):
            if shape != (len(self),):
                raise InputError(f"{name} must have shape ({len(self)},); got shape {shape}")

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, rows: np.ndarray) -> "Patterns":
        return Patterns(self.bits[rows], *self.get_metadata(rows)[1:], self.rows[rows])

    @property
    def bit_count(self) -> int:
        return 8 * int(self.bits.shape[1])

    @cached_property
    def words(self) -> np.ndarray:
        """The bits as uint64 words, zero-padded to a whole number of vectors."""
        words = allocate_aligned_zeros(len(self), -(-self.bit_count // (64 * WORDS)) * WORDS)
        words.view(np.uint8)[:, : self.bits.shape[1]] = self.bits
        return words

    def get_metadata(self, rows: np.ndarray) -> PatternMetadata:
        arrays = self.rows[rows], self.labels[rows], self.keys[:, rows]
        return PatternMetadata(*(np.ascontiguousarray(array, np.int32) for array in arrays))

    def get_order(self, thread_count: int) -> np.ndarray:
        """Return row indices sorted by class, with similar patterns adjacent."""
        if self.precomputed_order is not None:
            return self.precomputed_order
        return order_by_similarity(self.words, self.labels, thread_count)

    def with_order(self, order: np.ndarray) -> "Patterns":
        return replace(self, precomputed_order=order.astype(np.int64))


def make_patterns(
    bits: np.ndarray, labels: np.ndarray | None = None, keys: Sequence[np.ndarray] = ()
) -> Patterns:
    """Return patterns with row indices from 0. If `labels` is None, all are of class 0."""
    pattern_count = len(bits) if bits.ndim else 0
    return Patterns(
        bits,
        np.zeros(pattern_count, np.int32) if labels is None else labels,
        np.array(keys) if len(keys) else np.empty((0, pattern_count), np.int32),
        np.arange(pattern_count),
    )
