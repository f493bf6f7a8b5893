"""Time `Index.query` against FAISS at several batch sizes, excluding index construction."""

from collections.abc import Iterator
from functools import partial

import faiss
import numpy as np

import glyphscope
from benchmarks import sets
from benchmarks.row import BenchmarkContext, Row, time_call

_QUERY_COUNT = 10_000
_MAX_FAISS_QUERIES = 2000


def _search_in_batches(search: partial, queries: np.ndarray, batch_size: int) -> list:
    return [
        search(batch) for batch in np.split(queries, range(batch_size, len(queries), batch_size))
    ]


def run(bench: BenchmarkContext) -> Iterator[Row]:
    images, labels, _ = sets.make_paper_size_dataset(bench.data_directory)
    bits = sets.pack_images(images, labels)
    query_images = sets.extend_with_distortions(images[:_QUERY_COUNT], 2 * _QUERY_COUNT, 5)[0]
    queries = sets.pack_images(query_images[_QUERY_COUNT:], labels[:_QUERY_COUNT])
    index = glyphscope.Index(bits, labels)
    faiss_index = faiss.IndexBinaryFlat(8 * bits.shape[1])
    faiss.omp_set_num_threads(bench.threads)
    faiss_index.add(bits)
    for batch_size, query_count in (1, 100), (100, 500), (_QUERY_COUNT, _QUERY_COUNT):
        run_queries = partial(
            _search_in_batches, partial(index.query, k=20), queries[:query_count], batch_size
        )
        sample = queries[: min(query_count, _MAX_FAISS_QUERIES)]
        seconds, results = time_call(run_queries, min_seconds=2)
        faiss_seconds, expected = time_call(
            partial(_search_in_batches, partial(faiss_index.search, k=20), sample, batch_size),
            min_seconds=2,
        )
        distances = np.vstack([result.distance for result in results])[: len(sample)]
        np.testing.assert_array_equal(distances, np.vstack([result[0] for result in expected]))
        batch_ms = 1000 * batch_size * seconds / query_count
        faiss_batch_ms = 1000 * batch_size * faiss_seconds / len(sample)
        workload = f"`Index.query`, a batch of {batch_size:,}"
        yield Row(
            workload,
            f"{batch_ms:,.1f} ms",
            f"FAISS {faiss_batch_ms:,.1f} ms",
            f"{faiss_batch_ms / batch_ms:.1f}x",
        )
