"""Text of the findings about the 1-NN forecast."""

from typing import Any

from glyphscope.report.formatting import format_percent


def format_forecast(low: float, high: float) -> str:
    """Format a forecast as a range; on unseen sets its point value misses by 17 to 39%."""
    return f"{format_percent(low, 2)} to {format_percent(high, 2)}"


def format_target(
    *,
    error: float,
    is_reached: bool,
    min_size: float | None,
    expected_size: float | None,
    max_size: float | None,
    image_count: int,
    group_count: int,
) -> str:
    """Return a sentence on the dataset size that reaches `error`; see `get_target_values`."""
    if not error:  # the default target is half of the current error
        return "No image is misread today, so the gain from more data cannot be estimated."
    subject = f"An error of {format_percent(error)}"
    if is_reached:
        return f"{subject} is reached already."
    if not expected_size:
        outlook = "is possible but not expected" if min_size else "is not expected"
        return f"{subject} {outlook} with ten times the data."
    sizes = [size for size in (min_size, max_size) if size]

    def format_amount(scale: float) -> str:
        amount = " to ".join(f"{max(float(f'{size * scale:.2g}'), 1):,.0f}" for size in sizes)
        return amount if max_size else f"at least {amount}"

    text = f"{subject} needs {format_amount(1)} images"
    if group_count:
        text += f", from {format_amount(group_count / image_count)} writers or other groups"
    return f"{text}." if max_size else f"{text}, and possibly over ten times the data."


def describe_forecast(error: list[float], target: dict[str, Any]) -> str:
    source = " from new groups" if target["group_count"] else ""
    return (
        f"With ten times the data{source}, expect a 1-NN error of {format_forecast(*error[1:])} "
        f"(90% prediction interval). {format_target(**target)}"
    )


def describe_baseline_caveat() -> str:
    return "This is the error of the nearest neighbour on pixels, not of your own recogniser."


def describe_backtest(
    max_fitted_size: float,
    forecast_error: float,
    forecast_range: list[float],
    measured_error: float,
) -> str:
    return (
        f"Back-test: from the learning curve up to {max_fitted_size:,.0f} images, the same method "
        f"forecasts {format_forecast(*forecast_range)} at the current size, where "
        f"{format_percent(measured_error)} was measured."
    )


def describe_no_backtest() -> str:
    return "The curve is too short for a back-test, so treat the forecast with care."


def describe_extrapolation_caveat() -> str:
    return "The forecast has been validated only up to ten times the data."
