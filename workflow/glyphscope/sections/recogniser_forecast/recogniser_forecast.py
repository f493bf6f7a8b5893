"""A forecast for each recogniser whose learning curve has enough points."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

from glyphscope.artifacts import ALL, THINNED
from glyphscope.dataset.glyphs import RESAMPLING_BIN_COUNT, Glyphs, permute_units
from glyphscope.errors import NotPossible
from glyphscope.label_issues.records import LabelIssues
from glyphscope.recognisers.task import Predictions, PredictionsByTrainingSet
from glyphscope.sections.forecast.forecast import generate_backtest_findings, get_target_values
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.recognisers.recognisers import (
    concat_recogniser_tables,
    list_user_recognisers,
)
from glyphscope.sections.result import Finding, Result
from glyphscope.stats import forecasting
from glyphscope.stats.learning_curve import (
    LearningCurve,
    check_curve_fittable,
    sum_errors_by_bin,
    tabulate_measured_errors,
)
from glyphscope.utils.partitions import make_dense_codes

_FACTORS = (1, 2, 10)
_MIN_CURVE_POINTS = 4  # with three, the intervals miss their nominal coverage
_COLUMNS = ["error", "low", "high"]


def build_learning_curve(
    glyphs: Glyphs, full_predictions: Predictions, seeds: list[PredictionsByTrainingSet]
) -> LearningCurve:
    """Return the error against dataset size, which includes each fold's test images."""
    fractions = sorted(set(seeds[0]) - {THINNED}, key=float)
    test_images = seeds[0][fractions[0]].images
    units = permute_units(make_dense_codes(glyphs.units[test_images]), np.random.default_rng(0))
    bins = units % RESAMPLING_BIN_COUNT
    current_errors = full_predictions.error[test_images]
    # If only some folds were tested, scale the curve to end at the error over all folds.
    scale = full_predictions.error.mean() / current_errors.mean() if current_errors.any() else 1
    errors = [
        scale
        * sum_errors_by_bin(
            np.column_stack([*(seed[fraction].error for fraction in fractions), current_errors]),
            bins,
        )
        for seed in seeds
    ]
    sizes = np.round([*(float(fraction) * len(glyphs) for fraction in fractions), len(glyphs)])
    return LearningCurve(sizes.astype(int), np.array(errors), np.bincount(bins))


def _build_curves(inputs: Inputs) -> dict[str, LearningCurve]:
    full_predictions = inputs.get_predictions(Need.PREDICTIONS)
    curves = {
        name: build_learning_curve(inputs.glyphs, full_predictions[name][0][ALL], seeds)
        for name, seeds in inputs.get_predictions(Need.SMALLER).items()
    }
    return curves | {"nearest": inputs.get_curve(strict=True)}


def _get_forecast_method(
    name: str, inputs: Inputs
) -> Callable[[LearningCurve], forecasting.Forecaster]:
    if name == "nearest":
        return forecasting.fit_blended_forecast
    issues: LabelIssues = inputs.get_artifact(Need.DOUBTS)
    wrong_label_count = np.nan_to_num(issues.wrong_labels[0])
    return partial(forecasting.fit_damped_forecast, floor=wrong_label_count / len(inputs.glyphs))


def _check_decreasing(curve: LearningCurve) -> None:
    """Raise NotPossible if `curve` rises significantly, as in double descent, which no law fits."""
    if any(
        later.value > earlier.high for earlier, later in combinations(curve.estimate_errors(), 2)
    ):
        raise NotPossible("its error rises at some point as the training set grows")


def _fit_forecasters(
    curves: dict[str, LearningCurve], inputs: Inputs
) -> tuple[dict[str, forecasting.Forecaster], dict[str, str]]:
    """Return the forecasters, and the reason for each curve that has none.

    The user's recognisers come first, and otherwise the order is by ascending error.
    """
    user_names = list_user_recognisers(inputs)
    forecasters = {}
    failure_reasons = {}
    for name in sorted(curves, key=lambda name: (name not in user_names, curves[name].rates[-1])):
        curve = curves[name]
        try:
            check_curve_fittable(curve, _MIN_CURVE_POINTS)
            _check_decreasing(curve)
            forecasters[name] = _get_forecast_method(name, inputs)(curve)
        except NotPossible as reason:
            failure_reasons[name] = str(reason)
    if set(forecasters) <= {"nearest"}:
        raise NotPossible(
            next(iter(failure_reasons.values()))
            if "shape" in curves
            else "the set has too few images in each class for a learning curve"
        )
    return forecasters, failure_reasons


def _tabulate_forecast(
    name: str, curve: LearningCurve, forecaster: forecasting.Forecaster, inputs: Inputs
) -> dict[str, pd.DataFrame]:
    forecast = forecasting.build_forecast_table(forecaster)
    forecast = forecast[forecast["factor"].isin(_FACTORS)]
    measured = tabulate_measured_errors(curve).assign(prototypes=curve.sizes, kind="measured")
    predicted = forecaster(np.geomspace(1, _FACTORS[-1], 11) * forecaster.current_size).assign(
        kind="forecast"
    )
    tables = {
        "recogniser_forecast": forecast[["factor", "prototypes", *_COLUMNS]],
        "recogniser_curves": pd.concat([measured, predicted])[["kind", "prototypes", *_COLUMNS]],
        "recogniser_backtest": forecasting.backtest_forecast(
            curve, _get_forecast_method(name, inputs)
        ).drop(columns=list(forecasting.LAW_FITTERS)),
    }
    return {
        key: table.assign(prototypes=table["prototypes"].round().astype(int)).rename(
            columns={"prototypes": "images"}
        )
        for key, table in tables.items()
    }


def _generate_findings(
    name: str, forecaster: forecasting.Forecaster, tables: dict[str, pd.DataFrame], inputs: Inputs
) -> Iterator[Finding]:
    errors = tables["recogniser_forecast"].set_index("factor")
    target = inputs.settings["forecast.target_error"] or float(f"{errors['error'][1] / 2:.2g}")
    values = {
        "recogniser": name,
        "error": errors.loc[10, _COLUMNS].tolist(),
        "target": get_target_values(
            forecasting.estimate_required_size(forecaster, target), inputs.glyphs.summary
        ),
    }
    yield Finding("forecast", values)
    yield from generate_backtest_findings(tables["recogniser_backtest"])


def run(inputs: Inputs) -> Result:
    curves = _build_curves(inputs)
    forecasters, failure_reasons = _fit_forecasters(curves, inputs)
    tables_by_recogniser = {
        name: _tabulate_forecast(name, curves[name], forecaster, inputs)
        for name, forecaster in forecasters.items()
    }
    tables = concat_recogniser_tables(tables_by_recogniser)
    if group_count := inputs.glyphs.summary.groups:
        forecast = tables["recogniser_forecast"]
        forecast["groups"] = forecast["factor"] * group_count
    findings = [
        finding
        for name, forecaster in forecasters.items()
        if name != "nearest"
        for finding in _generate_findings(name, forecaster, tables_by_recogniser[name], inputs)
    ]
    findings += [
        Finding("forecast_failure", {"recogniser": name, "reason": reason})
        for name, reason in failure_reasons.items()
    ]
    return Result(tables, [*findings, Finding("label_noise_caveat")])
