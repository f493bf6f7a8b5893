from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.label_issues.params import MIN_REPORTED_PROBABILITY
from glyphscope.report.formatting import format_count
from glyphscope.report.parts import (
    Action,
    Gallery,
    Item,
    Part,
    Problem,
    Queue,
    Score,
    build_junk_problem,
    build_pair_gallery,
)
from glyphscope.search.results import MISSING
from glyphscope.sections.result import Result, select_findings
from glyphscope.sections.suspects.galleries import (
    make_confusable_gallery,
    make_confusable_listing,
    make_flags,
)
from glyphscope.sections.suspects.suspects import (
    CONFLICT,
    DOUBTFUL,
    ISSUE_CATEGORIES,
    JUNK,
    NO_ISSUE,
    WRONG_LABEL,
    format_cause,
)

# Severity per unit fraction of the images affected (heuristic).
_LABEL_SEVERITY = 5
_CONFLICT_SEVERITY = 2
_MAX_NAMED_PAIRS = 8
_MIN_DISPLAYED_PROBABILITY = 0.01  # the smallest whole percentage
_MAX_DISPLAYED_PROBABILITY = 0.99  # so that no label is presented as certainly wrong
UNCOUNTABLE_REASON = "even the clearest images often look like another class"
# Fraction of the labels. If more may be wrong, "none found" is inconclusive.
MAX_UNDETECTED_FRACTION = 0.02
_CONFIDENCE_TEXT = f"with a probability of at least {MIN_REPORTED_PROBABILITY:.0%}"
_CONFLICTS_NOUN = "duplicates with conflicting labels"
_REVIEW_STEP = "Review them, download your decisions, and apply them."


# The title and instructions of each category's review queue.
_QUEUES = {
    WRONG_LABEL: (
        "Wrong labels",
        f"Each is wrong {_CONFIDENCE_TEXT}. Beside it are its nearest neighbours.",
    ),
    CONFLICT: (
        "Conflicting copies",
        "Each is shown beside its duplicate, which has another label.",
    ),
    JUNK: (
        "Junk",
        "These are blank, solid or noise. Select all and drop them, unless they are intended.",
    ),
    DOUBTFUL: (
        "Worth a look",
        "Most are only hard to read. The likeliest mistakes come first.",
    ),
    NO_ISSUE: (
        "Least typical",
        "These are not counted as faults. They are the least clear of the rest.",
    ),
}


def describe_systematic_error(cause: dict[str, Any]) -> str:
    return f"{format_cause(cause)} ({cause['count']:,} labels)."


def describe_label_issues(
    wrong_label_estimate: list[int] | None,
    reviewed_count: int,
    wrong_count: int,
    doubtful_count: int,
    junk_count: int,
    conflict_count: int,
) -> str:
    """`wrong_label_estimate` is (count, low, high), or None if it cannot be estimated."""
    if wrong_label_estimate is None:
        text = (
            f"The wrong labels cannot be counted, since {UNCOUNTABLE_REASON}. Check that the "
            "labels belong to these images, and that each class has several examples."
        )
    else:
        estimate, low, high = wrong_label_estimate
        count, low, high = wrong_label_estimate
        text = f"Wrong labels: about {count:,} (between {low:,} and {high:,})"
        if not count:
            text = f"Wrong labels: none found (95% upper bound: {high:,})"
        if reviewed_count:
            text += f", beside the {reviewed_count:,} that you have kept or corrected"
        text += f". Identified one by one: {wrong_count:,}." if wrong_count else "."
    other_counts = [
        format_count(count, *nouns)
        for count, nouns in (
            (doubtful_count, ["less likely suspect"]),
            (junk_count, ["junk image"]),
            (conflict_count, ["duplicate with a conflicting label", _CONFLICTS_NOUN]),
        )
        if count
    ]
    return f"{text} Also to review: {', '.join(other_counts)}." if other_counts else text


def describe_confusable_classes(pairs: list[list[str]]) -> str:
    clauses = [f"“{first}” and “{second}”" for first, second in pairs[:_MAX_NAMED_PAIRS]]
    if len(pairs) > _MAX_NAMED_PAIRS:
        clauses.append(f"and {len(pairs) - _MAX_NAMED_PAIRS:,} more")
    return (
        f"The images do not distinguish {'; '.join(clauses)}. "
        "One in place of the other is not counted as a wrong label."
    )


