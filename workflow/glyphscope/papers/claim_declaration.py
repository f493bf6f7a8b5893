"""The declaration of a claim, and the requirements that a dataset must meet to test it."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, Protocol

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.stats.intervals import Estimate

PAPERS_COMMAND = "snakemake --cores 16 --configfile config/papers.yaml"


class SectionEstimates(Protocol):
    @property
    def estimates(self) -> Mapping[str, Estimate]: ...
    @property
    def not_possible(self) -> str | None: ...


class AnalysedDataset(Protocol):
    """A dataset with the estimates of each section, on which claims are evaluated."""

    @property
    def name(self) -> str: ...
    @property
    def title(self) -> str: ...
    @property
    def preset(self) -> str | None: ...
    @property
    def glyphs(self) -> Glyphs: ...
    @property
    def results(self) -> Mapping[str, SectionEstimates]: ...


# Returns None if the dataset meets the requirement, and otherwise the reason as a clause whose
# subject is the dataset, such as "is synthetic".
Requirement = Callable[[AnalysedDataset], str | None]


class Claim(NamedTuple):
    id: str
    text: str
    paper_value: str
    measure: str  # describes the quantity in the `ours` column
    source: str  # SECTION/ESTIMATE
    evidence: str  # the name of a figure of that section
    accepted_range: tuple[float, float]
    estimate_needs: str  # a noun phrase: what the section needs to produce the estimate
    requirements: tuple[Requirement, ...] = ()
    command: str = PAPERS_COMMAND  # runs a study that tests the claim
    # How the page displays the estimate; "points" are percentage points.
    unit: Literal["number", "percent", "points"] = "number"

    @property
    def section(self) -> str:
        return self.source.split("/")[0]

    @property
    def estimate_name(self) -> str:
        return self.source.split("/")[1]


def check_real_data(dataset: AnalysedDataset) -> str | None:
    return "is synthetic" if dataset.glyphs.summary.synthetic else None


def make_size_requirement(min_image_count: int) -> Requirement:
    def check_size(dataset: AnalysedDataset) -> str | None:
        image_count = len(dataset.glyphs)
        if image_count < min_image_count:
            return f"has {image_count:,} images, and the test needs {min_image_count:,}"
        return None

    return check_size
