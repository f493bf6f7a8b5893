"""The second paper's Figs. 2 to 4: principal components, and how many the classifiers need."""

from typing import Annotated

from pydantic import Field

from glyphscope.config.fields import Count, Listed, Settings, Share, Sorted, Text
from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section


class PcaSettings(Settings):
    components: Annotated[list[Count], Listed, Sorted, Field(min_length=1)] = [2, 5, 10, 20, 40, 80]
    train: Annotated[Count, Field(ge=20)] = 5000
    test: Count = 1000
    margin: Share = 0.01
    classes: tuple[Text, Text] | None = None


SECTION = Section(
    "Principal component analysis (PCA)",
    analyses=(
        Analysis(
            "pca",
            ("components", "fewest_components"),
            tests_claims=True,
            needs=(Need.COMPONENTS, Need.SWEEPS),
            settings=("pca.margin",),
        ),
        Analysis(
            "spectrum",
            ("spectrum", "projection"),
            needs=(Need.COMPONENTS,),
            settings=("pca.classes",),
        ),
    ),
    figures=(
        Figure("projection", "Two classes on the first two principal components", "projection"),
        Figure("components", "Accuracy against the number of principal components", "components"),
    ),
    shown_tables=("fewest_components",),
    comparison=Figure("spectra", "PCA: explained variance ratio of each component", "spectrum"),
    settings={"pca": PcaSettings},
    paper="second",
    about=(
        "Principal components are the directions in which the images vary most. Few are needed "
        "where a set is simple."
    ),
)
