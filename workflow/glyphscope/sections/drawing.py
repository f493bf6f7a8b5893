"""Draw a section's figure in the report's style, and save it reproducibly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import matplotlib.figure
import matplotlib.style
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.report.plots.canvas import STYLE_PATH, Figure, PlaceholderFigure, draw_placeholder
from glyphscope.report.plots.fonts import (
    apply_fallback_fonts,
    keep_labels_distinct,
    replace_missing_characters,
)
from glyphscope.report.plots.placeholder import PLACEHOLDER_COMMENT
from glyphscope.sections import section as declarations
from glyphscope.sections.result import FigureData, Result

# A PDF stores each glyph's position, so its viewer reads none of these OpenType tables.
_FONT_LAYOUT_TABLES = ("GDEF", "GPOS", "GSUB", "MATH", "kern")


def draw_styled(draw_figure: Callable[[], Figure], title: str | None, font_size: float) -> Figure:
    """Call `draw_figure` in the report's style, and add `title` unless it is None."""
    with matplotlib.style.context(["default", STYLE_PATH, {"font.size": font_size}]):
        figure = draw_figure()
        if title is not None:
            title_position = (
                {} if figure.get_layout_engine() else {"y": 1 - 0.05 / figure.get_figheight()}
            )
            figure.suptitle(title, x=0.01, ha="left", **title_position)
        apply_fallback_fonts(figure)
    return figure


def draw_section_figure(
    section: declarations.Section,
    figure: declarations.Figure,
    dataset_name: str,
    glyphs: Glyphs,
    result: Result,
    font_size: float,
    has_title: bool = True,
) -> Figure:
    def draw_figure() -> Figure:
        if result.not_possible:
            return draw_placeholder(section.render_findings(result)[0])
        table = result.tables[figure.table] if figure.table else pd.DataFrame()
        plot: Figure = section.get_function("figures", figure.name)(
            FigureData(table, result, glyphs)
        )
        return plot

    suffix = " (synthetic)" if glyphs.summary.synthetic else ""
    title = f"{replace_missing_characters(dataset_name)}{suffix}: {figure.title}"
    with keep_labels_distinct(glyphs.classes):
        return draw_styled(draw_figure, title if has_title else None, font_size)


def draw_comparison_figure(
    section: declarations.Section, table: pd.DataFrame, font_size: float, has_title: bool = True
) -> Figure:
    assert section.comparison
    draw_figure = section.get_function("figures", section.comparison.name)
    title = section.comparison.title if has_title else None
    return draw_styled(lambda: draw_figure(table), title, font_size)


@contextmanager
def _omit_font_layout_tables() -> Iterator[None]:
    """Keep `_FONT_LAYOUT_TABLES` out of embedded fonts, which halves the time to write a PDF.

    matplotlib has no setting for this, so the default of fontTools is extended for the duration.
    """
    from fontTools.subset import Options

    dropped_tables = getattr(Options, "_drop_tables_default", [])
    original_count = len(dropped_tables)
    dropped_tables.extend(_FONT_LAYOUT_TABLES)
    try:
        yield
    finally:
        del dropped_tables[original_count:]


def _execute_layout(figure: matplotlib.figure.Figure, dpi: float) -> None:
    """Run the layout engine and remove it. With one, `savefig` draws `figure` twice."""
    if engine := figure.get_layout_engine():
        original_dpi = figure.dpi
        figure.set_dpi(dpi)
        engine.execute(figure)
        figure.set_dpi(original_dpi)
        figure.set_layout_engine(None)


def save_figure(
    figure: matplotlib.figure.Figure,
    file: Path | IO[bytes],
    file_format: str,
    dpi: int | None = None,
) -> None:
    """Write `figure` without dates, so that equal figures give equal bytes. `dpi` is for PNG."""
    with matplotlib.style.context(["default", STYLE_PATH]):
        if file_format == "png":
            metadata = {
                "Software": None,
                "Comment": PLACEHOLDER_COMMENT if isinstance(figure, PlaceholderFigure) else None,
            }
            _execute_layout(figure, dpi or figure.dpi)
            figure.savefig(file, format=file_format, dpi=dpi, metadata=metadata)
        else:
            with _omit_font_layout_tables():
                figure.savefig(file, format=file_format, metadata={"CreationDate": None})
        figure.set_layout_engine(None)  # freeze the layout for later saves
