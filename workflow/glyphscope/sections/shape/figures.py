from itertools import cycle

import pandas as pd

from glyphscope.report.plots.canvas import (
    GREY,
    MARKERS,
    Figure,
    class_axis,
    compute_error_bars,
    draw_placeholder,
    panels,
    set_log_scale,
)
from glyphscope.report.plots.fonts import replace_missing_characters
from glyphscope.sections.result import FigureData


def gaussian(data: FigureData) -> Figure:
    table = data.table
    if table.empty:
        return draw_placeholder(
            "No class has the 60 distinct patterns, from two or more groups, that this needs."
        )
    figure, axes = panels(height=2.8)
    axes.axhline(1, color=GREY, label="a Gaussian class")
    axes.errorbar(
        range(len(table)),
        table["ratio"],
        compute_error_bars(table, "ratio"),
        fmt="o",
        label="measured",
    )
    class_axis(axes.xaxis, table["label"])
    axes.set(xlabel="class", ylabel="ratio of distances")
    figure.legend(loc="outside right center")
    return figure


def dimensions(table: pd.DataFrame) -> Figure:
    if table.empty:
        return draw_placeholder("No set has the 250 distinct patterns that the estimate needs.")
    figure, axes = panels(height=3)
    for (name, dataset_rows), marker in zip(
        table.groupby("data", sort=False), cycle(MARKERS), strict=False
    ):
        axes.errorbar(
            dataset_rows["patterns"],
            dataset_rows["dimension"],
            compute_error_bars(dataset_rows, "dimension"),
            marker=marker,
            label=f" {replace_missing_characters(name)}",
        )
    set_log_scale(axes.xaxis, table["patterns"])
    axes.set(xlabel="patterns in the sample", ylabel="dimensions", ylim=(0, None))
    figure.legend(loc="outside right center")
    return figure
