"""Text of the findings about the 1-NN error."""

from glyphscope.report.formatting import format_interval, format_percent

_MIN_GROUP_COUNT = 3  # with fewer, the error on a new group is unreliable (heuristic)


def describe_strict_error(error: list[float], group_count: int) -> str:
    exclusion = "group and duplicates" if group_count else "duplicates"
    text = f"The 1-NN error is {format_interval(error)} with each image's {exclusion} left out."
    if not group_count:
        text += " Without groups, that is optimistic for new writers."
    elif group_count < _MIN_GROUP_COUNT:
        text += " With so few groups, the error on a new one is very uncertain."
    return text


def describe_largest_overlap(label: str, other_label: str, overlap: float) -> str:
    return (
        f"The largest overlap is “{label}” read as “{other_label}”, "
        f"for {format_percent(overlap)} of that class."
    )


def describe_no_overlap() -> str:
    return "No class overlaps another."
