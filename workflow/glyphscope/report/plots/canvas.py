"""The figure class, and the axis helpers that the sections' figures share."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axis import Axis

from glyphscope.report.plots.fonts import format_label

STYLE_PATH = str(Path(__file__).with_name("glyphscope.mplstyle"))
FIGURE_WIDTH = 7.0  # inches
BLUE = "#0072B2"
RED = "#D55E00"
GREEN = "#009E73"
GREY = "#666666"
MARKERS = "osD^vPX"
_MAX_BAR_COUNT = 40
_MAX_FULL_SIZE_TICKS = 15  # more tick labels than this get a smaller font; heuristic


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook displays without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def panels(
    columns: int = 1, height: float = 3.4, rows: int = 1, **subplot_options: Any
) -> tuple[Figure, Any]:
    """Return a figure, `height` inches high, and its axes. `subplot_options` go to `subplots`."""
    figure = Figure((FIGURE_WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, **subplot_options)


class PlaceholderFigure(Figure):
    """A placeholder for a figure that has no data."""


def draw_placeholder(text: str) -> Figure:
    figure = PlaceholderFigure((FIGURE_WIDTH, 0.9))
    figure.text(0.01, 0.3, text, wrap=True, color=GREY)
    return figure


def _format_with_si_prefix(value: float) -> str:
    units = (1e9, "G"), (1e6, "M"), (1e3, "k")
    scale, unit = next((pair for pair in units if value >= pair[0]), (1, ""))
    return f"{value / scale:g}{unit}"


def percent(axis: Axis) -> None:
    """Format the ticks of `axis`, which are fractions, as percentages."""
    axis.set_major_formatter(lambda value, _: f"{100 * value:.4g}%")


def set_log_scale(axis: Axis, values: Any, as_percent: bool = False) -> None:
    """Give `axis` a log scale with plain ticks, denser if `values` span few decades."""
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log")  # type: ignore[attr-defined]
    positive_values = np.asarray(values, float)[np.asarray(values, float) > 0]
    decade_count = np.ptp(np.log10(positive_values)) if len(positive_values) else 0
    tick_multiples = (
        [1] if decade_count > 3 else [1, 2, 5] if decade_count > 1 else [1, 1.5, 2, 3, 4, 5, 7]
    )
    axis.set_major_locator(ticker.LogLocator(subs=tick_multiples, numticks=99))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(lambda value, _: _format_with_si_prefix(value))
    if as_percent:
        percent(axis)


def compute_error_bars(
    table: pd.DataFrame, value: str, low: str = "low", high: str = "high"
) -> np.ndarray:
    """Return the distances from the column `value` to `low` and `high`, as matplotlib's `yerr`."""
    lengths: np.ndarray = np.maximum([table[value] - table[low], table[high] - table[value]], 0)
    return lengths


def format_fraction_label(fraction: float) -> str:
    return f"{100 * fraction:g}%"


def class_axis(axis: Any, labels: Iterable[str], max_characters: int = 70) -> None:
    """Put `labels` at ticks 0, 1, 2..., rotated if they need over `max_characters` in total."""
    names = [format_label(label) for label in labels]
    is_crowded = (
        axis.axis_name == "x"
        and len(names) * max(map(len, names)) > max_characters
        and max(map(len, names)) > 1
    )
    axis.set_ticks(
        range(len(names)),
        names,
        rotation=90 if is_crowded else 0,
        size="small" if len(names) > _MAX_FULL_SIZE_TICKS else None,
    )
    axis.grid(False)


def create_error_axes(sizes: Any, errors: Any, x_label: str = "images") -> tuple[Figure, Any]:
    figure, axes = panels(height=3.8)
    set_log_scale(axes.xaxis, sizes)
    set_log_scale(axes.yaxis, errors, as_percent=True)
    axes.set(xlabel=x_label, ylabel="1-NN error")
    return figure, axes


def plot_measured_errors(axes: Any, table: pd.DataFrame, label: str, **marker_options: Any) -> None:
    table = table[table["error"] > 0]
    axes.errorbar(
        table["prototypes"],
        table["error"],
        compute_error_bars(table, "error"),
        fmt="o",
        color="black",
        label=label,
        **marker_options,
    )


def plot_class_errors(table: pd.DataFrame, y_label: str = "error") -> Figure:
    """Draw a bar chart of the classes with the highest `error`, in descending order."""
    table = table.sort_values("error", ascending=False, kind="stable").head(_MAX_BAR_COUNT)
    figure, axes = panels(height=2.8)
    axes.bar(range(len(table)), table["error"], yerr=compute_error_bars(table, "error"))
    class_axis(axes.xaxis, table["label"])
    axes.set(xlabel="class", ylabel=y_label)
    percent(axes.yaxis)
    return figure
