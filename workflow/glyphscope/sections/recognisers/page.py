"""Text and report parts for recogniser errors, including those that wrong labels do not explain."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.report.formatting import format_count, format_interval, format_percent
from glyphscope.report.parts import (
    MAX_GALLERY_SIZE,
    Action,
    Gallery,
    Part,
    Problem,
    Score,
)
from glyphscope.sections.recognisers.adjusted_error import estimate_adjusted_error
from glyphscope.sections.recognisers.confusions import (
    PREDICTION_NOTE_TEMPLATE,
    make_confusion_view,
    make_error_listing,
)
from glyphscope.sections.recognisers.recognisers import has_inferred_sources
from glyphscope.sections.result import Result, select_findings
from glyphscope.stats.intervals import Estimate
from glyphscope.utils.partitions import make_dense_codes

_IMAGES_PER_FAMILY = 4
# Fraction of the images. Clean digit sets of a few hundred images or more stay below it.
LARGE_ERROR = 0.05
# Fraction of a class that is predicted as one other class; the smallest systematic error reported.
LARGE_CONFUSION = 0.1
MIN_CONFUSION_COUNT = 10  # images; fewer arise by chance in small classes
_MAX_NAMED_CONFUSIONS = 3
# A problem's id defaults to its section's name.
LABEL_ERROR_IDS = frozenset({"suspects", "wrong_labels", "systematic_errors"})


def describe_best_recogniser(
    recogniser: str,
    error: list[float],
    other_errors: dict[str, float],
    has_groups: bool,
    has_sources: bool,
) -> str:
    held_out = "images from groups" if has_groups else "images"
    if has_sources:
        held_out = "images from sources"
    comparison = ", ".join(
        f"{name} {format_percent(value)}" for name, value in other_errors.items()
    )
    caveat = "" if has_groups else " Without groups, that is optimistic for new writers."
    return (
        f"The best recogniser, {recogniser}, misreads {format_interval(error)} of {held_out} that "
        f"it has not seen ({comparison}).{caveat}"
    )


def describe_user_recogniser(recogniser: str, error: list[float]) -> str:
    return (
        f"Your recogniser, {recogniser}, misreads {format_interval(error)}. The rest of this "
        "section is about it."
    )


def describe_seen_error(error: float, seen_error: float) -> str:
    return (
        f"On unseen sources shape misreads {format_percent(error)}. A random split by image would "
        f"test it on sources that it has seen, and report {format_percent(seen_error)}."
    )


def describe_top_confusion(
    label: str, predicted: str, image_count: int, class_fraction: float
) -> str:
    return (
        f"Most often it reads “{label}” as “{predicted}”: "
        f"{format_count(image_count, 'image')}, or {format_percent(class_fraction)} of that class."
    )


def describe_worst_group(group: str, error: float, min_group_size: int) -> str:
    return (
        f"Of the groups with {min_group_size} images or more, “{group}” has the highest error: "
        f"{format_percent(error)}."
    )


def describe_precomputed_predictions() -> str:
    return "The file of predictions is taken as it is; its folds may leak duplicates or groups."


def describe_reject_threshold(
    recogniser: str, target_error: float, threshold: float, coverage: float, error: float
) -> str:
    return (
        f"For an error of at most {format_percent(target_error)}, {recogniser} can accept "
        f"{format_percent(coverage)} of the images without review: those with a confidence of "
        f"at least {threshold:.6g}, of which it misreads {format_percent(error)}. That holds only "
        "for images like these."
    )


def describe_no_threshold(recogniser: str, target_error: float, min_bound: float) -> str:
    return (
        f"No confidence threshold guarantees an error of at most {format_percent(target_error)} "
        f"for {recogniser}; the lowest bound that these labels support is "
        f"{format_percent(min_bound)}. More images or groups, and corrected labels, lower it."
    )


def _generate_source_parts(recognisers: pd.DataFrame, glyphs: Glyphs) -> Iterator[Part]:
    for row in recognisers.dropna(subset="seen_error").itertuples():
        detail = f"by {row.recogniser}, in a random split by image, which leaks"
        values = {"error": row.seen_error}
        yield Score("Error on seen sources", format_percent(row.seen_error), detail, values=values)
    if glyphs.families is None:
        return
    images = pd.DataFrame({"row": glyphs.rows, "family": glyphs.copies})
    examples = images.groupby("family").head(_IMAGES_PER_FAMILY)
    examples = examples[examples.groupby("family")["row"].transform("size") > 1]
    rows = examples.sort_values("family", kind="stable")["row"].head(MAX_GALLERY_SIZE).tolist()
    family_count = images["family"].nunique()
    yield Problem(
        f"The set looks augmented: {len(glyphs):,} images from about {family_count:,} sources",
        "Similar images were grouped into families, and each family is held out whole. Pixels "
        "alone cannot stop every leak, so the error on new sources may be higher still.",
        "Give each image's source with --groups if you know it, and augment only after splitting. "
        "An export keeps each family on one side of the split.",
        1 - family_count / len(glyphs),
        Gallery("Versions, family by family", rows, len(glyphs), "labels"),
        action=Action.EXPORT,
        id="augmented",
        values={"families": family_count},
        explains=["copies"],
        is_major=True,
    )


def get_primary_recogniser(result: Result) -> str:
    """Return the recogniser that leads the report: the user's best, or else the best of all."""
    return str(result.arrays["primary_recogniser"])


