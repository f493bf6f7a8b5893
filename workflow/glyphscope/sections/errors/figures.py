import numpy as np

from glyphscope.report.plots.canvas import (
    Figure,
    class_axis,
    draw_placeholder,
    panels,
    percent,
    plot_class_errors,
)
from glyphscope.report.plots.fonts import format_label
from glyphscope.report.plots.image_grid import draw_image_grid, make_pair_row
from glyphscope.sections.result import FigureData

_MAX_CLASSES = 24


def class_errors(data: FigureData) -> Figure:
    return plot_class_errors(data.table, "1-NN error")


def class_pairs(data: FigureData) -> Figure:
    if data.table.empty:
        return draw_placeholder("There is no other class to be read as.")
    table = data.table
    top_classes = set(
        list(dict.fromkeys(table[["label", "other_label"]].to_numpy().ravel()))[:_MAX_CLASSES]
    )
    classes = [label for label in data.glyphs.classes if label in top_classes]
    figure, all_axes = panels(2, 4.4)
    for axes, column, title in zip(
        all_axes, ("closest", "overlap"), ("nearest other class", "misread as"), strict=True
    ):
        matrix = table.pivot(index="label", columns="other_label", values=column)
        values = matrix.reindex(index=classes, columns=classes).fillna(0).to_numpy()
        image = axes.imshow(values, cmap="Blues", vmin=0, vmax=values.max() or 1)
        class_axis(axes.xaxis, classes, max_characters=30)
        class_axis(axes.yaxis, classes)
        axes.set(xlabel=title, ylabel="class")
        axes.grid(False)
        colorbar = figure.colorbar(
            image, location="bottom", shrink=0.85, label="share of the class"
        )
        colorbar.ax.locator_params(nbins=5)
        percent(colorbar.ax.xaxis)
    return figure


def closest_pairs(data: FigureData) -> Figure:
    if data.table.empty:
        return draw_placeholder("There is no other class to be read as.")
    by_classes = data.table.groupby(["label", "other_label"], sort=False)
    rows = [make_pair_row(data.glyphs, pairs) for _, pairs in by_classes]
    return draw_image_grid(
        rows,
        [
            f"{format_label(label)} and {format_label(other_label)}"
            for (label, other_label), _ in by_classes
        ],
    )


def group_errors(data: FigureData) -> Figure:
    table = data.table
    if table.empty:
        return draw_placeholder(
            "This set has no groups, so its error is optimistic for new writers or fonts."
        )
    figure, axes = panels(height=2.8)
    axes.stairs(table["error"], fill=True, alpha=0.45, label="the group left out")
    axes.plot(
        np.arange(len(table)) + 0.5,
        table["error_plain"],
        ".",
        ms=3,
        label="only the image left out",
    )
    axes.set(xlabel="groups", ylabel="1-NN error", xlim=(0, len(table)))
    axes.locator_params("x", integer=True)
    percent(axes.yaxis)
    axes.legend()
    return figure
