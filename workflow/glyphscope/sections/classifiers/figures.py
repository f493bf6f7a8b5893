import numpy as np

from glyphscope.papers.display_names import get_classifier_legend_label
from glyphscope.papers.margulis_values import PAPER_K
from glyphscope.report.plots.canvas import (
    GREY,
    Figure,
    compute_error_bars,
    draw_placeholder,
    panels,
    percent,
)
from glyphscope.sections.result import FigureData


def classifiers(data: FigureData) -> Figure:
    table = data.table
    figure, axes = panels(height=1.3 + 0.4 * len(table))
    positions = np.arange(len(table))
    is_strict_different = not table["error_strict"].equals(table["error"])
    plain_positions = positions - (0.13 if is_strict_different else 0.0)
    axes.errorbar(
        table["error"],
        plain_positions,
        xerr=compute_error_bars(table, "error"),
        fmt="o",
        label="random split (judged)",
    )
    if is_strict_different and table["error_strict"].notna().all():
        axes.errorbar(
            table["error_strict"],
            positions + 0.13,
            xerr=compute_error_bars(table, "error_strict", "low_strict", "high_strict"),
            fmt="s",
            label="groups and copies kept apart",
        )
    if table["paper_error"].notna().any():
        axes.errorbar(
            table["paper_error"], plain_positions, fmt="x", color="black", label="Margulis, Table 1"
        )
    if len(axes.containers) > 1:
        figure.legend(loc="outside lower center", ncols=3)
    names = [
        get_classifier_legend_label(row.classifier)
        + ("" if row.converged else "\n(did not converge)")
        for row in table.itertuples()
    ]
    axes.set_yticks(positions, names)
    axes.set(xlabel="test error", xlim=(0, None), ylim=(len(table) - 0.5, -0.5))
    percent(axes.xaxis)
    return figure


def k_choice(data: FigureData) -> Figure:
    table = data.table
    if table.empty:
        return draw_placeholder("kNN is not among the classifiers.")
    figure, axes = panels(height=2.8)
    axes.errorbar(
        table["k"], table["error"], compute_error_bars(table, "error"), marker="o", label="test"
    )
    axes.plot(table["k"], table["cv_error"], "s--", label="cross-validation")
    compared = table[table["compared"]]
    if len(compared):
        axes.plot(
            compared["k"],
            compared["error"],
            "o",
            color="black",
            fillstyle="none",
            markersize=12,
            label="best small and\nbest large k (judged)",
        )
    axes.axvline(PAPER_K, color=GREY, linestyle=":", label=f"Margulis: k = {PAPER_K}")
    axes.margins(y=0.3)
    axes.set(xlabel="k (neighbours)", ylabel="error", xticks=table["k"], ylim=(0, None))
    percent(axes.yaxis)
    figure.legend(loc="outside right center")
    return figure
