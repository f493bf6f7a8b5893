"""The error of each recogniser, by class and by group, and its confusions."""

from glyphscope.config.fields import Settings, Share
from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section


class RejectSettings(Settings):
    target_error: Share = 0.005


SECTION = Section(
    "Recognition error",
    analyses=(
        Analysis(
            "recognisers",
            (
                "recognisers",
                "recogniser_classes",
                "recogniser_groups",
                "confusions",
                "misread",
                "risk_coverage",
                "probabilities",
            ),
            needs=(Need.PREDICTIONS, Need.STRICT_LISTS, Need.SHAPES),
            settings=("reject.target_error",),
            columns={"recognisers": ("recogniser", "error", "low", "high")},
        ),
    ),
    figures=(
        Figure("recognisers", "The error of each recogniser", "recognisers"),
        Figure("risk_coverage", "Error against the share of images accepted", "risk_coverage"),
        Figure(
            "recogniser_classes",
            "The best recogniser's error by class",
            "recogniser_classes",
            in_page=False,
        ),
        Figure("misread", "Images that the best recogniser misreads", "misread", in_page=False),
    ),
    settings={"reject": RejectSettings},
    about=(
        "Errors are cross-validated, with each image's duplicates and group held out. The "
        "recogniser shape is the built-in kernel classifier on stroke directions, and nearest is "
        "the nearest neighbour (1-NN) on pixels. Ranges are 95% confidence intervals."
    ),
)
