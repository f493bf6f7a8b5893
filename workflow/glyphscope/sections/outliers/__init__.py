"""The first paper's Figs. 6 and 7: patterns whose k nearest are all of other classes."""

from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section

SECTION = Section(
    "k-NN outliers",
    analyses=(
        Analysis(
            "outliers",
            ("outlier_counts", "outlier_table", "outliers"),
            tests_claims=True,
            needs=(Need.PLAIN_RUNS,),
            settings=("seeds",),
        ),
    ),
    figures=(
        Figure(
            "outlier_counts", "Patterns whose k nearest are all of other classes", "outlier_counts"
        ),
        Figure("outlier_gallery", "Outliers of the whole set", "outliers"),
    ),
    shown_tables=("outlier_table",),
    paper="first",
    about="A pattern is an outlier at k if none of its k nearest neighbours has its label.",
)
