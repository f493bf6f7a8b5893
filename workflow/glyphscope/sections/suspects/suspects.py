"""Rank and categorise label issues, tabulate their systematic causes, and select a review list."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.dataset.labels import get_page_names
from glyphscope.label_issues.params import MIN_REPORTED_PROBABILITY
from glyphscope.label_issues.records import Cause, CauseKind, LabelIssues
from glyphscope.report.formatting import format_count, format_list, format_percent
from glyphscope.search.results import MISSING
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Finding, Result
from glyphscope.sections.suspects import CAUSE_COLUMNS
from glyphscope.utils.partitions import make_dense_codes

# Categories of label issue: the values of the column `kind`.
WRONG_LABEL = "wrong label"
JUNK = "junk"
DOUBTFUL = "worth a look"
CONFLICT = "conflicting duplicates"
NO_ISSUE = "fine"
DEFECT_CATEGORIES = WRONG_LABEL, CONFLICT, JUNK  # the categories that are reported as defects
ISSUE_CATEGORIES = [*DEFECT_CATEGORIES, DOUBTFUL, NO_ISSUE]
_MIN_DOUBTFUL_PROBABILITY = 0.05  # probability that the label is wrong (heuristic)

MIN_REMAINING_COUNT = 3  # expected wrong labels; a review may have corrected the rest of a cause
MAX_NAMED_GROUPS = 3
MAX_REVIEWED_PER_CATEGORY = 3000
_MAX_CLASS_EXAMPLE_COUNT = 1000  # images in the review, over all classes


def _find_minority_labels(clusters: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a mask of the images whose label has no strict majority in their cluster."""
    pairs = make_dense_codes(clusters.astype(np.int64) * (labels.max() + 1) + labels)
    is_minority: np.ndarray = 2 * np.bincount(pairs)[pairs] <= np.bincount(clusters)[clusters]
    return is_minority


def _categorise_issues(glyphs: Glyphs, issues: LabelIssues) -> np.ndarray:
    """Return each image's issue category.

    A near duplicate may be a false match, so its conflict counts only if the label is doubtful too.
    """
    is_doubtful = issues.is_disputed | (issues.probability >= _MIN_DOUBTFUL_PROBABILITY)
    rules = [
        (issues.is_decided, NO_ISSUE),
        (issues.is_junk, JUNK),
        (_find_minority_labels(glyphs.identical, glyphs.label_codes), CONFLICT),
        (issues.probability >= MIN_REPORTED_PROBABILITY, WRONG_LABEL),
        (is_doubtful & _find_minority_labels(glyphs.copies, glyphs.label_codes), CONFLICT),
        (is_doubtful, DOUBTFUL),
    ]
    return np.select(
        [condition for condition, _ in rules], [category for _, category in rules], NO_ISSUE
    )


def rank_suspects(glyphs: Glyphs, issues: LabelIssues) -> pd.DataFrame:
    """Return a row for each image, by descending score. Junk and conflicts score at least 0.5."""
    labels = glyphs.label_codes
    category = _categorise_issues(glyphs, issues)
    margin = np.where(issues.is_decided, -np.inf, issues.margin).astype(float)
    is_contested = issues.is_disputed | (issues.probability > 0.5)
    suggested = np.where(is_contested & ~issues.is_decided, issues.alternative, labels)
    margin = np.where(np.isin(category, [JUNK, CONFLICT]), np.logaddexp(margin, 0), margin)
    is_counted = np.isfinite(issues.wrong_labels[0])
    table = pd.DataFrame(
        {
            "label": pd.Categorical.from_codes(labels, glyphs.classes),
            "suggested": pd.Categorical.from_codes(suggested, glyphs.classes),
            "score": np.round((1 + np.tanh(margin / 8)) / 2, 6),
            "kind": pd.Categorical(category),
            "pattern": np.arange(len(glyphs)),
            "probability": np.round(issues.probability, 4) if is_counted else np.nan,
        }
    )
    return table.iloc[np.argsort(-margin, kind="stable")].reset_index(drop=True)


def find_conflicting_duplicates(glyphs: Glyphs, images: np.ndarray) -> np.ndarray:
    """Return a duplicate with another label, or MISSING, for each of `images`.

    Exact duplicates take precedence.
    """
    labels = glyphs.label_codes
    duplicates = np.full(len(images), MISSING)
    for representatives in glyphs.copies, glyphs.identical:
        differing_indices = np.flatnonzero(labels != labels[representatives])
        # For each cluster, a member whose label differs from its representative's.
        conflicting_members = np.full(len(glyphs), MISSING)
        conflicting_members[representatives[differing_indices]] = differing_indices
        matches = np.where(
            labels[images] != labels[representatives[images]],
            representatives[images],
            conflicting_members[representatives[images]],
        )
        duplicates = np.where(matches == MISSING, duplicates, matches)
    return duplicates


