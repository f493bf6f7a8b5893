"""Text of the in-painting finding."""

from glyphscope.report.formatting import format_percent


def describe_pixel_error(pixel_error: float, nearest_error: float, baseline_error: float) -> str:
    return (
        f"With all prototypes, in-painting has a pixel error of {format_percent(nearest_error)} "
        f"from the nearest neighbour and {format_percent(pixel_error)} from the mean of the 10 "
        f"nearest, against {format_percent(baseline_error)} from the mean image."
    )
