"""Forecast of the 1-NN error with more data."""

from glyphscope.config.fields import Settings, Share
from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section


class ForecastSettings(Settings):
    target_error: Share | None = None


SECTION = Section(
    "1-NN learning curve and forecast",
    analyses=(
        Analysis(
            "forecast",
            ("forecast", "forecast_curve", "backtest"),
            needs=(Need.STRICT_CURVE,),
            settings=("forecast.target_error",),
            columns={"forecast": ("factor", "prototypes", "error", "low", "high")},
        ),
    ),
    figures=(Figure("forecast", "The 1-NN error to expect with more data", "forecast_curve"),),
    shown_tables=("forecast", "backtest"),
    settings={"forecast": ForecastSettings},
    about=(
        "The error of the nearest neighbour is measured on smaller training sets, and that "
        "learning curve is extrapolated. A back-test forecasts the current error from an earlier "
        "part of the curve."
    ),
    is_baseline=True,
)
