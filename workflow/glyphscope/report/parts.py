"""The records that a section's `page.py` contributes to the report, besides findings and figures.

Images are identified by their input row. A row of a field set's reference is encoded as `-1 - row`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from glyphscope.report.formatting import format_count

MAX_GALLERY_SIZE = 60  # images per gallery
MAX_GALLERY_COUNT = 200  # galleries per listing
MAJOR_HARM = 0.01  # fraction of the results; a dataset with this total harm is not sound


@dataclass(frozen=True, eq=False)
class Gallery:
    title: str
    rows: Sequence[int]
    total: int  # the number of matching images; `rows` may be only the first of them
    table: str  # the table that lists them all by id; empty if `rows` are only examples
    notes: Sequence[str] = ()  # empty, or one per row
    is_paired: bool = False  # consecutive rows form pairs, which the page keeps side by side
    classes: Sequence[str] = ()  # the page shows examples of each, for comparison

    @classmethod
    def from_table(
        cls,
        title: str,
        images: pd.DataFrame,
        table: str,
        note: str = "",
        classes: Sequence[str] = (),
    ) -> "Gallery":
        """Build a gallery from the first rows of `images`, which must have the column `row`.

        `note` is a format string over the columns of `images`, such as "read as {predicted}".
        """
        first_images = images.head(MAX_GALLERY_SIZE)
        notes = (
            [note.format_map(record) for record in first_images.to_dict("records")] if note else ()
        )
        return cls(title, first_images["row"].tolist(), len(images), table, notes, classes=classes)


def build_pair_gallery(
    title: str, rows: np.ndarray, original_rows: np.ndarray, table: str
) -> Gallery:
    """Return a gallery that alternates each of `rows` with its entry in `original_rows`."""
    interleaved_rows = np.column_stack([rows, original_rows]).ravel()[:MAX_GALLERY_SIZE].tolist()
    return Gallery(
        title,
        interleaved_rows,
        2 * len(rows),
        table,
        ["a duplicate", "of this"] * (len(interleaved_rows) // 2),
        is_paired=True,
    )


class Action(Enum):
    """The type of command that the report suggests for a problem or a step."""

    CORRECT = auto()
    EXPORT = auto()
    SPLIT_ANEW = auto()
    AUDIT = auto()


@dataclass(frozen=True)
class Problem:
    title: str  # includes the count
    text: str  # the consequence
    step: str  # the remedy
    harm: float  # the approximate fraction of the results that it invalidates
    gallery: Gallery | None = None
    queue: str = ""  # the name of its review queue
    action: Action | None = None
    id: str = ""  # a stable identifier; defaults to the section's name
    values: Mapping[str, Any] = field(default_factory=dict)  # the numeric values in `title`
    explains: Sequence[str] = ()  # ids of the problems that are its symptoms, and rank below it
    is_major: bool = False  # prevents the verdict `sound` regardless of `harm`

    @property
    def severity(self) -> Literal["major", "minor"]:
        return "major" if self.is_major or self.harm >= MAJOR_HARM else "minor"


@dataclass(frozen=True)
class Step:
    """A recommended action that does not correspond to a problem."""

    step: str
    queue: str = ""
    action: Action | None = None


class Score(NamedTuple):
    """A metric at the top of the report."""

    name: str
    value: str
    detail: str = ""
    rules_out: str = ""  # the defect that this score checks for, as the verdict names it
    is_unchecked: bool = False  # True if the evidence is too weak for the verdict `sound`
    values: Mapping[str, Any] = MappingProxyType({})  # the numeric values in `value` and `detail`


class Line(NamedTuple):
    cells: Sequence[str]  # the first cell is the link to `gallery`
    gallery: Gallery
    bar: float | None = None  # the bar's length, relative to the listing's maximum


@dataclass(frozen=True)
class Listing:
    """A table in which each line links to a gallery."""

    title: str
    columns: Sequence[str]
    lines: Sequence[Line]
    total: int
    table: str
    previews: int = 6  # thumbnails per line


@dataclass(frozen=True)
class Matrix:
    """A confusion matrix. `cells` maps (label, predicted label) to a gallery."""

    classes: Sequence[str]
    cells: dict[tuple[str, str], Gallery]


class Item(NamedTuple):
    row: int
    note: str
    suggested: str = ""
    twin: int | None = None  # the row of its duplicate
    neighbours: Sequence[int] = ()


@dataclass(frozen=True)
class Queue:
    """A list of images to review for the same reason."""

    name: str
    advice: str
    total: int
    table: str
    items: Sequence[Item] = field(default_factory=list)
    is_batch: bool = False  # the items share one cause, so the review offers them as one decision


@dataclass(frozen=True)
class Flags:
    """Warnings about single images, which every gallery of the dataset displays."""

    text_by_row: Mapping[int, str]


Part = Problem | Step | Score | Listing | Matrix | Queue | Flags


def build_junk_problem(
    images: pd.DataFrame, junk_count: int, junk_fraction: float, table: str
) -> Problem:
    return Problem(
        f"{format_count(junk_count, 'image shows', 'images show')} no character",
        "They are blank, solid or noise, and a recogniser would learn them as characters.",
        "Drop them in the review, download your decisions, and apply them.",
        2 * junk_fraction,
        replace(Gallery.from_table("Junk", images, table), total=junk_count),
        "Junk",
        Action.CORRECT,
        id="junk",
        values={"count": junk_count},
    )
