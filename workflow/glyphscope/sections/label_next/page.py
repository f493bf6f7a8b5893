from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.report.formatting import format_count, format_percent
from glyphscope.report.parts import (
    MAX_GALLERY_COUNT,
    Action,
    Gallery,
    Item,
    Line,
    Listing,
    Part,
    Queue,
    Score,
    Step,
)
from glyphscope.sections.result import Result, select_findings

_QUEUE_TITLE = "To label"
_QUEUE_INSTRUCTIONS = (
    "The most useful come first, so stop when you like. The box holds the recogniser's prediction."
)
_SAMPLE_QUEUE_TITLE = "Random sample"
_SAMPLE_INSTRUCTIONS = (
    "Label all of these, the hard ones too. {purpose} The recogniser's prediction is hidden, "
    "since it would bias your labels."
)
_HELD_OUT_PURPOSE = "They measure the error and are not trained on."
_CROSS_VALIDATED_PURPOSE = "They measure the error by cross-validation."


def describe_selection(image_count: int, recogniser: str | None, has_unlabelled: bool) -> str:
    """`recogniser` is None if there are too few labels to train one."""
    verb = "Label" if has_unlabelled else "Confirm"
    rationale = "They are representative of the set."
    if recogniser is not None:
        rationale = f"They are diverse, and {recogniser} has low confidence in them."
    return (
        f"{verb} as many as you can of the {format_count(image_count, 'image')} in label_next.csv, "
        f"from the top. {rationale} The next run learns from the labels that you give as "
        "corrections."
    )


def describe_round(image_count: int, is_representative: bool) -> str:
    rationale = "They are diverse, and their predictions are the least confident."
    if is_representative:
        rationale = "They are representative of the unlabelled images."
    return (
        f"Label the first {format_count(image_count, 'image')} of label_next.csv, and run again "
        f"with your corrections. {rationale}"
    )


def _format_range(error: list[float]) -> str:
    return f"{format_percent(error[1])} to {format_percent(error[2])}"


def describe_predictions(image_count: int, error: list[float], label_count: int) -> str:
    return (
        f"predictions.csv has a prediction for {format_count(image_count, 'unlabelled image')}. "
        f"An estimated {_format_range(error)} are wrong; {format_percent(error[0])} if every class "
        "has labels. This assumes that a prediction errs as often as cross-validated predictions "
        f"of equal margin among the {format_count(label_count, 'labelled image')}."
    )


def describe_sample_error(image_count: int, error: list[float]) -> str:
    return (
        f"Measured on the random sample of {format_count(image_count, 'image')}, each held out in "
        f"turn, the error is {format_percent(error[0])} ({_format_range(error)})."
    )


def describe_label_gaps(gap_fraction: float) -> str:
    return (
        f"No prediction is accepted: {format_percent(gap_fraction)} of the unlabelled images lie "
        "in regions without any label, so a class may have none yet. label_next.csv starts there."
    )


def describe_accepted_predictions(image_count: int, error: list[float]) -> str:
    return (
        f"{format_count(image_count, 'prediction is', 'predictions are')} accepted, with an "
        f"estimated error of {format_percent(error[0])} (at most {format_percent(error[2])}, from "
        "the labelled images of such confidence). Export them with --with-predictions."
    )


def describe_no_accepted_predictions() -> str:
    return "No prediction is accepted yet: too few labels confirm the confident ones."


def _generate_sample_parts(sample: pd.DataFrame, instructions: str) -> Iterator[Part]:
    if sample.empty or sample["labelled"].all():
        return
    items = [Item(row, "") for row in sample.loc[~sample["labelled"], "row"]]
    subject = format_count(len(items), "unlabelled image")
    step = f"To measure the error, label the {subject} in random_sample.csv."
    yield Step(step, _SAMPLE_QUEUE_TITLE, Action.CORRECT)
    yield Queue(_SAMPLE_QUEUE_TITLE, instructions, len(items), "random_sample", items)


def _generate_pick_parts(picks: pd.DataFrame, step: str) -> Iterator[Part]:
    items = [
        Item(entry.row, f"Read as {entry.predicted}" if entry.predicted else "", entry.predicted)
        for entry in picks.itertuples()
    ]
    yield Step(step, _QUEUE_TITLE, Action.CORRECT)
    yield Queue(_QUEUE_TITLE, _QUEUE_INSTRUCTIONS, len(items), "label_next", items)


def _make_prediction_listing(predictions: pd.DataFrame) -> Listing:
    """Return a gallery of each class's accepted predictions, and of each rejection reason."""
    titles = np.where(
        predictions["accepted"],
        "Accepted as " + predictions["predicted"],
        "Not accepted: " + predictions["reason"],
    )
    groups = predictions.assign(title=titles).sort_values("confidence").groupby("title")
    lines = [
        Line(
            [str(title), f"{len(rows):,}"],
            Gallery.from_table(str(title), rows, "predictions", "read as {predicted}"),
            len(rows),
        )
        for title, rows in islice(groups, MAX_GALLERY_COUNT)
    ]
    title = "Predictions, the least confident first"
    return Listing(title, ["prediction", "images"], lines, groups.ngroups, "predictions")


def _generate_prediction_parts(result: Result) -> Iterator[Part]:
    for finding in select_findings(result, "predictions", "sample_error"):
        error = finding.values["error"]
        is_estimate = finding.id == "predictions"
        basis = "estimated" if is_estimate else "measured on the random sample"
        value = format_percent(error[0])
        detail = f"{_format_range(error)}; {basis}"
        if is_estimate and select_findings(result, "label_gaps"):
            value = _format_range(error)  # the point estimate ignores classes without labels
            detail = "estimated; a class may have no label yet"
        yield Score(
            "Error of the predictions" if is_estimate else "Measured error",
            value,
            detail,
            values=dict(zip(("error", "low", "high"), error, strict=True)),
        )
    predictions = result.tables["predictions"]
    accepted_count = int(predictions["accepted"].sum())
    yield Score(
        "Accepted predictions",
        f"{accepted_count:,}",
        f"of {format_count(len(predictions), 'unlabelled image')}",
        values={"accepted_count": accepted_count, "image_count": len(predictions)},
    )
    for finding in select_findings(result, "label_gaps"):
        yield Step(describe_label_gaps(**finding.values))
    for finding in select_findings(result, "accepted_predictions"):
        yield Step(describe_accepted_predictions(**finding.values))
    yield _make_prediction_listing(predictions)


def parts(result: Result, glyphs: Glyphs) -> Iterator[Part]:
    picks = result.tables["label_next"]
    for finding in select_findings(result, "round"):
        yield from _generate_pick_parts(picks, describe_round(**finding.values))
    has_predictions = bool(select_findings(result, "predictions"))
    purpose = _CROSS_VALIDATED_PURPOSE if has_predictions else _HELD_OUT_PURPOSE
    instructions = _SAMPLE_INSTRUCTIONS.format(purpose=purpose)
    yield from _generate_sample_parts(result.tables["random_sample"], instructions)
    for finding in select_findings(result, "selection"):
        yield from _generate_pick_parts(picks, describe_selection(**finding.values))
    if has_predictions:
        yield from _generate_prediction_parts(result)