def describe_ignored_recogniser(recogniser: str) -> str:
    return (
        f"The predictions of “{recogniser}” are ignored, since they match even labels that are "
        "clearly wrong. Check that it was not trained on the images that it predicts."
    )


def _make_review_item(suspect: Any, glyphs: Glyphs) -> Item:
    notes = []
    if suspect.suggested != suspect.label:
        notes.append(f"Looks like {suspect.suggested}")
    if suspect.probability >= _MIN_DISPLAYED_PROBABILITY:
        notes.append(f"{min(suspect.probability, _MAX_DISPLAYED_PROBABILITY):.0%} likely wrong")
    neighbors = [suspect.neighbour_1, suspect.neighbour_2, suspect.neighbour_3]
    neighbors = (
        []
        if suspect.kind in (JUNK, CONFLICT)
        else [index for index in neighbors if index != MISSING]
    )
    duplicate_row = None if suspect.twin == MISSING else int(glyphs.rows[suspect.twin])
    return Item(
        suspect.row,
        "; ".join(notes),
        suspect.suggested,
        duplicate_row,
        glyphs.rows[neighbors].tolist(),
    )


def _generate_cause_parts(result: Result, image_count: int) -> Iterator[Part]:
    """Yield a problem and a review queue for each systematic error.

    Each ranks above the wrong labels without a cause, since one decision corrects all its images.
    """
    causes = result.tables["systematic_errors"]
    for cause in causes.to_dict("records"):
        suspects = result.tables["suspects"]
        members = suspects[suspects["cause"] == cause["cause"]]
        queue = f"Systematic error {cause['cause']}"
        step = "Look at the images, accept the suggestions as one decision, and apply it."
        if cause["scope"] == "row range":
            step = f"Repair the list of labels at that row, or do this: {step}"
        yield Problem(
            cause["description"],
            f"This one cause explains {format_count(cause['count'], 'wrong label')}.",
            step,
            _LABEL_SEVERITY * cause["count"] / image_count,
            Gallery.from_table(cause["description"], members, "suspects", "looks like {suggested}"),
            queue,
            Action.CORRECT,
            id="systematic_errors",
            values={
                name: cause[name] for name in ("scope", "subject", "label", "suggested", "count")
            },
            explains=["chance_agreement", "wrong_labels"],
            is_major=True,
        )
        items = [
            Item(row, f"Looks like {suggested}", suggested)
            for row, suggested in zip(members["row"], members["suggested"], strict=True)
        ]
        yield Queue(queue, f"{cause['description']}.", len(items), "suspects", items, is_batch=True)


