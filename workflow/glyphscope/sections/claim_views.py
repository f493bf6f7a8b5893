"""Format the table of claims for the page, and link each verdict to its evidence."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from glyphscope.papers.claim_declaration import Claim
from glyphscope.papers.claims import CLAIMS_BY_ID, FAILS, HOLDS, UNCLEAR, UNTESTED
from glyphscope.report.formatting import (
    format_interval,
    format_number,
    format_percent,
    format_percentage_points,
)
from glyphscope.report.views import ClaimView, DatasetView, FigureView, Link, VerdictView

_VERDICT_STYLES = {HOLDS: "holds", FAILS: "fails", UNCLEAR: "unclear", UNTESTED: "untested"}


class _Unit(NamedTuple):
    format_value: Callable[[float], str]
    suffix: str = ""


_UNITS = {
    "number": _Unit(format_number),
    "percent": _Unit(format_percent),
    "points": _Unit(lambda value: format_percentage_points(value) if value else "0", " points"),
}


def _describe_range(claim: Claim) -> str:
    low, high = claim.accepted_range
    format_value, suffix = _UNITS[claim.unit]
    if math.isinf(high):
        return f"above {format_value(low)}{suffix}"
    if math.isinf(low):
        return f"below {format_value(high)}{suffix}"
    return f"between {format_value(low)} and {format_value(high)}{suffix}"


def _find_evidence(
    claim: Claim,
    dataset_title: str,
    datasets: Sequence[DatasetView],
    comparisons: Mapping[str, FigureView],
) -> Link | None:
    """Return the claim's figure, or else its section, or None if the page has neither.

    `dataset_title` is empty for an untested claim, of which no figure is evidence.
    """
    sections = {
        dataset.title: section
        for dataset in datasets
        for section in dataset.sections
        if section.name == claim.section
    }
    figures = list(sections[dataset_title].figures) if dataset_title in sections else []
    if dataset_title and claim.section in comparisons:
        figures.append(comparisons[claim.section])
    for figure in figures:
        if figure.name == claim.evidence:
            return Link(figure.title, figure.anchor)
    return next((Link(item.title, f"paper-{item.name}") for item in sections.values()), None)


def _build_verdict_view(claim: Claim, row: Mapping[str, Any], evidence: Link | None) -> VerdictView:
    unit = _UNITS[claim.unit]
    estimate = row["ours"], row["low"], row["high"]
    return VerdictView(
        verdict=row["verdict"],
        style=_VERDICT_STYLES[row["verdict"]],
        dataset_title=row["data"],
        estimate=""
        if pd.isna(row["ours"])
        else format_interval(estimate, unit.format_value) + unit.suffix,
        evidence=evidence,
        reason=row["reason"],
        command=row["command"],
    )


def build_claim_views(
    claims: pd.DataFrame, datasets: Sequence[DatasetView], comparisons: Mapping[str, FigureView]
) -> list[ClaimView]:
    """Return a view for each claim, with a verdict for each of its rows in `claims`."""
    views = []
    # A column without any text is read from the CSV as NaN.
    claims = claims.astype({"command": object}).fillna({"command": ""})
    for claim_id, rows in claims.groupby("id", sort=False):
        claim = CLAIMS_BY_ID[claim_id]
        verdicts = [
            _build_verdict_view(
                claim, row, _find_evidence(claim, row["data"], datasets, comparisons)
            )
            for row in rows.to_dict("records")
        ]
        paper = rows["paper"].iloc[0]
        views.append(
            ClaimView(claim.id, claim.text, paper, claim.measure, _describe_range(claim), verdicts)
        )
    return views
