from collections.abc import Iterator
from typing import Any

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.report.parts import Part, Score
from glyphscope.sections.forecast.page import describe_backtest, format_forecast, format_target
from glyphscope.sections.result import Result

__all__ = ["describe_backtest"]  # `Section.render_findings` looks it up in this module


def describe_forecast(recogniser: str, error: list[float], target: dict[str, Any]) -> str:
    source = " from new groups" if target["group_count"] else ""
    text = (
        f"With ten times the data{source}, expect {recogniser} to misread "
        f"{format_forecast(*error[1:])} (90% prediction interval). {format_target(**target)}"
    )
    if recogniser != "shape":
        text += " This assumes that its learning curve does not plateau early."
    return text


def describe_forecast_failure(recogniser: str, reason: str) -> str:
    return f"There is no forecast for {recogniser}: {reason}."


def describe_label_noise_caveat() -> str:
    return "Wrong labels count as errors, and more data does not remove them."


def parts(result: Result, glyphs: Glyphs) -> Iterator[Part]:
    table = result.tables["recogniser_forecast"].query("factor == 10 and recogniser != 'nearest'")
    for row in table.head(1).itertuples():
        yield Score(
            "Error with ten times the data",
            format_forecast(row.low, row.high),
            f"90% prediction interval for {row.recogniser}, including the label noise",
            values={"low": row.low, "high": row.high, "recogniser": row.recogniser},
        )
