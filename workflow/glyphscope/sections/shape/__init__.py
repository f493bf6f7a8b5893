"""Class geometry: whether the classes are Gaussian, and their intrinsic dimension."""

from glyphscope.sections.section import Analysis, Figure, Section
from glyphscope.utils.resources import ResourceModel

SECTION = Section(
    "Gaussianity and intrinsic dimension",
    analyses=(
        Analysis(
            "shape",
            ("gaussian", "dimension"),
            tests_claims=True,
            rates=ResourceModel(mb=600, seconds=30, base_mb=700, threads=2, list_count=1),
        ),
    ),
    figures=(
        Figure(
            "gaussian",
            "How far samples of each class's Gaussian land from real patterns",
            "gaussian",
        ),
    ),
    comparison=Figure("dimensions", "Intrinsic dimension", "dimension"),
    paper="open questions",
    brings=("errors",),
    about=(
        "The Gaussian test compares each class with samples of a multivariate Gaussian fitted to "
        "it. The intrinsic dimension is the number of directions in which neighbouring patterns "
        "vary."
    ),
)
