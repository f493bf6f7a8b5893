"""Summarise the reproduction of the papers as citations, verdict counts and main results."""

import json
from collections.abc import Sequence
from typing import Any

import pandas as pd

from glyphscope.papers.citations import CITATIONS, MARGULIS, UCHIDA
from glyphscope.papers.claims import FAILS, HOLDS, UNCLEAR, UNTESTED
from glyphscope.report.views import Headline, MainResult, PaperSummary
from glyphscope.sections.result import DatasetResult
from glyphscope.sections.section import Section

_MAIN_RESULTS = (
    MainResult("error_law", "Log-log error law", f"{UCHIDA.short_name}, Fig. 2"),
    MainResult("outliers", "Outlier table", f"{UCHIDA.short_name}, Fig. 6"),
    MainResult("classifiers", "Classifier comparison", f"{MARGULIS.short_name}, Table 1"),
    MainResult("pca", "PCA comparison", f"{MARGULIS.short_name}, Fig. 4"),
)


def _count_verdicts(claims: pd.DataFrame) -> dict[str, dict[str, int]]:
    counts = claims.value_counts(["paper", "verdict"])
    return {
        citation.short_name: {
            verdict: int(counts.get((citation.short_name, verdict), 0))
            for verdict in (HOLDS, FAILS, UNCLEAR, UNTESTED)
        }
        for citation in CITATIONS
    }


def _list_headlines(section: Section, datasets: Sequence[DatasetResult]) -> list[Headline]:
    return [
        Headline(dataset.name, dataset.title, section.render_findings(result)[0])
        for dataset in datasets
        if (result := dataset.results.get(section.name)) and result.findings
    ]


def summarise_papers(
    datasets: Sequence[DatasetResult], sections: Sequence[Section], claims: pd.DataFrame | None
) -> PaperSummary | None:
    """Return the summary, or None if no dataset has a result of a section of the papers."""
    headlines = {
        section.name: _list_headlines(section, datasets) for section in sections if section.paper
    }
    if claims is None or not any(headlines.values()):
        return None
    main_results = [
        result._replace(headlines=headlines[result.section])
        for result in _MAIN_RESULTS
        if headlines.get(result.section)
    ]
    return PaperSummary(CITATIONS, _count_verdicts(claims), main_results)


def format_paper_summary(summary: PaperSummary) -> str:
    """Return `summary` as plain text that ends with a blank line."""
    lines = ["The papers, with a verdict for each claim and set in claims.csv:"]
    for citation in summary.citations:
        counts = summary.verdict_counts[citation.short_name]
        tally = "; ".join(f"{verdict}: {count}" for verdict, count in counts.items())
        lines += [f"  {citation.text}", f"    {tally.capitalize()}."]
    lines.append("")
    for result in summary.main_results:
        lines.append(f"  {result.title} ({result.source})")
        lines += [f"    {item.dataset_title}: {item.text}" for item in result.headlines]
    return "\n".join([*lines, "", ""])


def serialize_paper_summary(summary: PaperSummary, claims: pd.DataFrame) -> dict[str, Any]:
    """Return `summary` and the rows of `claims` as JSON values. An empty cell is None."""
    return {
        "citations": [citation._asdict() for citation in summary.citations],
        "verdict_counts": summary.verdict_counts,
        "claims": json.loads(
            claims.mask(claims == "").to_json(orient="records", double_precision=15)
        ),
    }
