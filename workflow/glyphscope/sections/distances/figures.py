from typing import Any

import numpy as np
from matplotlib.patheffects import withStroke

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.papers.first_paper_values import (
    PAPER_CORRECT_DISTANCE,
    PAPER_INCORRECT_DISTANCES,
    PAPER_LABEL,
    PAPER_PATTERN_SIZE,
)
from glyphscope.report.plots.canvas import (
    BLUE,
    GREEN,
    GREY,
    RED,
    Figure,
    format_fraction_label,
    panels,
)
from glyphscope.report.plots.fonts import format_label
from glyphscope.report.plots.image_grid import Cell, Row, draw_image_grid
from glyphscope.sections.result import FigureData

_STYLES: dict[str, dict[str, Any]] = {
    "always right": {"marker": "o", "facecolors": "none", "edgecolors": BLUE, "alpha": 0.45},
    "changes": {"marker": "x", "color": GREEN, "alpha": 0.7},
    "always wrong": {"marker": "^", "color": RED},
}
_MAX_FRACTIONS = 4  # in an image grid


def _plot_mean_distances(axes: Any, data: FigureData) -> None:
    """Mark the means with all prototypes, and the paper's if patterns have the paper's size."""
    correct, incorrect = (data.result.estimates[name].value for name in ("correct", "incorrect"))
    outline = [withStroke(linewidth=4.5, foreground="white")]
    if data.glyphs.size == PAPER_PATTERN_SIZE:
        low, high = PAPER_INCORRECT_DISTANCES
        axes.plot(
            [PAPER_CORRECT_DISTANCE] * 2,
            PAPER_INCORRECT_DISTANCES,
            color="black",
            linewidth=2,
            path_effects=outline,
            label=f"{PAPER_LABEL}'s mean: {PAPER_CORRECT_DISTANCE}, {low} to {high}",
        )
    label = f"mean at 100%: {correct:.0f}, {incorrect:.0f}"
    axes.plot(correct, incorrect, "D", color="gold", markeredgecolor="black", label=label)


def distances(data: FigureData) -> Figure:
    table = data.table
    by_fraction = table.groupby("fraction")
    limit = 1.05 * table[["correct", "incorrect"]].max(axis=None) + 1
    if data.glyphs.size == PAPER_PATTERN_SIZE:
        limit = max(limit, 1.05 * max(PAPER_INCORRECT_DISTANCES))
    column_count = 2 if len(by_fraction) == 4 else min(3, len(by_fraction))
    row_count = -(-len(by_fraction) // column_count)
    figure, grid = panels(
        column_count,
        row_count * min(3, 6.4 / column_count) + 1.6,
        row_count,
        sharex=True,
        sharey=True,
        squeeze=False,
    )
    for axes in grid.flat[len(by_fraction) :]:
        axes.remove()
    for axes, (fraction, points) in zip(grid.flat, by_fraction, strict=False):
        axes.plot([0, limit], [0, limit], color=GREY, linewidth=0.8)
        for marker, style in _STYLES.items():
            marker_points = points[points["marker"] == marker]
            axes.scatter(
                marker_points["correct"],
                marker_points["incorrect"],
                s=11,
                linewidths=0.6,
                label=marker,
                **style,
            )
        highlighted = points[points["falls_most"] & (len(by_fraction) > 1)]
        label = "incorrect distance falls most"
        axes.scatter(
            highlighted["correct"],
            highlighted["incorrect"],
            s=45,
            c="black",
            marker="s",
            edgecolors="white",
            label=label,
        )
        title = f"{format_fraction_label(fraction)} of the patterns"
        axes.set(
            xlim=(0, limit), ylim=(0, limit), aspect="equal", title=title, xlabel="correct (pixels)"
        )
        axes.set_ylabel("incorrect (pixels)")
        axes.label_outer()
    last_axes = grid.flat[len(by_fraction) - 1]
    _plot_mean_distances(last_axes, data)
    figure.legend(*last_axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _make_cell(
    glyphs: Glyphs, pattern: int, distance: int | None = None, is_marked: bool = False
) -> Cell:
    label = format_label(glyphs.get_label(pattern))
    return Cell(
        glyphs.unpack_bitmaps([pattern])[0],
        label if distance is None else f"{label}\n{distance}",
        is_marked,
    )


def neighbours(data: FigureData) -> Figure:
    glyphs = data.glyphs
    table = data.table
    fractions = np.unique(table["fraction"])[-_MAX_FRACTIONS:]
    rows = []
    names = []
    for pattern, pattern_rows in table[table["fraction"].isin(fractions)].groupby(
        "pattern", sort=False
    ):
        row = [_make_cell(glyphs, pattern)]
        for entry in pattern_rows.itertuples():
            row.append(_make_cell(glyphs, entry.correct_pattern, entry.correct))
            row.append(
                _make_cell(
                    glyphs,
                    entry.incorrect_pattern,
                    entry.incorrect,
                    entry.incorrect < entry.correct,
                )
            )
        rows.append(row)
        names.append("(a) recognised" if pattern_rows["recognised"].iloc[0] else "(b) misread")
    headers = [
        f"{format_fraction_label(fraction)}\n{side}"
        for fraction in fractions
        for side in ("correct", "incorrect")
    ]
    return draw_image_grid(rows, names, ["input", *headers])


def twenty_nearest(data: FigureData) -> Figure:
    glyphs = data.glyphs
    rows: list[Row] = []
    names = []
    for (role, fraction, pattern), neighbor_rows in data.table.groupby(
        ["role", "fraction", "pattern"]
    ):
        incorrect_mask = (
            glyphs.label_codes[neighbor_rows["neighbour"]] != glyphs.label_codes[pattern]
        )
        nearest = [
            Cell(image, "", is_incorrect)
            for image, is_incorrect in zip(
                glyphs.unpack_bitmaps(neighbor_rows["neighbour"]), incorrect_mask, strict=True
            )
        ]
        rows.append([Cell(glyphs.unpack_bitmaps([pattern])[0]), None, *nearest])
        names.append(
            f"{role} {format_label(glyphs.get_label(pattern))}, {format_fraction_label(fraction)}"
        )
    return draw_image_grid(rows, names, ["input", "", *map(str, range(1, max(map(len, rows)) - 1))])
