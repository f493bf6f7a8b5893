"""Distances to the nearest correct and incorrect prototype, at each fraction."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.errors import NotPossible
from glyphscope.search.results import MISSING, Neighbors
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Finding, Result
from glyphscope.stats.intervals import Estimate, divide_or_nan, resample_mean, summarise_replicates
from glyphscope.stats.seed_averaging import average_seed_replicates, estimate_seed_proportion
from glyphscope.utils.partitions import count_occurrences

# Values of the column `marker`: a query's outcome over all fractions.
ALWAYS_RIGHT = "always right"
ALWAYS_WRONG = "always wrong"
CHANGES = "changes"
_POINT_COUNT = 1500
_EXAMPLE_COUNT = 4


class SeedStatistics(NamedTuple):
    """One seed's means over queries. Each mean has shape (fraction_count, 1 + replicate_count)."""

    correct: np.ndarray
    incorrect: np.ndarray
    unstable_margin: np.ndarray  # |correct - incorrect| of the queries marked CHANGES
    stable_margin: np.ndarray  # the same, of the other queries
    is_oscillating: np.ndarray  # (query_count,)
    summary: pd.DataFrame


class Distances:
    """One seed's neighbors at each fraction, in ascending order. Arrays are fractions x queries."""

    def __init__(self, glyphs: Glyphs, neighbors_by_fraction: Mapping[float, Neighbors]) -> None:
        self.glyphs = glyphs
        self.neighbors_by_fraction = neighbors_by_fraction
        self.correct = np.array(
            [neighbors.correct_distance for neighbors in neighbors_by_fraction.values()]
        )
        self.incorrect = np.array(
            [neighbors.incorrect_distance for neighbors in neighbors_by_fraction.values()]
        )
        self.is_valid = (np.maximum(self.correct, self.incorrect) != MISSING).all(axis=0)
        if not self.is_valid.any():
            raise NotPossible("no pattern has both a neighbour of its own class and one of another")
        self.has_duplicate = count_occurrences(glyphs.copies)[glyphs.queries] > 1
        # One seeded uniform value per query breaks its ties, without bias towards any class.
        tie_breakers = np.random.default_rng(0).random(len(self.is_valid))
        self.is_misclassified = np.array(
            [tie_breakers < neighbors.error for neighbors in neighbors_by_fraction.values()]
        )
        self.markers = np.select(
            [self.is_misclassified.all(axis=0), self.is_misclassified.any(axis=0)],
            [ALWAYS_WRONG, CHANGES],
            ALWAYS_RIGHT,
        )

    def _sample_queries(self, mask: np.ndarray, sample_size: int) -> np.ndarray:
        """Return up to `sample_size` seeded random valid queries for which `mask` is True."""
        candidates = np.flatnonzero(mask & self.is_valid)
        return np.random.default_rng(1).permutation(candidates)[:sample_size]

    def _sample_example_queries(self, mask: np.ndarray, sample_size: int) -> np.ndarray:
        """Sample as `_sample_queries`, but prefer queries whose neighbors are not duplicates."""
        candidates = self._sample_queries(mask, len(mask))
        return candidates[np.argsort(self.has_duplicate[candidates], kind="stable")][:sample_size]

    def _resample_means(self, values: np.ndarray, mask: np.ndarray | bool = True) -> np.ndarray:
        return np.array(
            [resample_mean(row, self.glyphs.bins, self.is_valid & mask) for row in values]
        )

    def sample_points(self) -> pd.DataFrame:
        """Return a seeded sample to plot, and the query whose incorrect distance decreases most."""
        decrease = np.where(self.is_valid, self.incorrect[0] - self.incorrect[-1], -1)
        sample = np.union1d(self._sample_queries(self.is_valid, _POINT_COUNT), [decrease.argmax()])
        return pd.concat(
            pd.DataFrame(
                {
                    "fraction": fraction,
                    "pattern": self.glyphs.queries[sample],
                    "correct": correct[sample],
                    "incorrect": incorrect[sample],
                    "marker": self.markers[sample],
                    "falls_most": sample == decrease.argmax(),
                }
            )
            for fraction, correct, incorrect in zip(
                self.neighbors_by_fraction, self.correct, self.incorrect, strict=True
            )
        )

    def sample_examples(self) -> pd.DataFrame:
        """Return seeded examples of correct and incorrect classification with all prototypes."""
        rows = [
            {
                "recognised": not is_error,
                "pattern": self.glyphs.queries[query],
                "fraction": fraction,
                "correct_pattern": neighbors.correct_index[query],
                "correct": neighbors.correct_distance[query],
                "incorrect_pattern": neighbors.incorrect_index[query],
                "incorrect": neighbors.incorrect_distance[query],
            }
            for is_error in (False, True)
            for query in self._sample_example_queries(
                self.is_misclassified[-1] == is_error, _EXAMPLE_COUNT
            )
            for fraction, neighbors in self.neighbors_by_fraction.items()
        ]
        return pd.DataFrame(rows)

    def list_twenty_nearest(self) -> pd.DataFrame:
        """Return the 20 nearest neighbors of one outlier, and of one inlier of the same class.

        By the ratio of incorrect to correct distance, the outlier is sampled from the lowest 1% of
        all queries, and the inlier from the upper half of its class.
        """
        labels = self.glyphs.label_codes[self.glyphs.queries]
        distance_ratio = np.where(
            self.is_valid, (self.incorrect[-1] + 1.0) / (self.correct[-1] + 1.0), np.nan
        )
        [outlier] = self._sample_example_queries(
            distance_ratio <= np.nanquantile(distance_ratio, 0.01), 1
        )
        # Duplicates have the highest ratios, and could fill the upper half.
        is_peer = (labels == labels[outlier]) & (self.has_duplicate == self.has_duplicate[outlier])
        [inlier] = self._sample_queries(
            is_peer & (distance_ratio >= np.nanmedian(distance_ratio[is_peer])), 1
        )
        rows = [
            (
                role,
                self.glyphs.queries[query],
                fraction,
                rank + 1,
                neighbor,
                neighbors.distance[query, rank],
            )
            for role, query in (("inlier", inlier), ("outlier", outlier))
            for fraction, neighbors in self.neighbors_by_fraction.items()
            for rank, neighbor in enumerate(neighbors.index[query, :20])
            if neighbor != MISSING
        ]
        return pd.DataFrame(
            rows, columns=["role", "pattern", "fraction", "rank", "neighbour", "distance"]
        )

    def _detect_oscillation(self) -> np.ndarray:
        """Return a mask of the queries whose nearest incorrect class changes and later reverts.

        Both changes must reduce the distance, since the choice among tied prototypes is arbitrary.
        """
        classes = [
            self.glyphs.label_codes[np.where(self.is_valid, neighbors.incorrect_index, 0)]
            for neighbors in self.neighbors_by_fraction.values()
        ]
        is_oscillating = np.zeros_like(self.is_valid)
        for first, middle, last in combinations(range(len(classes)), 3):
            is_oscillating |= (
                (classes[first] == classes[last])
                & (classes[first] != classes[middle])
                & (self.incorrect[first] > self.incorrect[middle])
                & (self.incorrect[middle] > self.incorrect[last])
            )
        return is_oscillating

    def compute_statistics(self) -> SeedStatistics:
        margins = np.abs(self.correct - self.incorrect)
        is_unstable = self.markers == CHANGES
        correct = self._resample_means(self.correct)
        incorrect = self._resample_means(self.incorrect)
        unstable_margin = self._resample_means(margins, is_unstable)
        stable_margin = self._resample_means(margins, ~is_unstable)
        summary = pd.DataFrame(
            {
                "fraction": list(self.neighbors_by_fraction),
                "mean_correct": correct[:, 0],
                "mean_incorrect": incorrect[:, 0],
                "median_correct": np.median(self.correct[:, self.is_valid], axis=1),
                "median_incorrect": np.median(self.incorrect[:, self.is_valid], axis=1),
            }
        )
        return SeedStatistics(
            correct, incorrect, unstable_margin, stable_margin, self._detect_oscillation(), summary
        )


