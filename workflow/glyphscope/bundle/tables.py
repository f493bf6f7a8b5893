"""The bundle's tables, as booktabs `tabular` environments."""

import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd

from glyphscope.bundle.contents import Item
from glyphscope.bundle.latex import format_code_point, render_template
from glyphscope.papers.citations import MARGULIS
from glyphscope.papers.display_names import get_classifier_legend_label
from glyphscope.papers.margulis_values import PAPER_ERRORS, PAPER_FULL_MNIST_ERROR
from glyphscope.report.formatting import format_count
from glyphscope.report.plots.canvas import format_fraction_label
from glyphscope.sections.result import DatasetResult

_MISSING = "–"
_NOT_POSSIBLE = "not possible"
_UNCONVERGED_MARK = "†"
# Limits that keep the table of class sizes legible on one page.
_MAX_ROW_CHARACTERS = 90
_MAX_CLASSES_PER_ROW = 10
_MAX_CLASS_ROWS = 15

Row = Sequence[str]


class Table(NamedTuple):
    """The values of `table.tex`. The first column is left-aligned, and the others right-aligned."""

    header: Row
    blocks: Sequence[Sequence[Row]]  # a rule separates each from the previous one
    column_groups: Sequence[tuple[str, int]] = ()  # the name and column count of each
    notes: Sequence[str] = ()

    @property
    def note_lines(self) -> list[str]:
        return [line for note in self.notes for line in textwrap.wrap(note, _MAX_ROW_CHARACTERS)]


def _get_table(item: Item, dataset: DatasetResult) -> pd.DataFrame:
    return dataset.results[item.section].tables[item.source]


def _describe_failure(item: Item, dataset: DatasetResult) -> str:
    """Return the sentence of the analysis that raised `NotPossible`, its only `str` finding."""
    findings = dataset.results[item.section].findings
    reason = next((finding for finding in findings if isinstance(finding, str)), _NOT_POSSIBLE)
    return f"{dataset.title}: {reason}"


def _list_synthetic_notes(dataset: DatasetResult) -> list[str]:
    return ["Synthetic data."] if dataset.glyphs.summary.synthetic else []


def _format_label(label: str) -> str:
    return label if label.strip() else " ".join(map(format_code_point, label))


