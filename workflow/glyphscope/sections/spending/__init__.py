"""Data value: compare correcting labels, adding groups, and adding images to existing groups."""

from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Section

SECTION = Section(
    "More data or cleaner labels",
    analyses=(
        Analysis(
            "spending",
            ("spending",),
            needs=(Need.PREDICTIONS, Need.SMALLER, Need.CLEANED, Need.DOUBTS),
            columns={"spending": ("recogniser", "option", "gain", "low", "high", "error", "best")},
        ),
    ),
    shown_tables=("spending",),
    about=(
        "The gain from correcting labels is measured by retraining. The gain from doubling is "
        "extrapolated from the previous doubling, and its range covers only the sampling error."
    ),
)
