"""The errors that reuse the full neighbor lists equal those of a brute-force search per subset."""

from unittest import mock

import numpy as np
import pytest

import naive
from glyphscope.model_selection import nested_errors
from glyphscope.search.patterns import make_patterns


@pytest.mark.parametrize("k", [1, 5, 200])
@pytest.mark.parametrize("group_count", [None, 1, 12])
@pytest.mark.parametrize(("byte_count", "class_count"), [(1, 2), (4, 3), (4, 100)])
@mock.patch.object(nested_errors, "_MAX_FIRST_STAGE_PROTOTYPES", 10)
@mock.patch.object(nested_errors, "_QUERIES_PER_CHUNK", 16)
def test_nested_errors_match_brute_force(k, group_count, byte_count, class_count):
    rng = np.random.default_rng([k, group_count or 0, byte_count, class_count])
    sizes = [2, 9, 30, 70, 150]
    rows = np.arange(sizes[-1])
    labels = rng.integers(class_count, size=len(rows))
    centroids = rng.random((class_count, 8 * byte_count)) < 0.5
    bits = np.packbits(centroids[labels] ^ (rng.random(centroids[labels].shape) < 0.25), axis=1)
    plain_patterns = make_patterns(bits, labels, [rows])
    group_keys = [rng.integers(group_count, size=len(rows))] if group_count else []
    patterns = make_patterns(bits, labels, [rows, *group_keys])
    query_order = rng.permutation(rows)[:50]
    query_rows = np.sort(query_order)
    permutation = rng.permutation(rows)
    neighbors = naive.search_neighbors(plain_patterns[query_rows], plain_patterns, k)

    actual = np.zeros((len(sizes), len(query_rows)))
    for subset, queries, errors in nested_errors.generate_nested_errors(
        patterns, query_order, permutation, sizes, neighbors, thread_count=1
    ):
        actual[subset, queries] += errors

    expected = [
        naive.search_neighbors(patterns[query_rows], patterns[permutation[:size]], 1).error
        for size in sizes
    ]
    np.testing.assert_array_equal(actual, expected)