def _get_cause_values(cause: Cause, glyphs: Glyphs, members: np.ndarray) -> dict[str, Any]:
    """Return the JSON values that describe `cause`, whose mislabelled images are `members`."""
    values: dict[str, Any] = {"type": CauseKind(cause.kind).name.lower(), "count": len(members)}
    if cause.kind == CauseKind.ROW_LAG:
        return values | {
            "first_row": cause.first,
            "last_row": cause.last,
            "reaches_end": bool(cause.last >= glyphs.rows[-1]),
            "offset": cause.offset,
        }
    if cause.kind == CauseKind.GROUP_SHIFT:
        values["offset"] = cause.offset
    else:
        values["label"] = glyphs.classes[cause.label]
        values["true_class"] = glyphs.classes[cause.true_class]
    if cause.kind == CauseKind.CLASS_PAIR:
        correct_count = int(np.sum(glyphs.label_codes == cause.true_class))
        return values | {"fraction": len(members) / (len(members) + correct_count)}
    if cause.is_by_page:
        names = get_page_names(glyphs.ids[members]).unique().tolist()
    else:
        names = glyphs.labelled.patterns["group"].iloc[members].unique().tolist()
    return values | {"groups": names, "is_by_page": bool(cause.is_by_page)}


def _format_groups(names: list[str], is_by_page: bool) -> str:
    preposition, noun = ("On", "page") if is_by_page else ("In", "group")
    if len(names) > MAX_NAMED_GROUPS:
        return f"{preposition} {format_count(len(names), noun)}"
    plural = noun if len(names) == 1 else f"{noun}s"
    return f"{preposition} {plural} {format_list(names, MAX_NAMED_GROUPS)}"


def format_cause(cause: dict[str, Any]) -> str:
    """Return the text of `cause` for the column `description` of `systematic_errors`."""
    if cause["type"] == "class_pair":
        return (
            f"{format_percent(cause['fraction'], 2)} of the images of “{cause['true_class']}” are "
            f"labelled “{cause['label']}”"
        )
    if cause["type"] == "row_lag":
        end = "to the end" if cause["reaches_end"] else f"to row {cause['last_row']:,}"
        lag = abs(cause["offset"])
        direction = "after" if cause["offset"] < 0 else "before"
        return (
            f"From row {cause['first_row']:,} {end}, the labels lag by {lag}: "
            f"each image has the label of the image {format_count(lag, 'row')} {direction} it"
        )
    location = _format_groups(cause["groups"], cause["is_by_page"])
    if cause["type"] == "group_shift":
        direction = "low" if cause["offset"] < 0 else "high"
        return f"{location}, the class indices are {abs(cause['offset'])} too {direction}"
    if cause["type"] == "group_swap":
        return f"{location}, “{cause['true_class']}” and “{cause['label']}” are swapped"
    return f"{location}, “{cause['true_class']}” is labelled “{cause['label']}”"


def _collect_causes(glyphs: Glyphs, issues: LabelIssues) -> tuple[list[dict[str, Any]], np.ndarray]:
    """Return the causes by descending size, and each image's 1-based cause number (0 for none)."""
    has_cause = issues.cause_index >= 0
    expected_counts = np.bincount(
        issues.cause_index[has_cause], issues.probability[has_cause], len(issues.causes)
    )
    causes = []
    cause_numbers = np.zeros(len(glyphs), int)
    for index in np.argsort(-expected_counts, kind="stable"):
        members = np.flatnonzero((issues.cause_index == index) & (issues.probability > 0.5))
        if min(expected_counts[index], len(members)) < MIN_REMAINING_COUNT:
            continue
        causes.append(_get_cause_values(Cause(*issues.causes[index].tolist()), glyphs, members))
        cause_numbers[members] = len(causes)
    return causes, cause_numbers


def _tabulate_causes(causes: list[dict[str, Any]]) -> pd.DataFrame:
    rows = []
    for cause_number, cause in enumerate(causes, 1):
        if cause["type"] == "class_pair":
            location = {"scope": "class pair", "subject": cause["true_class"]}
        elif cause["type"] == "row_lag":
            subject = f"{cause['first_row']} to {cause['last_row']}"
            location = {"scope": "row range", "subject": subject}
        else:
            location = {"scope": "group", "subject": "; ".join(cause["groups"])}
        row = {
            "cause": cause_number,
            "label": cause.get("label", ""),
            "suggested": cause.get("true_class", ""),
            "count": cause["count"],
            "description": format_cause(cause),
        }
        rows.append(row | location)
    return pd.DataFrame(rows, columns=list(CAUSE_COLUMNS))


