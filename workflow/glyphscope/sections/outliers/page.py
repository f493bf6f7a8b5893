"""Text of the finding about outliers."""

from glyphscope.report.formatting import format_count, format_interval


def describe_outliers(outlier_count: int, k: int, error_fraction: list[float] | None) -> str:
    """`error_fraction` is the outliers' fraction of the 1-NN errors, or None without errors."""
    subject = format_count(outlier_count, "pattern is an outlier", "patterns are outliers")
    text = f"With all prototypes, {subject} at k = {k}"
    if error_fraction is not None:
        text += f", which is {format_interval(error_fraction)} of the 1-NN errors"
    return f"{text}."
