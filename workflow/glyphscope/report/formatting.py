"""Format numbers and lists for the text of findings."""

import math
from collections.abc import Callable, Iterable, Sequence

_MIN_DISPLAYED_FRACTION = 1e-5  # smaller fractions are formatted as "0%"


def format_percent(fraction: float, digits: int = 3) -> str:
    """Format `fraction` as a percentage with `digits` significant digits."""
    if math.isnan(fraction):
        return "unknown"
    return (
        f"{float(f'{100 * fraction:.{digits}g}'):g}%"
        if fraction >= _MIN_DISPLAYED_FRACTION
        else "0%"
    )


def format_interval(
    estimate: Iterable[float], formatter: Callable[[float], str] = format_percent
) -> str:
    """Format `estimate`, which is (value, low, high), as "value (low to high)"."""
    value, low, high = map(formatter, estimate)
    return f"{value} ({low} to {high})"


def format_count(quantity: float, noun: str, plural: str = "") -> str:
    """Format `quantity` with `noun`, pluralised unless `quantity` is 1."""
    return f"{quantity:,.12g} {noun if quantity == 1 else plural or noun + 's'}"


def format_list(labels: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` of `labels` in quotation marks, and count the remainder."""
    suffix = f" and {len(labels) - max_count:,} more" if len(labels) > max_count else ""
    return ", ".join(f"“{label}”" for label in labels[:max_count]) + suffix


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` with `digits` significant digits, or as an integer if it has more."""
    return f"{value:,.0f}" if abs(value) >= 10**digits - 0.5 else f"{value:.{digits}g}"


def format_signed_percent(fraction: float) -> str:
    """Format a relative change as a percentage with its sign."""
    return f"{100 * fraction:+.1f}%"


def format_percentage_points(difference: float) -> str:
    """Format a `difference` of two fractions in percentage points, without the unit."""
    return f"{100 * difference:z.2f}"


def format_p_value(p_value: float) -> str:
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"
