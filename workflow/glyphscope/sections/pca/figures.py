from collections.abc import Mapping
from itertools import cycle
from typing import Any

import pandas as pd

from glyphscope.papers.display_names import get_classifier_legend_label
from glyphscope.papers.pca import LEADING_COMPONENT_COUNT
from glyphscope.report.plots.canvas import (
    GREY,
    MARKERS,
    Figure,
    draw_placeholder,
    panels,
    percent,
    set_log_scale,
)
from glyphscope.report.plots.fonts import format_label, replace_missing_characters
from glyphscope.sections.result import FigureData, select_findings


def projection(data: FigureData) -> Figure:
    figure, axes = panels(height=4)
    for (label, points), marker in zip(data.table.groupby("label"), "o^", strict=False):
        axes.scatter(
            points["first"],
            points["second"],
            s=12,
            marker=marker,
            alpha=0.6,
            lw=0,
            label=f" {format_label(label)}",
        )
    axes.set(xlabel="first component (grey levels)", ylabel="second component (grey levels)")
    figure.legend(title="class", loc="outside right center")
    return figure


def _draw_knee(axes: Any, table: pd.DataFrame, values: Mapping[str, Any]) -> None:
    """Draw the judged curve, and the knee and the paper's value from the finding's `values`."""
    judged = table[table["classifier"] != "polynomial_svm_constant"]
    mean_accuracy = judged.groupby("components")["accuracy"].mean()
    axes.plot(mean_accuracy, color="black", label="mean of the classifiers (judged)")
    knee, low, high = values["knee"]
    axes.errorbar(
        knee,
        values["accuracy"],
        xerr=[[knee - low], [high - knee]],
        fmt="*",
        color="black",
        markersize=10,
        capsize=4,
        label=f"knee: {knee:.3g} ({low:.3g} to {high:.3g})",
    )
    if paper_knee := values["paper_knee"]:
        axes.axvline(paper_knee, color=GREY, linestyle=":", label=f"Margulis: about {paper_knee}")


def components(data: FigureData) -> Figure:
    table = data.table
    figure, axes = panels(height=4.8)
    for (name, sweep), marker in zip(
        table.groupby("classifier", sort=False), cycle(MARKERS), strict=False
    ):
        label = get_classifier_legend_label(name) + (
            "" if sweep["converged"].all() else "\n(did not always converge)"
        )
        [line] = axes.plot(
            sweep["components"], sweep["accuracy"], marker=marker, label=label, lw=1, markersize=4
        )
        axes.fill_between(
            sweep["components"],
            sweep["low"],
            sweep["high"],
            color=line.get_color(),
            alpha=0.12,
            lw=0,
        )
    for finding in select_findings(data.result, "knee"):
        _draw_knee(axes, table, finding.values)
    set_log_scale(axes.xaxis, table["components"])
    percent(axes.yaxis)
    axes.set(xlabel="principal components", ylabel="test accuracy")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def spectra(table: pd.DataFrame) -> Figure:
    if table.empty:
        return draw_placeholder("No set is large enough for principal components.")
    figure, axes = panels()
    for (name, dataset_rows), marker in zip(
        table.groupby("data", sort=False), cycle(MARKERS), strict=False
    ):
        leading_share = dataset_rows["share"].head(LEADING_COMPONENT_COUNT).sum()
        axes.plot(
            dataset_rows["component"],
            dataset_rows["share"],
            marker=marker,
            label=f" {replace_missing_characters(name)}: {leading_share:.1%}",
        )
    axes.set(xlabel="component", ylabel="explained variance ratio", ylim=(0, None))
    percent(axes.yaxis)
    axes.axvspan(0.5, LEADING_COMPONENT_COUNT + 0.5, color=GREY, alpha=0.12, lw=0)
    axes.legend(title=f"variance in the first {LEADING_COMPONENT_COUNT} components")
    return figure
