"""Table of the errors at the learning curve's sizes and at the configured fractions."""

import pandas as pd

from glyphscope.search.sizes import compute_prototype_count
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Finding, Result


def _collect_errors(inputs: Inputs, curve_need: Need, runs_need: Need) -> pd.Series:
    """Return the mean errors of `curve_need` and `runs_need`, indexed by (fraction, seed)."""
    query_count = len(inputs.glyphs.order)
    errors = {}
    for key, points in inputs.iter_artifacts(curve_need):
        for fraction, total in zip(points.fractions, points.errors.sum(axis=0), strict=True):
            errors[float(fraction), key.seed] = total / query_count
    for key, neighbors in inputs.iter_artifacts(runs_need):
        errors[key.fraction, key.seed] = neighbors.error.mean()
    return pd.Series(errors)


def run(inputs: Inputs) -> Result:
    columns = {
        "error": _collect_errors(inputs, Need.PLAIN_CURVE, Need.PLAIN_RUNS),
        "error_strict": _collect_errors(inputs, Need.STRICT_CURVE, Need.STRICT_RUNS),
    }
    table = pd.DataFrame(columns).sort_index().rename_axis(["fraction", "seed"]).reset_index()
    sizes = [
        compute_prototype_count(fraction, len(inputs.glyphs)) for fraction in table["fraction"]
    ]
    table.insert(2, "prototypes", sizes)
    table["configured"] = table["fraction"].isin(inputs.settings["fractions"])
    omitted = [
        fraction
        for fraction in inputs.settings["fractions"]
        if fraction not in inputs.plan.fractions
    ]
    findings = [Finding("omitted_fractions", {"fractions": omitted})] if omitted else []
    return Result({"error_curve": table}, findings)
