from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.io.names import compose_unicode
from glyphscope.report.formatting import format_count, format_interval, format_list, format_percent
from glyphscope.report.parts import (
    MAX_GALLERY_COUNT,
    Gallery,
    Line,
    Listing,
    Part,
    Problem,
    Score,
    Step,
)
from glyphscope.sections.recognisers.confusions import (
    PREDICTION_NOTE_TEMPLATE,
    make_confusion_view,
    make_error_listing,
)
from glyphscope.sections.recognisers.page import LARGE_ERROR, describe_top_confusion
from glyphscope.sections.result import Result, select_findings
from glyphscope.sections.transfer.transfer import Basis, get_field_error, is_measured
from glyphscope.stats.intervals import Estimate

__all__ = ["describe_top_confusion"]  # `Section.render_findings` looks it up in this module

# A rise over the reference error is reported if it exceeds both limits (heuristic).
_MIN_ERROR_RATIO = 1.2  # lower bound of the field error / reference error
_MIN_ERROR_RISE = 0.003  # fraction of the images
_RISE_SEVERITY = 10  # ranks the rise above the differences that cause it
# Where the upper end exceeds the estimate by this fraction of the images, only the range is shown.
_MAX_POINT_ESTIMATE_GAP = 0.1
_BASIS_TEMPLATES = {
    Basis.ALL_LABELS: "on {count:,} labelled images",
    Basis.RANDOM_SAMPLE: "measured on a random sample of {count:,} labelled images",
    Basis.PARTIAL_LABELS: "measured on {count:,} labelled images, assumed to be a random sample",
    Basis.ESTIMATE: "estimated without labels",
}


def _format_reference_error(error: float | None) -> str:
    return "" if error is None else f", against {format_percent(error)} on the reference"


def describe_measured_error(
    recogniser: str, error: list[float], reference_error: float | None, labelled_count: int
) -> str:
    return (
        f"The recogniser {recogniser} misreads {format_interval(error)} of "
        f"{format_count(labelled_count, 'labelled field image')}"
        f"{_format_reference_error(reference_error)}."
    )


def describe_estimated_error(
    recogniser: str, error: list[float], reference_error: float | None
) -> str:
    value, low, high = (format_percent(fraction, 2) for fraction in error)
    return (
        f"The recogniser {recogniser} is estimated to misread {value} of the field's images "
        f"(between {low} and {high}){_format_reference_error(reference_error)}."
    )


def describe_estimation_method(recogniser: str, max_shifted_fraction: float) -> str:
    method = "its own confidence" if recogniser == "shape" else "disagreement with shape"
    return (
        f"The estimate uses no field labels; it is based on {method}. Up to "
        f"{format_percent(max_shifted_fraction, 2)} of the images may be out of distribution, "
        "as in a new class or with box lines. Confidence misleads there, so the upper end counts "
        "them as misread."
    )


def describe_overall_estimate(image_count: int, error: float) -> str:
    return (
        f"For all {image_count:,} images, with or without a label, the estimate is "
        f"{format_percent(error, 2)}."
    )


def describe_excluded_duplicates(duplicate_count: int) -> str:
    return f"Duplicates of training images are not counted: {duplicate_count:,}."


def describe_no_unseen_images() -> str:
    return "Every field image is a training image or a duplicate of one, so none is scored."


def describe_retraining_gain(
    learnt_count: int, is_estimate: bool, error_before: float, error_after: float
) -> str:
    return (
        f"The training set now has the {format_count(learnt_count, 'field image')} that you "
        f"labelled. On the other images, that took the {'estimate' if is_estimate else 'error'} "
        "from "
        f"{format_percent(error_before)} to {format_percent(error_after)}."
    )


def describe_error_before_retraining(recogniser: str, error: list[float]) -> str:
    return (
        f"Before it learnt them, {recogniser} misread {format_interval(error)} of the images that "
        "you labelled. That is its measured error in the field if you chose them at random."
    )


def describe_unmatched_labels(field_classes: list[str], reference_classes: list[str]) -> str:
    return (
        f"The field's labels ({format_list(field_classes, 4)}) are mostly not the reference's "
        f"({format_list(reference_classes, 4)}), so they are not used. If they mean the same, map "
        "them with `relabel`."
    )


def describe_unrepresentative_labels(labelled_count: int, error: float) -> str:
    return (
        f"The error on the {format_count(labelled_count, 'labelled image')} is "
        f"{format_percent(error)}, but they are too few, or too unlike the others, to represent "
        "the field."
    )


