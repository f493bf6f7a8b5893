"""Extrapolate the strict 1-NN learning curve, and back-test the forecast."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from glyphscope.dataset.records import DatasetMetadata
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.result import Finding, Result
from glyphscope.stats import forecasting
from glyphscope.stats.forecasting import RequiredSize
from glyphscope.stats.learning_curve import tabulate_measured_errors


def get_target_values(requirement: RequiredSize, summary: DatasetMetadata) -> dict[str, Any]:
    """Return the target error and the dataset sizes that reach it, as values of a finding.

    A size is None if the target is not reached within the tested range.
    """
    return {
        "error": float(requirement.target),
        "is_reached": bool(requirement.is_reached),
        "min_size": requirement.min_size,
        "expected_size": requirement.expected_size,
        "max_size": requirement.max_size,
        "image_count": summary.images,
        "group_count": summary.groups,
    }


def generate_backtest_findings(backtest: pd.DataFrame) -> Iterator[Finding]:
    """Yield a finding for the first row of `backtest`, if there is one."""
    for row in backtest.head(1).itertuples():
        values = {
            "max_fitted_size": row.fitted_up_to,
            "forecast_error": row.error,
            "forecast_range": [row.low, row.high],
            "measured_error": row.measured,
        }
        yield Finding("backtest", values)


def _generate_findings(
    table: pd.DataFrame, backtest: pd.DataFrame, requirement: RequiredSize, summary: DatasetMetadata
) -> Iterator[Finding]:
    errors = table.set_index("factor")[["error", "low", "high"]]
    values = {"error": errors.loc[10].tolist(), "target": get_target_values(requirement, summary)}
    yield Finding("forecast", values)
    yield Finding("baseline_caveat")
    yield from generate_backtest_findings(backtest)
    if backtest.empty:
        yield Finding("no_backtest")
    yield Finding("extrapolation_caveat")


def run(inputs: Inputs) -> Result:
    summary = inputs.glyphs.summary
    curve = inputs.get_curve(strict=True)
    forecaster = forecasting.fit_blended_forecast(curve)
    table = forecasting.build_forecast_table(forecaster)
    backtest = forecasting.backtest_forecast(curve)
    if summary.groups:
        table["groups"] = table["factor"] * summary.groups
    target = inputs.settings["forecast.target_error"] or float(f"{table['error'][0] / 2:.2g}")
    measured = tabulate_measured_errors(curve).assign(prototypes=curve.sizes, kind="measured")
    sizes = np.geomspace(summary.images, 100 * summary.images, 21).round()
    predicted = forecaster(sizes).assign(kind="forecast")
    requirement = forecasting.estimate_required_size(forecaster, target)
    return Result(
        tables={
            "forecast": table,
            "forecast_curve": pd.concat([measured, predicted])[["kind", *predicted.columns[:-1]]],
            "backtest": backtest,
        },
        findings=list(_generate_findings(table, backtest, requirement, summary)),
        arrays={"target": np.array(target)},
    )
