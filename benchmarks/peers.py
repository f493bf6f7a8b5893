"""Other exact search libraries, each timed in a separate process on a sample of the queries."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

from benchmarks.row import time_call
from glyphscope.utils.parallel import map_in_threads

_SAMPLED_BYTES = 2.2e11  # prototype bytes scanned over all queries; about 10 s for FAISS


def _search_with_faiss(
    bits: np.ndarray, queries: np.ndarray, k: int, thread_count: int
) -> np.ndarray:
    import faiss

    faiss.omp_set_num_threads(thread_count)
    index = faiss.IndexBinaryFlat(8 * bits.shape[1])
    index.add(bits)
    return index.search(queries, k)[0]


def _search_with_usearch(
    bits: np.ndarray, queries: np.ndarray, k: int, thread_count: int
) -> np.ndarray:
    from usearch.index import MetricKind, search

    batches = np.array_split(queries, len(queries) // 200 + 1)  # USearch allocates all distances
    options = {"metric": MetricKind.Hamming, "exact": True, "threads": thread_count}
    return np.vstack([search(bits, batch, k, **options).distances for batch in batches])


def _compute_numkong_distances(
    bits: np.ndarray, queries: np.ndarray, k: int, thread_count: int
) -> None:
    """Compute all distances. NumKong has no top-k selection, so none is timed."""
    import numkong

    def compute_distances(batch: np.ndarray) -> None:
        numkong.hammings_packed(batch, prototypes)

    prototypes = numkong.hammings_pack(bits)
    list(
        map_in_threads(
            compute_distances, np.array_split(queries, len(queries) // 64 + 1), thread_count
        )
    )


PEERS = {
    "FAISS": _search_with_faiss,
    "USearch": _search_with_usearch,
    "NumKong": _compute_numkong_distances,
}


def _time_peer(name: str, bits: np.ndarray, rows: np.ndarray, k: int, thread_count: int) -> tuple:
    PEERS[name](bits[:1000], bits[:10], k, thread_count)
    return time_call(lambda: PEERS[name](bits, bits[rows], k, thread_count), min_seconds=2)


def measure_peer_seconds(
    name: str,
    bits: np.ndarray,
    k: int,
    thread_count: int,
    expected_distances: np.ndarray | None = None,
) -> float:
    """Return the time of library `name`, extrapolated to all queries.

    Its distances, excluding self-matches, must equal `expected_distances`.
    """
    rows = np.random.default_rng(0).permutation(len(bits))[: int(_SAMPLED_BYTES / bits.size)]
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        seconds, distances = executor.submit(
            _time_peer, name, bits, rows, k + 1, thread_count
        ).result()
    if expected_distances is not None and distances is not None:
        np.testing.assert_array_equal(distances[:, 1:], expected_distances[rows])
    return seconds * len(bits) / len(rows)
