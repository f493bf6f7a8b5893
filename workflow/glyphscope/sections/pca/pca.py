"""Classifier accuracy against the number of principal components, pooled over the seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from glyphscope.papers.experiments import SweepResult
from glyphscope.papers.margulis_values import PAPER_KNEES, find_paper_dataset
from glyphscope.papers.pca import PcaProjection
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Finding, Result
from glyphscope.stats.intervals import Estimate
from glyphscope.stats.repeated_holdout import PooledSample

KNEE_GAIN_FRACTION = 0.95  # of the best accuracy's gain over chance; a convention
_MAX_INTERPOLATED_RATIO = 1.5  # between adjacent component counts (heuristic)


class PooledSweep(NamedTuple):
    component_counts: np.ndarray
    is_correct: np.ndarray  # (len(component_counts), prediction_count)
    converged: np.ndarray


def pool_sweeps(sweeps: Sequence[SweepResult]) -> PooledSweep:
    """Concatenate the seeds' sweeps. A sample's rank caps its last count, so the lowest is used."""
    length = min(len(sweep["components"]) for sweep in sweeps)
    return PooledSweep(
        np.min([sweep["components"][:length] for sweep in sweeps], axis=0),
        1 - np.hstack([sweep["wrong"][:length] for sweep in sweeps]),
        np.all([sweep["converged"][:length] for sweep in sweeps], axis=0),
    )


def tabulate_accuracies(sweeps: Mapping[str, PooledSweep], sample: PooledSample) -> pd.DataFrame:
    rows = [
        (name, component_count, *sample.estimate_rate(is_correct), converged)
        for name, sweep in sweeps.items()
        for component_count, is_correct, converged in zip(*sweep, strict=True)
    ]
    columns = ["classifier", "components", "accuracy", "low", "high", "converged"]
    return pd.DataFrame(rows, columns=columns)


def find_min_components(accuracy: pd.DataFrame, margin: float) -> pd.DataFrame:
    """Return each classifier's smallest component count within `margin` of its best accuracy."""
    best = accuracy.groupby("classifier", sort=False)["accuracy"].transform("max")
    sufficient = accuracy.assign(best=best, margin=margin)[
        accuracy["accuracy"] >= best - margin - 1e-9
    ]
    return sufficient.drop_duplicates("classifier")[
        ["classifier", "components", "accuracy", "best", "margin"]
    ]


def _locate_crossing(component_counts: np.ndarray, values: np.ndarray) -> Estimate:
    """Return the count at which `values` first reach 0, and bounds that allow for a coarse grid."""
    if not (values >= 0).any():
        return Estimate(component_counts[-1], component_counts[-1], np.inf)
    index = int(np.argmax(values >= 0))
    if index == 0:
        return Estimate(component_counts[0], 1, component_counts[0])
    bracket = slice(index - 1, index + 1)
    lower_count, upper_count = component_counts[bracket]
    crossing = np.exp(np.interp(0, values[bracket], np.log(component_counts[bracket])))
    if upper_count / lower_count > _MAX_INTERPOLATED_RATIO:
        return Estimate(crossing, lower_count, upper_count)
    return Estimate(crossing, crossing, crossing)


def estimate_knee(
    component_counts: np.ndarray,
    accuracies: np.ndarray,
    chance: float,
    sample: PooledSample,
    max_component_count: int,
) -> tuple[Estimate, float]:
    """Return the knee of the accuracy curve, and the accuracy that defines it.

    The knee is the component count that first gives KNEE_GAIN_FRACTION of the best gain over
    `chance`. Its bounds are where the bounds of the paired difference from that accuracy reach 0.
    `accuracies` has shape (len(component_counts), prediction_count).
    """
    best_accuracies = accuracies[accuracies.mean(axis=1).argmax()]
    thresholds = chance + KNEE_GAIN_FRACTION * (best_accuracies - chance)
    differences = [sample.estimate_difference(values - thresholds) for values in accuracies]
    means, lower_bounds, upper_bounds = np.transpose(differences)
    knee = _locate_crossing(component_counts, means).value
    low = _locate_crossing(component_counts, upper_bounds).low
    high = _locate_crossing(component_counts, lower_bounds).high
    if 2 * knee > component_counts[-1]:  # the sweep may have ended before the plateau
        high = np.inf
    high = min(high, max(max_component_count, knee))
    return Estimate(float(knee), float(low), float(high)), float(thresholds.mean())


