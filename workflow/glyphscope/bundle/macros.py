"""The values of `macros.tex`: every number and sentence of the document that depends on a study."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from glyphscope.bundle.contents import Item, make_dataset_keys
from glyphscope.bundle.tables import TABLES
from glyphscope.papers.citations import CITATIONS
from glyphscope.papers.claims import FAILS, HOLDS, UNCLEAR, UNTESTED
from glyphscope.sections.registry import load_section
from glyphscope.sections.result import DatasetResult

VERDICT_KEYS = {HOLDS: "holds", FAILS: "fails", UNCLEAR: "unclear", UNTESTED: "untested"}
_SIGNIFICANT_DIGITS = 3

Macros = Iterator[tuple[str, Any]]  # keys with their values


def format_fixed_point(value: float) -> str:
    """Format `value` with 3 significant digits, or all before the point, and no exponent.

    >>> [format_fixed_point(value) for value in (0.4, 0.0000123456, -12345.6, 0.9999, 0)]
    ['0.400', '0.0000123', '−12,346', '1.00', '0']
    """
    if not math.isfinite(value):
        return "undefined" if math.isnan(value) else "unbounded"
    if not value:
        return "0"
    exponent = int(f"{value:.{_SIGNIFICANT_DIGITS - 1}e}".partition("e")[2])
    decimal_count = max(0, _SIGNIFICANT_DIGITS - 1 - exponent)
    return f"{value:,.{decimal_count}f}".replace("-", "\u2212")


def _generate_dataset_macros(key: str, dataset: DatasetResult) -> Macros:
    yield f"{key}/name", dataset.title
    yield f"{key}/images", f"{len(dataset.glyphs):,}"
    yield f"{key}/classes", f"{len(dataset.glyphs.classes):,}"
    yield f"{key}/size", dataset.glyphs.size
    for section_name, result in dataset.results.items():
        headline, *_ = load_section(section_name).render_findings(result)
        yield f"{key}/{section_name}/headline", headline
        for name, estimate in result.estimates.items():
            for suffix, value in zip(("", "/low", "/high"), estimate, strict=True):
                estimate_key = f"{key}/{section_name}/{name}{suffix}"
                yield estimate_key, format_fixed_point(value)
                yield f"{estimate_key}/percent", format_fixed_point(100 * value)


def _get_caption(item: Item) -> str:
    if item.is_table:
        return TABLES[item.source].caption
    section = load_section(item.section)
    figure = item.get_figure(section)
    return f"{figure.title}. {section.read_caption(figure)}"


def build_macros(
    items: Sequence[Item], datasets: Sequence[DatasetResult], claims: pd.DataFrame
) -> Mapping[str, Any]:
    """Return the value of each macro by its key. A data set's keys start with `data/KEY/`."""
    macros: dict[str, Any] = {}
    dataset_keys = make_dataset_keys([dataset.name for dataset in datasets])
    for dataset in datasets:
        macros.update(_generate_dataset_macros(f"data/{dataset_keys[dataset.name]}", dataset))
    for paper in CITATIONS:
        verdicts = claims["verdict"][claims["paper"] == paper.short_name]
        for verdict, key in VERDICT_KEYS.items():
            macros[f"verdicts/{paper.id}/{key}"] = (verdicts == verdict).sum()
    return macros | {f"caption/{item.stem}": _get_caption(item) for item in items}
