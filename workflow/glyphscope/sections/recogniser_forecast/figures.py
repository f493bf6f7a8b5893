from glyphscope.report.plots.canvas import Figure, compute_error_bars, create_error_axes
from glyphscope.report.plots.fonts import replace_missing_characters
from glyphscope.sections.result import FigureData


def recogniser_curves(data: FigureData) -> Figure:
    table = data.table[data.table["error"] > 0]
    figure, axes = create_error_axes(table["images"], table["error"])
    for name, recogniser_rows in table.groupby("recogniser", sort=False):
        measured, forecast_rows = (
            recogniser_rows[recogniser_rows["kind"] == row_type]
            for row_type in ("measured", "forecast")
        )
        bars = axes.errorbar(
            measured["images"], measured["error"], compute_error_bars(measured, "error"), fmt="o"
        )
        axes.fill_between(
            forecast_rows["images"],
            forecast_rows["low"],
            forecast_rows["high"],
            color=bars[0].get_color(),
            alpha=0.3,
            lw=0,
            label=f" {replace_missing_characters(name)}",
        )
    axes.set(xlabel="images in the set", ylabel="error")
    figure.legend(loc="outside right center")
    return figure
