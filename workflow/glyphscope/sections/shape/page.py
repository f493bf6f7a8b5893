"""Text of the findings about class geometry."""

from glyphscope.report.formatting import format_interval


def describe_gaussian_test(rejected_count: int, class_count: int, median_ratio: float) -> str:
    return (
        f"A Gaussian model is rejected for {rejected_count} of {class_count} classes tested. The "
        "nearest-neighbour distance of its samples, relative to that of real images, has a median "
        f"of {median_ratio:.2f}; a Gaussian class gives 1."
    )


def describe_intrinsic_dimension(sample_size: int, dimension: list[float]) -> str:
    estimate = format_interval(dimension, "{:.1f}".format)
    return f"Among {sample_size:,} patterns the intrinsic dimension is {estimate}."