def _estimate_seed_mean(seed_replicates: Sequence[np.ndarray]) -> Estimate:
    return summarise_replicates(average_seed_replicates(seed_replicates))


def _compute_estimates(glyphs: Glyphs, seeds: Sequence[SeedStatistics]) -> dict[str, Estimate]:
    fraction_count = len(seeds[0].correct)
    estimates = {
        "correct": _estimate_seed_mean([seed.correct[-1] for seed in seeds]),
        "incorrect": _estimate_seed_mean([seed.incorrect[-1] for seed in seeds]),
    }
    if fraction_count > 1:
        # In pixels, as in the paper's Fig. 3: relative decreases favour the smaller distance.
        differences = [seed.correct - seed.incorrect for seed in seeds]
        estimates["extra_shrinking"] = _estimate_seed_mean(
            [difference[0] - difference[-1] for difference in differences]
        )
        # The paper places unstable patterns on the boundary at every size, hence the maximum.
        ratios = [
            divide_or_nan(seed.unstable_margin, seed.stable_margin).max(axis=0) for seed in seeds
        ]
        estimates["unstable_gap"] = summarise_replicates(
            average_seed_replicates(ratios, log_scale=True)
        )
    if fraction_count > 2 and len(glyphs.classes) > 2:
        estimates["oscillating"] = estimate_seed_proportion(
            [seed.is_oscillating for seed in seeds], glyphs.bins
        )
    return estimates


def _load_distances(inputs: Inputs, seed: int) -> Distances:
    keys: list[Any] = inputs.plan.list_keys(Need.PLAIN_RUNS)
    return Distances(
        inputs.glyphs, {key.fraction: inputs.load_artifact(key) for key in keys if key.seed == seed}
    )


def run(inputs: Inputs) -> Result:
    seeds = inputs.plan.seeds
    statistics = [_load_distances(inputs, seed).compute_statistics() for seed in seeds]
    estimates = _compute_estimates(inputs.glyphs, statistics)
    summaries = pd.concat(item.summary for item in statistics)
    distances = _load_distances(inputs, seeds[0])
    outcome_counts = pd.Series(distances.markers).value_counts().sort_index()
    mean_distances = {name: float(estimates[name].value) for name in ("correct", "incorrect")}
    findings = [
        Finding("mean_distances", mean_distances),
        Finding("outcomes", {"outcome_counts": outcome_counts.to_dict()}),
    ]
    tables = {
        "distances": summaries.groupby("fraction", as_index=False).mean(),
        "distance_points": distances.sample_points(),
        "neighbours": distances.sample_examples(),
        "twenty_nearest": distances.list_twenty_nearest(),
    }
    return Result(tables, findings, estimates)
