"""Active learning: the images to label, a random sample, and predictions for the other images."""

from glyphscope.config.dataset import Role
from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Section
from glyphscope.utils.resources import ResourceModel

SECTION = Section(
    "Active learning",
    analyses=(
        Analysis(
            "label_next",
            ("label_next", "random_sample", "predictions", "prediction_error"),
            needs=(Need.FIELD_SHAPES, Need.FIELD_LISTS, Need.COVERAGE, Need.TRANSFERS),
            settings=("field.recogniser", "field.picks"),
            rates=ResourceModel(mb=2500, seconds=3000, base_mb=1000, threads=2, list_count=0),
        ),
    ),
    roles=tuple(Role),
)
