"""Draw the bundle's figures with the sections' own functions, without titles."""

from collections.abc import Sequence

from glyphscope.bundle.contents import Item
from glyphscope.report.plots.canvas import Figure
from glyphscope.report.plots.fonts import replace_missing_characters
from glyphscope.report.plots.stacking import stack_figures
from glyphscope.sections.drawing import draw_comparison_figure, draw_section_figure, draw_styled
from glyphscope.sections.inputs import concat_datasets
from glyphscope.sections.registry import load_section
from glyphscope.sections.result import DatasetResult


def _get_panel_label(dataset: DatasetResult, is_only_panel: bool) -> str:
    """A single panel is named by its caption, but must still say if its data is synthetic."""
    if not is_only_panel:
        return replace_missing_characters(dataset.title)
    return "synthetic data" if dataset.glyphs.summary.synthetic else ""


def draw_item(item: Item, datasets: Sequence[DatasetResult], font_size: float) -> Figure:
    """Return the figure of `item`, with one panel for each of `datasets` or one for all."""
    section = load_section(item.section)
    declaration = item.get_figure(section)
    if declaration is section.comparison:
        tables = {
            dataset.name: dataset.results[section.name].tables[str(declaration.table)]
            for dataset in datasets
        }
        return draw_comparison_figure(section, concat_datasets(tables), font_size, has_title=False)
    panels = [
        draw_section_figure(
            section,
            declaration,
            dataset.name,
            dataset.glyphs,
            dataset.results[section.name],
            font_size,
            has_title=False,
        )
        for dataset in datasets
    ]
    labels = [_get_panel_label(dataset, len(datasets) == 1) for dataset in datasets]
    return draw_styled(lambda: stack_figures(panels, labels), None, font_size)
