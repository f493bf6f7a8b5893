"""The result of a search. This module does not import numba."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np

from glyphscope.errors import InputError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MISSING = 2**31 - 1  # raises IndexError as a row index, and sorts last as a distance
_SAMPLED_GRAPH_MESSAGE = (
    "a graph needs every pattern to be a query; run without `search.max_queries`"
)


def compute_expected_error(
    correct_distance: np.ndarray,
    correct_ties: np.ndarray,
    incorrect_distance: np.ndarray,
    incorrect_ties: np.ndarray,
) -> np.ndarray:
    """Return the 1-NN error probability under random tie-breaking, or 1 without prototypes."""
    correct_count = np.where(correct_distance <= incorrect_distance, correct_ties, 0)
    incorrect_count = np.where(incorrect_distance <= correct_distance, incorrect_ties, 0)
    return 1 - correct_count / np.maximum(correct_count + incorrect_count, 1)


@dataclass(frozen=True)
class Neighbors:
    """The neighbors of N queries, as int32 arrays.

    Where no prototype qualifies, the index and distance are MISSING.
    """

    index: np.ndarray  # (N, k) prototype rows, sorted by distance and then by row
    distance: np.ndarray  # (N, k) Hamming distances
    correct_index: np.ndarray  # (N,) the nearest prototype of the query's class
    correct_distance: np.ndarray
    correct_ties: np.ndarray  # the number of same-class prototypes at `correct_distance`
    incorrect_index: np.ndarray  # (N,) the nearest prototype of any other class
    incorrect_distance: np.ndarray
    incorrect_ties: np.ndarray
    unlisted_ties: np.ndarray  # the number of prototypes at the k-th distance but not in `index`

    @classmethod
    def empty(cls, query_count: int, k: int) -> "Neighbors":
        shapes = [(query_count, k)] * 2 + [(query_count,)] * (len(fields(cls)) - 2)
        return cls(*(np.empty(shape, np.int32) for shape in shapes))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Neighbors":
        """Read neighbors from a study's cache.

        Args:
            path: An .npz file with one array per field, and the query rows as `query`.

        Returns:
            The neighbors, with one row per query.
        """
        with np.load(path) as arrays:
            query_rows = arrays["query"]
            result_type = (
                cls if np.array_equal(query_rows, np.arange(len(query_rows))) else SampledNeighbors
            )
            return result_type(*(arrays[field.name] for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.index)

    def set_rows(self, rows: np.ndarray, source: "Neighbors") -> None:
        for name, values in vars(self).items():
            values[rows] = getattr(source, name)

    @property
    def error(self) -> np.ndarray:
        """Each query's 1-NN error, of shape (N,). Averaged over ties, it ignores row order."""
        return compute_expected_error(
            self.correct_distance, self.correct_ties, self.incorrect_distance, self.incorrect_ties
        )

    def _prepend_self_matches(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (N, k + 1) indices and distances, with each query as its first neighbor."""
        query_count = len(self)
        if self.index[self.index != MISSING].max(initial=0) >= query_count:
            raise InputError(_SAMPLED_GRAPH_MESSAGE)
        index = np.column_stack([np.arange(query_count, dtype=np.int32), self.index])
        return index, np.column_stack([np.zeros(query_count), self.distance])

    def precomputed_knn(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the neighbors as UMAP's `precomputed_knn`, for `n_neighbors` up to k + 1.

        Returns:
            Indices and float32 distances, each of shape (N, k + 1). Each row starts with the
            pattern itself. A missing neighbor has index -1 and infinite distance.
        """
        index, distance = self._prepend_self_matches()
        distance[index == MISSING] = np.inf
        return np.where(index == MISSING, -1, index), distance.astype(np.float32)

    def graph(self) -> "csr_array":
        """Return the neighbors as a distance matrix for scikit-learn's `metric="precomputed"`.

        Returns:
            A sparse array of shape (N, N). As in the output of `KNeighborsTransformer`, each row
            starts with the pattern itself.
        """
        from scipy.sparse import csr_array

        index, distance = self._prepend_self_matches()
        query_count = len(self)
        is_present = index != MISSING
        row_offsets = np.append(0, np.cumsum(is_present.sum(axis=1)))
        row_offsets = row_offsets.astype(np.int32 if row_offsets[-1] < MISSING else np.int64)
        return csr_array(
            (distance[is_present], index[is_present], row_offsets), shape=(query_count, query_count)
        )


class SampledNeighbors(Neighbors):
    """Neighbors of a subset of the patterns."""

    def _prepend_self_matches(self) -> tuple[np.ndarray, np.ndarray]:
        raise InputError(_SAMPLED_GRAPH_MESSAGE)


class UnlabelledNeighbors(Neighbors):
    """Neighbors of unlabelled patterns."""

    @property
    def error(self) -> np.ndarray:
        raise InputError("`error` is undefined without labels; pass `labels` to the search")


class QueryNeighbors(Neighbors):
    """Neighbors of queries that are not among the prototypes."""

    def _prepend_self_matches(self) -> tuple[np.ndarray, np.ndarray]:
        raise InputError(
            "a graph needs the search of a set against itself; got the result of `Index.query`; "
            "use `neighbors`"
        )


class UnlabelledQueryNeighbors(QueryNeighbors, UnlabelledNeighbors):
    @classmethod
    def from_neighbors(cls, neighbors: Neighbors) -> "UnlabelledQueryNeighbors":
        """Wrap `neighbors`, and reset in place its per-class arrays, which need labels."""
        for name, values in vars(neighbors).items():
            if "correct" in name:
                values[:] = 0 if name.endswith("ties") else MISSING
        return cls(**vars(neighbors))


def merge_shards(
    shard_rows: Sequence[np.ndarray], shards: Iterable[Neighbors], k: int
) -> Neighbors:
    """Merge `shards` into one result sorted by query row.

    `shard_rows` holds each shard's query rows.
    """
    query_rows = np.sort(np.concatenate(shard_rows))
    result = Neighbors.empty(len(query_rows), k)
    for rows, shard in zip(shard_rows, shards, strict=True):
        result.set_rows(np.searchsorted(query_rows, rows), shard)
    return result
