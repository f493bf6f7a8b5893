"""Fit power laws to learning curves, and forecast the error with more data.

The long 1-NN curve gets a blend of two laws, weighted by how well each predicts its last point. A
trained recogniser's curve is too short to select a law, so its last slope is extrapolated, damped.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from glyphscope.stats.intervals import Estimate, JackknifeVariance
from glyphscope.stats.learning_curve import LearningCurve, check_curve_fittable, shift_log_odds

_EPSILON = 1e-9
_MAX_FITTED_RATE = 0.999  # keeps the binomial variance and the log-likelihood finite
_MAX_SCORING_ITERATIONS = 25
_SCORING_TOLERANCE = 1e-5  # of a step in log error or in slope
_FLOOR_GRID_SIZE = 9
_FLOOR_GRID_REFINEMENTS = 3


FORECAST_FACTORS = (1, 2, 10, 100)
MAX_VALIDATED_FACTOR = 10  # times the current size; forecasts beyond it have not been validated
_REPLICATE_COUNT = 400
_TAIL_PROBABILITY = 0.05  # the probability beyond each bound of a 90% interval
_Z90 = 1.644854  # the standard normal quantile at 0.95
_BLEND_DRIFT = 0.1  # the deviation of real curves from both laws, in log error per decade
_MIN_LAW_WEIGHT = 0.2  # of each law in the interval, since a few noisy points cannot reject it
_MIN_POINT_COUNT = 3
_DECADE_POINT_COUNT = 4  # points that span one decade, including both ends
_EQUAL_WEIGHT_PRIOR = 0.02  # the strength of the prior for equal weights, in squared log residuals

# In the next decade, real recognisers' steep curves flatten and flat ones steepen, so the fitted
# slope is shrunk towards a prior (heuristic).
_PRIOR_SLOPE = 0.25
_FITTED_SLOPE_WEIGHT = 0.6  # the weight of the fitted slope against _PRIOR_SLOPE
_SLOPE_POINT_COUNT = 3
_MAX_FLOOR_FRACTION = 0.9  # of the minimum measured error
_DAMPED_DRIFT = 0.33  # log error per decade; 90% of real curves deviate less from the forecast


class PowerLaw(NamedTuple):
    """The parameters of `error = a * N^-b + floor`, with one value per curve in each field."""

    a: np.ndarray
    b: np.ndarray
    floor: np.ndarray

    def __call__(self, sizes: np.ndarray) -> np.ndarray:
        """Return the errors at `sizes`, of shape (curve_count, size_count)."""
        a, b, floor = (values[..., None] for values in self)
        errors: np.ndarray = np.minimum(a * np.asarray(sizes, float) ** -b + floor, 1)
        return errors


def _fit_with_fixed_floor(
    sizes: np.ndarray, rates: np.ndarray, floor: np.ndarray
) -> tuple[PowerLaw, np.ndarray]:
    """Fit `a` and `b` for a fixed `floor` by Fisher scoring.

    Return the law and its log-likelihood per query.
    """
    centre = np.log(sizes).mean()
    x = np.log(sizes) - centre
    floor_column = floor[..., None]
    intercept = np.log(np.maximum(rates - floor_column, _EPSILON).mean(axis=-1, keepdims=True))
    slope = np.zeros_like(intercept)
    for _ in range(_MAX_SCORING_ITERATIONS):
        power_term = np.exp(intercept + slope * x)
        error = np.clip(power_term + floor_column, _EPSILON, _MAX_FITTED_RATE)
        weight = power_term**2 / (error * (1 - error)) + _EPSILON**2
        residual = (rates - error) / np.maximum(power_term, _EPSILON)
        total_weight = weight.sum(axis=-1, keepdims=True)
        mean_x = (weight * x).sum(axis=-1, keepdims=True) / total_weight
        x_sum_of_squares = (weight * (x - mean_x) ** 2).sum(axis=-1, keepdims=True) + _EPSILON**3
        slope_step = (weight * (x - mean_x) * residual).sum(
            axis=-1, keepdims=True
        ) / x_sum_of_squares
        slope_step = np.clip(slope + np.clip(slope_step, -0.3, 0.3), -5, 1) - slope
        intercept_step = (weight * residual).sum(
            axis=-1, keepdims=True
        ) / total_weight - slope_step * mean_x
        intercept = intercept + np.clip(intercept_step, -1, 1)
        slope = slope + slope_step
        if max(np.abs(intercept_step).max(), np.abs(slope_step).max()) < _SCORING_TOLERANCE:
            break
    log_likelihood = (rates * np.log(error) + (1 - rates) * np.log1p(-error)).sum(axis=-1)
    return PowerLaw(
        np.exp(intercept - slope * centre)[..., 0], -slope[..., 0], floor
    ), log_likelihood


def fit_power_law(sizes: np.ndarray, rates: np.ndarray) -> PowerLaw:
    """Fit a law with no floor to `rates`, of shape (curve_count, size_count).

    All points share their queries, so the query count cancels.
    """
    return _fit_with_fixed_floor(sizes, rates, np.zeros(len(rates)))[0]


def fit_power_law_with_residuals(sizes: np.ndarray, rates: np.ndarray) -> PowerLaw:
    """Fit a law with no floor to `rates`, a curve followed by its replicates.

    Noise with the curve's residual variance is added to each replicate, so a curve that deviates
    from a power law gets a wider interval.
    """
    [fitted] = np.clip(fit_power_law(sizes, rates[:1])(sizes), _EPSILON, _MAX_FITTED_RATE)
    residuals = (rates[0] - fitted) / (fitted * (1 - fitted))
    degrees_of_freedom = len(sizes) - 2
    residual_variance = JackknifeVariance(
        np.eye(len(sizes)) * np.sqrt(residuals @ residuals / degrees_of_freedom), degrees_of_freedom
    )
    return fit_power_law(
        sizes, shift_log_odds(rates, residual_variance.sample_deviations(len(rates) - 1, seed=2))
    )


def fit_power_law_with_floor(sizes: np.ndarray, rates: np.ndarray) -> PowerLaw:
    """Fit a law whose floor is found by iterated grid search between 0 and the minimum rate."""
    curve_indices = np.arange(len(rates))
    max_floor = rates.min(axis=1)
    low, high = np.zeros(len(rates)), max_floor
    for _ in range(_FLOOR_GRID_REFINEMENTS):
        floors = np.linspace(low, high, _FLOOR_GRID_SIZE)
        laws, log_likelihood = _fit_with_fixed_floor(sizes, rates, floors)
        best_law = PowerLaw(
            *(values[log_likelihood.argmax(axis=0), curve_indices] for values in laws)
        )
        step = floors[1] - floors[0]
        low, high = (
            np.maximum(best_law.floor - step, 0),
            np.minimum(best_law.floor + step, max_floor),
        )
    return best_law


LAW_FITTERS = {"power": fit_power_law, "floor": fit_power_law_with_floor}


def _fit_laws(sizes: np.ndarray, rates: np.ndarray) -> list[PowerLaw]:
    """Fit each law to the last decade only; smaller sizes still lack classes and writers."""
    return [
        law(sizes[-_DECADE_POINT_COUNT:], rates[:, -_DECADE_POINT_COUNT:])
        for law in LAW_FITTERS.values()
    ]


@dataclass(frozen=True)
class Forecaster:
    current_size: int
    measured: Estimate  # the error at `current_size`, with a 90% interval
    min_error: float  # a lower bound on forecasts: an error rate indistinguishable from 0
    counting_variance: float  # the binomial variance of the log of the measured error

    def __call__(self, sizes: np.ndarray) -> pd.DataFrame:
        """Return the forecast error at `sizes`, with a 90% interval."""
        raise NotImplementedError

    def _predict_log_errors(self, law: PowerLaw, sizes: np.ndarray) -> np.ndarray:
        """Return (replicate_count, size_count) log errors, capped at those of `current_size`."""
        errors = np.minimum(law(sizes), law(np.array([self.current_size])))
        log_errors: np.ndarray = np.log(np.maximum(errors, self.min_error))
        return log_errors

    def _compute_sampling_term(self, log_errors: np.ndarray) -> np.ndarray:
        """Return the squared half-width of the interval due to sampling error alone."""
        low, high = np.quantile(log_errors[1:], [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY], axis=0)
        squared_half_width: np.ndarray = np.maximum(
            (high - low) ** 2 / 4, _Z90**2 * self.counting_variance
        )
        return squared_half_width

    def _build_table(
        self, sizes: np.ndarray, centre: np.ndarray, half_width: np.ndarray
    ) -> pd.DataFrame:
        """Return the forecast table.

        `high` is capped at the measured upper bound, and equals it if no error was measured.
        """
        error, low, high = np.minimum(np.exp([centre, centre - half_width, centre + half_width]), 1)
        high = np.clip(
            high if self.measured.value else 1, error, np.fmax(error, self.measured.high)
        )
        return pd.DataFrame({"prototypes": sizes, "error": error, "low": low, "high": high})


@dataclass(frozen=True)
class _BlendedForecaster(Forecaster):
    laws: list[PowerLaw]
    floor_weight: float
    backtest_residual: float  # the blend's absolute log residual on the curve's last decade

    def __call__(self, sizes: np.ndarray) -> pd.DataFrame:
        """Return the blended forecast at `sizes`.

        The interval combines sampling error, the laws' disagreement and extrapolation drift. Its
        half-width per decade is at least `backtest_residual`.
        """
        power_log_errors, floor_log_errors = (
            self._predict_log_errors(law, sizes) for law in self.laws
        )
        weight = self.floor_weight
        blend = (1 - weight) * power_log_errors + weight * floor_log_errors
        decades = np.log10(sizes / self.current_size)
        clipped_weight = min(max(weight, _MIN_LAW_WEIGHT), 1 - _MIN_LAW_WEIGHT)
        disagreement = (
            _Z90**2
            * clipped_weight
            * (1 - clipped_weight)
            * (power_log_errors[0] - floor_log_errors[0]) ** 2
        )
        half_width = np.sqrt(
            self._compute_sampling_term(blend) + disagreement + (_BLEND_DRIFT * decades) ** 2
        )
        rows = self._build_table(
            sizes, blend[0], np.maximum(half_width, self.backtest_residual * decades)
        )
        return rows.assign(
            **dict(
                zip(LAW_FITTERS, np.exp([power_log_errors[0], floor_log_errors[0]]), strict=True)
            )
        )


@dataclass(frozen=True)
class _DampedForecaster(Forecaster):
    law: PowerLaw

    def __call__(self, sizes: np.ndarray) -> pd.DataFrame:
        log_errors = self._predict_log_errors(self.law, sizes)
        drift = _DAMPED_DRIFT * np.log10(sizes / self.current_size)
        return self._build_table(
            sizes, log_errors[0], np.sqrt(self._compute_sampling_term(log_errors) + drift**2)
        )


def _fit_blend_weight(sizes: np.ndarray, rates: np.ndarray) -> tuple[float, float]:
    """Return the floor law's weight, and the blend's absolute log residual per decade.

    The weight best predicts the last point from fits that end up to a decade before it. The
    residual is that of the earliest such fit.
    """
    residuals = [
        [
            np.log(law(sizes[-1:]).item() / rates[-1])
            / np.log10(sizes[-1] / sizes[point_count - 1])
            for law in _fit_laws(sizes[:point_count], rates[None, :point_count])
        ]
        for point_count in range(
            max(_MIN_POINT_COUNT, len(sizes) - _DECADE_POINT_COUNT + 1), len(sizes)
        )
    ]
    power_residuals, floor_residuals = np.reshape(residuals, (-1, 2)).T
    differences = power_residuals - floor_residuals
    weight = np.clip(
        (power_residuals @ differences + _EQUAL_WEIGHT_PRIOR / 2)
        / (differences @ differences + _EQUAL_WEIGHT_PRIOR),
        0,
        1,
    )
    return float(weight), float(np.abs(power_residuals - weight * differences)[:1].sum())


def _get_last_point(curve: LearningCurve) -> tuple[int, Estimate, float, float]:
    """Return the fields of `Forecaster`, from the last point of `curve`."""
    check_curve_fittable(curve, _MIN_POINT_COUNT)
    query_count = curve.query_counts.sum()
    error = curve.rates[-1]
    counting_variance = (1 - error) / (query_count * error + 0.5)
    return (
        curve.sizes[-1],
        curve.estimate_errors(_TAIL_PROBABILITY)[-1],
        1e-3 / query_count,
        counting_variance,
    )


def fit_blended_forecast(curve: LearningCurve) -> Forecaster:
    """Return a forecaster that blends a pure power law with one that has a floor."""
    last_point = _get_last_point(curve)
    rates = curve.sample_replicates(_REPLICATE_COUNT)
    blend = _fit_blend_weight(curve.sizes, np.maximum(rates[0], 0.5 / curve.query_counts.sum()))
    return _BlendedForecaster(*last_point, _fit_laws(curve.sizes, rates), *blend)


def fit_damped_forecast(curve: LearningCurve, floor: float = 0) -> Forecaster:
    """Return a forecaster with a damped slope.

    `floor` is the label noise rate, which no amount of data reduces.
    """
    last_point = _get_last_point(curve)
    sizes = curve.sizes
    floor = min(floor, _MAX_FLOOR_FRACTION * curve.rates.min())
    rates = np.maximum(
        curve.sample_replicates(_REPLICATE_COUNT) - floor, 0.5 / curve.query_counts.sum()
    )
    current_error = fit_power_law(sizes[-_DECADE_POINT_COUNT:], rates[:, -_DECADE_POINT_COUNT:])(
        sizes[-1:]
    )[:, 0]
    slope = fit_power_law(sizes[-_SLOPE_POINT_COUNT:], rates[:, -_SLOPE_POINT_COUNT:]).b.clip(0, 1)
    slope = _PRIOR_SLOPE + _FITTED_SLOPE_WEIGHT * (slope - _PRIOR_SLOPE)
    return _DampedForecaster(
        *last_point, PowerLaw(current_error * sizes[-1] ** slope, slope, np.full(len(slope), floor))
    )


def build_forecast_table(forecaster: Forecaster) -> pd.DataFrame:
    """Return the forecast at each of FORECAST_FACTORS. Factor 1 is the measured error."""
    rows = forecaster(forecaster.current_size * np.array(FORECAST_FACTORS))
    rows.loc[0, ["error", "low", "high"]] = list(forecaster.measured)
    return pd.concat([pd.DataFrame({"factor": FORECAST_FACTORS}), rows], axis=1)


def backtest_forecast(
    curve: LearningCurve,
    fit_forecaster: Callable[[LearningCurve], Forecaster] = fit_blended_forecast,
) -> pd.DataFrame:
    """Return forecasts of the last point of `curve` from its prefixes, with relative errors."""
    measured = curve.rates[-1]
    rows = []
    for point_count in range(
        max(_MIN_POINT_COUNT, len(curve.sizes) - _DECADE_POINT_COUNT + 1), len(curve.sizes)
    ):
        row = fit_forecaster(curve.take_points(point_count))(curve.sizes[-1:]).iloc[0]
        relative_error = row["error"] / measured - 1 if measured else np.nan
        size_columns = {"fitted_up_to": curve.sizes[point_count - 1], "prototypes": curve.sizes[-1]}
        rows.append(dict(row) | size_columns | {"measured": measured, "miss": relative_error})
    columns = [
        "fitted_up_to",
        "prototypes",
        "error",
        "low",
        "high",
        *LAW_FITTERS,
        "measured",
        "miss",
    ]
    return pd.DataFrame(rows, columns=columns)


class RequiredSize(NamedTuple):
    """The dataset sizes at which a forecast and its interval bounds reach the `target` error."""

    target: float
    is_reached: bool
    min_size: float | None
    expected_size: float | None
    max_size: float | None


def estimate_required_size(forecaster: Forecaster, target: float) -> RequiredSize:
    """Return the sizes at which `forecaster` reaches `target`.

    A size is None if it exceeds MAX_VALIDATED_FACTOR times the current size.
    """
    forecast = forecaster(
        np.geomspace(forecaster.current_size, MAX_VALIDATED_FACTOR * forecaster.current_size, 301)
    )
    min_size, expected_size, max_size = (
        float(f"{sufficient_sizes.iloc[0]:.2g}") if len(sufficient_sizes) else None
        for sufficient_sizes in (
            forecast["prototypes"][forecast[column] <= target]
            for column in ("low", "error", "high")
        )
    )
    return RequiredSize(
        target, forecaster.measured.value <= target, min_size, expected_size, max_size
    )
