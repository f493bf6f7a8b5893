"""A section of your own: how much of the square each class covers with ink."""

from glyphscope.config.fields import Settings, Share
from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section


class Ink(Settings):
    heavy: Share = 0.4


SECTION = Section(
    "Ink",
    analyses=(
        Analysis("coverage", ("coverage",), needs=(Need.STRICT_LISTS,), settings=("ink.heavy",)),
    ),
    figures=(Figure("coverage", "The share of the square that is ink", "coverage"),),
    shown_tables=("coverage",),
    settings={"ink": Ink},
)
