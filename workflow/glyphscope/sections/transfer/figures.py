import numpy as np

from glyphscope.report.plots.canvas import (
    GREY,
    Figure,
    compute_error_bars,
    draw_placeholder,
    panels,
    percent,
    plot_class_errors,
)
from glyphscope.report.plots.fonts import replace_missing_characters
from glyphscope.sections.result import FigureData


def transfer(data: FigureData) -> Figure:
    table = data.table
    positions = np.arange(len(table))
    figure, axes = panels(height=1.5 + 0.6 * len(table))
    axes.barh(positions - 0.27, table["home_error"], 0.25, color=GREY, label="reference")
    error_bars = compute_error_bars(table, "estimated_error", "estimated_low", "estimated_high")
    axes.barh(positions, table["estimated_error"], 0.25, xerr=error_bars, label="field, estimated")
    if table["error"].notna().any():
        error_bars = compute_error_bars(table, "error")
        axes.barh(
            positions + 0.27, table["error"], 0.25, xerr=error_bars, label="field, by its labels"
        )
    axes.set_yticks(positions, list(map(replace_missing_characters, table["recogniser"])))
    axes.set(xlabel="error", ylim=(len(table) - 0.5, -0.5))
    percent(axes.xaxis)
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def transfer_classes(data: FigureData) -> Figure:
    if data.table.empty:
        return draw_placeholder("The field has no labels.")
    return plot_class_errors(data.table[data.table["recogniser"] == data.table["recogniser"][0]])
