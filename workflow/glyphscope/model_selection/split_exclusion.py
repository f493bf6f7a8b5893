"""Exclude from a split the duplicates, and the images that leak across its parts."""

from dataclasses import replace

import numpy as np

from glyphscope.dataset.glyphs import Glyphs, select_rows
from glyphscope.duplicates.records import DuplicateClusters
from glyphscope.model_selection.fractions import (
    TEST,
    TRAIN,
    VAL,
)
from glyphscope.model_selection.stratify import UNASSIGNED
from glyphscope.utils.memo import Arrays, Memoizer, compute_uncached
from glyphscope.utils.partitions import (
    combine_codes,
    count_occurrences,
    has_mixed_values,
    select_representatives,
)

EXCLUDED = -1
# Values of the manifest's `reason` column
REASON_DUPLICATE = "a copy of an image that is kept"
REASON_NEAR_DUPLICATE = "a near duplicate of an image that is kept"
REASON_LINKS_SPLITS = "it links two splits of the extended export"
REASON_HELD_OUT = "its label is only predicted, and it belongs to a held-out split"
REASON_NOT_ACCEPTED = "no label, and no accepted prediction"
REASON_DUPLICATE_IN = {
    TRAIN: "a copy of a training image",
    VAL: "a copy of a validation image",
    TEST: "a copy of a test image",
}
REASON_GROUP_IN = {
    TRAIN: "its group is in the training part",
    VAL: "its group is in the validation part",
    TEST: "its group is in the test part",
}


