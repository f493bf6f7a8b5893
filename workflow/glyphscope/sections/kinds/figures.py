from glyphscope.report.plots.canvas import Figure, draw_placeholder
from glyphscope.report.plots.image_grid import draw_image_grid, make_grey_cells
from glyphscope.sections.result import FigureData

_EXAMPLE_COUNT = 14


def kinds(data: FigureData) -> Figure:
    if data.table.empty:
        return draw_placeholder("The reference covers every image.")
    rows = []
    names = []
    for cluster_name, members in data.table.groupby("kind", sort=False)["pattern"]:
        sample = members.sample(min(len(members), _EXAMPLE_COUNT), random_state=0)
        rows.append(make_grey_cells(data.glyphs.read_grey_images(sample.to_numpy())))
        names.append(f"{cluster_name} ({len(members):,})")
    return draw_image_grid(rows, names)
