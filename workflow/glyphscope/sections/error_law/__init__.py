"""The first paper's Fig. 2: the error against the number of prototypes, and its power law."""

from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section

SECTION = Section(
    "Learning curve (log-log fit)",
    analyses=(
        Analysis(
            "error_law",
            ("error_fit", "error_law"),
            tests_claims=True,
            needs=(Need.PLAIN_CURVE, Need.PLAIN_RUNS),
            settings=("fractions",),
        ),
        Analysis(
            "error_curve",
            ("error_curve",),
            needs=(Need.PLAIN_CURVE, Need.STRICT_CURVE, Need.PLAIN_RUNS, Need.STRICT_RUNS),
            settings=("fractions", "seeds"),
        ),
    ),
    figures=(
        Figure(
            "error_curve",
            "Leave-one-out error against the number of prototypes, log-log",
            "error_law",
        ),
    ),
    shown_tables=("error_fit",),
    paper="first",
    about=(
        "The first paper finds that the error falls as a power of the number of prototypes, N, "
        "which is a straight line on log-log axes. A floor is an error that no amount of data "
        "removes."
    ),
)