class SplitState:
    """The mutable state of an export's split. Attributes have one row per image of `glyphs`.

    Args:
        fixed_splits: Splits from the set's parts or the extended export, or `UNASSIGNED`.
        is_previous: Whether each image is in the extended export.
        memoize: Caches each duplicate search, which depends only on the retained rows.
    """

    def __init__(
        self,
        glyphs: Glyphs,
        fixed_splits: np.ndarray,
        is_previous: np.ndarray,
        threads: int,
        memoize: Memoizer = compute_uncached,
    ) -> None:
        self.splits = np.full(len(glyphs), TRAIN)
        self.reasons = np.full(len(glyphs), "", object)
        self.retained_duplicates = np.full(len(glyphs), -1)
        self._glyphs = glyphs
        self._fixed_splits = fixed_splits
        self._is_previous = is_previous
        self._threads = threads
        self._memoize = memoize
        self._search_count = 0
        self._is_required = np.zeros(len(glyphs), bool)  # as the last training image of its class
        self._clusters = glyphs.copies.copy()
        self._searched_image_count = len(np.unique(glyphs.packed.fingerprints))

    @property
    def retained_indices(self) -> np.ndarray:
        return np.flatnonzero(self.splits != EXCLUDED)

    def exclude_images(
        self, indices: np.ndarray, reasons: np.ndarray | str, duplicate_indices: np.ndarray
    ) -> None:
        self.splits[indices] = EXCLUDED
        self.reasons[indices] = reasons
        self.retained_duplicates[indices] = duplicate_indices
        # Duplicates of a newly excluded image inherit its reason.
        dependent_indices = np.flatnonzero(np.isin(self.retained_duplicates, indices))
        self.reasons[dependent_indices] = self.reasons[self.retained_duplicates[dependent_indices]]
        self.retained_duplicates[dependent_indices] = self.retained_duplicates[
            self.retained_duplicates[dependent_indices]
        ]

    def exclude_duplicates(self, drop_near_duplicates: bool) -> None:
        """Keep one image per label of each duplicate cluster, and all test or previous images."""
        glyphs = self._glyphs
        resaved = glyphs.resaved
        codes = combine_codes(
            glyphs.copies if drop_near_duplicates else resaved, glyphs.label_codes
        )
        is_reviewed = (glyphs.labelled.decided["correction"] != "").to_numpy()[glyphs.rows]
        representatives = select_representatives(
            codes, self._is_previous, self._fixed_splits, is_reviewed
        )
        is_protected = self._is_previous | (self._fixed_splits == TEST)
        indices = np.flatnonzero((representatives != np.arange(len(glyphs))) & ~is_protected)
        duplicate_indices = representatives[indices]
        reasons = np.where(
            resaved[indices] == resaved[duplicate_indices], REASON_DUPLICATE, REASON_NEAR_DUPLICATE
        ).astype(object)
        reasons[self._fixed_splits[duplicate_indices] == TEST] = REASON_DUPLICATE_IN[TEST]
        self.exclude_images(indices, reasons, duplicate_indices)

    def _detect_duplicates(self, rows: np.ndarray) -> DuplicateClusters:
        def compute_arrays() -> Arrays:
            from glyphscope.duplicates.detect import detect_duplicates

            return list(vars(detect_duplicates(self._glyphs.packed, self._threads, rows)).values())

        self._search_count += 1
        name = f"split_duplicates{self._search_count}"
        return DuplicateClusters(*self._memoize(name, [rows], compute_arrays))

    def search_clusters(self) -> np.ndarray:
        """Return the duplicate clusters that an audit of the retained images will find.

        The detector's baselines depend on the set, so excluding images can create new pairs.
        """
        glyphs = self._glyphs
        rows = glyphs.rows[self.retained_indices]
        distinct_count = len(np.unique(glyphs.packed.fingerprints[rows]))
        if distinct_count != self._searched_image_count:
            records = glyphs.labelled.decided
            subset = select_rows(glyphs, records, np.isin(records["row"], rows))
            duplicates = self._detect_duplicates(rows)
            self._clusters[self.retained_indices] = replace(
                subset, find_copies=lambda: duplicates
            ).copies
            self._searched_image_count = distinct_count
        clusters: np.ndarray = self._clusters[self.retained_indices]
        return clusters

    def _select_priority_images(self, indices: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return, for each of `indices`, the image whose split retains all images with its code.

        Among fixed splits, test precedes val and train. Otherwise the split with the most such
        images has priority.
        """
        splits = self.splits[indices]
        priorities = (
            self._is_required[indices],
            self._is_previous[indices],
            np.where(self._fixed_splits[indices] == UNASSIGNED, UNASSIGNED, splits),
            count_occurrences(combine_codes(codes, splits)),
            splits,
        )
        priority_indices: np.ndarray = indices[select_representatives(codes, *priorities)]
        return priority_indices

    def find_leaks(self, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each retained image's exclusion reason ("" if none) and duplicate (-1 if none)."""
        retained_indices = self.retained_indices
        reasons = np.full(len(retained_indices), "", object)
        duplicate_indices = np.full(len(retained_indices), -1)
        for codes, messages in (
            (self._glyphs.group_codes[retained_indices], REASON_GROUP_IN),
            (clusters, REASON_DUPLICATE_IN),
        ):
            indices = np.flatnonzero(
                (reasons == "") & has_mixed_values(codes, self.splits[retained_indices])
            )
            priority_indices = self._select_priority_images(
                retained_indices[indices], codes[indices]
            )
            is_leak = self.splits[priority_indices] != self.splits[retained_indices[indices]]
            reasons[indices[is_leak]] = [
                messages[split] for split in self.splits[priority_indices[is_leak]]
            ]
            if messages is REASON_DUPLICATE_IN:
                duplicate_indices[indices[is_leak]] = priority_indices[is_leak]
        return reasons, duplicate_indices

    def _find_bridges(self, clusters: np.ndarray) -> np.ndarray:
        """Return the new images in `clusters` that contain previous images of two splits."""
        retained_indices = self.retained_indices
        is_previous = self._is_previous[retained_indices]
        has_conflict = has_mixed_values(
            clusters[is_previous], self.splits[retained_indices[is_previous]]
        )
        bridges: np.ndarray = retained_indices[
            ~is_previous & np.isin(clusters, clusters[is_previous][has_conflict])
        ]
        return bridges

    def _require_training_images(self, is_leak: np.ndarray) -> bool:
        """Protect a training image of each class that would lose all; return True if any."""
        is_training = self.splits[self.retained_indices] == TRAIN
        indices = self.retained_indices[is_training]
        labels = self._glyphs.label_codes[indices]
        needs_training_image = (
            ~np.isin(labels, labels[~is_leak[is_training]]) & ~self._is_required[indices]
        )
        first_indices = np.unique(labels[needs_training_image], return_index=True)[1]
        self._is_required[indices[needs_training_image][first_indices]] = True
        return bool(needs_training_image.any())

    def exclude_leaks(self, clusters: np.ndarray) -> None:
        """Exclude images until neither `clusters` nor a new search shows a leak."""
        is_searched = False
        while True:
            if len(bridges := self._find_bridges(clusters)):
                self.exclude_images(bridges, REASON_LINKS_SPLITS, np.full(len(bridges), -1))
            else:
                reasons, duplicate_indices = self.find_leaks(clusters)
                is_leak = reasons != ""
                if is_searched and not is_leak.any():
                    return
                if self._require_training_images(is_leak):
                    continue
                self.exclude_images(
                    self.retained_indices[is_leak], reasons[is_leak], duplicate_indices[is_leak]
                )
            clusters = self.search_clusters()
            is_searched = True