# The findings that the report's summary repeats, by id.
_REMARK_RENDERERS: dict[str, Callable[..., str]] = {
    "no_unseen_images": describe_no_unseen_images,
    "retraining_gain": describe_retraining_gain,
    "error_before_retraining": describe_error_before_retraining,
    "unmatched_labels": describe_unmatched_labels,
    "unrepresentative_labels": describe_unrepresentative_labels,
}


def _is_range_only(row: Any) -> bool:
    error = get_field_error(row)
    return not is_measured(row) and error.high - error.value > _MAX_POINT_ESTIMATE_GAP


def _format_range(error: Estimate) -> str:
    return f"{format_percent(error.low, 2)} to {format_percent(error.high, 2)}"


def _make_error_score(row: Any) -> Score:
    if not row.images:
        return Score("Error", "unknown", "no field image is new", is_unchecked=True)
    error = get_field_error(row)
    basis = _BASIS_TEMPLATES[Basis(row.basis)].format(count=row.labelled)
    source = f"by the recogniser {row.recogniser}, {basis}"
    detail = f"{_format_range(error)}, {source}"
    if _is_range_only(row):
        value = _format_range(error)
        detail = source
    else:
        value = (
            format_percent(error.value)
            if is_measured(row)
            else f"about {format_percent(error.value, 2)}"
        )
    values = {"error": error.value, "low": error.low, "high": error.high, "basis": row.basis}
    return Score("Error", value, detail, is_unchecked=not is_measured(row), values=values)


def _find_error_problems(row: Any, gallery: Gallery) -> Iterator[Problem]:
    error = get_field_error(row)
    error_text = format_percent(error.value, 3 if is_measured(row) else 2)
    if _is_range_only(row):
        error_text = f"between {format_percent(error.low, 2)} and {format_percent(error.high, 2)}"
    elif not is_measured(row):
        error_text = f"about {error_text}"
    rise = error.value - row.home_error
    if error.low > _MIN_ERROR_RATIO * row.home_error and rise > _MIN_ERROR_RISE:
        problem_id = "field_error_rise"
        title = (
            f"The error rises from {format_percent(row.home_error)} on the reference to "
            f"{error_text} in the field"
        )
        severity = _RISE_SEVERITY + rise
    elif error.low >= LARGE_ERROR:
        problem_id = "field_error"
        title = f"The error in the field is {error_text}"
        severity = error.value
    else:
        return
    yield Problem(
        title,
        f"That is the recogniser {row.recogniser}, trained on the reference.",
        "Correct the dataset shifts below where you can, and label some field images.",
        severity,
        gallery,
        id=problem_id,
        values={
            "error": error.value,
            "low": error.low,
            "high": error.high,
            "home_error": row.home_error,
        },
    )


def parts(result: Result, glyphs: Glyphs) -> Iterator[Part]:
    [row] = result.tables["transfer"].head(1).itertuples()
    predictions = pd.DataFrame(dict(result.arrays))
    is_misclassified = predictions["label"].map(compose_unicode) != predictions["predicted"].map(
        compose_unicode
    )
    misclassified = predictions[predictions["scored"] & is_misclassified]
    if is_measured(row):
        gallery = Gallery.from_table(
            "Misread in the field", misclassified, "predictions", PREDICTION_NOTE_TEMPLATE
        )
    else:
        least_confident = predictions.sort_values("confidence", kind="stable")
        gallery = Gallery.from_table(
            "The least confident", least_confident, "predictions", PREDICTION_NOTE_TEMPLATE
        )
    yield _make_error_score(row)
    if pd.notna(row.home_error):
        yield Score(
            "Error on the reference",
            format_percent(row.home_error),
            "cross-validated, against the given labels",
            values={"error": row.home_error},
        )
    yield from _find_error_problems(row, gallery)
    for finding in select_findings(result, *_REMARK_RENDERERS):
        yield Step(_REMARK_RENDERERS[finding.id](**finding.values))
    class_errors = result.tables["transfer_classes"].query("recogniser == @row.recogniser")
    yield make_confusion_view(misclassified, glyphs.classes, "transfer_confusions", "predictions")
    yield make_error_listing(
        "The classes that it misreads",
        class_errors.drop(columns="recogniser"),
        misclassified,
        "transfer_classes",
        "predictions",
    )
    lines = [
        Line(
            [name, f"{len(class_rows):,}"],
            Gallery.from_table(
                f"Read as {name}, the least confident first", class_rows, "predictions"
            ),
            len(class_rows),
        )
        for name, class_rows in sorted(
            predictions.sort_values("confidence", kind="stable").groupby("predicted"),
            key=lambda item: -len(item[1]),
        )[:MAX_GALLERY_COUNT]
    ]
    yield Listing(
        "What it reads, the least confident first",
        ["read as", "images"],
        lines,
        predictions["predicted"].nunique(),
        "predictions",
    )
