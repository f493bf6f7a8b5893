"""The plain records from which the page is rendered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.io.corrections import Decision
from glyphscope.papers.citations import Citation
from glyphscope.report.parts import (
    Action,
    Listing,
    Matrix,
    Part,
    Problem,
    Step,
)
from glyphscope.report.table_display import TableView

# The part of the page that a section is in.
SectionGroup = Literal["paper", "audit", "baseline"]


@dataclass(frozen=True)
class FigureView:
    name: str
    title: str
    data_url: str
    caption: str
    table_name: str | None
    anchor: str  # its element id in the page


@dataclass(frozen=True)
class SectionView:
    """The page's content for one section of one dataset."""

    name: str
    title: str
    description: str
    group: SectionGroup
    sentences: Sequence[str]
    matrices: Sequence[Matrix]
    listings: Sequence[Listing]
    figures: Sequence[FigureView]
    displayed_tables: Mapping[str, TableView]
    table_names: Sequence[str]  # all the tables to link to


@dataclass(frozen=True)
class DatasetView:
    """The page's content for one dataset."""

    name: str
    title: str
    glyphs: Glyphs
    parts: Sequence[Part]  # of all sections
    commands: Mapping[Action, str]
    reference: Glyphs | None = None
    headline: str = ""
    changes: Sequence[str] = ()
    verdict_text: str = ""
    is_sound: bool = False
    check_sentences: Sequence[str] = ()
    problems: Sequence[Problem] = ()  # in display order
    steps: Sequence[Step] = ()
    remarks: Sequence[str] = ()
    sections: Sequence[SectionView] = ()
    withdrawn: Sequence[Decision] = ()


class Headline(NamedTuple):
    """The first finding of a section on one dataset."""

    dataset_name: str
    dataset_title: str
    text: str


class MainResult(NamedTuple):
    section: str
    title: str
    source: str  # the paper, and its figure or table
    headlines: Sequence[Headline] = ()


class PaperSummary(NamedTuple):
    citations: Sequence[Citation]
    verdict_counts: Mapping[str, Mapping[str, int]]  # by the paper's short name, then by verdict
    main_results: Sequence[MainResult]


class Link(NamedTuple):
    text: str
    anchor: str


class VerdictView(NamedTuple):
    """The outcome of a claim on one dataset. `reason` and `command` are empty if it was tested."""

    verdict: str
    style: str  # a CSS class
    dataset_title: str
    estimate: str
    evidence: Link | None
    reason: str
    command: str


class ClaimView(NamedTuple):
    id: str
    text: str
    paper: str
    measure: str
    accepted_range: str
    verdicts: Sequence[VerdictView]