def _select_rows(result: Result, table: str, recogniser: str) -> pd.DataFrame:
    rows = result.tables[table]
    return rows[rows["recogniser"] == recogniser]


def _find_confusions(
    confusions: pd.DataFrame, label_check: Result | None, problems: Sequence[Problem]
) -> pd.DataFrame:
    """Return the confusions that stay large without the pair's expected wrong labels."""
    large_confusions = confusions[
        (confusions["count"] >= MIN_CONFUSION_COUNT)
        & (confusions["share_of_class"] >= LARGE_CONFUSION)
    ]
    if large_confusions.empty or label_check is None:
        return large_confusions
    reported_pairs = {
        frozenset(pair) for problem in problems for pair in problem.values.get("class_pairs", ())
    }
    suspects = label_check.tables["suspects"]
    wrong_counts = suspects.groupby(["label", "suggested"])["probability"].sum()
    is_unexplained = []
    for row in large_confusions.itertuples():
        pair = row.label, row.predicted
        # Wrong labels in one direction cause misclassifications in both.
        remaining_count = row.count - wrong_counts.get(pair, 0) - wrong_counts.get(pair[::-1], 0)
        min_count = max(MIN_CONFUSION_COUNT, LARGE_CONFUSION * row.count / row.share_of_class)
        is_unexplained.append(
            remaining_count >= min_count and frozenset(pair) not in reported_pairs
        )
    return large_confusions[is_unexplained]


def _find_unexplained_errors(
    result: Result, label_check: Result | None, glyphs: Glyphs, problems: Sequence[Problem]
) -> Iterator[Problem]:
    """Yield a problem for a large error or confusion that the detected wrong labels do not explain.

    These are properties of the dataset, so they use the best recogniser.
    """
    [best] = result.tables["recognisers"].head(1).itertuples()
    misclassified = _select_rows(result, "misread", best.recogniser)
    # Label errors rank above the recogniser errors that they cause.
    max_severity = max(
        (problem.harm / 2 for problem in problems if problem.id in LABEL_ERROR_IDS), default=np.inf
    )
    wrong_fraction = 0.0
    explanation = "The labels were not checked, so wrong labels may be the cause."
    if label_check is not None:
        wrong_count = np.nan_to_num(label_check.tables["label_noise"]["estimate"].item())
        wrong_fraction = float(wrong_count) / len(glyphs)
        explanation = (
            "The wrong labels that were found do not explain this. The classes may be hard, or "
            "have too few examples, or more labels may be wrong than the check can find."
        )
    if (unexplained_error := best.error - wrong_fraction) >= LARGE_ERROR:
        yield Problem(
            f"The best recogniser misreads {format_percent(best.error)} of the images",
            explanation,
            "Look at the misread images, and at the classes with the highest error.",
            min(unexplained_error, max_severity),
            Gallery.from_table(
                "The most confident errors", misclassified, "misread", PREDICTION_NOTE_TEMPLATE
            ),
            id="unexplained_error",
            values={"error": best.error, "unexplained_error": unexplained_error},
            is_major=True,
        )
    confusions = _select_rows(result, "confusions", best.recogniser)
    if len(large_confusions := _find_confusions(confusions, label_check, problems)):
        examples = "; ".join(
            f"{format_percent(row.share_of_class, 2)} of “{row.label}” is read as “{row.predicted}”"
            for row in large_confusions.head(_MAX_NAMED_CONFUSIONS).itertuples()
        )
        pairs = large_confusions[["label", "predicted"]]
        images = misclassified.merge(pairs)
        named_classes = pairs.head(_MAX_NAMED_CONFUSIONS).to_numpy().ravel().tolist()
        yield Problem(
            f"{format_count(len(large_confusions), 'large confusion')} between classes",
            f"{examples}. {explanation}",
            "Look at these images, and check their labels.",
            min(len(images) / len(glyphs), max_severity),
            Gallery.from_table(
                "Confused images", images, "misread", PREDICTION_NOTE_TEMPLATE, named_classes
            ),
            id="unexplained_confusion",
            values={
                "confusions": large_confusions[["label", "predicted", "count"]].to_dict("records")
            },
            is_major=True,
        )


