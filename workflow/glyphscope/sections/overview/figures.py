import numpy as np

from glyphscope.report.plots.canvas import Figure, class_axis, draw_placeholder, panels
from glyphscope.report.plots.fonts import format_label
from glyphscope.report.plots.image_grid import Cell, draw_image_grid, resize_to_square, wrap_cells
from glyphscope.sections.result import FigureData

_CLASSES_PER_ROW = 50
_MAX_ROWS = 3


def packing(data: FigureData) -> Figure:
    preview = data.glyphs.packed.preview
    size = data.glyphs.size
    packed = np.unpackbits(preview["bits"], axis=1, count=size**2).reshape(-1, size, size)
    cell_size = size * -(-96 // size)
    originals = [1 - preview[f"original_{index}"] / 255 for index in range(len(packed))]
    background_level = data.glyphs.ink == "light"
    original_rows = wrap_cells(
        [Cell(resize_to_square(image, cell_size, background_level)) for image in originals], 14
    )
    packed_rows = wrap_cells([Cell(resize_to_square(image, cell_size)) for image in packed], 14)
    rows = [row for pair in zip(original_rows, packed_rows, strict=True) for row in pair]
    return draw_image_grid(rows, ["original", "packed"] * len(original_rows))


def classes(data: FigureData) -> Figure:
    if (table := data.table).empty:
        return draw_placeholder("The set has no labels.")
    rows = np.array_split(np.arange(len(table)), -(-len(table) // _CLASSES_PER_ROW))
    names = ["class"] * len(rows)
    if len(rows) > _MAX_ROWS:
        by_size = np.argsort(-table["count"].to_numpy(), kind="stable")
        rows = [by_size[:_CLASSES_PER_ROW], by_size[-_CLASSES_PER_ROW:]]
        names = [f"the {end} of {len(table):,} classes" for end in ("largest", "smallest")]
    figure, all_axes = panels(height=0.6 + 2 * len(rows), rows=len(rows), sharey=True)
    for axes, class_indices, name in zip(np.atleast_1d(all_axes), rows, names, strict=True):
        axes.bar(range(len(class_indices)), table["count"].iloc[class_indices])
        class_axis(axes.xaxis, table["label"].iloc[class_indices])
        axes.set(xlabel=name, ylabel="images")
    return figure


def samples(data: FigureData) -> Figure:
    patterns_by_class = data.table.groupby("label", sort=False)["pattern"]
    rows = [
        [Cell(image) for image in data.glyphs.unpack_bitmaps(patterns)]
        for _, patterns in patterns_by_class
    ]
    return draw_image_grid(
        rows, [format_label(label or "no label") for label, _ in patterns_by_class]
    )
