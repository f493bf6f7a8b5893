from glyphscope.report.plots.canvas import Figure, draw_placeholder
from glyphscope.report.plots.image_grid import draw_image_grid, make_pair_row
from glyphscope.sections.result import FigureData

_PAIRS_PER_ROW = 5


def duplicates(data: FigureData) -> Figure:
    table = data.table.drop_duplicates(["kind", "other_pattern", "conflicting"])
    if table.empty:
        return draw_placeholder("No image has an exact or a near copy.")
    rows = []
    names = []
    for (category, conflicting), pairs in table.groupby(["kind", "conflicting"]):
        sample = pairs.sample(min(len(pairs), 2 * _PAIRS_PER_ROW), random_state=0)
        for start in range(0, len(sample), _PAIRS_PER_ROW):
            rows.append(make_pair_row(data.glyphs, sample[start : start + _PAIRS_PER_ROW]))
            names.append(f"{category}, labels differ" if conflicting else category)
    return draw_image_grid(rows, names)
