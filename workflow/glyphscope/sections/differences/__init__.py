"""Dataset shift between a field dataset and its reference, by descending effect size."""

from glyphscope.config.dataset import Role
from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Section

SECTION = Section(
    "Dataset shift",
    analyses=(Analysis("differences", ("differences",), needs=(Need.TRANSFERS, Need.COVERAGE)),),
    brings=("kinds",),  # it writes the table `kind_images`
    roles=(Role.FIELD,),
)
