"""The items of the bundle, and their files. Planning imports this, so it has no slow imports."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from glyphscope.papers.citations import MARGULIS, UCHIDA, Citation
from glyphscope.sections.section import Figure, Section

DOCUMENT_FILE = "paper.tex"
MACROS_FILE = "macros.tex"
VERDICTS_FILE = "verdicts.tex"
PROVENANCE_FILE = "provenance.tex"
COMMON_FILES = (DOCUMENT_FILE, MACROS_FILE, VERDICTS_FILE, PROVENANCE_FILE)


class Item(NamedTuple):
    """A figure or a table of a paper."""

    paper: Citation
    name: str  # the end of its file's stem
    heading: str  # the paper's own number, if it has one
    section: str
    analysis: str  # computes its data
    source: str  # the name of the section's figure or table
    is_table: bool = False
    is_combined: bool = False  # True if one file holds all data sets

    @property
    def stem(self) -> str:
        return f"{self.paper.id}_{self.name}"

    def get_figure(self, section: Section) -> Figure:
        figures = filter(None, (*section.figures, section.comparison))
        return next(figure for figure in figures if figure.name == self.source)


ITEMS = (
    Item(UCHIDA, "table1", "Table 1", "overview", "overview", "classes", is_table=True),
    Item(UCHIDA, "fig1", "Fig. 1", "overview", "overview", "samples"),
    Item(UCHIDA, "fig2", "Fig. 2", "error_law", "error_law", "error_curve"),
    Item(UCHIDA, "fig3", "Fig. 3", "distances", "distances", "distances"),
    Item(UCHIDA, "fig4", "Fig. 4", "distances", "distances", "neighbours"),
    Item(UCHIDA, "fig5", "Fig. 5", "distances", "distances", "twenty_nearest"),
    Item(UCHIDA, "fig6", "Fig. 6", "outliers", "outliers", "outlier_counts"),
    Item(
        UCHIDA,
        "fig6_table",
        "Fig. 6 as a table",
        "outliers",
        "outliers",
        "outlier_table",
        is_table=True,
    ),
    Item(UCHIDA, "fig7", "Fig. 7", "outliers", "outliers", "outlier_gallery"),
    Item(UCHIDA, "fig8", "Fig. 8", "inpainting", "inpainting", "inpainting"),
    Item(MARGULIS, "fig1", "Fig. 1", "overview", "overview", "samples", is_combined=True),
    Item(
        MARGULIS,
        "table1",
        "Table 1",
        "classifiers",
        "classifiers",
        "classifiers",
        is_table=True,
        is_combined=True,
    ),
    Item(
        MARGULIS,
        "k_choice",
        "Choice of k",
        "classifiers",
        "classifiers",
        "k_choice",
        is_combined=True,
    ),
    Item(
        MARGULIS,
        "whole_set",
        "SVM on the whole set",
        "classifiers",
        "whole_set",
        "whole_set",
        is_table=True,
        is_combined=True,
    ),
    Item(MARGULIS, "fig2", "Fig. 2", "pca", "spectrum", "projection"),
    Item(MARGULIS, "fig3", "Fig. 3", "pca", "spectrum", "spectra", is_combined=True),
    Item(MARGULIS, "fig4", "Fig. 4", "pca", "pca", "components", is_combined=True),
)


class ItemFile(NamedTuple):
    item: Item
    stem: str
    dataset_names: Sequence[str]

    @property
    def name(self) -> str:
        return f"{self.stem}.{'tex' if self.item.is_table else 'pdf'}"


def make_dataset_keys(names: Sequence[str]) -> dict[str, str]:
    """Return the key of each data set in file and macro names: its name, or its 1-based position.

    A name is used only if every TeX engine accepts it in both.

    >>> make_dataset_keys(["mnist", "my scans", "2"])
    {'mnist': 'mnist', 'my scans': '2', '2': '3'}
    """
    return {
        name: name if re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name) else str(position)
        for position, name in enumerate(names, 1)
    }


def list_item_files(names_by_analysis: Mapping[str, Sequence[str]]) -> list[ItemFile]:
    """Return the file of each item, or its file for each data set.

    Args:
        names_by_analysis: The data sets of each configured analysis. The first data set's files
            have the item's stem, and the others' end in `-KEY`.
    """
    keys = make_dataset_keys(names_by_analysis.get("overview", ()))
    files = []
    for item in ITEMS:
        if not (names := names_by_analysis.get(item.analysis)):
            continue
        if item.is_combined:
            files.append(ItemFile(item, item.stem, names))
            continue
        files.append(ItemFile(item, item.stem, names[:1]))
        files += [ItemFile(item, f"{item.stem}-{keys[name]}", [name]) for name in names[1:]]
    return files
