"""Select the images of an export and their splits. No group or duplicate crosses splits."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs, select_rows, select_unlabelled
from glyphscope.dataset.labels import DROPPED, NO_LABEL
from glyphscope.dataset.store import compute_digests
from glyphscope.errors import NotPossible
from glyphscope.model_selection.fractions import (
    DEFAULT_FRACTIONS,
    SPLITS,
    TEST,
    TRAIN,
    VAL,
    Fractions,
    format_fractions,
)
from glyphscope.model_selection.split_assignment import (
    SplitCandidates,
    assign_splits,
    hash_images,
    move_classes_into_training,
)
from glyphscope.model_selection.split_exclusion import (
    EXCLUDED,
    REASON_DUPLICATE_IN,
    REASON_GROUP_IN,
    REASON_HELD_OUT,
    REASON_NOT_ACCEPTED,
    SplitState,
)
from glyphscope.model_selection.stratify import UNASSIGNED
from glyphscope.utils.memo import Memoizer, compute_uncached
from glyphscope.utils.partitions import (
    merge_partitions,
    select_representatives,
)

_NEW_SPLIT_HINT = "ask for a new split with --split 80/10/10"


@dataclass(frozen=True)
class CleanSplit:
    """The split of an export. Every array has one row per image of `glyphs`."""

    glyphs: Glyphs
    fractions: Fractions | None  # None if the set's existing parts were repaired
    splits: np.ndarray  # indices in `SPLITS`, or `EXCLUDED`
    reasons: np.ndarray  # for exclusion; empty for a retained image
    retained_duplicates: np.ndarray  # index of the duplicate that is retained instead, or -1
    previous_splits: np.ndarray  # in the export that is extended, or `UNASSIGNED`
    has_predictions: bool = False  # True if `add_predicted_images` made it

    @cached_property
    def counts(self) -> np.ndarray:
        """Image counts of shape (split_count, class_count)."""
        labels = (self.glyphs.label_codes[self.splits == split] for split in range(len(SPLITS)))
        class_count = len(self.glyphs.classes)
        return np.array([np.bincount(codes, minlength=class_count) for codes in labels])

    @cached_property
    def table(self) -> pd.DataFrame:
        """The split, exclusion reason and retained duplicate of each input image."""
        records = self.glyphs.labelled.decided
        rows = self.glyphs.rows
        splits, duplicate_rows = np.full((2, len(records)), -1)
        splits[rows] = self.splits
        duplicate_rows[rows] = np.where(
            self.retained_duplicates < 0, -1, rows[self.retained_duplicates]
        )
        is_dropped = (records["correction"] == "drop").to_numpy(int)
        reasons = np.array([NO_LABEL, DROPPED], object)[is_dropped]
        if self.has_predictions:
            reasons[self.glyphs.labelled.unlabelled] = REASON_NOT_ACCEPTED
        reasons[rows] = self.reasons
        return records[["row", "id"]].assign(
            split=np.array([*SPLITS, ""], object)[splits],
            reason=reasons,
            other_id=records["id"].array.take(duplicate_rows, allow_fill=True, fill_value=""),
        )


def get_part_splits(glyphs: Glyphs) -> np.ndarray:
    """Return the split of each image's part. An image in no part is a training image."""
    parts = glyphs.labelled.patterns["part"]
    return np.select([parts == "test", parts == "validation"], [TEST, VAL], TRAIN)


def _has_usable_parts(parts: np.ndarray, previous_splits: np.ndarray) -> bool:
    """Return whether `parts` holds out some images, and agrees with `previous_splits`."""
    is_replaced = (previous_splits > TRAIN) & (previous_splits != parts)
    return 0 < (parts == TRAIN).sum() < len(parts) and not is_replaced.any()


def _get_default_fractions(previous_splits: np.ndarray) -> Fractions:
    sizes = np.bincount(previous_splits[previous_splits != UNASSIGNED], minlength=len(SPLITS))
    return tuple((sizes / sizes.sum()).tolist()) if sizes[TRAIN] else DEFAULT_FRACTIONS


