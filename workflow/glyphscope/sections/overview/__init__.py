"""Summary of the dataset: images read and skipped, classes, and packing."""

from glyphscope.config.dataset import Role
from glyphscope.sections.section import Analysis, Figure, Section

SECTION = Section(
    "Input data",
    analyses=(
        Analysis("overview", ("classes", "samples", "skipped"), settings=("search.max_queries",)),
        Analysis("labels", ("labels",)),
    ),
    figures=(
        Figure("packing", "Originals above their packed forms"),
        Figure("classes", "Images in each class", "classes", in_page=False),
        Figure("samples", "Images drawn at random from each class", "samples", in_page=False),
    ),
    shown_tables=("skipped",),
    roles=tuple(Role),
)
