"""Render the report as one self-contained HTML page."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import yaml

from glyphscope._version import get_package_versions
from glyphscope.report.browser_data import BrowserData
from glyphscope.report.parts import (
    Action,
    Score,
)
from glyphscope.report.script import bundle_script
from glyphscope.report.table_display import build_table_view
from glyphscope.report.templates import load_page_template
from glyphscope.report.views import ClaimView, DatasetView, FigureView, PaperSummary

_MAX_PAGE_BYTES = 14e6  # a soft limit, since `_MIN_TOTAL_THUMBNAIL_BYTES` takes precedence
_MARKUP_BYTES = 3e6  # reserved for everything except figures and thumbnails; heuristic
_MIN_TOTAL_THUMBNAIL_BYTES = 1e6


def to_png_data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _compute_thumbnail_budget(
    datasets: Sequence[DatasetView], comparisons: Iterable[FigureView]
) -> int:
    """Return the bytes available to the thumbnails of each dataset."""
    sections = [section for dataset in datasets for section in dataset.sections]
    figures = [figure for section in sections for figure in section.figures]
    figure_bytes = sum(len(figure.data_url) for figure in [*figures, *comparisons])
    total_bytes = max(_MAX_PAGE_BYTES - _MARKUP_BYTES - figure_bytes, _MIN_TOTAL_THUMBNAIL_BYTES)
    return int(total_bytes / len(datasets))


def _group_paper_sections(datasets: Sequence[DatasetView]) -> dict[str, list[dict[str, Any]]]:
    """Return each dataset's view of each of the papers' sections, by section name."""
    entries: dict[str, list[dict[str, Any]]] = {}
    for index, dataset in enumerate(datasets):
        for section in dataset.sections:
            if section.group == "paper":
                entry = {"dataset_index": index, "section": section}
                entries.setdefault(section.name, []).append(entry)
    return entries


def render_page(
    datasets: Sequence[DatasetView],
    config: Mapping[str, Any],
    *,
    has_table_files: bool = False,
    comparisons: Mapping[str, FigureView] = {},
    papers: PaperSummary | None = None,
    claims: Sequence[ClaimView] = (),
    costs: Sequence[Mapping[str, Any]] = (),
) -> str:
    """Return the HTML page, with the datasets that have a reference first.

    Tables are linked only if `has_table_files` is True, as in a study directory.
    `comparisons` is by section name. The page opens with `papers` unless that is None.
    """
    byte_budget = _compute_thumbnail_budget(datasets, comparisons.values())
    datasets_in_order = sorted(datasets, key=lambda dataset: dataset.reference is None)
    contexts: list[dict[str, Any]] = [
        vars(dataset)
        | {
            "scores": {part.name: part for part in dataset.parts if isinstance(part, Score)},
            "browser": BrowserData(dataset, byte_budget, has_table_files),
        }
        for dataset in datasets_in_order
    ]
    score_names = [name for context in contexts for name in context["scores"]]
    input_digests = [
        {"data": dataset.name, "images": dataset.glyphs.digest} | dataset.glyphs.summary.digests
        for dataset in datasets
    ]
    paper_sections = _group_paper_sections(datasets_in_order)
    sections = [section for dataset in datasets for section in dataset.sections]
    return load_page_template().render(
        datasets=contexts,
        papers=papers,
        paper_sections=paper_sections,
        has_baseline=any(section.group == "baseline" for section in sections),
        correct_action=Action.CORRECT,
        score_names=list(dict.fromkeys(score_names)),
        comparisons=comparisons,
        other_comparisons=[
            figure for name, figure in comparisons.items() if name not in paper_sections
        ],
        claims=claims,
        replace=replace,
        config=yaml.safe_dump(
            dict(config), sort_keys=False, allow_unicode=True, default_flow_style=None
        ),
        input_digests=build_table_view(pd.DataFrame(input_digests)),
        versions=build_table_view(
            pd.DataFrame(get_package_versions().items(), columns=["package", "version"])
        ),
        costs=build_table_view(pd.DataFrame(costs)) if costs else None,
        script=bundle_script(),
    )
