from glyphscope.report.plots.canvas import (
    BLUE,
    GREY,
    RED,
    Figure,
    create_error_axes,
    plot_measured_errors,
)
from glyphscope.sections.result import FigureData
from glyphscope.stats.forecasting import MAX_VALIDATED_FACTOR


def forecast(data: FigureData) -> Figure:
    table = data.table
    target = float(data.result.arrays["target"])
    forecast_rows = table[table["kind"] == "forecast"]
    figure, axes = create_error_axes(table["prototypes"], table[["error", "low"]])
    sizes = forecast_rows["prototypes"]
    axes.fill_between(
        sizes,
        forecast_rows["low"],
        forecast_rows["high"],
        color=BLUE,
        alpha=0.25,
        lw=0,
        label="forecast, 90% interval",
    )
    axes.plot(sizes, forecast_rows["power"], ":", color=GREY, label="power law")
    axes.plot(sizes, forecast_rows["floor"], "--", color=GREY, label="power law with a floor")
    axes.axvline(
        MAX_VALIDATED_FACTOR * sizes.min(), color=GREY, linewidth=0.8, label="validated up to here"
    )
    if target:
        axes.axhline(target, color=RED, linewidth=1, label=f"target, {100 * target:g}%")
    plot_measured_errors(axes, table[table["kind"] == "measured"], "measured")
    figure.legend(loc="outside lower center", ncols=3)
    return figure
