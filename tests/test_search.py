import os
import re
import subprocess
import sys
from unittest import mock

import faiss
import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

import glyphscope
import naive
from awkward import make_edge_case_search
from glyphscope.search import clustering, exact
from glyphscope.search.exact import search_neighbors, search_prefixes
from glyphscope.search.patterns import make_patterns
from glyphscope.search.simd import LANES
from glyphscope.utils.paths import get_user_cache_directory


def make_seed_params(seed_count, fast_count):
    """Return `seed_count` seeds, of which all but the first `fast_count` are marked slow."""
    slow_seeds = range(fast_count, seed_count)
    return [
        *range(fast_count),
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in slow_seeds),
    ]


@pytest.mark.parametrize("seed", make_seed_params(150, fast_count=15))
@mock.patch.object(exact, "_PROTOTYPES_PER_KMEANS_ITERATION", 100)
def test_search_matches_brute_force(seed):
    queries, prototypes, k = make_edge_case_search(seed)
    actual = search_neighbors(queries, prototypes, k, thread_count=2)
    naive.assert_neighbors_equal(actual, naive.search_neighbors(queries, prototypes, k))


@pytest.mark.parametrize("seed", make_seed_params(60, fast_count=10))
@mock.patch.object(exact, "_MIN_PROTOTYPES_PER_SHARD", 1)
def test_sharded_prototypes_match_brute_force(seed):
    queries, prototypes, k = make_edge_case_search(seed)
    queries = queries[np.arange(len(queries))[: 40 if seed % 2 else 2]]
    actual = search_neighbors(queries, prototypes, k, thread_count=3)
    naive.assert_neighbors_equal(actual, naive.search_neighbors(queries, prototypes, k))