def _select_for_review(
    ranked: pd.DataFrame, overall_count: int, per_class_count: int
) -> pd.DataFrame:
    """Return the rows of `ranked` to review.

    They are the top `overall_count`, the top `per_class_count` of each class, and up to
    `MAX_REVIEWED_PER_CATEGORY` of each issue category.
    """
    flagged = ranked[ranked["kind"] != NO_ISSUE].groupby("kind").head(MAX_REVIEWED_PER_CATEGORY)
    top_per_class = ranked.groupby("label").head(per_class_count).head(_MAX_CLASS_EXAMPLE_COUNT)
    return ranked.loc[ranked.index[:overall_count].union(top_per_class.index).union(flagged.index)]


def _count_categories(images: pd.DataFrame) -> pd.Series:
    return images["kind"].astype(str).value_counts().reindex(ISSUE_CATEGORIES, fill_value=0)


def _round_estimate(wrong_labels: np.ndarray, listed_count: int) -> list[int] | None:
    """Return the (count, low, high) of wrong labels that the whole report quotes, if countable.

    The posterior mean can be just below `listed_count`, the number reported as wrong one by one.
    The count is 0 if none is listed and the interval includes 0.
    """
    if np.isnan(wrong_labels[0]):
        return None
    count, low, high = map(round, wrong_labels.tolist())
    count = max(count, listed_count) if listed_count or wrong_labels[1] >= 1 else 0
    return [count, min(low, count), max(high, count, 1)]


def _generate_findings(
    issues: LabelIssues,
    causes: list[dict[str, Any]],
    category_counts: pd.Series,
    confusable_pairs: list[list[str]],
) -> Iterator[Finding]:
    for cause in causes:
        yield Finding("systematic_error", {"cause": cause})
    listed_count = int(category_counts[WRONG_LABEL]) + sum(cause["count"] for cause in causes)
    values = {
        "wrong_label_estimate": _round_estimate(issues.wrong_labels, listed_count),
        "reviewed_count": int(issues.is_decided.sum()),
        "wrong_count": listed_count,
        "doubtful_count": int(category_counts[DOUBTFUL]),
        "junk_count": int(category_counts[JUNK]),
        "conflict_count": int(category_counts[CONFLICT]),
    }
    yield Finding("label_issues", values)
    if confusable_pairs:
        yield Finding("confusable_classes", {"pairs": confusable_pairs})
    for name in issues.ignored:
        yield Finding("ignored_recogniser", {"recogniser": str(name)})


def run(inputs: Inputs) -> Result:
    glyphs = inputs.glyphs
    issues: LabelIssues = inputs.get_artifact(Need.DOUBTS)
    causes, cause_numbers = _collect_causes(glyphs, issues)
    ranked = rank_suspects(glyphs, issues)
    ranked["cause"] = cause_numbers[ranked["pattern"]]
    ids = glyphs.labelled.patterns[["row", "id"]].iloc[ranked["pattern"]].reset_index(drop=True)
    table = pd.concat([pd.DataFrame({"rank": ranked.index + 1}), ids, ranked], axis=1)
    # The images of a systematic error are reviewed together, from `suspects`.
    unreviewed = table[~issues.is_decided[table["pattern"]] & (table["cause"] == 0)]
    limits = inputs.settings["review.overall"], inputs.settings["review.per_class"]
    review = _select_for_review(unreviewed, *limits).drop(columns="cause")
    neighbors = issues.neighbors[review["pattern"]].T
    confusable_pairs = np.array(glyphs.classes, object)[issues.confusable_pairs]
    tables = {
        "suspects": table,
        "review": review.assign(
            **{f"neighbour_{position}": column for position, column in enumerate(neighbors, 1)},
            twin=find_conflicting_duplicates(glyphs, review["pattern"].to_numpy()),
        ),
        "label_noise": pd.DataFrame(
            [issues.wrong_labels.round(1)], columns=["estimate", "low", "high"]
        ),
        "systematic_errors": _tabulate_causes(causes),
        "confusable_classes": pd.DataFrame(
            confusable_pairs, columns=["label", "other_label"], dtype=str
        ),
    }
    category_counts = _count_categories(unreviewed)
    findings = _generate_findings(issues, causes, category_counts, confusable_pairs.tolist())
    arrays = {"kind_counts": category_counts.to_numpy(), "wrong_probabilities": issues.probability}
    return Result(tables, list(findings), arrays=arrays)
