"""Text of the findings about the learning curve."""

from glyphscope.papers.first_paper_values import EXTRAPOLATION_FACTOR, PAPER_EXPONENT
from glyphscope.report.formatting import format_interval


def describe_log_log_fit(
    min_prototype_count: int, exponent: list[float], error_ratio: list[float], is_judged: bool
) -> str:
    value, low, high = exponent
    slope = format_interval((-value, -high, -low), "{:.3f}".format)
    text = (
        f"The log-log fit of the 1-NN error from {min_prototype_count:,} prototypes up has slope "
        f"{slope}, so ten times the data leaves {format_interval(error_ratio)} of the error"
    )
    if is_judged:
        return f"{text}; the first paper found {-PAPER_EXPONENT} and {10**-PAPER_EXPONENT:.0%}."
    return (
        f"{text}. It is not comparable with the first paper's, which needs errors at three sizes "
        "from about 800 prototypes up."
    )


def describe_plain_error(error: list[float], extrapolated_error: list[float]) -> str:
    return (
        f"With the whole set, the plain leave-one-out error is {format_interval(error)}. If the "
        f"power law held for {EXTRAPOLATION_FACTOR} times the data, it would be "
        f"{format_interval(extrapolated_error)}."
    )


def describe_omitted_fractions(fractions: list[float]) -> str:
    names = ", ".join(f"{fraction:g}" for fraction in fractions)
    return f"Fractions left out, with under five prototypes a class: {names}."
