"""Jackknife variances and 95% confidence intervals, for images clustered in sampling units."""

from collections.abc import Sequence
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

DEFAULT_REPLICATE_COUNT = 2000
_MAX_SAMPLED_UNITS = 400  # further units are pooled, which barely changes the sampling distribution


TAIL_PROBABILITY = 0.025  # the probability beyond each bound of a 95% interval


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, with NaN where `denominator` is 0."""
    return np.divide(
        numerator, denominator, out=np.full(np.shape(numerator), np.nan), where=denominator != 0
    )


def compute_t_quantile(degrees_of_freedom: float, tail: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 1 - tail))


@cache
def _get_standard_normals(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(
        (DEFAULT_REPLICATE_COUNT, _MAX_SAMPLED_UNITS), np.float32
    )


class JackknifeVariance(NamedTuple):
    """The sampling variance of several means, as one contribution per sampling unit."""

    deviations: np.ndarray  # (unit_count, mean_count); their squares sum to each mean's variance
    degrees_of_freedom: float  # of Student's t distribution

    @property
    def variance(self) -> np.ndarray:
        variance: np.ndarray = np.square(self.deviations).sum(axis=0)
        return variance

    def sample_deviations(
        self, replicate_count: int = DEFAULT_REPLICATE_COUNT, seed: int = 0
    ) -> np.ndarray:
        """Return a row of zeros, then `replicate_count` joint t-distributed deviations.

        Samples with the same `seed` and the same units are paired.
        """
        from scipy.special import chdtri

        pooled = np.zeros((min(len(self.deviations), _MAX_SAMPLED_UNITS), self.deviations.shape[1]))
        np.add.at(pooled, np.arange(len(self.deviations)) % _MAX_SAMPLED_UNITS, self.deviations)
        probabilities = (
            np.random.default_rng(seed).permutation(replicate_count) + 0.5
        ) / replicate_count
        scales = np.sqrt(self.degrees_of_freedom / chdtri(self.degrees_of_freedom, probabilities))
        deviations = scales[:, None] * (
            _get_standard_normals(seed)[:replicate_count, : len(pooled)] @ pooled
        )
        return np.vstack([np.zeros(pooled.shape[1]), deviations])


def compute_jackknife_variance(sums: np.ndarray, unit_sizes: np.ndarray) -> JackknifeVariance:
    """Return the delete-one-unit jackknife variance. `sums` has shape (unit_count, mean_count).

    The variance is inflated by 1 + 2 / effective_unit_count, because a mean of few units is skewed,
    and each unit also trains the recogniser that is tested on the others. Unequal `unit_sizes`
    lower the effective unit count, and a single unit gives NaN.
    """
    total = sums.sum(axis=0)
    total_size = unit_sizes.sum(keepdims=True)
    deviations = divide_or_nan(total, total_size) - divide_or_nan(
        total - sums, (total_size - unit_sizes)[:, None]
    )
    effective_unit_count = total_size.item() ** 2 / max(1, np.square(unit_sizes, dtype=float).sum())
    inflation = np.sqrt(1 + 2 / max(1, effective_unit_count))
    return JackknifeVariance(inflation * deviations, max(1, effective_unit_count - 1))


def compute_repeat_variance(values: np.ndarray) -> JackknifeVariance:
    """Return the variance of the mean of independent repeats, such as seeds.

    `values` has shape (repeat_count, mean_count).
    """
    degrees_of_freedom = max(1, len(values) - 1)
    return JackknifeVariance(
        (values - values.mean(axis=0)) / np.sqrt(len(values) * degrees_of_freedom),
        degrees_of_freedom,
    )


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def _compute_mean_variance(
    values: np.ndarray, units: np.ndarray, where: np.ndarray | None = None
) -> JackknifeVariance:
    return compute_jackknife_variance(
        np.bincount(units, values)[:, None], np.bincount(units, where)
    )


def resample_mean(
    values: np.ndarray, units: np.ndarray, where: np.ndarray | None = None
) -> np.ndarray:
    """Return the mean of `values[where]` followed by its replicates.

    Calls with the same `units` are paired.
    """
    selected = np.asarray(values if where is None else values[where], float)
    jackknife = _compute_mean_variance(
        values if where is None else np.where(where, values, 0), units, where
    )
    deviations = jackknife.sample_deviations()[:, 0]
    if not len(selected):
        return np.full(len(deviations), np.nan)
    replicates: np.ndarray = np.clip(selected.mean() + deviations, selected.min(), selected.max())
    return replicates


def summarise_replicates(replicates: np.ndarray, tail: float = TAIL_PROBABILITY) -> Estimate:
    """Return `replicates[0]` with the percentile interval of the finite `replicates[1:]`."""
    finite_replicates = replicates[1:][np.isfinite(replicates[1:])]
    low, high = (
        np.quantile(finite_replicates, [tail, 1 - tail])
        if len(finite_replicates)
        else (np.nan, np.nan)
    )
    return Estimate(float(replicates[0]), float(low), float(high))


def _compute_wilson_interval(rate: float, sample_size: float, z: float) -> Estimate:
    centre = (rate + z**2 / (2 * sample_size)) / (1 + z**2 / sample_size)
    half_width = (
        z
        * np.sqrt(rate * (1 - rate) / sample_size + (z / (2 * sample_size)) ** 2)
        / (1 + z**2 / sample_size)
    )
    return Estimate(
        rate, min(rate, max(0, centre - half_width)), max(rate, min(1, centre + half_width))
    )


def estimate_binomial_proportion(rate: float, sample_size: int) -> Estimate:
    """Return the Wilson interval of `rate` among `sample_size` independent images."""
    return _compute_wilson_interval(rate, sample_size, NormalDist().inv_cdf(1 - TAIL_PROBABILITY))


def estimate_error_rates(
    rates: np.ndarray,
    sample_size: float,
    unit_variance: JackknifeVariance,
    extra_variances: Sequence[JackknifeVariance] = (),
    tail: float = TAIL_PROBABILITY,
) -> list[Estimate]:
    """Return the Wilson interval of each of `rates`, at its effective sample size.

    The effective size is at most `sample_size`, since a low variance between units can be due to
    chance.
    """
    if np.isnan(unit_variance.deviations).any():
        return [Estimate(float(rate), 0, 1) for rate in rates]
    bernoulli_variance = np.maximum(rates * (1 - rates), 1e-12)
    scaled_variances = compute_t_quantile(unit_variance.degrees_of_freedom, tail) ** 2 * np.maximum(
        unit_variance.variance / bernoulli_variance, 1 / sample_size
    )
    for component in extra_variances:
        scaled_variances += (
            compute_t_quantile(component.degrees_of_freedom, tail) ** 2
            * component.variance
            / bernoulli_variance
        )
    z = NormalDist().inv_cdf(1 - tail)
    return [
        _compute_wilson_interval(float(rate), z**2 / scaled_variance, z)
        for rate, scaled_variance in zip(rates, scaled_variances, strict=True)
    ]


def estimate_proportion(
    errors: np.ndarray, units: np.ndarray, tail: float = TAIL_PROBABILITY
) -> Estimate:
    """Return the mean of `errors` with a Wilson interval that accounts for the sampling `units`."""
    return estimate_error_rates(
        errors.mean(keepdims=True, dtype=float),
        len(errors),
        _compute_mean_variance(errors, units),
        tail=tail,
    )[0]


def compute_mcnemar_p_value(first_errors: np.ndarray, second_errors: np.ndarray) -> float:
    """Return the two-sided p-value of McNemar's exact test on two classifiers' per-image errors."""
    from scipy.special import bdtr

    first_only_count, second_only_count = (
        int(np.sum(first_errors > second_errors)),
        int(np.sum(first_errors < second_errors)),
    )
    return min(
        1,
        2
        * float(
            bdtr(
                min(first_only_count, second_only_count), first_only_count + second_only_count, 0.5
            )
        ),
    )


def estimate_mean_difference(
    differences: np.ndarray,
    jackknife: JackknifeVariance,
    sample_size: int,
    tail: float = TAIL_PROBABILITY,
) -> tuple[Estimate, float]:
    """Return the mean of `differences` on `sample_size` images, its t interval and its p-value."""
    from scipy.special import stdtr

    mean_difference = float(differences.mean())
    if np.isnan(jackknife.variance).any():
        return Estimate(mean_difference, -1, 1), 1
    # Add one disagreement in each direction, so that identical predictions keep a nonzero variance.
    standard_error = np.sqrt(
        max(jackknife.variance.item(), differences.var() / len(differences)) + 2 / sample_size**2
    )
    half_width = compute_t_quantile(jackknife.degrees_of_freedom, tail) * standard_error
    p_value = 2 * float(stdtr(jackknife.degrees_of_freedom, -abs(mean_difference) / standard_error))
    return Estimate(
        mean_difference, max(-1, mean_difference - half_width), min(1, mean_difference + half_width)
    ), p_value


def estimate_paired_difference(
    first_errors: np.ndarray, second_errors: np.ndarray, units: np.ndarray
) -> tuple[Estimate, float]:
    """Return the mean of `first_errors - second_errors`, its interval and its p-value."""
    differences = first_errors.astype(float) - second_errors
    jackknife = _compute_mean_variance(differences, units)
    estimate, p_value = estimate_mean_difference(differences, jackknife, len(differences))
    return estimate, max(p_value, compute_mcnemar_p_value(first_errors, second_errors))