def _check_unit_count(images: SplitCandidates, fractions: Fractions) -> None:
    is_grouped = images.groups >= 0
    unit_count = len(np.unique(np.where(is_grouped, images.groups, -1 - images.clusters)))
    if unit_count < (split_count := np.count_nonzero(fractions)):
        unit_name = "groups" if is_grouped.any() else "distinct images"
        hint = "; ask for fewer splits, as with --split 80/20" if unit_count == 2 else ""
        raise NotPossible(
            f"a split of {format_fractions(fractions)} takes at least {split_count} {unit_name}, "
            f"and the set has {unit_count}{hint}"
        )


def _repair_parts(state: SplitState, images: SplitCandidates, can_move: bool) -> np.ndarray:
    """Return the splits of the retained `images`, whose `fixed_splits` are the existing parts."""
    state.splits[state.retained_indices] = images.fixed_splits
    is_leak = state.find_leaks(images.clusters)[0] != ""
    if not (images.fixed_splits[~is_leak] == TRAIN).any():
        raise NotPossible(
            "every training image shares its group with a held-out image or is a copy, so the "
            f"set's own parts cannot be repaired; {_NEW_SPLIT_HINT}"
        )
    splits = move_classes_into_training(images, is_leak) if can_move else images.fixed_splits
    if (splits == TRAIN).all():
        raise NotPossible(
            "no held-out image remains once every class has a training image, so the set's own "
            f"parts cannot be repaired; {_NEW_SPLIT_HINT}"
        )
    return splits


def make_clean_split(
    glyphs: Glyphs,
    fractions: Fractions | None = None,
    threads: int = 1,
    *,
    drop_near_duplicates: bool = False,
    previous_splits: np.ndarray | None = None,
    digests: np.ndarray | None = None,
    is_training_only: np.ndarray | bool = False,
    memoize: Memoizer = compute_uncached,
) -> CleanSplit:
    """Exclude duplicates, assign the other images to splits, and exclude what still leaks.

    Args:
        glyphs: A set whose images all have a label.
        fractions: Target sizes of a new split. If None, existing parts are repaired, if any.
        threads: Thread count of the duplicate search.
        drop_near_duplicates: Keep one image per label of each cluster in `glyphs.copies`.
        previous_splits: (image_count,) splits in the export to extend, or `UNASSIGNED`.
        digests: (input_row_count,) result of `compute_digests`, if the caller has it.
        is_training_only: (image_count,) mask of new images that a new split must put in train.
        memoize: Caches the duplicate searches.
    """
    if not glyphs.classes:
        raise NotPossible("the set has no labels")
    if previous_splits is None:
        previous_splits = np.full(len(glyphs), UNASSIGNED)
    if digests is None:
        digests = compute_digests(glyphs.store)
    is_previous = previous_splits != UNASSIGNED
    parts = get_part_splits(glyphs)
    is_repair = fractions is None and _has_usable_parts(parts, previous_splits)
    fixed_splits = np.where(is_repair & ~is_previous, parts, previous_splits)
    fixed_splits[is_training_only & (fixed_splits == UNASSIGNED)] = TRAIN

    state = SplitState(glyphs, fixed_splits, is_previous, threads, memoize)
    state.exclude_duplicates(drop_near_duplicates)
    retained_indices = state.retained_indices
    clusters = glyphs.copies[retained_indices]
    if not is_repair:
        clusters = merge_partitions(clusters, state.search_clusters())
    hashes = hash_images(glyphs, digests[glyphs.rows])[retained_indices]
    images = SplitCandidates(
        glyphs.label_codes[retained_indices],
        glyphs.group_codes[retained_indices],
        clusters,
        hashes,
        fixed_splits[retained_indices],
    )
    if is_repair:
        state.splits[retained_indices] = _repair_parts(
            state, images, can_move=not is_previous.any()
        )
    else:
        fractions = fractions or _get_default_fractions(previous_splits)
        _check_unit_count(images, fractions)
        state.splits[retained_indices] = assign_splits(images, fractions)
    state.exclude_leaks(clusters)

    is_class_excluded = ~np.isin(glyphs.label_codes, glyphs.label_codes[state.splits != EXCLUDED])
    if is_class_excluded.any():
        class_name = glyphs.get_label(int(is_class_excluded.argmax()))
        raise NotPossible(
            f"every image of class {class_name!r} would leak across "
            f"the splits; {_NEW_SPLIT_HINT}, without --extend"
        )
    return CleanSplit(
        glyphs,
        fractions,
        state.splits,
        state.reasons,
        state.retained_duplicates,
        previous_splits,
    )


