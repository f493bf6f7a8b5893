"""Label issues: probably wrong labels, conflicting duplicates and junk."""

from typing import Annotated

from pydantic import Field

from glyphscope.config.fields import Count, Settings
from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section

_SUSPECT_COLUMNS = "rank", "row", "id", "label", "suggested", "score", "kind"
CAUSE_COLUMNS = "cause", "scope", "subject", "label", "suggested", "count", "description"


class ReviewSettings(Settings):
    overall: Annotated[Count, Field(le=2000)] = 100
    per_class: Annotated[int, Field(ge=0, le=100)] = 5


SECTION = Section(
    "Label noise",
    analyses=(
        Analysis(
            "suspects",
            ("suspects", "review", "label_noise", "systematic_errors", "confusable_classes"),
            needs=(Need.DOUBTS,),
            settings=("review.overall", "review.per_class"),
            columns={
                "suspects": (*_SUSPECT_COLUMNS, "pattern", "probability", "cause"),
                "systematic_errors": CAUSE_COLUMNS,
                "confusable_classes": ("label", "other_label"),
                "label_noise": ("estimate", "low", "high"),
            },
        ),
    ),
    figures=(Figure("suspects", "The most doubtful labels", "review", in_page=False),),
    settings={"review": ReviewSettings},
)
