"""The first paper's Figs. 3 to 5: correct against incorrect distance, and example neighbours."""

from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section
from glyphscope.utils.resources import ResourceModel

SECTION = Section(
    "Nearest-neighbour distances",
    analyses=(
        Analysis(
            "distances",
            ("distances", "distance_points", "neighbours", "twenty_nearest"),
            tests_claims=True,
            needs=(Need.PLAIN_RUNS,),
            settings=("fractions", "seeds"),
            rates=ResourceModel(mb=600, seconds=30, list_count=5),
        ),
    ),
    figures=(
        Figure(
            "distances",
            "Distance to the nearest correct and incorrect prototype",
            "distance_points",
        ),
        Figure(
            "neighbours", "Inputs with their nearest correct and incorrect prototype", "neighbours"
        ),
        Figure(
            "twenty_nearest",
            "The nearest prototypes of an inlier and of an outlier",
            "twenty_nearest",
        ),
    ),
    shown_tables=("distances",),
    paper="first",
    about=(
        "Each pattern has a nearest correct prototype, which is of its own class, and a nearest "
        "incorrect one. It is misread where the incorrect one is nearer."
    ),
)
