"""Clusters of the field images that the reference does not cover, or of an unlabelled dataset."""

from glyphscope.config.dataset import Role
from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section

SECTION = Section(
    "Clusters of new images",
    analyses=(
        Analysis(
            "kinds",
            ("kinds", "kind_images", "reference_copies"),
            needs=(Need.FIELD_SHAPES, Need.COVERAGE, Need.TRANSFERS),
        ),
    ),
    figures=(
        Figure("kinds", "Images of each kind, drawn at random", "kind_images", in_page=False),
    ),
    roles=(Role.FIELD, Role.UNLABELLED),
)
