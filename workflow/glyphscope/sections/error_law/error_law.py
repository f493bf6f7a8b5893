"""The first paper's Fig. 2: fit power laws to the learning curve, and extrapolate them."""

from typing import Any

import numpy as np
import pandas as pd

from glyphscope.papers import PAPER_SIZE, SMALLEST_PAPER_SIZE
from glyphscope.papers.first_paper_values import EXTRAPOLATION_FACTOR
from glyphscope.search.sizes import STEPS_PER_DECADE, compute_prototype_count
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Finding, Result
from glyphscope.stats.forecasting import (
    PowerLaw,
    fit_power_law,
    fit_power_law_with_floor,
    fit_power_law_with_residuals,
)
from glyphscope.stats.intervals import Estimate, summarise_replicates
from glyphscope.stats.learning_curve import (
    LearningCurve,
    build_interval_columns,
    check_curve_fittable,
    tabulate_measured_errors,
)

_HALF_STEP_RATIO = 10 ** (0.5 / STEPS_PER_DECADE)
_MIN_CURVE_POINTS = 3  # the law with a floor has three parameters
_EXTRAPOLATION_FACTORS = np.array([2, 5, 10, 20, 50, EXTRAPOLATION_FACTOR])
JUDGED_LAW = "power_at_paper_sizes"  # the law on which the claims are judged


def _tabulate_intervals(replicates: np.ndarray, name: str) -> pd.DataFrame:
    """Return a row with an estimate and its interval for each column of `replicates`."""
    return build_interval_columns(map(summarise_replicates, replicates.T), name)


def _tabulate_parameters(laws: dict[str, PowerLaw]) -> pd.DataFrame:
    columns = [
        _tabulate_intervals(np.transpose([getattr(law, name) for law in laws.values()]), name)
        for name in PowerLaw._fields
    ]
    return pd.concat([pd.DataFrame({"law": list(laws)}), *columns], axis=1)


def _predict_error(law: PowerLaw, size: int) -> Estimate:
    return summarise_replicates(law(np.array([size]))[:, 0])


def fit_error_laws(curve: LearningCurve) -> Result:
    """Fit the laws to `curve`, and return their parameters and values up to 100 times its size.

    The estimates `a` and `b` are those of the power law through all sizes. `prefactor`, `exponent`
    and the findings describe JUDGED_LAW, which is fitted to the first paper's range of sizes, or
    the former law if too few sizes are in that range.
    """
    check_curve_fittable(curve, _MIN_CURVE_POINTS)
    rates = curve.sample_replicates()
    laws = {
        "power": fit_power_law(curve.sizes, rates),
        "floor": fit_power_law_with_floor(curve.sizes, rates),
    }
    is_fitted = curve.sizes >= SMALLEST_PAPER_SIZE / _HALF_STEP_RATIO
    estimates = {}
    if is_fitted.sum() >= _MIN_CURVE_POINTS and rates[0, is_fitted].any():
        law = fit_power_law_with_residuals(curve.sizes[is_fitted], rates[:, is_fitted])
        laws[JUDGED_LAW] = law
        estimates["left_by_ten_times"] = summarise_replicates(10**-law.b)
        estimates["error_at_paper_size"] = _predict_error(law, PAPER_SIZE)
    else:
        law = laws["power"]
        is_fitted[:] = True
    sizes = np.append(curve.sizes, curve.sizes[-1] * _EXTRAPOLATION_FACTORS)
    estimates |= {
        "error": curve.estimate_errors()[-1],
        "a": summarise_replicates(laws["power"].a),
        "b": summarise_replicates(laws["power"].b),
        "prefactor": summarise_replicates(law.a),
        "exponent": summarise_replicates(law.b),
        "floor": summarise_replicates(laws["floor"].floor),
        "extrapolated_error": _predict_error(law, sizes[-1]),
    }
    points = pd.concat(
        [
            pd.DataFrame({"prototypes": sizes}),
            tabulate_measured_errors(curve),
            *(_tabulate_intervals(item(sizes), name) for name, item in laws.items()),
        ],
        axis=1,
    )
    points["fitted"] = np.isin(sizes, curve.sizes[is_fitted])
    fit_values = {
        "min_prototype_count": int(curve.sizes[is_fitted][0]),
        "exponent": list(estimates["exponent"]),
        "error_ratio": list(summarise_replicates(10**-law.b)),
        "is_judged": JUDGED_LAW in laws,
    }
    error_values = {
        "error": list(map(float, estimates["error"])),
        "extrapolated_error": list(estimates["extrapolated_error"]),
    }
    findings = [Finding("log_log_fit", fit_values), Finding("plain_error", error_values)]
    tables = {"error_fit": _tabulate_parameters(laws), "error_law": points}
    return Result(tables, findings, estimates)


def _load_curve(inputs: Inputs) -> LearningCurve:
    """Return the plain curve, with a point for each configured fraction that it lacks."""
    curve = inputs.get_curve()
    keys: list[Any] = inputs.plan.list_keys(Need.PLAIN_RUNS)
    for fraction in inputs.plan.fractions:
        size = compute_prototype_count(fraction, len(inputs.glyphs))
        if size not in curve.sizes:
            runs = (inputs.load_artifact(key) for key in keys if key.fraction == fraction)
            errors = [np.bincount(inputs.glyphs.bins, neighbors.error) for neighbors in runs]
            curve = curve.insert_point(size, np.array(errors))
    return curve


def run(inputs: Inputs) -> Result:
    return fit_error_laws(_load_curve(inputs))
