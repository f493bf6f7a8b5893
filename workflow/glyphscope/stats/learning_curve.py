"""Learning curves: a recogniser's measured error against its training-set size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from glyphscope.errors import NotPossible
from glyphscope.stats.intervals import (
    DEFAULT_REPLICATE_COUNT,
    TAIL_PROBABILITY,
    Estimate,
    JackknifeVariance,
    compute_jackknife_variance,
    compute_repeat_variance,
    estimate_error_rates,
)

_MAX_LOG_ODDS_SHIFT = 10  # a shift in log odds so large that the interval is uninformative


@dataclass(frozen=True)
class CurvePoints:
    """One seed's 1-NN errors, at about three sizes per decade up to the full dataset."""

    fractions: np.ndarray
    sizes: np.ndarray
    errors: np.ndarray  # (bin_count, size_count): the summed errors of each bin of queries


class LearningCurve(NamedTuple):
    sizes: np.ndarray  # ascending prototype counts; the last is the full dataset
    errors: np.ndarray  # (seed_count, bin_count, size_count): summed errors
    query_counts: np.ndarray  # (bin_count,): the number of queries in each bin

    @property
    def rates(self) -> np.ndarray:
        rates: np.ndarray = self.errors.sum(axis=1).mean(axis=0) / self.query_counts.sum()
        return np.minimum(rates, 1)

    def _compute_variance_components(self) -> tuple[JackknifeVariance, JackknifeVariance]:
        """Return the variance components due to query sampling and to prototype sampling."""
        seed_variance = compute_repeat_variance(self.errors.sum(axis=1) / self.query_counts.sum())
        return compute_jackknife_variance(
            self.errors.mean(axis=0), self.query_counts
        ), seed_variance

    def estimate_errors(self, tail: float = TAIL_PROBABILITY) -> list[Estimate]:
        """Return the error rate at each size, with probability `tail` beyond each bound."""
        query_variance, seed_variance = self._compute_variance_components()
        return estimate_error_rates(
            self.rates, self.query_counts.sum(), query_variance, [seed_variance], tail
        )

    def sample_replicates(self, replicate_count: int = DEFAULT_REPLICATE_COUNT) -> np.ndarray:
        """Return the mean curve followed by `replicate_count` replicates, one per row.

        Points share queries and prototypes, so entire curves are sampled jointly, in log odds.
        """
        rates = self.rates
        deviations = sum(
            component.sample_deviations(replicate_count, seed)
            for seed, component in enumerate(self._compute_variance_components())
        )
        log_odds_shifts = deviations / np.maximum(rates * (1 - rates), 1e-12)
        if len(self.query_counts) == 1:
            log_odds_shifts = np.outer(
                np.append(
                    0, np.resize([-_MAX_LOG_ODDS_SHIFT, _MAX_LOG_ODDS_SHIFT], replicate_count)
                ),
                rates > 0,
            )
        return shift_log_odds(rates, log_odds_shifts)

    def insert_point(self, size: int, errors: np.ndarray) -> "LearningCurve":
        """Return the curve with a point at `size`; `errors` has shape (seed_count, bin_count)."""
        index = np.searchsorted(self.sizes, size)
        return LearningCurve(
            np.insert(self.sizes, index, size),
            np.insert(self.errors, index, errors, axis=2),
            self.query_counts,
        )

    def take_points(self, point_count: int) -> "LearningCurve":
        """Return the first `point_count` points of the curve."""
        return LearningCurve(
            self.sizes[:point_count], self.errors[..., :point_count], self.query_counts
        )


def shift_log_odds(rates: np.ndarray, log_odds_shifts: np.ndarray) -> np.ndarray:
    """Return `rates` with the clipped `log_odds_shifts` added to their log odds."""
    scaled_rates = rates * np.exp(
        np.clip(log_odds_shifts, -_MAX_LOG_ODDS_SHIFT, _MAX_LOG_ODDS_SHIFT)
    )
    result: np.ndarray = scaled_rates / (scaled_rates + 1 - rates)
    return result


def sum_errors_by_bin(errors: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Sum `errors` of shape (query_count, size_count) by `bins`, to (bin_count, size_count)."""
    sums = [np.bincount(bins, column) for column in errors.T]
    return np.reshape(sums, (errors.shape[1], bins.max() + 1)).T


def build_curve(seed_points: Sequence[CurvePoints], bins: np.ndarray) -> LearningCurve:
    """Return the curve of `seed_points`. `bins` holds each query's bin."""
    errors = np.array([curve_points.errors for curve_points in seed_points])
    return LearningCurve(seed_points[0].sizes, errors, np.bincount(bins))


def check_curve_fittable(curve: LearningCurve, point_count: int) -> None:
    """Raise NotPossible if `curve` has under `point_count` sizes, no errors, or only errors."""
    if len(curve.sizes) < point_count:
        raise NotPossible(
            f"the curve needs {point_count} sizes with five prototypes a class, "
            f"and this set is large enough for {len(curve.sizes)}"
        )
    if not curve.errors.any():
        raise NotPossible("no image is misread at any size, so there is no error to fit")
    if np.isclose(curve.errors[0, :, -1].sum(), curve.query_counts.sum()):
        raise NotPossible("no image is read correctly, even with the whole set")


def build_interval_columns(estimates: Iterable[Estimate], name: str) -> pd.DataFrame:
    prefix = "" if name == "error" else f"{name}_"
    return pd.DataFrame(estimates, columns=[name, f"{prefix}low", f"{prefix}high"])


def tabulate_measured_errors(curve: LearningCurve, name: str = "error") -> pd.DataFrame:
    """Return the measured error and its interval, with one row per size."""
    return build_interval_columns(curve.estimate_errors(), name)