def _tabulate_class_sizes(item: Item, datasets: Sequence[DatasetResult]) -> Table:
    [dataset] = datasets
    table = _get_table(item, dataset)
    if table.empty:
        return Table([_NOT_POSSIBLE], [], notes=[f"{dataset.title} has no labels."])
    table = table.assign(label=table["label"].map(_format_label))
    # The width of a label's fallback, such as [U+3042], bounds that of any glyph.
    label_width = max(
        sum(1 if character.isascii() else 8 for character in label) for label in table["label"]
    )
    column_count = max(1, min(_MAX_CLASSES_PER_ROW, _MAX_ROW_CHARACTERS // label_width, len(table)))
    shown = table.nlargest(column_count * _MAX_CLASS_ROWS, "count").sort_index()
    blocks = []
    for start in range(0, len(shown), column_count):
        classes = shown.iloc[start : start + column_count]
        padding = [""] * (column_count - len(classes))
        counts = [f"{count:,}" for count in classes["count"]]
        blocks.append([["Class", *classes["label"], *padding], ["Patterns", *counts, *padding]])
    pattern_count = format_count(table["count"].sum(), "pattern")
    notes = [f"In total, {pattern_count} in {format_count(len(table), 'class', 'classes')}."]
    if len(shown) < len(table):
        notes.append(f"The {len(shown):,} largest classes are listed.")
    [header, first_counts], *other_blocks = blocks
    notes += _list_synthetic_notes(dataset)
    return Table(header, [[first_counts], *other_blocks], notes=notes)


def _tabulate_outliers(item: Item, datasets: Sequence[DatasetResult]) -> Table:
    [dataset] = datasets
    table = _get_table(item, dataset)
    if table.empty:
        return Table([_NOT_POSSIBLE], [], notes=[_describe_failure(item, dataset)])
    counts = table.drop(columns="synthetic", errors="ignore").set_index("k")
    rows = [
        [str(k), *(_MISSING if pd.isna(count) else f"{count:,.1f}" for count in row)]
        for k, row in counts.iterrows()
    ]
    notes = _list_synthetic_notes(dataset)
    query_count = int(dataset.results[item.section].arrays["query_count"])
    if query_count < len(dataset.glyphs):
        notes.append(f"Among a sample of {format_count(query_count, 'pattern')}.")
    return Table(
        ["k", *(format_fraction_label(float(fraction)) for fraction in counts)],
        [rows],
        [("Prototypes", counts.shape[1])],
        notes,
    )


def _format_error(row: pd.Series) -> str:
    error, low, high = (f"{100 * row[column]:.1f}" for column in ("error", "low", "high"))
    return f"{error} ({low}–{high})" + ("" if row["converged"] else _UNCONVERGED_MARK)


def _list_error_notes(item: Item, datasets: Sequence[DatasetResult]) -> list[str]:
    tables = [_get_table(item, dataset) for dataset in datasets]
    notes = [
        _describe_failure(item, dataset)
        for dataset, table in zip(datasets, tables, strict=True)
        if table.empty
    ]
    if any(not table.empty and not table["converged"].all() for table in tables):
        notes.append(f"{_UNCONVERGED_MARK} A fit did not converge.")
    return notes


def _list_paper_errors(classifier: str) -> list[str]:
    return [
        f"{100 * errors[classifier]:.1f}" if classifier in errors else _MISSING
        for errors in PAPER_ERRORS.values()
    ]


def _tabulate_classifiers(item: Item, datasets: Sequence[DatasetResult]) -> Table:
    tables = [_get_table(item, dataset).set_index("classifier") for dataset in datasets]
    own_classifiers = [name for table in tables for name in table.index]
    error_rows = [
        [
            get_classifier_legend_label(name),
            *(
                _format_error(table.loc[name]) if name in table.index else _MISSING
                for table in tables
            ),
            *_list_paper_errors(name),
        ]
        for name in dict.fromkeys([*PAPER_ERRORS["MNIST"], *own_classifiers])
    ]
    size_rows = [
        [
            heading,
            *(_MISSING if table.empty else f"{table[column].iloc[0]:,.0f}" for table in tables),
            *[""] * len(PAPER_ERRORS),
        ]
        for heading, column in (("training images", "train"), ("test images", "test"))
    ]
    return Table(
        ["Test error (%)", *(dataset.title for dataset in datasets), *PAPER_ERRORS],
        [error_rows, size_rows],
        [("This study", len(datasets)), (MARGULIS.short_name, len(PAPER_ERRORS))],
        _list_error_notes(item, datasets),
    )


def _tabulate_whole_set(item: Item, datasets: Sequence[DatasetResult]) -> Table:
    rows = [
        [dataset.title, f"{row['train']:,.0f}", f"{row['test']:,.0f}", _format_error(row)]
        for dataset in datasets
        for _, row in _get_table(item, dataset).iterrows()
    ]
    paper_row = [f"{MARGULIS.short_name}, MNIST", "", "", f"under {100 * PAPER_FULL_MNIST_ERROR:g}"]
    return Table(
        ["Data", "Training images", "Test images", "Test error (%)"],
        [block for block in (rows, [paper_row]) if block],
        notes=_list_error_notes(item, datasets),
    )


class TableDeclaration(NamedTuple):
    tabulate: Callable[[Item, Sequence[DatasetResult]], Table]
    caption: str


TABLES = {
    "classes": TableDeclaration(
        _tabulate_class_sizes,
        "The number of patterns in each class, after merging, dropping and corrections.",
    ),
    "outlier_table": TableDeclaration(
        _tabulate_outliers,
        "The number of patterns whose k nearest prototypes are all of other classes, by the "
        "fraction of the set that serves as prototypes. Counts are means over the seeds, and "
        "expectations over ties.",
    ),
    "classifiers": TableDeclaration(
        _tabulate_classifiers,
        "Test error of the classifiers, pooled over the seeds, with 95% intervals, beside the "
        "paper's values. The paper heads both of its columns MNIST; the second is notMNIST. Its "
        "values are comparable only with those of the same data set and sample sizes.",
    ),
    "whole_set": TableDeclaration(
        _tabulate_whole_set,
        "Test error of the tuned polynomial SVM with its 95% interval, when it is trained on the "
        "whole training part.",
    ),
}


def render_table(item: Item, datasets: Sequence[DatasetResult]) -> str:
    return render_template("table.tex", table=TABLES[item.source].tabulate(item, datasets))