def test_refinement_keeps_classes_sorted_and_tightens_blocks(mnist_glyphs):
    labels = (mnist_glyphs.labels.astype(int) > 2).astype(int)
    patterns = make_patterns(mnist_glyphs.bits, labels)

    def compute_block_variance(order):
        pixels = np.unpackbits(patterns.bits[order[: len(order) // LANES * LANES]], axis=1)
        return pixels.reshape(-1, LANES, patterns.bit_count).var(axis=1, dtype=np.float32).sum()

    with mock.patch.object(clustering, "MIN_REFINEMENT_SIZE", 0):
        order = patterns.get_order(2)
    np.testing.assert_array_equal(np.sort(order), np.arange(len(patterns)))
    np.testing.assert_array_equal(labels[order], np.sort(labels))
    assert compute_block_variance(order) < compute_block_variance(patterns.get_order(2))


@pytest.mark.parametrize("seed", make_seed_params(25, fast_count=3))
def test_incremental_errors_match_separate_searches(seed):
    queries, prototypes, _ = make_edge_case_search(seed)
    prefix_sizes = [len(prototypes) // 9, len(prototypes) // 2, len(prototypes)]
    parts = [prototypes[rows] for rows in np.split(np.arange(len(prototypes)), prefix_sizes[:-1])]
    expected = [
        naive.search_neighbors(queries, prototypes[np.arange(prefix_size)], 1).error
        for prefix_size in prefix_sizes
    ]
    np.testing.assert_allclose(search_prefixes(queries, parts, 1)[0].T, expected, atol=1e-6)


@pytest.mark.parametrize("k", [1, 20, 600])
@pytest.mark.parametrize("group_count", [2, 3000])
def test_blocks_of_duplicates_match_brute_force(k, group_count):
    rng = np.random.default_rng(k)
    bits = rng.integers(256, size=(3000, 16), dtype=np.uint8)
    bits[rng.random(3000) < 0.9] = bits[0]
    all_patterns = make_patterns(
        bits, rng.integers(2, size=3000), [rng.integers(group_count, size=3000)]
    )
    queries = all_patterns[np.arange(100)]
    naive.assert_neighbors_equal(
        search_neighbors(queries, all_patterns, k, 1),
        naive.search_neighbors(queries, all_patterns, k),
    )


@pytest.mark.parametrize("bit_count", [1024, 1984, 16384])
def test_counters_do_not_overflow_at_maximum_path_length(bit_count):
    """The root is all ones, one pivot is all zeros, and one of its queries is all ones."""
    is_all_ones = np.repeat([True, False, True], [96, 31, 1])
    bits = np.packbits(np.repeat(is_all_ones[:, None], bit_count, axis=1), axis=1)
    queries = make_patterns(bits)
    prototypes = make_patterns(bits[90:100])
    actual = search_neighbors(queries.with_order(np.arange(128)), prototypes, 10, 1)
    naive.assert_neighbors_equal(actual, naive.search_neighbors(queries, prototypes, 10))


def test_distances_match_faiss_on_mnist(mnist_glyphs):
    index = faiss.IndexBinaryFlat(1024)
    index.add(mnist_glyphs.bits)
    expected, _ = index.search(mnist_glyphs.bits, 21)
    actual = glyphscope.neighbors(mnist_glyphs.bits, mnist_glyphs.labels)
    np.testing.assert_array_equal(actual.distance, expected[:, 1:])


def test_neighbors_are_independent_of_threads_and_shards(mnist_glyphs):
    all_patterns = make_patterns(
        mnist_glyphs.bits, mnist_glyphs.labels.astype(int), [np.arange(len(mnist_glyphs))]
    )
    single_threaded = search_neighbors(all_patterns, all_patterns, 20, thread_count=1)
    naive.assert_neighbors_equal(
        search_neighbors(all_patterns, all_patterns, 20, thread_count=5), single_threaded
    )
    merged = glyphscope.Neighbors.empty(len(all_patterns), 20)
    for shard in np.array_split(np.random.default_rng(0).permutation(len(all_patterns)), 7):
        merged.set_rows(
            shard, search_neighbors(all_patterns[shard], all_patterns, 20, thread_count=2)
        )
    naive.assert_neighbors_equal(merged, single_threaded)


def test_error_is_independent_of_row_order(mnist_glyphs):
    bits = mnist_glyphs.bits[:, 60:68]  # 64 bits give frequent ties
    order = np.random.default_rng(0).permutation(len(bits))
    error = glyphscope.neighbors(bits, mnist_glyphs.labels).error
    assert ((error > 0) & (error < 1)).sum() > 100
    shuffled = glyphscope.neighbors(bits[order], mnist_glyphs.labels[order]).error
    np.testing.assert_array_equal(shuffled, error[order])


def test_duplicates_are_neighbors_unless_in_the_same_group():
    bits = np.array([[0] * 8, [0] * 8, [1] * 8], np.uint8)
    assert glyphscope.neighbors(bits, k=3).index.tolist()[0] == [1, 2, glyphscope.MISSING]
    assert glyphscope.neighbors(bits, k=1, groups=["a", "a", "b"]).index[:, 0].tolist() == [2, 2, 0]


def test_graph_is_valid_as_sklearn_precomputed_metric(mnist_glyphs):
    actual = glyphscope.neighbors(mnist_glyphs.bits, mnist_glyphs.labels, k=5)
    model = KNeighborsClassifier(3, metric="precomputed").fit(actual.graph(), mnist_glyphs.labels)
    np.testing.assert_array_equal(model.kneighbors()[0], actual.distance[:, :3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bits": np.zeros((4, 8), bool)}, "uint8"),
        ({"bits": np.zeros(8, np.uint8)}, "2-D"),
        ({"bits": np.zeros((4, 2049), np.uint8)}, "16,384"),
        ({"bits": np.zeros((4, 0), np.uint8)}, "bits"),
        ({"labels": [1, 2, 3]}, "labels"),
        ({"groups": [[1, 2, 3, 4]]}, "groups"),
        ({"k": 0}, "k must"),
        ({"k": 2.5}, "k must"),
        ({"k": 10**9}, "k must"),
        ({"threads": 0}, "threads"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    with pytest.raises(glyphscope.InputError, match=message):
        glyphscope.neighbors(**{"bits": np.zeros((4, 8), np.uint8)} | arguments)


def test_empty_input_returns_empty_neighbors():
    assert glyphscope.neighbors(np.zeros((0, 8), np.uint8), k=3).index.shape == (0, 3)


@pytest.mark.slow
def test_256_lane_kernel_matches_brute_force():
    """A generic CPU uses the 256-lane vectors of AVX2 and NEON. Bounds checking is enabled."""
    generic_cpu_variables = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_BOUNDSCHECK": "1",
    }
    script = (
        "import test_search as t\n"
        "for seed in range(20): t.test_search_matches_brute_force(seed)\n"
        "t.test_blocks_of_duplicates_match_brute_force(20, 2)"
    )
    # The JIT cache key omits NUMBA_BOUNDSCHECK, so these kernels need a separate directory.
    environment = (
        os.environ
        | generic_cpu_variables
        | {"GLYPHSCOPE_CACHE": str(get_user_cache_directory() / "boundscheck")}
    )
    test_directory = os.path.dirname(__file__)
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=test_directory, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("triple", "features", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", "+avx2", r"vp?xor\w*\s.*ymm"),
        ("x86_64-unknown-linux-gnu", "+avx512f", r"vpternlog\w\s.*zmm"),
        ("aarch64-unknown-linux-gnu", "+neon", r"eor\s+v\d+\.16b"),
    ],
)
def test_adder_compiles_to_vector_instructions(triple, features, instruction):
    script = os.path.join(os.path.dirname(__file__), "adder_assembly.py")
    result = subprocess.run(
        [sys.executable, script, triple, features], capture_output=True, text=True
    )
    if "No available targets" in result.stderr:
        pytest.skip(f"this llvmlite cannot generate code for {triple}")
    assert len(re.findall(instruction, result.stdout)) >= 16, result.stderr
