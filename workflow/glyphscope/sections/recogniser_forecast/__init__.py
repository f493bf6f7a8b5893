"""Each recogniser's learning curve, and a forecast of its error with more data."""

from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section

SECTION = Section(
    "Learning curves and forecast",
    analyses=(
        Analysis(
            "recogniser_forecast",
            ("recogniser_forecast", "recogniser_curves", "recogniser_backtest"),
            needs=(Need.PREDICTIONS, Need.SMALLER, Need.STRICT_CURVE, Need.DOUBTS),
            settings=("forecast.target_error",),
            columns={
                "recogniser_forecast": ("recogniser", "factor", "images", "error", "low", "high")
            },
        ),
    ),
    figures=(
        Figure("recogniser_curves", "The error to expect with more data", "recogniser_curves"),
    ),
    shown_tables=("recogniser_forecast", "recogniser_backtest"),
)
