"""Outliers, counted as expectations over the order of tied neighbours."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.papers.first_paper_values import PAPER_OUTLIER_K
from glyphscope.search.results import MISSING, Neighbors
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Finding, Result
from glyphscope.stats.intervals import (
    Estimate,
    divide_or_nan,
    estimate_proportion,
    resample_mean,
    summarise_replicates,
)
from glyphscope.stats.seed_averaging import average_seed_replicates

_MIN_REPLICATE_FRACTION = 1e-9  # below one outlier in any dataset


def compute_outlier_probabilities(neighbors: Neighbors) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidate queries, and their outlier probabilities for each k from 1.

    Tied neighbors are in random order. A query with fewer than k neighbors has probability 0.
    """
    queries = np.flatnonzero(neighbors.incorrect_distance <= neighbors.correct_distance)
    distance = neighbors.distance[queries]
    correct_distance = neighbors.correct_distance[queries, None]
    nearer_count = (distance < correct_distance).sum(axis=1, keepdims=True)
    is_tied = distance == correct_distance
    listed_tie_count = (is_tied & (correct_distance != MISSING)).sum(axis=1, keepdims=True)
    unlisted_tie_count = np.where(is_tied[:, -1:], neighbors.unlisted_ties[queries, None], 0)
    tie_count = listed_tie_count + unlisted_tie_count
    # For each rank, the number of tied neighbors before it; negative before the ties start.
    preceding_tie_count = np.arange(distance.shape[1]) - nearer_count
    remaining_incorrect_count = np.maximum(
        tie_count - neighbors.correct_ties[queries, None] - preceding_tie_count, 0
    )
    incorrect_probability = np.where(
        preceding_tie_count < 0,
        1,
        remaining_incorrect_count / np.maximum(tie_count - preceding_tie_count, 1),
    )
    return queries, incorrect_probability.cumprod(axis=1)


def count_outliers(neighbors: Neighbors) -> pd.DataFrame:
    """Return the expected number of outliers for each k."""
    probabilities = compute_outlier_probabilities(neighbors)[1]
    return pd.DataFrame(
        {"k": np.arange(probabilities.shape[1]) + 1, "count": probabilities.sum(axis=0)}
    )


def compute_outlier_probability_at_k(neighbors: Neighbors, k: int) -> np.ndarray:
    """Return each query's probability of being an outlier at `k`."""
    queries, probabilities = compute_outlier_probabilities(neighbors)
    return np.bincount(queries, probabilities[:, k - 1], len(neighbors))


def list_outliers(glyphs: Glyphs, neighbors: Neighbors, k: int) -> pd.DataFrame:
    """Return each query with outlier probability >= 0.5 at `k`, and its nearest other class."""
    probabilities = compute_outlier_probability_at_k(neighbors, k)
    queries = np.flatnonzero(probabilities >= 0.5)
    patterns = glyphs.queries[queries]
    nearest = neighbors.incorrect_index[queries]
    return pd.DataFrame(
        {
            "pattern": patterns,
            "label": glyphs.names(patterns),
            "other_label": glyphs.names(nearest),
            "distance": neighbors.incorrect_distance[queries],
            "chance": probabilities[queries],
        }
    )


def _resample_outlier_fraction(glyphs: Glyphs, neighbors: Neighbors, k: int) -> np.ndarray:
    return resample_mean(compute_outlier_probability_at_k(neighbors, k), glyphs.bins)


def _compute_estimates(
    glyphs: Glyphs, full_run: Neighbors, k: int, smallest_replicates: Sequence[np.ndarray]
) -> dict[str, Estimate]:
    """`smallest_replicates` has each seed's outlier fraction at the smallest fraction below 1."""
    outlier_fraction = _resample_outlier_fraction(glyphs, full_run, k)
    estimates = {
        "count": summarise_replicates(outlier_fraction * len(full_run)),
        "share_of_patterns": estimate_proportion(
            compute_outlier_probability_at_k(full_run, k), glyphs.bins
        ),
        "share_of_errors": summarise_replicates(
            divide_or_nan(outlier_fraction, _resample_outlier_fraction(glyphs, full_run, 1))
        ),
    }
    if k == PAPER_OUTLIER_K:
        estimates["share_at_7"] = estimates["share_of_errors"]
    if smallest_replicates:
        if not outlier_fraction.any():
            # With no outliers the jackknife variance is 0, so span the Wilson interval instead.
            upper_bound = estimates["share_of_patterns"].high
            outlier_fraction = np.linspace(0, upper_bound, len(outlier_fraction))
        # A replicate of 0 stands for an unbounded ratio, which must not be dropped.
        smallest = average_seed_replicates(smallest_replicates, log_scale=True)
        smallest[1:] = np.maximum(smallest[1:], _MIN_REPLICATE_FRACTION)
        estimates["left"] = summarise_replicates(divide_or_nan(outlier_fraction, smallest))
    return estimates


def run(inputs: Inputs) -> Result:
    glyphs = inputs.glyphs
    counts_by_file = {}
    tables = []
    smallest_replicates = []
    for key, neighbors in inputs.iter_artifacts(Need.PLAIN_RUNS):
        k = min(PAPER_OUTLIER_K, neighbors.index.shape[1])
        if key.file not in counts_by_file:
            counts_by_file[key.file] = count_outliers(neighbors)
        tables.append(counts_by_file[key.file].assign(fraction=key.fraction, seed=key.seed))
        if key.fraction == inputs.plan.fractions[0] < 1:
            smallest_replicates.append(_resample_outlier_fraction(glyphs, neighbors, k))
    full_run = neighbors  # the last run uses all prototypes
    table = pd.concat(tables)[["fraction", "seed", "k", "count"]]
    outliers = list_outliers(glyphs, full_run, k)
    estimates = _compute_estimates(glyphs, full_run, k, smallest_replicates)
    outliers.insert(1, "id", glyphs.labelled.patterns["id"].array[outliers["pattern"]])
    error_fraction = estimates["share_of_errors"]
    values = {
        "outlier_count": round(estimates["count"].value),
        "k": k,
        "error_fraction": list(map(float, error_fraction))
        if math.isfinite(error_fraction.value)
        else None,
    }
    by_k = table.pivot_table("count", "k", "fraction").reset_index()
    result_tables = {"outlier_counts": table, "outlier_table": by_k, "outliers": outliers}
    arrays = {"k": np.array(k), "query_count": np.array(len(full_run))}
    return Result(result_tables, [Finding("outliers", values)], estimates, arrays)
