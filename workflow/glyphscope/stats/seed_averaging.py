"""Average statistics over seeds, with intervals that include the draw of the prototypes."""

from collections.abc import Sequence

import numpy as np

from glyphscope.stats.intervals import (
    Estimate,
    compute_jackknife_variance,
    compute_repeat_variance,
    estimate_error_rates,
)

_MAX_LOG_SHIFT = 20  # keeps the heavy tails of two seeds from overflowing


def average_seed_replicates(
    seed_replicates: Sequence[np.ndarray], log_scale: bool = False
) -> np.ndarray:
    """Return the mean over seeds, followed by its replicates.

    Each of `seed_replicates` is one seed's value followed by its replicates over the same queries.
    The variance between seeds is added to theirs; it is 0 for a single seed. With `log_scale`, it
    is added to the logarithm by the delta method, so that a non-negative quantity keeps its sign.
    """
    stacked = np.array(seed_replicates)
    means: np.ndarray = stacked.mean(axis=0)
    # `resample_mean` samples with seed 0, and these deviations must be independent of those.
    deviations = compute_repeat_variance(stacked[:, :1]).sample_deviations(seed=1)[:, 0]
    if log_scale and means[0] > 0:
        return means * np.exp(np.clip(deviations / means[0], -_MAX_LOG_SHIFT, _MAX_LOG_SHIFT))
    return means + deviations


def estimate_seed_proportion(seed_outcomes: Sequence[np.ndarray], units: np.ndarray) -> Estimate:
    """Return the mean of each seed's per-query outcomes in [0, 1], with a Wilson interval."""
    outcomes = np.array(seed_outcomes, float)
    unit_variance = compute_jackknife_variance(
        np.bincount(units, outcomes.mean(axis=0))[:, None], np.bincount(units)
    )
    seed_variance = compute_repeat_variance(outcomes.mean(axis=1, keepdims=True))
    rates = np.array([outcomes.mean()])
    return estimate_error_rates(rates, len(units), unit_variance, [seed_variance])[0]
