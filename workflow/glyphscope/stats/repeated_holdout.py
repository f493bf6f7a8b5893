"""Intervals for a mean over several random draws of a training and a test sample.

The draws come from one data set, so their test samples overlap. Their per-image losses are pooled,
and the variance has two components, as in two-way clustering (Cameron, Gelbach and Miller, 2011):
the sampling of test units, and the variance between draws that this sampling does not explain.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glyphscope.stats.intervals import (
    TAIL_PROBABILITY,
    Estimate,
    JackknifeVariance,
    compute_jackknife_variance,
    compute_mcnemar_p_value,
    estimate_error_rates,
    estimate_mean_difference,
)


class PooledSample(NamedTuple):
    """The concatenated test samples of all draws, as codes from 0 of shape (prediction_count,)."""

    draws: np.ndarray
    images: np.ndarray
    units: np.ndarray  # an image has the same sampling unit in every draw

    @classmethod
    def from_draws(cls, rows_by_draw: Sequence[Any], dataset_units: np.ndarray) -> "PooledSample":
        """`rows_by_draw` holds each draw's test images, as indices into `dataset_units`."""
        rows = np.concatenate(rows_by_draw)
        return cls(
            draws=np.repeat(np.arange(len(rows_by_draw)), list(map(len, rows_by_draw))),
            images=np.unique(rows, return_inverse=True)[1],
            units=np.unique(dataset_units[rows], return_inverse=True)[1],
        )

    @property
    def image_count(self) -> int:
        return int(self.images.max()) + 1

    def _compute_draw_variance(self, values: np.ndarray) -> float:
        """Return the variance of the mean that is due to the draws, by the method of moments."""
        draw_sizes = np.bincount(self.draws)
        draw_count = len(draw_sizes)
        if draw_count == 1:
            return 0
        draw_means = np.bincount(self.draws, values) / draw_sizes
        contributions = np.zeros((self.units.max() + 1, draw_count))
        np.add.at(
            contributions,
            (self.units, self.draws),
            (values - values.mean()) / draw_sizes[self.draws],
        )
        # The sampling of test units alone gives `draw_means` this variance.
        expected_variance = contributions.var(axis=1, ddof=1).sum()
        return float(max(0, draw_means.var(ddof=1) - expected_variance) / draw_count)

    def _compute_variance(self, values: np.ndarray) -> JackknifeVariance:
        """Return the variance of the mean of `values`, with Satterthwaite's degrees of freedom."""
        units = compute_jackknife_variance(
            np.bincount(self.units, values)[:, None], np.bincount(self.units)
        )
        draw_variance = self._compute_draw_variance(values)
        unit_variance = units.variance.item()
        if draw_variance == 0 or np.isnan(unit_variance):
            return units
        degrees_of_freedom = (unit_variance + draw_variance) ** 2 / (
            unit_variance**2 / units.degrees_of_freedom + draw_variance**2 / self.draws.max()
        )
        deviations = np.vstack([units.deviations, [[np.sqrt(draw_variance)]]])
        return JackknifeVariance(deviations, min(degrees_of_freedom, units.degrees_of_freedom))

    def estimate_rate(self, values: np.ndarray) -> Estimate:
        """Return the mean of `values`, which lie in [0, 1], with a Wilson interval."""
        rate = values.mean(keepdims=True, dtype=float)
        return estimate_error_rates(rate, self.image_count, self._compute_variance(values))[0]

    def estimate_difference(
        self, differences: np.ndarray, tail: float = TAIL_PROBABILITY
    ) -> Estimate:
        """Return the mean of the paired `differences`, which lie in [-1, 1], with a t interval."""
        variance = self._compute_variance(differences)
        return estimate_mean_difference(differences, variance, self.image_count, tail)[0]

    def compute_p_value(self, differences: np.ndarray) -> float:
        """Return the two-sided p-value of a zero mean, at least that of a sign test over images."""
        variance = self._compute_variance(differences)
        _, p_value = estimate_mean_difference(differences, variance, self.image_count)
        image_sums = np.bincount(self.images, differences)
        return max(p_value, compute_mcnemar_p_value(image_sums, np.zeros_like(image_sums)))

    def estimate_min_difference(self, differences: Sequence[np.ndarray]) -> Estimate:
        """Return the smallest of the means of `differences`.

        The lower bound is an intersection-union test. The upper bound selects one of several, so it
        has a Bonferroni correction.
        """
        estimates = [self.estimate_difference(values) for values in differences]
        corrected_tail = TAIL_PROBABILITY / len(differences)
        return Estimate(
            min(estimate.value for estimate in estimates),
            min(estimate.low for estimate in estimates),
            min(self.estimate_difference(values, corrected_tail).high for values in differences),
        )

    def estimate_ratio(self, numerators: np.ndarray, denominators: np.ndarray) -> Estimate:
        """Return the ratio of the two means, which lies in [0, 1], by the delta method."""
        ratio = numerators.mean(dtype=float) / denominators.mean(dtype=float)
        residuals = (numerators - ratio * denominators) / denominators.mean(dtype=float)
        _, low, high = self.estimate_difference(residuals)
        return Estimate(float(ratio), float(max(0, ratio + low)), float(min(1, ratio + high)))
