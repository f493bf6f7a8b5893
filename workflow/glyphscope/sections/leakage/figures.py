from glyphscope.report.plots.canvas import (
    Figure,
    compute_error_bars,
    create_error_axes,
    draw_placeholder,
)
from glyphscope.sections.result import FigureData


def leakage(data: FigureData) -> Figure:
    table = data.table
    if table["error"].equals(table["error_strict"]):
        return draw_placeholder("Leaving out groups and duplicates changes nothing in this set.")
    figure, axes = create_error_axes(table["prototypes"], table[["error", "error_strict"]])
    strict_error_bars = compute_error_bars(
        table, "error_strict", "error_strict_low", "error_strict_high"
    )
    axes.errorbar(
        table["prototypes"],
        table["error"],
        compute_error_bars(table, "error"),
        fmt="o-",
        label="only the image left out",
    )
    axes.errorbar(
        table["prototypes"],
        table["error_strict"],
        strict_error_bars,
        fmt="s-",
        label="its group and duplicates left out",
    )
    axes.legend()
    return figure
