"""The optimistic bias in the error from duplicates and from images of the same group."""

from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section
from glyphscope.utils.resources import ResourceModel

SECTION = Section(
    "Data leakage",
    analyses=(
        Analysis(
            "leakage",
            ("leakage", "part_errors"),
            needs=(Need.PLAIN_CURVE, Need.STRICT_CURVE, Need.SHAPES),
            rates=ResourceModel(mb=1200, threads=8, list_count=1, is_search=True),
        ),
    ),
    figures=(
        Figure(
            "leakage",
            "The 1-NN error with and without each image's group and duplicates",
            "leakage",
        ),
    ),
    brings=("duplicates", "errors"),
)
