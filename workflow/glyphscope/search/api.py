"""The public search interface, `neighbors` and `Index`, and the validation of its arguments."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from glyphscope.errors import InputError
from glyphscope.search.exact import build_blocks, collect_neighbors, scan_batches, search_neighbors
from glyphscope.search.patterns import make_patterns
from glyphscope.search.results import (
    Neighbors,
    QueryNeighbors,
    UnlabelledNeighbors,
    UnlabelledQueryNeighbors,
)
from glyphscope.utils.parallel import resolve_thread_count

# Heuristics that distinguish unpacked pixels from packed bits.
_MAX_SAMPLE_ROWS = 200
_MIN_SAMPLE_BYTES = 2000
_MIN_IMAGE_PIXELS = 64
_MIN_BACKGROUND_FRACTION = 0.4  # of an image's bytes, all 0 or all 255
_MAX_BIT_RUN_FRACTION = 0.6  # of an image's bytes from 1 to 254, with contiguous set bits


def _is_unpacked(values: np.ndarray) -> bool:
    """Return True if the uint8 rows of `values` appear to be unpacked images.

    Unpacked binary images contain only 0 and 1. Grey images contain arbitrary byte values, whereas
    the bytes of packed strokes mostly have contiguous set bits.
    """
    sample = values[:: len(values) // _MAX_SAMPLE_ROWS + 1]
    if sample.size < _MIN_SAMPLE_BYTES or values.shape[1] < _MIN_IMAGE_PIXELS:
        return False
    if sample.max() == 1:
        return True
    histogram = np.bincount(sample.ravel(), minlength=256)
    bit_run_values = [
        (2**width - 1) << shift for width in range(1, 8) for shift in range(9 - width)
    ]
    background_fraction = max(np.median((sample == level).mean(axis=1)) for level in (0, 255))
    is_square = round(values.shape[1] ** 0.5) ** 2 == values.shape[1]
    has_few_runs = histogram[bit_run_values].sum() < _MAX_BIT_RUN_FRACTION * histogram[1:255].sum()
    return is_square and background_fraction > _MIN_BACKGROUND_FRACTION and has_few_runs


def validate_packed_bits(bits: ArrayLike) -> np.ndarray:
    """Return `bits` as an array. Raise InputError if it appears to hold images or embeddings."""
    array = np.asarray(bits)
    hint = "pass `glyphscope.load(images, labels).bits`"
    if array.ndim == 2 and array.dtype.kind == "f":
        raise InputError(
            f"bits must be uint8; got {array.dtype}; for embeddings, pass "
            f"`numpy.packbits(vectors > vectors.mean(axis=0), axis=1)`, and for images, {hint}"
        )
    if array.ndim > 2 or (array.ndim == 2 and array.dtype == np.uint8 and _is_unpacked(array)):
        raise InputError(
            f"bits must be packed, 8 pixels per byte; got values of shape {array.shape} that look "
            f"like images; {hint}, or `numpy.packbits(pixels, axis=1)`"
        )
    return array


def encode_categories(values: ArrayLike, parameter: str, pattern_count: int) -> np.ndarray:
    """Return an integer code for each of `values`.

    If `parameter` is "groups", each missing value gets a unique code.
    """
    import pandas as pd

    array = np.asarray(values)
    if array.shape != (pattern_count,):
        raise InputError(f"{parameter} must have shape ({pattern_count},); got shape {array.shape}")
    if array.dtype.kind in "iub":
        return np.unique(array, return_inverse=True)[1]
    series = pd.Series(values if isinstance(values, list | tuple) else array, dtype=object)
    is_missing = (series.isna() | (series == "")).to_numpy()
    factorised: np.ndarray = pd.factorize(series.astype(str).where(~is_missing, ""))[0]
    return (
        np.where(is_missing, -1 - np.arange(pattern_count), factorised)
        if parameter == "groups"
        else factorised
    )


def neighbors(
    bits: ArrayLike,
    labels: ArrayLike | None = None,
    k: int = 20,
    threads: int | None = None,
    *,
    groups: ArrayLike | None = None,
) -> Neighbors:
    """Return the exact `k` nearest neighbors of each pattern among the others.

    Args:
        bits: The patterns, uint8 of shape (N, byte_count), as from `numpy.packbits`.
        labels: The class of each pattern, of shape (N,).
        k: The number of neighbors, from 1 to 1,000.
        threads: The thread count; all cores by default.
        groups: The group of each pattern, of shape (N,). If given, a pattern's whole group is
            excluded from its neighbors; otherwise only the pattern itself is.

    Returns:
        `Neighbors` whose `index` and Hamming `distance` have shape (N, k). With `labels`, it also
        has the nearest same-class and other-class patterns, and `error`, of shape (N,).

    Example:
        >>> import numpy as np
        >>> import glyphscope
        >>> bits = np.array([[0b0000], [0b0001], [0b1111]], np.uint8)
        >>> result = glyphscope.neighbors(bits, ["a", "a", "b"], k=1)
        >>> result.index.tolist(), result.distance.tolist(), result.error.tolist()
        ([[1], [0], [1]], [[1], [1], [3]], [0.0, 0.0, 1.0])
    """
    bits = validate_packed_bits(bits)
    pattern_count = len(bits) if bits.ndim else 0
    all_patterns = make_patterns(
        bits,
        None if labels is None else encode_categories(labels, "labels", pattern_count),
        [
            np.arange(pattern_count)
            if groups is None
            else encode_categories(groups, "groups", pattern_count)
        ],
    )
    result = search_neighbors(all_patterns, all_patterns, k, resolve_thread_count(threads))
    return UnlabelledNeighbors(**vars(result)) if labels is None else result


class Index:
    """An exact Hamming index of packed bits. It copies its input, and queries are thread-safe.

    Args:
        bits: The prototypes, uint8 of shape (N, byte_count), as from `numpy.packbits`.
        labels: The class of each prototype, of shape (N,). Required for labelled queries.
        threads: The thread count for building the index; all cores by default.

    Example:
        >>> import numpy as np
        >>> import glyphscope
        >>> index = glyphscope.Index(np.array([[0b0000], [0b0001], [0b1111]], np.uint8))
        >>> index.query(np.array([[0b0111]], np.uint8), k=2).index.tolist()
        [[2, 1]]
    """

    def __init__(
        self, bits: ArrayLike, labels: ArrayLike | None = None, threads: int | None = None
    ) -> None:
        prototypes = make_patterns(validate_packed_bits(bits))
        threads = resolve_thread_count(threads)
        self._classes: dict[str, int] | None = None
        if labels is not None:
            label_codes = encode_categories(labels, "labels", len(prototypes))
            unique_codes, first_rows = np.unique(label_codes, return_index=True)
            class_names = np.asarray(labels)[first_rows].astype(str)
            self._classes = dict(zip(class_names.tolist(), unique_codes.tolist(), strict=True))
            prototypes = make_patterns(prototypes.bits, label_codes)
        self._bit_count = prototypes.bit_count
        self._blocks = build_blocks(prototypes, prototypes.get_order(threads), threads)

    def __len__(self) -> int:
        return len(self._blocks.metadata.rows)

    def __repr__(self) -> str:
        return f"<Index: {len(self):,} patterns of {self._bit_count:,} bits>"

    def query(
        self,
        bits: ArrayLike,
        k: int = 20,
        threads: int | None = None,
        *,
        labels: ArrayLike | None = None,
    ) -> Neighbors:
        """Return the `k` nearest prototypes of each query, sorted by distance and then by row.

        Args:
            bits: The queries, uint8 of shape (query_count, byte_count) or (byte_count,).
            k: The number of neighbors, from 1 to 1,000.
            threads: The thread count; all cores by default.
            labels: The class of each query, of shape (query_count,).

        Returns:
            `Neighbors` whose `index` and `distance` have shape (query_count, k). With `labels`,
            it also has the nearest same-class and other-class prototypes, and `error`.
        """
        queries = make_patterns(validate_packed_bits(np.atleast_2d(np.asarray(bits))))
        threads = resolve_thread_count(threads)
        if queries.bit_count != self._bit_count:
            raise InputError(
                f"bits must have {self._bit_count:,} bits per pattern, as the index has; "
                f"got {queries.bit_count:,}; load the queries with `like=`"
            )
        if labels is not None:
            if self._classes is None:
                raise InputError("got query `labels`, but the index was built with no labels")
            label_codes = [
                self._classes.get(class_name, -1)
                for class_name in np.asarray(labels).astype(str).flat
            ]
            queries = make_patterns(queries.bits, np.array(label_codes, int))
        by_class = labels is not None
        run_scan = partial(
            scan_batches, queries, queries.get_order(threads), [self._blocks], threads
        )
        result = collect_neighbors(run_scan, len(queries), k, by_class)
        return (
            QueryNeighbors(**vars(result))
            if by_class
            else UnlabelledQueryNeighbors.from_neighbors(result)
        )
