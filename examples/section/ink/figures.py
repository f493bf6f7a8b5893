from glyphscope.report.plots.canvas import Figure, class_axis, panels, percent
from glyphscope.sections.result import FigureData


def coverage(data: FigureData) -> Figure:
    figure, axes = panels(height=2.6)
    axes.bar(range(len(data.table)), data.table["ink"])
    class_axis(axes.xaxis, data.table["label"])
    percent(axes.yaxis)
    return figure
