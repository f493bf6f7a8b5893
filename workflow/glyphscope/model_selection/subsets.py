"""Search a dataset against itself, with sampled queries and nested prototype subsets."""

import numpy as np

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.model_selection.nested_errors import generate_nested_errors
from glyphscope.search.exact import search_neighbors
from glyphscope.search.patterns import Patterns, make_patterns
from glyphscope.search.results import Neighbors
from glyphscope.search.sizes import compute_curve_fractions, compute_prototype_count
from glyphscope.stats.learning_curve import CurvePoints


def make_dataset_patterns(glyphs: Glyphs, exclusion: str) -> Patterns:
    return make_patterns(glyphs.bits, glyphs.label_codes, glyphs.get_exclusion_keys(exclusion))


def sample_prototype_rows(
    glyphs: Glyphs, fraction: float, seed: int, exclusion: str = "row"
) -> np.ndarray:
    return np.sort(
        glyphs.permute_patterns(seed, exclusion)[: compute_prototype_count(fraction, len(glyphs))]
    )


def compute_query_order(glyphs: Glyphs, max_queries: int | None, thread_count: int) -> np.ndarray:
    """Return the rows of at most `max_queries` sampled queries, with similar patterns adjacent."""
    queries = make_dataset_patterns(glyphs, "row")
    if max_queries and max_queries < len(queries):
        # A separate seed keeps the queries from being a prefix of the prototype permutation.
        sample_rows = np.random.default_rng([0, 1]).permutation(len(queries))[:max_queries]
        queries = queries[np.sort(sample_rows)]
    return queries.rows[queries.get_order(thread_count)].astype(np.int32)


def search_shard(
    glyphs: Glyphs,
    rows: np.ndarray,
    exclusion: str,
    fraction: float,
    seed: int,
    k: int,
    thread_count: int,
) -> Neighbors:
    """Return the neighbors of the queries `rows`, a contiguous slice of `glyphs.order`."""
    prototypes = make_dataset_patterns(glyphs, exclusion)
    queries = prototypes[rows].with_order(np.arange(len(rows)))
    if fraction < 1:
        prototypes = prototypes[sample_prototype_rows(glyphs, fraction, seed, exclusion)]
    elif len(glyphs.order) == len(glyphs):
        prototypes = prototypes.with_order(glyphs.order)
    return search_neighbors(queries, prototypes, k, thread_count)


def compute_curve_points(
    glyphs: Glyphs, exclusion: str, seed: int, plain_neighbors: Neighbors, thread_count: int
) -> CurvePoints:
    """Return the 1-NN errors against the nested prototype subsets of `seed`.

    `plain_neighbors` are the leave-one-out lists against all prototypes, for either `exclusion`.
    """
    fractions = compute_curve_fractions(len(glyphs), len(glyphs.classes))
    sizes = [compute_prototype_count(fraction, len(glyphs)) for fraction in fractions]
    bin_count = glyphs.bins.max() + 1
    error_sums = np.zeros((bin_count, len(sizes)))
    for subset, queries, errors in generate_nested_errors(
        make_dataset_patterns(glyphs, exclusion),
        glyphs.order,
        glyphs.permute_patterns(seed, exclusion),
        sizes,
        plain_neighbors,
        thread_count,
    ):
        error_sums[:, subset] += np.bincount(glyphs.bins[queries], errors, bin_count)
    return CurvePoints(np.array(fractions), np.array(sizes, int), error_sums)
