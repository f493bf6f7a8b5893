from typing import Any

import numpy as np
import pandas as pd

from glyphscope.papers import PAPER_SIZE, SMALLEST_PAPER_SIZE
from glyphscope.papers.first_paper_values import (
    EXTRAPOLATION_FACTOR,
    PAPER_ERROR,
    PAPER_EXPONENT,
    PAPER_EXTRAPOLATED_ERROR,
    PAPER_LABEL,
    PAPER_PREFACTOR,
)
from glyphscope.report.formatting import format_percent
from glyphscope.report.plots.canvas import (
    BLUE,
    GREEN,
    GREY,
    RED,
    Figure,
    create_error_axes,
    plot_measured_errors,
)
from glyphscope.sections.error_law.error_law import JUDGED_LAW
from glyphscope.sections.result import FigureData

_PAPER_SIZES = np.array([SMALLEST_PAPER_SIZE, PAPER_SIZE, EXTRAPOLATION_FACTOR * PAPER_SIZE])
_PAPER_LAW_ERRORS = PAPER_PREFACTOR * _PAPER_SIZES**-PAPER_EXPONENT


def _format_power_law(prefactor: float, exponent: float) -> str:
    return f"${prefactor:.3g}\\,N^{{{-exponent:.3g}}}$"


def _plot_law(axes: Any, table: pd.DataFrame, name: str, colour: str, **line_options: Any) -> None:
    sizes = table["prototypes"]
    axes.plot(sizes, table[name], color=colour, **line_options)
    axes.fill_between(
        sizes, table[f"{name}_low"], table[f"{name}_high"], color=colour, alpha=0.15, lw=0
    )


def _plot_paper_values(axes: Any) -> None:
    formula = _format_power_law(PAPER_PREFACTOR, PAPER_EXPONENT)
    label = f"{PAPER_LABEL}, on their digits: {formula}"
    axes.plot(_PAPER_SIZES, _PAPER_LAW_ERRORS, "-.", color=GREEN, label=label)
    for size, error, face_colour, origin in (
        (_PAPER_SIZES[1], PAPER_ERROR, GREEN, "measured"),
        (_PAPER_SIZES[2], PAPER_EXTRAPOLATED_ERROR, "white", "stated extrapolation"),
    ):
        label = f"{PAPER_LABEL}, {origin}: {format_percent(error)}"
        axes.plot(size, error, "D", color=GREEN, markerfacecolor=face_colour, label=label)


def error_curve(data: FigureData) -> Figure:
    table = data.table
    estimates = data.result.estimates
    law_name = JUDGED_LAW if JUDGED_LAW in table else "power"
    fitted = table[table["fitted"]]
    law_rows = table[table["prototypes"] >= fitted["prototypes"].min()]
    unfitted = table[~table["fitted"] & (table["error"] > 0)]
    figure, axes = create_error_axes(
        np.append(table["prototypes"], _PAPER_SIZES),
        np.append(table[[law_name, "floor"]], _PAPER_LAW_ERRORS),
        "prototypes, N",
    )
    figure.set_figheight(4.8)

    formula = _format_power_law(estimates["prefactor"].value, estimates["exponent"].value)
    _plot_law(axes, law_rows, law_name, BLUE, label=f"power law: {formula}")
    size, error = law_rows[["prototypes", law_name]].iloc[-1]
    label = f"at {EXTRAPOLATION_FACTOR} times the data: {format_percent(error)}"
    axes.plot(size, error, "s", color=BLUE, markerfacecolor="white", label=label)
    label = f"law with a floor of {estimates['floor'].value:.2%}, fitted to all sizes"
    _plot_law(axes, table, "floor", RED, linestyle="--", linewidth=1, label=label)
    axes.axvline(fitted["prototypes"].max(), color=GREY, linestyle=":", label="the whole set")
    _plot_paper_values(axes)
    plot_measured_errors(axes, fitted, "measured")
    if len(unfitted):
        label = "measured, below the paper's range of N"
        plot_measured_errors(axes, unfitted, label, markerfacecolor="white")
    # With few errors, an interval's lower bound approaches 0.
    min_error = min(table[law_name].min(), _PAPER_LAW_ERRORS.min())
    axes.set_ylim(bottom=max(axes.get_ylim()[0], min_error / 10))
    for text in figure.legend(loc="outside lower center", ncols=2).get_texts():
        text.set_parse_math(True)
    return figure
