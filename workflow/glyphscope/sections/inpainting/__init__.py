"""The first paper's Fig. 8: fill a square hole from the neighbours of the remaining pixels."""

from typing import Annotated

from pydantic import Field

from glyphscope.config.fields import Count, Settings, Share
from glyphscope.sections.section import Analysis, Figure, Section
from glyphscope.utils.resources import ResourceModel


class InpaintingSettings(Settings):
    hole: Annotated[Share, Field(le=0.8)] = 0.375
    samples: Count = 1000


SECTION = Section(
    "Nearest-neighbour in-painting",
    analyses=(
        Analysis(
            "inpainting",
            ("inpainting",),
            tests_claims=True,
            settings=("inpainting.hole", "inpainting.samples", "fractions", "seeds"),
            rates=ResourceModel(mb=1200, seconds=30, threads=2, list_count=0),
        ),
    ),
    figures=(
        Figure(
            "inpainting",
            "A square hole, filled from the neighbours of the remaining pixels",
            "inpainting",
        ),
        Figure("inpainting_scores", "Wrong pixels in the hole", "inpainting"),
    ),
    settings={"inpainting": InpaintingSettings},
    paper="first",
    about=(
        "A square hole is cut into a pattern, and filled from the patterns that are nearest "
        "outside the hole. The better the fill, the more densely the set covers its shapes."
    ),
)
