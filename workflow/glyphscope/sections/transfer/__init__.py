"""The error on a field dataset of each recogniser trained on the reference."""

from typing import Annotated

from pydantic import Field

from glyphscope.config.dataset import Role
from glyphscope.config.fields import Count, Settings, Text
from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section


class FieldSettings(Settings):
    recogniser: Text | None = None  # the primary one, which also selects the images to label
    picks: Annotated[Count, Field(le=5000)] = 500


SECTION = Section(
    "Error in the field",
    analyses=(
        Analysis(
            "transfer",
            ("transfer", "transfer_classes", "transfer_confusions"),
            needs=(
                Need.TRANSFERS,
                Need.FIELD_LISTS,
                Need.FIELD_SHAPES,
                Need.COVERAGE,
                Need.REFERENCE_PREDICTIONS,
                Need.REFERENCE_LISTS,
            ),
            settings=("field.recogniser", "field.picks"),
            columns={
                "transfer": ("recogniser", "error", "low", "high", "estimated_error"),
            },
        ),
    ),
    figures=(
        Figure("transfer", "The error on the reference and in the field", "transfer"),
        Figure(
            "transfer_classes",
            "The error in the field, by class",
            "transfer_classes",
            in_page=False,
        ),
    ),
    settings={"field": FieldSettings},
    brings=("label_next",),  # it writes the table `predictions`
    roles=(Role.FIELD,),
)
