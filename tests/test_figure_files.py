"""`save_figure` draws what matplotlib's `savefig` does."""

import io

import matplotlib.style
import pytest
from fontTools.subset import Options
from PIL import Image

from glyphscope.report.plots.canvas import STYLE_PATH, panels
from glyphscope.sections.drawing import draw_styled, save_figure


def draw_lines():
    figure, axes = panels(height=2)
    axes.plot([1, 20, 300], label="line")
    axes.set(xlabel="x", ylabel="y")
    figure.legend(loc="outside right")
    return figure


@pytest.mark.slow
def test_png_equals_that_of_savefig_and_font_options_are_restored():
    expected_file = io.BytesIO()
    with matplotlib.style.context(["default", STYLE_PATH]):
        draw_styled(draw_lines, "Title", 9).savefig(expected_file, format="png", dpi=60)
    figure = draw_styled(draw_lines, "Title", 9)
    save_figure(figure, png_file := io.BytesIO(), "png", 60)
    assert Image.open(png_file).tobytes() == Image.open(expected_file).tobytes()
    save_figure(figure, pdf_file := io.BytesIO(), "pdf")
    assert b"/FontFile2" in pdf_file.getvalue()
    assert "GPOS" not in Options().drop_tables
