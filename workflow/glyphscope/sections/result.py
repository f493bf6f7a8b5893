"""The output of an analysis, and the input of a figure."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.stats.intervals import Estimate


@dataclass(frozen=True)
class Finding:
    """A result as data. `describe_<id>(**values)` in the section's `page.py` renders it."""

    id: str
    values: Mapping[str, Any] = field(default_factory=dict)  # JSON-serialisable


@dataclass(frozen=True)
class Result:
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    findings: Sequence[Finding | str] = ()  # most important first; a `str` is shown verbatim
    estimates: Mapping[str, Estimate] = field(default_factory=dict)  # for claims and figures
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)  # for figures
    not_possible: str | None = None  # the reason, if the data cannot support the analysis


def merge_results(results: Iterable[Result]) -> Result:
    """Merge the results of a section's analyses. The first one supplies `not_possible`."""
    first_result, *other_results = all_results = list(results)
    findings = [
        *first_result.findings,
        *(finding for other_result in other_results for finding in other_result.findings),
    ]
    return Result(
        ChainMap(*(result.tables for result in all_results)),  # type: ignore[arg-type]
        [item for index, item in enumerate(findings) if item not in findings[:index]],
        {name: value for result in all_results for name, value in result.estimates.items()},
        {name: value for result in all_results for name, value in result.arrays.items()},
        first_result.not_possible,
    )


@dataclass(frozen=True)
class FigureData:
    table: pd.DataFrame  # the one that the figure declares
    result: Result
    glyphs: Glyphs


@dataclass(frozen=True)
class DatasetResult:
    """A data set with the result of each section: the input of the claims and the page."""

    name: str
    preset: str | None
    glyphs: Glyphs
    results: Mapping[str, Result]
    reference: Glyphs | None = None

    @property
    def title(self) -> str:
        return f"{self.name} (synthetic)" if self.glyphs.summary.synthetic else self.name


def select_findings(result: Result, *ids: str) -> list[Finding]:
    """Return the findings of `result` whose id is in `ids`, in their order in `result`."""
    return [item for item in result.findings if isinstance(item, Finding) and item.id in ids]
