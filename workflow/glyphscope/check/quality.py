"""The checks of a dataset on its own: leaks, wrong labels, junk and unreadable files."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from glyphscope._audit import Audit, audit
from glyphscope.check.limits import Limits
from glyphscope.check.results import CheckResult, Status, evaluate_count, make_unmeasured_result
from glyphscope.dataset.glyphs import Glyphs
from glyphscope.dataset.labels import DROPPED, NO_LABEL
from glyphscope.io.source import NO_BOXES
from glyphscope.sections.summary import CheckStatus
from glyphscope.sections.suspects.page import UNCOUNTABLE_REASON
from glyphscope.sections.suspects.suspects import JUNK

# Pairs of a held-out split and a split that must not contain its images. "" is no split.
_SPLIT_PAIRS = [
    ("test", "train"),
    ("test", "validation"),
    ("test", ""),
    ("validation", "train"),
    ("validation", ""),
]
_LABEL_CHECK_NAMES = {"wrong_labels": "wrong labels", "systematic_errors": "systematic errors"}
_SUSPECT_COLUMNS = ["id", "label", "suggested"]


def _find_leaks(
    ids: np.ndarray, keys: np.ndarray, is_held_out: np.ndarray, is_other: np.ndarray
) -> pd.DataFrame:
    """Return each held-out image whose key occurs among `is_other`, with the first such image."""
    images = pd.DataFrame({"id": ids, "key": keys})
    others = images[is_other].drop_duplicates("key").rename(columns={"id": "other_id"})
    return images[is_held_out].merge(others, on="key").drop(columns="key")


def check_leaks(glyphs: Glyphs, limits: Limits) -> Iterator[CheckResult]:
    """Check each pair of splits separately, so that a large split cannot dilute a small one."""
    splits = glyphs.labelled.patterns["part"]
    split_names = set(splits.unique())
    pairs = [pair for pair in _SPLIT_PAIRS if split_names.issuperset(pair)]
    for check_id, name in ("leaks", "leaks"), ("group_leaks", "group leaks"):
        limit = limits[check_id]
        reason = "" if pairs else "the set has fewer than 2 splits"
        if check_id == "group_leaks" and not glyphs.summary.groups:
            reason = "the set has no groups"
            if glyphs.groups is not None:
                reason = "no class occurs in two groups, so groups are not used"
        if reason or not limit.is_enabled:
            yield make_unmeasured_result(check_id, name, limit, reason, is_applicable=False)
            continue
        keys = glyphs.copies if check_id == "leaks" else glyphs.group_codes
        for split, other_split in pairs:
            is_held_out = (splits == split).to_numpy()
            leaks = _find_leaks(glyphs.ids, keys, is_held_out, (splits == other_split).to_numpy())
            yield evaluate_count(
                check_id,
                f"{name} from {other_split or 'no split'} into {split}",
                limit,
                leaks,
                int(is_held_out.sum()),
                split=split,
                other_split=other_split,
            )


def check_input(
    glyphs: Glyphs, limits: Limits, ignored_ids: Collection[str] = ()
) -> Iterator[CheckResult]:
    """Check the files and rows that yielded no labelled image, except those in `ignored_ids`."""
    skipped = glyphs.labelled.skipped
    skipped = skipped.iloc[: len(skipped) - glyphs.summary.other_files]
    is_readable = skipped["reason"].isin([DROPPED, NO_LABEL, NO_BOXES])
    unreadable = skipped[~is_readable & ~skipped["id"].isin(ignored_ids)]
    total = len(glyphs) + len(unreadable)
    yield evaluate_count("unreadable", "unreadable files", limits["unreadable"], unreadable, total)
    if glyphs.classes:
        unlabelled = glyphs.labelled.decided[["id"]].iloc[glyphs.labelled.unlabelled]
        total = int((glyphs.label_codes >= 0).sum()) + len(unlabelled)
        yield evaluate_count("unlabelled", "unlabelled", limits["unlabelled"], unlabelled, total)
    else:
        yield make_unmeasured_result(
            "unlabelled", "unlabelled", limits["unlabelled"], "the set has no labels", False
        )


def _get_audit_check(result: Audit, check_id: str) -> dict[str, str]:
    return next(check for check in result.summary["checks"] if check["id"] == check_id)


def _check_labels(result: Audit, limits: Limits) -> Iterator[CheckResult]:
    summary = result.summary
    audit_check = _get_audit_check(result, "wrong_labels")
    problem_ids = {problem["id"] for problem in summary["findings"]}
    reason = audit_check["reason"] if audit_check["status"] == CheckStatus.NOT_POSSIBLE else ""
    if "uncountable_labels" in problem_ids:
        reason = UNCOUNTABLE_REASON
    if "chance_agreement" in problem_ids and "systematic_errors" not in problem_ids:
        reason = "the labels agree with the images little better than chance"
    if reason:
        for check_id, name in _LABEL_CHECK_NAMES.items():
            yield make_unmeasured_result(check_id, name, limits[check_id], reason)
        return

    suspects = result.tables["suspects"]
    [[estimate, low, high]] = result.tables["label_noise"][["estimate", "low", "high"]].to_numpy()
    wrong_labels = evaluate_count(
        "wrong_labels",
        _LABEL_CHECK_NAMES["wrong_labels"],
        limits["wrong_labels"],
        suspects.loc[suspects["probability"] > 0.5, _SUSPECT_COLUMNS],
        len(suspects),
        round(float(estimate)),
        interval=[round(float(low), 1), round(float(high), 1)],
    )
    max_count = limits["wrong_labels"].get_max_count(len(suspects))
    if wrong_labels.status is Status.PASSED and round(float(high)) > (max_count or 0):
        reason = "the interval extends above the limit"
        wrong_labels = replace(wrong_labels, status=Status.INCONCLUSIVE, reason=reason)
    yield wrong_labels
    yield evaluate_count(
        "systematic_errors",
        _LABEL_CHECK_NAMES["systematic_errors"],
        limits["systematic_errors"],
        suspects.loc[suspects["cause"] > 0, _SUSPECT_COLUMNS],
        len(suspects),
        causes=result.tables["systematic_errors"].to_dict("records"),
    )


def _check_junk(result: Audit, table_name: str, limits: Limits) -> CheckResult:
    audit_check = _get_audit_check(result, "junk")
    if audit_check["status"] != CheckStatus.RAN:
        return make_unmeasured_result("junk", "junk", limits["junk"], audit_check["reason"])
    images = result.tables[table_name]
    junk = images.loc[images["kind"] == JUNK, ["id"]]
    return evaluate_count("junk", "junk", limits["junk"], junk, result.summary["images"])


def check_images(glyphs: Glyphs, limits: Limits, threads: int) -> Iterator[CheckResult]:
    """Check the labels and the junk, with the one section of the audit that finds them."""
    needs_labels = any(limits[check_id].is_enabled for check_id in _LABEL_CHECK_NAMES)
    if glyphs.classes and (needs_labels or limits["junk"].is_enabled):
        result = audit(glyphs, analyses=["suspects"], threads=threads)
        yield from _check_labels(result, limits)
        yield _check_junk(result, "suspects", limits)
        return
    for check_id, name in _LABEL_CHECK_NAMES.items():
        yield make_unmeasured_result(
            check_id, name, limits[check_id], "the set has no labels", is_applicable=False
        )
    if limits["junk"].is_enabled:
        yield _check_junk(audit(glyphs, analyses=["kinds"], threads=threads), "kind_images", limits)
    else:
        yield make_unmeasured_result("junk", "junk", limits["junk"], "")
