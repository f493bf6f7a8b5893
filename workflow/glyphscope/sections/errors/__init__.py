"""The 1-NN error, by class and by group."""

from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section

SECTION = Section(
    "1-NN error",
    analyses=(
        Analysis(
            "errors",
            ("class_errors", "class_pairs", "closest_pairs", "group_errors"),
            needs=(Need.PLAIN_LISTS, Need.STRICT_LISTS),
        ),
    ),
    figures=(
        Figure("class_errors", "1-NN error of each class, the worst first", "class_errors"),
        Figure("class_pairs", "Which classes lie close, and which overlap", "class_pairs"),
        Figure(
            "closest_pairs", "The closest images of the classes that overlap most", "closest_pairs"
        ),
        Figure("group_errors", "1-NN error of each group, the worst first", "group_errors"),
    ),
    about=(
        "The error of the nearest neighbour on pixels, by class and by writer, with each image's "
        "group and duplicates held out. Two classes are close where one holds the other's nearest "
        "images."
    ),
    is_baseline=True,
)
