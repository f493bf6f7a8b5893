"""Exact and near duplicates within a dataset."""

from glyphscope.config.dataset import Role
from glyphscope.sections.section import Analysis, Figure, Section

SECTION = Section(
    "Duplicates and near duplicates",
    analyses=(Analysis("duplicates", ("duplicates",)),),
    figures=(Figure("duplicates", "Duplicates, drawn at random", "duplicates", in_page=False),),
    roles=tuple(Role),
)
