"""The images that a clean export would retain, and the split of each."""

from glyphscope.sections.section import Analysis, Section
from glyphscope.utils.resources import ResourceModel

_RESOURCES = ResourceModel(mb=3000, seconds=1200, base_mb=700, threads=8, list_count=0)
SECTION = Section("Clean split", analyses=(Analysis("splits", ("splits",), rates=_RESOURCES),))
