from glyphscope.report.plots.canvas import Figure
from glyphscope.report.plots.fonts import format_label
from glyphscope.report.plots.image_grid import Cell, draw_gallery, resize_to_square
from glyphscope.sections.result import FigureData

_GALLERY_SIZE = 56


def suspects(data: FigureData) -> Figure:
    top_rows = data.table.head(_GALLERY_SIZE)
    images = data.glyphs.read_grey_images(top_rows["pattern"].to_numpy())
    captions = [
        format_label(row.label)
        + (f"→{format_label(row.suggested)}" if row.suggested != row.label else "")
        for row in top_rows.itertuples()
    ]
    square_images = [resize_to_square(image / 255, max(image.shape)) for image in images]
    return draw_gallery(list(map(Cell, square_images, captions)))
