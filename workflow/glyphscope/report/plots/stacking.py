"""Stack finished figures on one page, as vector graphics."""

from collections.abc import Sequence

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.transforms import Bbox

from glyphscope.report.plots.canvas import Figure
from glyphscope.report.plots.fonts import apply_fallback_fonts

_POINTS_PER_INCH = 72  # the PDF backend's fixed resolution
_LABEL_HEIGHT = 0.22  # inches
_MARGIN = 0.05  # inches, around each panel


def _freeze_layout(figure: Figure) -> Bbox:
    """Fix the layout of `figure`, and return the bounds of its contents, in inches."""
    FigureCanvasAgg(figure)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    return Bbox(figure.get_tightbbox().get_points()).padded(_MARGIN)


def stack_figures(figures: Sequence[Figure], labels: Sequence[str]) -> Figure:
    """Return a cropped page with `figures` from top to bottom, each below its label if it has one.

    The figures become artists of the page, which can only be saved as PDF.
    """
    all_bounds = list(map(_freeze_layout, figures))
    union = Bbox.union(all_bounds)
    page_height = sum(bounds.height for bounds in all_bounds)
    page_height += _LABEL_HEIGHT * sum(map(bool, labels))
    page = Figure((union.width, page_height))
    y = page_height
    for figure, label, bounds in zip(figures, labels, all_bounds, strict=True):
        if label:
            y -= _LABEL_HEIGHT
            text = page.text(_MARGIN, y + _MARGIN, label, transform=page.dpi_scale_trans)
            apply_fallback_fonts(page)
            label_width = text.get_window_extent().width / page.dpi + 2 * _MARGIN
            page.set_figwidth(max(page.get_figwidth(), label_width))
        figure.set_dpi(_POINTS_PER_INCH)
        figure.set_frameon(False)
        # All of a figure's transforms derive from `bbox_inches`, so this moves its contents.
        moved_bounds = figure.bbox_inches.translated(-union.x0, y - bounds.y1)
        figure.bbox_inches.set_points(moved_bounds.get_points())
        page.artists.append(figure)
        y -= bounds.height
    return page
