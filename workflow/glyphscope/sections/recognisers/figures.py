import pandas as pd

from glyphscope.report.plots.canvas import (
    Figure,
    compute_error_bars,
    draw_placeholder,
    panels,
    percent,
    plot_class_errors,
)
from glyphscope.report.plots.fonts import format_label, replace_missing_characters
from glyphscope.report.plots.image_grid import draw_image_grid, make_grey_cells
from glyphscope.sections.result import FigureData

_MAX_CONFUSIONS = 8
_EXAMPLE_COUNT = 12


def _select_best_recogniser_rows(data: FigureData) -> pd.DataFrame:
    """Return the rows of `data.table` for the recogniser with the lowest error."""
    return data.table[
        data.table["recogniser"] == data.result.tables["recognisers"]["recogniser"][0]
    ]


def recognisers(data: FigureData) -> Figure:
    table = data.table
    figure, axes = panels(height=1.1 + 0.35 * len(table))
    axes.barh(range(len(table)), table["error"], 0.6, xerr=compute_error_bars(table, "error"))
    axes.set_yticks(range(len(table)), list(map(replace_missing_characters, table["recogniser"])))
    axes.set(xlabel="error on held-out images", ylim=(len(table) - 0.5, -0.5))
    percent(axes.xaxis)
    return figure


def risk_coverage(data: FigureData) -> Figure:
    figure, axes = panels()
    for name, curve in data.table.groupby("recogniser", sort=False):
        label = replace_missing_characters(name)
        marker = "o" if len(curve) == 1 else ""  # a recogniser that gives no probabilities
        [line] = axes.plot(curve["coverage"], curve["error"], marker=marker, label=label)
        axes.fill_between(
            curve["coverage"],
            curve["error"],
            curve["error_bound"],
            color=line.get_color(),
            alpha=0.15,
            linewidth=0,
        )
    target_error = data.table["target_error"].iloc[0]
    axes.axhline(target_error, color="0.3", linestyle="--", linewidth=1, label="target")
    max_error = min(max(1.3 * data.table["error"].max(), 3 * target_error), 1)
    axes.set(xlabel="images accepted (coverage)", ylabel="error on accepted images")
    axes.set(xlim=(0, 1.01), ylim=(-0.02 * max_error, max_error))  # shows an error of 0
    percent(axes.xaxis)
    percent(axes.yaxis)
    axes.legend()
    return figure


def recogniser_classes(data: FigureData) -> Figure:
    return plot_class_errors(_select_best_recogniser_rows(data))


def misread(data: FigureData) -> Figure:
    pairs = _select_best_recogniser_rows(data).groupby(["label", "predicted"], sort=False)[
        "pattern"
    ]
    if not len(pairs):
        return draw_placeholder("It misreads no image.")
    rows = []
    names = []
    for (label, predicted), patterns in sorted(pairs, key=lambda pair: -len(pair[1]))[
        :_MAX_CONFUSIONS
    ]:
        rows.append(
            make_grey_cells(data.glyphs.read_grey_images(patterns.to_numpy()[:_EXAMPLE_COUNT]))
        )
        names.append(f"{format_label(label)} as {format_label(predicted)} ({len(patterns):,})")
    return draw_image_grid(rows, names)