def add_predicted_images(
    split: CleanSplit,
    predicted_labels: pd.Series,
    previous_splits: np.ndarray,
    threads: int = 1,
    *,
    drop_near_duplicates: bool = False,
) -> CleanSplit:
    """Return `split` with predicted images added to train, except those that would leak.

    The labelled images keep their splits, so predictions never displace a held-out image.

    Args:
        split: The split of the labelled images.
        predicted_labels: Class names, indexed by the input rows of unlabelled images.
        previous_splits: (input_row_count,) splits in the export to extend, or `UNASSIGNED`.
        threads: Thread count of the duplicate search.
        drop_near_duplicates: As for `make_clean_split`.
    """
    records = split.glyphs.labelled.decided
    labels = records["label"].astype(object)
    labels.loc[predicted_labels.index] = predicted_labels
    glyphs = select_rows(split.glyphs, records.assign(label=labels), (labels != "").to_numpy())
    given_indices = np.searchsorted(glyphs.rows, split.glyphs.rows)
    is_given = np.isin(glyphs.rows, split.glyphs.rows)
    splits = np.full(len(glyphs), TRAIN)
    splits[given_indices] = split.splits
    state = SplitState(glyphs, splits, is_given, threads)
    state.splits[:] = splits
    state.reasons[given_indices] = split.reasons
    state.retained_duplicates[given_indices] = np.append(given_indices, -1)[
        split.retained_duplicates
    ]
    previous_splits = previous_splits[glyphs.rows]
    is_held_out = previous_splits > TRAIN
    if split.fractions is None:
        is_held_out |= get_part_splits(glyphs) != TRAIN
    state.exclude_duplicates(drop_near_duplicates)
    indices = np.flatnonzero(is_held_out & ~is_given)
    state.exclude_images(indices, REASON_HELD_OUT, np.full(len(indices), -1))
    # Detection depends on the labels, so pairs found without the predicted ones count as well.
    unpredicted = select_unlabelled(split.glyphs, include_unlabelled=True)
    unpredicted_clusters = unpredicted.copies[np.searchsorted(unpredicted.rows, glyphs.rows)]
    clusters = merge_partitions(glyphs.copies, unpredicted_clusters)
    # First exclude predicted images only: they may join two clusters of labelled images.
    for codes, messages in (glyphs.group_codes, REASON_GROUP_IN), (clusters, REASON_DUPLICATE_IN):
        holders = select_representatives(codes, state.splits)
        indices = np.flatnonzero(
            ~is_given & (state.splits == TRAIN) & (state.splits[holders] > TRAIN)
        )
        reasons = np.array([messages[code] for code in state.splits[holders[indices]]], object)
        is_duplicate = messages is REASON_DUPLICATE_IN
        state.exclude_images(indices, reasons, np.where(is_duplicate, holders[indices], -1))
    state.exclude_leaks(state.search_clusters())
    return CleanSplit(
        glyphs,
        split.fractions,
        state.splits,
        state.reasons,
        state.retained_duplicates,
        previous_splits,
        has_predictions=True,
    )