def _generate_wrong_label_parts(
    result: Result, flagged_count: int, image_count: int
) -> Iterator[Part]:
    """Yield the wrong-label score and problems. `flagged_count` excludes systematic errors."""
    [issues] = select_findings(result, "label_issues")
    if issues.values["wrong_label_estimate"] is None:
        yield Problem(
            "The labels cannot be checked",
            f"The wrong labels cannot be counted, since {UNCOUNTABLE_REASON}.",
            "Check that they belong to these images, and that each class has several examples.",
            1,
            id="uncountable_labels",
        )
        return
    count, low, high = issues.values["wrong_label_estimate"]
    values = {"estimate": count, "low": low, "high": high}
    explained_count = int(result.tables["systematic_errors"]["count"].sum())
    # The unrounded bound decides whether there is evidence of any wrong label.
    has_other_errors = (
        flagged_count or result.tables["label_noise"]["low"].item() - explained_count >= 1
    )
    undetected_count = high - result.tables["label_noise"]["estimate"].item()
    yield Score(
        "Wrong labels",
        f"about {count:,}" if count else "none found",
        f"between {low:,} and {high:,}" if count else f"95% upper bound: {high:,}",
        "wrong labels",
        is_unchecked=not count and undetected_count > MAX_UNDETECTED_FRACTION * image_count,
        values=values,
    )
    yield from _generate_cause_parts(result, image_count)
    if not has_other_errors:
        return
    remaining_count = count - explained_count
    noun = "other label" if explained_count else "label"
    title = f"About {format_count(remaining_count, f'{noun} is', f'{noun}s are')} wrong"
    text = (
        f"{flagged_count:,} of them can be identified {_CONFIDENCE_TEXT}. Look for the others in "
        f"the list “{_QUEUES[DOUBTFUL][0]}”."
    )
    if flagged_count == remaining_count:
        title = f"{format_count(remaining_count, f'{noun} is', f'{noun}s are')} probably wrong"
        text = f"Each is wrong {_CONFIDENCE_TEXT}."
    elif not flagged_count:
        text = f"None can be identified with confidence; see the list “{_QUEUES[DOUBTFUL][0]}”."
    category = WRONG_LABEL if flagged_count else DOUBTFUL
    review = result.tables["review"]
    suspects = review[review["kind"] == category]
    gallery = Gallery.from_table(
        "The most probable label errors", suspects, "suspects", "looks like {suggested}"
    )
    yield Problem(
        title,
        text,
        _REVIEW_STEP,
        _LABEL_SEVERITY * remaining_count / image_count,
        replace(gallery, total=flagged_count or len(suspects)),
        _QUEUES[category][0],
        Action.CORRECT,
        id="wrong_labels",
        values={"count": remaining_count, "called": flagged_count},
    )


def _make_confusable_problem(pairs: pd.DataFrame, glyphs: Glyphs) -> Problem:
    class_pairs = pairs[["label", "other_label"]].to_numpy().tolist()
    return Problem(
        f"{format_count(len(pairs), 'pair')} of indistinguishable classes",
        describe_confusable_classes(class_pairs),
        "Merge them with the setting relabel, or distinguish them by their context.",
        2 * len(pairs) / len(glyphs.classes),
        make_confusable_gallery("Indistinguishable classes", class_pairs, glyphs),
        id="confusable_classes",
        values={"class_pairs": class_pairs},
    )


def _generate_junk_and_conflict_parts(
    review: pd.DataFrame, counts: pd.Series, glyphs: Glyphs
) -> Iterator[Part]:
    junk, conflicts = (review[review["kind"] == category] for category in (JUNK, CONFLICT))
    yield Score("Junk", f"{counts[JUNK]:,}", "blank, solid or noise", "junk images")
    if counts[JUNK]:
        yield build_junk_problem(junk, int(counts[JUNK]), counts[JUNK] / len(glyphs), "suspects")
    if counts[CONFLICT]:
        pairs = build_pair_gallery(
            "Duplicates with conflicting labels",
            conflicts["row"].to_numpy(),
            glyphs.rows[conflicts["twin"].to_numpy(int)],
            "suspects",
        )
        subject = format_count(counts[CONFLICT], "image has", "images have")
        yield Problem(
            f"{subject} a duplicate with another label",
            "Only one of the labels can be right.",
            _REVIEW_STEP,
            _CONFLICT_SEVERITY * counts[CONFLICT] / len(glyphs),
            pairs,
            _QUEUES[CONFLICT][0],
            Action.CORRECT,
        )


def parts(result: Result, glyphs: Glyphs) -> Iterator[Part]:
    review = result.tables["review"]
    counts = pd.Series(result.arrays["kind_counts"], ISSUE_CATEGORIES)
    yield from _generate_wrong_label_parts(result, int(counts[WRONG_LABEL]), len(glyphs))
    yield from _generate_junk_and_conflict_parts(review, counts, glyphs)
    if len(pairs := result.tables["confusable_classes"]):
        yield _make_confusable_problem(pairs, glyphs)
        yield make_confusable_listing(pairs, glyphs)
    yield make_flags(result.tables["suspects"])
    for category, (name, instructions) in _QUEUES.items():
        if items := [
            _make_review_item(suspect, glyphs)
            for suspect in review[review["kind"] == category].itertuples()
        ]:
            yield Queue(
                name,
                instructions,
                len(items) if category == NO_ISSUE else int(counts[category]),
                "suspects",
                items,
            )
