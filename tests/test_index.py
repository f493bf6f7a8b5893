"""`Index` against a brute-force search, and the validation of packed bits."""

import doctest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from glyphscope import MISSING, Index, InputError, load, neighbors


def search_brute_force(queries, prototypes, k):
    distances = np.bitwise_count(queries[:, None] ^ prototypes).sum(axis=2)
    index = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return index, np.take_along_axis(distances, index, 1), distances


@pytest.mark.parametrize("batch_size", [1, 2, 3, 7, 60])
def test_concurrent_batches_match_brute_force(mnist_glyphs, batch_size):
    prototypes = mnist_glyphs.bits[np.arange(5000) % 80 > 0]
    queries = mnist_glyphs.bits[::80][:60]
    index = Index(prototypes)
    batches = np.split(queries, range(batch_size, 60, batch_size))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(index.query, batches))
    expected = search_brute_force(queries, prototypes, 20)
    np.testing.assert_array_equal(np.vstack([result.index for result in results]), expected[0])
    np.testing.assert_array_equal(np.vstack([result.distance for result in results]), expected[1])


@pytest.mark.parametrize("seed", range(12))
def test_single_queries_match_brute_force_on_edge_cases(seed):
    rng = np.random.default_rng(seed)
    byte_count = rng.choice([1, 9, 128, 300])
    prototype_count = rng.choice([1, 5, 700, 2500])
    centres = rng.integers(256, size=(4, byte_count), dtype=np.uint8)
    noise = np.packbits(
        rng.random((prototype_count + 6, 8 * byte_count)) < rng.choice([0, 0.02, 0.5]), axis=1
    )
    bits = centres[rng.integers(4, size=prototype_count + 6)] ^ noise
    labels = rng.choice(list("abc"), prototype_count + 6)
    index = Index(bits[6:], labels[6:])
    expected_indices, _, distances = search_brute_force(bits[:6], bits[6:], 10)
    for query_index in range(6):
        result = index.query(bits[query_index], 10, labels=labels[query_index])
        is_same_class = labels[6:] == labels[query_index]
        assert result.index[0].tolist() == [
            *expected_indices[query_index],
            *[MISSING] * (10 - len(expected_indices[query_index])),
        ]
        assert result.correct_distance[0] == distances[query_index, is_same_class].min(
            initial=MISSING
        )
        assert result.incorrect_distance[0] == distances[query_index, ~is_same_class].min(
            initial=MISSING
        )
        assert result.correct_ties[0] == np.sum(
            distances[query_index, is_same_class] == result.correct_distance[0]
        )


def test_index_copies_its_input(mnist_glyphs):
    bits = mnist_glyphs.bits[:600].copy()
    index = Index(bits)
    bits[:] = 0
    result = index.query(mnist_glyphs.bits[:5], k=1)
    assert not result.distance.any()


def test_empty_query_returns_empty_neighbors(mnist_glyphs):
    assert len(Index(mnist_glyphs.bits[:600]).query(mnist_glyphs.bits[:0])) == 0


def test_invalid_index_usage_raises_input_error(mnist_glyphs):
    bits = mnist_glyphs.bits[:600]
    index = Index(bits)
    result = index.query(bits[:5], k=1)
    for call, message in [
        (lambda: result.error, "without labels"),
        (result.graph, "against itself"),
        (lambda: index.query(bits[:, :32]), "1,024 bits per pattern, as the index has; got 256"),
        (lambda: index.query(bits[:1], labels=["7"]), "no labels"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_images_and_embeddings_are_rejected(mnist_glyphs, mnist_arrays):
    rows = mnist_arrays[0][:300].reshape(300, -1)
    for images in mnist_arrays[0][:300], rows, 255 - rows, (rows > 127).astype(np.uint8):
        with pytest.raises(InputError, match="look like images"):
            neighbors(images)
    with pytest.raises(InputError, match="for embeddings"):
        Index(rows / 255)


@pytest.mark.parametrize("size", [32, 64, 80, 128])
@pytest.mark.parametrize("fit", ["aspect", "frame"])
def test_packed_bits_are_accepted(small_dataset, size, fit):
    bits = load(*small_dataset, size=size, fit=fit).bits
    assert len(Index(bits)) == len(Index(~bits)) == 120


def test_precomputed_knn_has_umap_format(mnist_glyphs):
    index, distance = neighbors(mnist_glyphs.bits[:4], k=5).precomputed_knn()
    assert index.shape == distance.shape == (4, 6) and distance.dtype == np.float32
    assert index[:, 0].tolist() == [0, 1, 2, 3] and not distance[:, 0].any()
    assert (index[:, 4:] == -1).all() and np.isinf(distance[:, 4:]).all()


@pytest.mark.parametrize("documented", [Index, neighbors])
def test_docstring_example_passes(documented):
    [example] = [test for test in doctest.DocTestFinder().find(documented) if test.examples]
    assert doctest.DocTestRunner().run(example).failed == 0
