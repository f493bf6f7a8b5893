from collections.abc import Iterator

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.report.parts import Part, Step
from glyphscope.sections.result import Result, select_findings


def _format_gain(gain: list[float]) -> str:
    """Format the interval of `gain`, which is (value, low, high), as a range."""
    low, high = (round(100 * value, 2) for value in gain[1:])
    if high <= 0:
        return "none"
    if low <= 0:
        return f"at most {high:.2g} percentage points"
    return f"{low:.2g} to {high:.2g} percentage points"


def describe_recommendation(
    recogniser: str, error: float, gains: dict[str, list[float]], best_options: list[str]
) -> str:
    """`best_options` is empty if no gain is significant, and has several entries for a tie."""
    if not best_options:
        options = " or from ".join(gains)
        return f"The recogniser {recogniser} shows no significant gain from {options}."
    expectations = "; ".join(
        f"{_format_gain(gains[option])} from {option}" for option in best_options
    )
    ranking = "That is more than from any other option."
    if len(best_options) > 1:
        ranking = "The difference between these is not significant."
    return f"Expected error reduction for the recogniser {recogniser}: {expectations}. {ranking}"


def describe_alternative(recogniser: str, option: str, gain: list[float]) -> str:
    return f"Expected error reduction for {recogniser} from {option}: {_format_gain(gain)}."


def describe_no_learning_curve(recogniser: str) -> str:
    return (
        f"There is no forecast or advice for “{recogniser}”, which was not retrained on subsets. "
        "For those, configure an `estimator` or a `command` with `curve: true`."
    )


def parts(result: Result, glyphs: Glyphs) -> Iterator[Part]:
    for finding in select_findings(result, "no_learning_curve"):
        yield Step(describe_no_learning_curve(**finding.values))
    # There is a recommendation for each recogniser: the user's first, then by ascending error.
    primary, *_ = select_findings(result, "recommendation")
    yield Step(describe_recommendation(**primary.values))
