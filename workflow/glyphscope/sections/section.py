"""The declaration of a section. Planning imports this module, so it has no slow imports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from glyphscope.config.dataset import Role
from glyphscope.sections.needs import Need
from glyphscope.utils.resources import ResourceModel

if TYPE_CHECKING:
    from glyphscope.sections.result import Result


@dataclass(frozen=True)
class Analysis:
    """`NAME.py` in the section's directory, whose `run` takes `Inputs` and returns a `Result`.

    A study runs it as one job, and reruns it when its code, needs or settings change.
    """

    name: str
    tables: tuple[str, ...]
    needs: tuple[Need, ...] = ()
    settings: tuple[str, ...] = ()  # keys of the config, such as `seeds` or `pca.margin`
    rates: ResourceModel = ResourceModel()
    # The columns of each table if the analysis raises NotPossible.
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    tests_claims: bool = False  # True if the papers' claims are tested against its estimates
    applies: Callable[[Any, str], bool] = lambda config, name: True  # `name` is a data set's


@dataclass(frozen=True)
class Figure:
    """The function `NAME` in the section's `figures.py`. Its caption is `captions/NAME.rst`."""

    name: str
    title: str
    table: str | None = None  # the table that it draws
    in_page: bool = True  # False if a gallery or a listing replaces it in the page


@dataclass(frozen=True)
class Section:
    title: str
    analyses: tuple[Analysis, ...]  # the first finding of the first is the section's headline
    figures: tuple[Figure, ...] = ()
    shown_tables: tuple[str, ...] = ()  # the tables that the page prints
    comparison: Figure | None = None  # draws every set's table side by side
    settings: Mapping[str, type] = field(default_factory=dict)  # the config keys that it adds
    # None for a section of the audit.
    paper: Literal["first", "second", "open questions"] | None = None
    is_baseline: bool = False  # an audit section about the papers' nearest-neighbor classifier
    about: str = ""  # explains its terms
    brings: tuple[str, ...] = ()  # other sections that selecting this one also selects
    roles: tuple[Role, ...] = (Role.LABELLED,)  # of the data sets that it applies to
    # Set by the registry.
    location: str = ""
    package: str = ""
    directory: Path = Path()

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def is_paper_section(self) -> bool:
        return bool(self.paper) or self.is_baseline

    @property
    def page_file(self) -> Path:
        """The optional module with `parts` and the `describe_<id>` functions."""
        return self.directory / "page.py"

    @property
    def tables(self) -> list[str]:
        return [table for analysis in self.analyses for table in analysis.tables]

    def get_analysis(self, name: str) -> Analysis:
        return next(analysis for analysis in self.analyses if analysis.name == name)

    def get_function(self, module: str, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(import_module(f"{self.package}.{module}"), name)
        return function

    def has_function(self, module: str, name: str) -> bool:
        return hasattr(import_module(f"{self.package}.{module}"), name)

    def render_findings(self, result: "Result") -> list[str]:
        """Return one sentence for each of `result.findings`."""
        return [
            finding
            if isinstance(finding, str)
            else self.get_function("page", f"describe_{finding.id}")(**finding.values)
            for finding in result.findings
        ]

    def get_caption_file(self, figure: Figure) -> Path:
        return self.directory / "captions" / f"{figure.name}.rst"

    def read_caption(self, figure: Figure) -> str:
        return " ".join(self.get_caption_file(figure).read_text("utf-8").split())
