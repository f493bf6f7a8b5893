"""1-NN errors against nested prototype subsets, reusing the neighbor lists of the full set.

Two exact shortcuts leave few queries to search, except in the smallest subsets:

- A subset's nearest prototype is its first member in the query's list, if it has one there.
- No subset has a prototype of another class nearer than the full set has. A query with a same-class
  prototype inside that distance is therefore correct in that subset and in all larger ones.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from glyphscope.search.exact import search_prefixes
from glyphscope.search.patterns import Patterns
from glyphscope.search.results import MISSING, Neighbors

# One search covers all subsets up to this size, where preparing a query costs more than its scan.
_MAX_FIRST_STAGE_PROTOTYPES = 5_000
_QUERIES_PER_CHUNK = 16_384  # keeps the temporary (query_count, k) arrays in the CPU cache

# A subset index, query indices, and the errors of those queries in that subset.
ErrorBatch = tuple[int, np.ndarray, np.ndarray]


def _find_listed_subsets(
    patterns: Patterns, query_rows: np.ndarray, first_subsets: np.ndarray, neighbors: Neighbors
) -> np.ndarray:
    """Return the index of the first subset that contains each entry of `neighbors.index`.

    It is the int8 maximum for an entry that is missing, excluded, or tied with unlisted prototypes.
    """
    listed_subsets = np.empty(neighbors.index.shape, np.int8)
    for start in range(0, len(query_rows), _QUERIES_PER_CHUNK):
        chunk = slice(start, start + _QUERIES_PER_CHUNK)
        rows = neighbors.index[chunk]
        distances = neighbors.distance[chunk]
        is_unusable = (distances == distances[:, -1:]) & (neighbors.unlisted_ties[chunk, None] > 0)
        is_unusable |= rows == MISSING
        for keys in patterns.keys:
            is_unusable |= keys.take(rows, mode="clip") == keys[query_rows[chunk], None]
        listed_subsets[chunk] = np.where(
            is_unusable, np.iinfo(np.int8).max, first_subsets.take(rows, mode="clip")
        )
    return listed_subsets


def _generate_listed_errors(
    labels: np.ndarray,
    query_rows: np.ndarray,
    neighbors: Neighbors,
    listed_subsets: np.ndarray,
    subset_count: int,
) -> Iterator[ErrorBatch]:
    """Yield the errors that the lists determine, omitting queries whose error must be 0."""
    queries = np.flatnonzero(neighbors.incorrect_distance <= neighbors.distance[:, -1])
    for subset in range(subset_count):
        is_member = listed_subsets[queries] <= subset
        distances = np.where(is_member, neighbors.distance[queries], MISSING)
        min_distances = distances.min(axis=1)
        may_be_wrong = min_distances >= neighbors.incorrect_distance[queries]
        is_selected = may_be_wrong & (min_distances != MISSING)
        selected = queries[is_selected]
        is_nearest = distances[is_selected] == min_distances[is_selected, None]
        neighbor_labels = labels.take(neighbors.index[selected], mode="clip")
        is_correct = is_nearest & (neighbor_labels == labels[query_rows[selected], None])
        yield subset, selected, 1 - is_correct.sum(axis=1) / is_nearest.sum(axis=1)
        queries = queries[may_be_wrong]


def _list_stages(sizes: Sequence[int]) -> list[list[int]]:
    """Return the indices of the subsets that each search covers."""
    subsets = list(range(len(sizes)))
    first_count = max(1, sum(size <= _MAX_FIRST_STAGE_PROTOTYPES for size in sizes))
    return [subsets[:first_count], *([subset] for subset in subsets[first_count:])]


def generate_nested_errors(
    patterns: Patterns,
    query_order: np.ndarray,
    permutation: np.ndarray,
    sizes: Sequence[int],
    neighbors: Neighbors,
    thread_count: int,
) -> Iterator[ErrorBatch]:
    """Yield the 1-NN errors against each prefix of `permutation`. Errors not yielded are 0.

    Args:
        patterns: The full set, with the keys on which a query excludes prototypes.
        query_order: The rows of the queries, with similar patterns adjacent.
        permutation: The rows of `patterns`, in the order in which they enter the subsets.
        sizes: The ascending length of each prefix.
        neighbors: The lists of the sorted queries against all `patterns`. They may exclude fewer
            prototypes than `patterns.keys` does, but no others.
        thread_count: The number of threads to search with.
    """
    query_rows = np.sort(query_order)
    first_subsets = np.empty(len(patterns), np.int8)
    first_subsets[permutation] = np.searchsorted(sizes, np.arange(len(patterns)), side="right")
    listed_subsets = _find_listed_subsets(patterns, query_rows, first_subsets, neighbors)
    yield from _generate_listed_errors(
        patterns.labels, query_rows, neighbors, listed_subsets, len(sizes)
    )

    first_listed_subsets = listed_subsets.min(axis=1)
    queries = np.searchsorted(query_rows, query_order)
    for subsets in _list_stages(sizes):
        queries = queries[first_listed_subsets[queries] > subsets[0]]
        if not len(queries):
            return
        part_rows = np.split(permutation, [sizes[subset] for subset in subsets])[:-1]
        errors, correct_distances = search_prefixes(
            patterns[query_rows[queries]].with_order(np.arange(len(queries))),
            [patterns[np.sort(rows)] for rows in part_rows],
            thread_count,
        )
        for subset, subset_errors in zip(subsets, errors.T, strict=True):
            is_unlisted = first_listed_subsets[queries] > subset
            yield subset, queries[is_unlisted], subset_errors[is_unlisted]
        queries = queries[correct_distances >= neighbors.incorrect_distance[queries]]