def _load_sweeps(inputs: Inputs) -> dict[str, PooledSweep]:
    sweeps = defaultdict(list)
    for _, model_sweeps in inputs.iter_artifacts(Need.SWEEPS):
        for name, sweep in model_sweeps.items():
            sweeps[name].append(sweep)
    return {name: pool_sweeps(seed_sweeps) for name, seed_sweeps in sweeps.items()}


def _estimate_leading_share(projections: Sequence[PcaProjection], units: np.ndarray) -> Estimate:
    sample = PooledSample.from_draws([projection.train_rows for projection in projections], units)
    return sample.estimate_ratio(
        np.concatenate([projection.leading_squared_norms for projection in projections]),
        np.concatenate([projection.total_squared_norms for projection in projections]),
    )


def _analyse_knee(
    sweeps: Mapping[str, PooledSweep],
    projection: PcaProjection,
    sample: PooledSample,
    paper_knee: int | None,
) -> Result:
    """Return the knee of the mean accuracy of all classifiers but the added kernel."""
    judged_sweeps = [sweep for name, sweep in sweeps.items() if name != "polynomial_svm_constant"]
    component_counts = judged_sweeps[0].component_counts
    if len(component_counts) < 2:
        return Result()
    accuracies = np.mean([sweep.is_correct for sweep in judged_sweeps], axis=0)
    chance = np.bincount(projection.test_labels).max() / len(projection.test_labels)
    knee, knee_accuracy = estimate_knee(
        component_counts, accuracies, chance, sample, len(projection.variances)
    )
    values = {
        "knee": list(knee),
        "gain_fraction": KNEE_GAIN_FRACTION,
        "accuracy": knee_accuracy,
        "paper_knee": paper_knee,
    }
    return Result(findings=[Finding("knee", values)], estimates={"knee": knee})


def run(inputs: Inputs) -> Result:
    projections: list[PcaProjection] = [item for _, item in inputs.iter_artifacts(Need.COMPONENTS)]
    units = inputs.glyphs.units
    sample = PooledSample.from_draws([projection.test_rows for projection in projections], units)
    sweeps = _load_sweeps(inputs)
    accuracy = tabulate_accuracies(sweeps, sample)
    required = find_min_components(accuracy, inputs.settings["pca.margin"])
    leading_share = _estimate_leading_share(projections, units)
    paper_dataset = find_paper_dataset(inputs.plan.preset, inputs.plan.image_count)
    paper_knee = PAPER_KNEES[paper_dataset] if paper_dataset else None
    knee_result = _analyse_knee(sweeps, projections[0], sample, paper_knee)
    best = required.loc[required["best"].idxmax()]
    required_values = {
        "component_count": int(best["components"]),
        "margin": float(best["margin"]),
        "accuracy": float(best["best"]),
    }
    sizes = {
        "train_count": len(projections[0].train_rows),
        "test_count": len(projections[0].test_rows),
        "seed_count": len(projections),
    }
    findings = [
        *knee_result.findings,
        Finding("required_components", required_values),
        Finding("explained_variance", {"fraction": list(leading_share)}),
        Finding("sample_sizes", sizes),
        *(
            Finding("convergence_failure", {"classifier": name})
            for name in accuracy["classifier"][~accuracy["converged"]].unique()
        ),
    ]
    tables = {"components": accuracy, "fewest_components": required}
    return Result(tables, findings, {**knee_result.estimates, "leading_share": leading_share})
