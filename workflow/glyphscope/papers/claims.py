"""Evaluate the papers' claims against confidence intervals, and build the table of verdicts."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from glyphscope.papers.claim_declaration import AnalysedDataset, Claim, Requirement
from glyphscope.papers.first_paper_claims import FIRST_PAPER_CLAIMS
from glyphscope.papers.margulis_values import PAPER_PRESETS
from glyphscope.papers.second_paper_claims import (
    CROSS_DATASET_CLAIMS,
    SECOND_PAPER_CLAIMS,
    make_preset_requirement,
)
from glyphscope.stats.intervals import Estimate

HOLDS = "holds"
FAILS = "does not hold"
UNCLEAR = "cannot be told"
UNTESTED = "not tested on this data"

CLAIMS_BY_ID = {
    claim.id: claim for claim in FIRST_PAPER_CLAIMS + SECOND_PAPER_CLAIMS + CROSS_DATASET_CLAIMS
}
_MISSING_ESTIMATE = Estimate(math.nan, math.nan, math.nan)


def evaluate_claim(estimate: Estimate | None, bounds: tuple[float, float]) -> str:
    """Return the verdict on `estimate`, or UNTESTED if it is None.

    The verdict is HOLDS if its interval is inside `bounds`, FAILS if they are disjoint, and
    otherwise UNCLEAR.
    """
    if estimate is None:
        return UNTESTED
    if bounds[0] < estimate.low and estimate.high < bounds[1]:
        return HOLDS
    return FAILS if estimate.high < bounds[0] or estimate.low > bounds[1] else UNCLEAR


def _format_rule(bounds: tuple[float, float]) -> str:
    low, high = bounds
    range_text = f"between {low:g} and {high:g}"
    if math.isinf(high - low):
        range_text = f"above {low:g}" if high == math.inf else f"below {high:g}"
    return f"holds if the 95% interval lies {range_text}"


def subtract_estimates(first: Estimate, second: Estimate) -> Estimate:
    """Return `first - second` for independent estimates, with widths added in quadrature."""
    value = first.value - second.value
    lower_width = math.hypot(first.value - first.low, second.high - second.value)
    upper_width = math.hypot(first.high - first.value, second.value - second.low)
    return Estimate(value, value - lower_width, value + upper_width)


def _get_estimate(claim: Claim, dataset: AnalysedDataset) -> Estimate:
    return dataset.results[claim.section].estimates.get(claim.estimate_name, _MISSING_ESTIMATE)


def _find_untested_reason(
    claim: Claim, dataset: AnalysedDataset, requirements: Iterable[Requirement]
) -> str | None:
    """Return why `dataset` cannot test `claim`, as a clause about it, or None if it can."""
    for check_requirement in requirements:
        if reason := check_requirement(dataset):
            return reason
    if claim.section not in dataset.results:
        return f"was analysed without the section {claim.section}"
    if math.isfinite(_get_estimate(claim, dataset).value):
        return None
    if reason := dataset.results[claim.section].not_possible:
        return f"gives no estimate: {reason}"
    return f"gives no estimate, which needs {claim.estimate_needs}"


def _select_datasets(
    claim: Claim, datasets: Sequence[AnalysedDataset], requirements: Sequence[Requirement]
) -> tuple[list[AnalysedDataset], str]:
    """Return the datasets that can test `claim`, and a sentence on why each other one cannot."""
    selected = []
    sentences = []
    for dataset in datasets:
        if reason := _find_untested_reason(claim, dataset, requirements):
            sentences.append(f"The set {dataset.name} {reason}.")
        else:
            selected.append(dataset)
    return selected, " ".join(sentences)


def _build_row(
    paper: str,
    claim: Claim,
    estimate: Estimate | None = None,
    dataset_title: str = "",
    reason: str = "",
) -> dict[str, Any]:
    value, low, high = estimate or _MISSING_ESTIMATE
    return {
        "paper": paper,
        "claim": claim.text,
        "paper_value": claim.paper_value,
        "ours": value,
        "low": low,
        "high": high,
        "data": dataset_title,
        "verdict": evaluate_claim(estimate, claim.accepted_range),
        "measure": claim.measure,
        "rule": _format_rule(claim.accepted_range),
        "id": claim.id,
        "section": claim.section,
        "evidence": claim.evidence,
        "reason": reason,
        "command": "" if estimate else claim.command,
    }


def _build_dataset_rows(
    paper: str, claim: Claim, datasets: Sequence[AnalysedDataset]
) -> list[dict[str, Any]]:
    selected, reason = _select_datasets(claim, datasets, claim.requirements)
    rows = [
        _build_row(paper, claim, _get_estimate(claim, dataset), dataset.title)
        for dataset in selected
    ]
    return rows or [_build_row(paper, claim, reason=reason)]


def _build_cross_dataset_row(claim: Claim, datasets: Sequence[AnalysedDataset]) -> dict[str, Any]:
    """Return the row of `claim`, which is judged on notMNIST's estimate less MNIST's."""
    pair = {}
    reasons = []
    for name, presets in PAPER_PRESETS.items():
        candidates = [dataset for dataset in datasets if dataset.preset in presets]
        requirements = (make_preset_requirement(name), *claim.requirements)
        selected, reason = _select_datasets(claim, candidates, requirements)
        if selected:
            pair[name] = selected[0]
        else:
            reasons.append(reason or f"The study has no preset of {name}.")
    if reasons:
        return _build_row("Margulis", claim, reason=" ".join(reasons))
    notmnist = pair["notMNIST"]
    mnist = pair["MNIST"]
    difference = subtract_estimates(_get_estimate(claim, notmnist), _get_estimate(claim, mnist))
    return _build_row("Margulis", claim, difference, f"{notmnist.name} against {mnist.name}")


def build_claims_table(datasets: Sequence[AnalysedDataset]) -> pd.DataFrame:
    """Return a row per claim and dataset that tests it, or one row with the reason if none does."""
    rows = []
    for paper, claims in ("Uchida et al.", FIRST_PAPER_CLAIMS), ("Margulis", SECOND_PAPER_CLAIMS):
        for claim in claims:
            rows += _build_dataset_rows(paper, claim, datasets)
    rows += [_build_cross_dataset_row(claim, datasets) for claim in CROSS_DATASET_CLAIMS]
    return pd.DataFrame(rows)
