"""Render the results of a study or an audit as the page, as plain text and as JSON."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from glyphscope.io.corrections import Decision
from glyphscope.report.page import (
    render_page,
    to_png_data_url,
)
from glyphscope.report.parts import Action, Listing, Matrix
from glyphscope.report.plots.placeholder import is_placeholder_png
from glyphscope.report.table_display import build_table_view
from glyphscope.report.views import DatasetView, FigureView, PaperSummary, SectionView
from glyphscope.sections.claim_views import build_claim_views
from glyphscope.sections.paper_summary import (
    format_paper_summary,
    serialize_paper_summary,
    summarise_papers,
)
from glyphscope.sections.section import Figure, Section
from glyphscope.sections.summary import (
    CommandFormatter,
    ReportSummary,
    format_summaries,
    serialize_summaries,
)
from glyphscope.sections.table_definitions import TABLE_DEFINITIONS

_MAX_TABLE_ROWS = 25


@dataclass(frozen=True)
class Report:
    """The results of a study or an audit, from which the page is rendered."""

    summaries: Sequence[ReportSummary]
    sections: Sequence[Section]
    # Maps (dataset name or "comparison", figure name) to a PNG.
    read_figure_png: Callable[[str, str], bytes]
    config: Mapping[str, Any]
    commands: CommandFormatter = CommandFormatter()
    claims: pd.DataFrame | None = None
    costs: Sequence[Mapping[str, Any]] = ()
    withdrawn: Mapping[str, Sequence[Decision]] = field(default_factory=dict)  # by dataset name

    @cached_property
    def paper_summary(self) -> PaperSummary | None:
        datasets = [summary.dataset for summary in self.summaries]
        return summarise_papers(datasets, self.sections, self.claims)


def _build_figure_views(
    report: Report, directory: str, section: Section, figures: Sequence[Figure]
) -> list[FigureView]:
    """Return views of the `figures` that belong in the page and are not placeholders."""
    pngs = {
        figure: report.read_figure_png(directory, figure.name)
        for figure in figures
        if figure.in_page
    }
    return [
        FigureView(
            figure.name,
            figure.title,
            to_png_data_url(png),
            section.read_caption(figure),
            figure.name if figure is section.comparison else figure.table,
            anchor=f"figure-{directory}-{figure.name}",
        )
        for figure, png in pngs.items()
        if not is_placeholder_png(png)
    ]


def _build_section_view(report: Report, summary: ReportSummary, section: Section) -> SectionView:
    dataset = summary.dataset
    parts = summary.parts_by_section.get(section.name, [])
    result = dataset.results[section.name]
    figures = () if result.not_possible else section.figures
    displayed_names = () if result.not_possible else section.shown_tables
    table_names = [] if result.not_possible else section.tables
    return SectionView(
        name=section.name,
        title=section.title,
        description=section.about,
        group="paper" if section.paper else "baseline" if section.is_baseline else "audit",
        sentences=section.render_findings(result),
        matrices=[part for part in parts if isinstance(part, Matrix)],
        listings=[part for part in parts if isinstance(part, Listing)],
        figures=_build_figure_views(report, dataset.name, section, figures),
        displayed_tables={
            name: build_table_view(
                result.tables[name], TABLE_DEFINITIONS.get(name), _MAX_TABLE_ROWS
            )
            for name in displayed_names
        },
        table_names=[name for name in table_names if name in result.tables],
    )


def _build_dataset_view(report: Report, summary: ReportSummary) -> DatasetView:
    dataset = summary.dataset
    return DatasetView(
        name=dataset.name,
        title=dataset.title,
        glyphs=dataset.glyphs,
        parts=[part for parts in summary.parts_by_section.values() for part in parts],
        commands={
            action: report.commands.format_command(action, dataset.name) for action in Action
        },
        reference=dataset.reference,
        headline=summary.headline,
        changes=summary.changes,
        verdict_text=summary.verdict_text,
        is_sound=summary.is_sound,
        check_sentences=summary.check_sentences,
        problems=summary.problems,
        steps=summary.steps,
        remarks=summary.remarks,
        sections=[
            _build_section_view(report, summary, section)
            for section in report.sections
            if section.name in dataset.results and dataset.results[section.name].findings
        ],
        withdrawn=report.withdrawn.get(dataset.name, ()),
    )


def render_report(report: Report) -> str:
    """Return `report` as an HTML page."""
    datasets = [_build_dataset_view(report, summary) for summary in report.summaries]
    section_names = {name for summary in report.summaries for name in summary.dataset.results}
    comparisons = {
        section.name: figure
        for section in report.sections
        if section.comparison and section.name in section_names
        for figure in _build_figure_views(report, "comparison", section, [section.comparison])
    }
    claims = report.claims
    return render_page(
        datasets,
        report.config,
        has_table_files=report.commands.in_study,
        comparisons=comparisons,
        papers=report.paper_summary,
        claims=() if claims is None else build_claim_views(claims, datasets, comparisons),
        costs=report.costs,
    )


def format_report(report: Report) -> str:
    """Return the top of the page as plain text."""
    papers = format_paper_summary(report.paper_summary) if report.paper_summary else ""
    return papers + format_summaries(report.summaries, report.commands)


def serialize_report(report: Report) -> dict[str, Any]:
    """Return the content of `summary.json`."""
    content = serialize_summaries(report.summaries)
    if report.paper_summary:
        content["papers"] = serialize_paper_summary(report.paper_summary, report.claims)
    return content
