"""The split that `glyphscope export` makes by default, and what it retains and excludes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from glyphscope.errors import NotPossible
from glyphscope.model_selection.clean_split import CleanSplit, get_part_splits, make_clean_split
from glyphscope.model_selection.fractions import SPLITS, TEST, TRAIN, Fractions
from glyphscope.model_selection.split_exclusion import EXCLUDED
from glyphscope.model_selection.stratify import UNASSIGNED
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.result import Finding, Result
from glyphscope.utils.partitions import has_mixed_values

_MAX_UNREPORTED_DEVIATION = 0.02  # fraction of all images, between a split's size and its target
_MAX_UNREPORTED_LOSS = 0.1  # fraction of the training part


def get_size_values(split: CleanSplit) -> dict[str, Any]:
    """Return the values of the finding `split_sizes`."""
    return {
        "sizes": dict(zip(SPLITS, split.counts.sum(axis=1).tolist(), strict=True)),
        "image_count": len(split.table),
        "is_synthetic": bool(split.glyphs.summary.synthetic),
    }


def _summarise_repair(split: CleanSplit) -> Iterator[Finding]:
    parts = get_part_splits(split.glyphs)
    is_test = parts == TEST
    training_count = int((parts == TRAIN).sum())
    retained_count = int((split.splits[parts == TRAIN] == TRAIN).sum())
    values = {
        "is_test_unchanged": bool(is_test.any() and (split.splits[is_test] == TEST).all()),
        "retained_count": retained_count,
        "training_count": training_count,
    }
    yield Finding("repair", values)
    if moved_count := int((split.splits[parts != TRAIN] == TRAIN).sum()):
        yield Finding("moves_to_train", {"image_count": moved_count})
    if retained_count < (1 - _MAX_UNREPORTED_LOSS) * training_count:
        yield Finding("reduced_training_part")
    test_clusters = split.glyphs.copies[split.splits == TEST]
    if duplicate_count := len(test_clusters) - len(np.unique(test_clusters)):
        yield Finding("test_duplicates", {"image_count": duplicate_count})


def _summarise_new_split(split: CleanSplit, fractions: Fractions) -> Iterator[Finding]:
    has_groups = bool(split.glyphs.summary.groups)
    values = {
        "fractions": list(map(float, fractions)),
        "has_groups": has_groups,
        "is_extension": bool((split.previous_splits != UNASSIGNED).any()),
    }
    yield Finding("new_split", values)
    actual = split.counts.sum(axis=1) / split.counts.sum()
    # Predicted images enlarge train on purpose.
    if not split.has_predictions and np.abs(actual - fractions).max() > _MAX_UNREPORTED_DEVIATION:
        yield Finding("actual_fractions", {"fractions": actual.tolist(), "has_groups": has_groups})


def _summarise_extension(split: CleanSplit) -> Iterator[Finding]:
    splits = split.splits[split.previous_splits != UNASSIGNED]
    if retained_count := int((splits != EXCLUDED).sum()):
        yield Finding("retained_assignments", {"image_count": retained_count})
    if leak_count := int((splits == EXCLUDED).sum()):
        yield Finding("extension_leaks", {"image_count": leak_count})


def _summarise_retained_duplicates(split: CleanSplit) -> Iterator[Finding]:
    glyphs = split.glyphs
    is_retained = split.splits != EXCLUDED
    resaved = glyphs.resaved[is_retained]
    # As in the section `duplicates`, the first image of a cluster is not counted.
    if near_count := len(np.unique(resaved)) - len(np.unique(glyphs.copies[is_retained])):
        yield Finding("near_duplicates", {"image_count": near_count})
    if conflict_count := int(has_mixed_values(resaved, glyphs.label_codes[is_retained]).sum()):
        yield Finding("label_conflicts", {"image_count": conflict_count})


def _find_missing_classes(split: CleanSplit) -> Iterator[Finding]:
    for split_name, class_sizes in zip(SPLITS, split.counts, strict=True):
        names = [split.glyphs.classes[code] for code in np.flatnonzero(class_sizes == 0)]
        if names and class_sizes.any():
            yield Finding("missing_classes", {"split_name": split_name, "classes": names})


def generate_split_findings(split: CleanSplit) -> Iterator[Finding]:
    """Yield every finding about `split` except its sizes."""
    yield from _summarise_extension(split)
    if split.fractions is None:
        yield from _summarise_repair(split)
    else:
        yield from _summarise_new_split(split, split.fractions)
    if split.glyphs.groups is not None and not split.glyphs.summary.groups:
        yield Finding("inseparable_groups")
    reasons = split.table["reason"].value_counts().drop("", errors="ignore")
    if len(reasons):
        has_unlabelled = len(split.glyphs.labelled.unlabelled) > 0
        values = {
            "counts_by_reason": reasons.to_dict(),
            "can_add_predictions": has_unlabelled and not split.has_predictions,
        }
        yield Finding("exclusions", values)
    yield from _summarise_retained_duplicates(split)
    yield from _find_missing_classes(split)


def run(inputs: Inputs) -> Result:
    try:
        split = make_clean_split(inputs.glyphs, threads=inputs.threads, memoize=inputs.memoize)
    except NotPossible as reason:
        table = inputs.glyphs.labelled.decided[["row", "id"]]
        table = table.assign(split="", reason="the set cannot be split", other_id="")
        return Result({"splits": table}, [Finding("split_failure", {"reason": str(reason)})])
    findings = [Finding("split_sizes", get_size_values(split))]
    # The section `suspects` counts the conflicting labels for the report, by image to review.
    findings += [
        Finding(finding.id) if finding.id == "label_conflicts" else finding
        for finding in generate_split_findings(split)
    ]
    return Result({"splits": split.table}, findings)
