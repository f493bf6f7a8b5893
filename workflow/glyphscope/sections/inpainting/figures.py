import numpy as np

from glyphscope.report.plots.canvas import (
    MARKERS,
    Figure,
    compute_error_bars,
    format_fraction_label,
    panels,
    percent,
)
from glyphscope.report.plots.image_grid import Cell, draw_image_grid
from glyphscope.sections.result import FigureData


def inpainting(data: FigureData) -> Figure:
    examples = data.result.arrays
    fractions = np.unique(data.table["fraction"])
    fills = examples["fills"]  # fractions x methods x examples
    hole = examples["hole"]
    rows = [
        [
            Cell(image),
            Cell(np.where(hole, 0.3, image)),
            *(Cell(fill) for pair in fills[:, :, index] for fill in pair),
        ]
        for index, image in enumerate(data.glyphs.unpack_bitmaps(examples["patterns"]))
    ]
    headers = [
        f"{format_fraction_label(fraction)}\n{method}"
        for fraction in fractions
        for method in ("nearest", "mean of 10")
    ]
    return draw_image_grid(rows, column_names=["original", "input", *headers])


def inpainting_scores(data: FigureData) -> Figure:
    figure, axes = panels(height=3)
    for (fill, scores), marker in zip(
        data.table.groupby("fill", sort=False), MARKERS, strict=False
    ):
        names = [format_fraction_label(fraction) for fraction in scores["fraction"]]
        axes.errorbar(
            names,
            scores["wrong_pixels"],
            compute_error_bars(scores, "wrong_pixels"),
            marker=marker,
            label=fill,
        )
    axes.set(xlabel="prototypes (share of the set)", ylabel="wrong pixels", ylim=(0, None))
    percent(axes.yaxis)
    figure.legend(title="filled from", loc="outside right center")
    return figure