def _generate_adjusted_scores(
    result: Result, label_check: Result, glyphs: Glyphs
) -> Iterator[Score]:
    """Yield the error without label noise, unless the wrong labels cannot be counted."""
    [issues] = select_findings(label_check, "label_issues")
    if (wrong_count := issues.values["wrong_label_estimate"]) is None:
        return
    recogniser = get_primary_recogniser(result)
    images = result.arrays["scored_images"]
    error = estimate_adjusted_error(
        result.arrays["image_errors"],
        label_check.arrays["wrong_probabilities"][images],
        Estimate(*(count / len(glyphs) for count in wrong_count)),
        make_dense_codes(glyphs.units[images]),
    )
    yield Score(
        "Error without label noise",
        f"about {format_percent(error.value, 2)}",
        f"{format_percent(error.low, 2)} to {format_percent(error.high, 2)}, by the recogniser "
        f"{recogniser} without the probable label errors; may be optimistic, since its predictions "
        "help to find them",
        values=dict(zip(("error", "low", "high"), error, strict=True), recogniser=recogniser),
    )


def generate_dependent_parts(
    results: Mapping[str, Result], glyphs: Glyphs, problems: Sequence[Problem]
) -> Iterator[Part]:
    """Yield the parts that depend on the label check.

    `results` is keyed by section name, and `problems` are those that the sections report.
    """
    result = results["recognisers"]
    label_check = results.get("suspects")
    if label_check is not None and label_check.not_possible:
        label_check = None
    if label_check is not None:
        yield from _generate_adjusted_scores(result, label_check, glyphs)
    yield from _generate_source_parts(result.tables["recognisers"], glyphs)
    yield from _find_unexplained_errors(result, label_check, glyphs, problems)


def parts(result: Result, glyphs: Glyphs) -> Iterator[Part]:
    [best] = result.tables["recognisers"].head(1).itertuples()
    [primary] = _select_rows(result, "recognisers", get_primary_recogniser(result)).itertuples()
    classes, groups, misclassified = (
        _select_rows(result, name, primary.recogniser).drop(columns="recogniser")
        for name in ("recogniser_classes", "recogniser_groups", "misread")
    )
    test_description = (
        "unseen writers" if glyphs.summary.groups else "unseen images; new writers may be harder"
    )
    if has_inferred_sources(glyphs):
        test_description = "unseen sources"
    yield Score(
        "Error",
        format_percent(primary.error),
        f"{format_percent(primary.low)} to {format_percent(primary.high)}, by the recogniser "
        f"{primary.recogniser} against the given labels of {test_description}",
        is_unchecked=best.high - best.error > LARGE_ERROR,
        values={name: getattr(primary, name) for name in ("error", "low", "high", "recogniser")},
    )
    yield make_confusion_view(misclassified, glyphs.classes, "confusions", "misread")
    yield make_error_listing(
        "The classes that it misreads", classes, misclassified, "recogniser_classes", "misread"
    )
    yield make_error_listing(
        "The writers that it misreads", groups, misclassified, "recogniser_groups", "misread"
    )
