from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from glyphscope.papers.first_paper_values import (
    PAPER_LABEL,
    PAPER_MIN_OUTLIER_FRACTION,
    PAPER_OUTLIER_K,
    PAPER_OUTLIERS_PER_ERROR,
)
from glyphscope.report.plots.canvas import (
    GREY,
    MARKERS,
    Figure,
    draw_placeholder,
    format_fraction_label,
    panels,
    set_log_scale,
)
from glyphscope.report.plots.fonts import format_label
from glyphscope.report.plots.image_grid import Cell, draw_gallery
from glyphscope.sections.result import FigureData

_GALLERY_SIZE = 84


def _plot_paper_values(axes: Any, full_counts: pd.Series, query_count: int) -> None:
    """Draw the paper's two values, scaled to `query_count` and to the errors in `full_counts`."""
    if PAPER_OUTLIER_K in full_counts.index and full_counts[1] > 0:
        # A stem joins the paper's value to ours, since the marker may fall on another line.
        axes.plot(
            [PAPER_OUTLIER_K] * 2,
            [PAPER_OUTLIERS_PER_ERROR * full_counts[1], full_counts[PAPER_OUTLIER_K]],
            marker="*",
            markevery=[0],
            markersize=10,
            color=axes.lines[-1].get_color(),
            markeredgecolor="black",
            linestyle=":",
            label=f"{PAPER_LABEL}: half of the errors at 100%",
        )
    axes.axhline(
        PAPER_MIN_OUTLIER_FRACTION * query_count,
        color=GREY,
        linestyle="-.",
        label=f"{PAPER_LABEL}: floor, {PAPER_MIN_OUTLIER_FRACTION:.3%} of the patterns",
    )


def outlier_counts(data: FigureData) -> Figure:
    counts = data.table.pivot_table("count", "k", "fraction")
    if not counts.any(axis=None):
        return draw_placeholder("No pattern is an outlier.")
    figure, axes = panels(height=4.2)
    for fraction, marker in zip(counts, cycle(MARKERS), strict=False):
        axes.plot(
            counts[fraction].where(counts[fraction] > 0),
            marker=marker,
            label=f"{format_fraction_label(fraction)} as prototypes",
        )
    query_count = data.result.arrays["query_count"].item()
    _plot_paper_values(axes, counts[counts.columns[-1]], query_count)
    set_log_scale(axes.yaxis, np.append(counts, PAPER_MIN_OUTLIER_FRACTION * query_count))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="k (neighbours)", ylabel="outliers (patterns)")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def outlier_gallery(data: FigureData) -> Figure:
    table = data.table
    if table.empty:
        return draw_placeholder(f"No pattern is an outlier at k = {data.result.arrays['k']}.")
    sample = table.sample(min(_GALLERY_SIZE, len(table)), random_state=0)
    sample = sample.iloc[data.glyphs.label_codes[sample["pattern"]].argsort(kind="stable")]
    captions = [
        f"{format_label(row.label)}→{format_label(row.other_label)}" for row in sample.itertuples()
    ]
    return draw_gallery(list(map(Cell, data.glyphs.unpack_bitmaps(sample["pattern"]), captions)))
