"""The result of duplicate detection, its filtering by labels and pages, and its table of pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from glyphscope.duplicates import params
from glyphscope.utils.partitions import (
    combine_codes,
    count_occurrences,
    find_components,
    find_first_occurrence,
)

if TYPE_CHECKING:
    import pandas as pd


_PAIR_COLUMNS = ["pattern", "other_pattern"]


@dataclass(frozen=True)
class DuplicateClusters:
    """Duplicates among the input images, detected without labels."""

    clusters: np.ndarray  # per row: the first row of its connected component of duplicates
    pairs: np.ndarray  # M x 2 verified rows; identical rows are represented by the first
    similarity: np.ndarray  # per pair: similarity after alignment, at most 1
    resaved: np.ndarray  # per row: the first row that is a re-encoding of the same image
    # Candidates for `select_families`; empty unless the distances indicate augmentation.
    families: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # per row
    # M x 3 rows: a sampled image, its nearest neighbor, and its nearest in another family
    family_probes: np.ndarray = field(default_factory=lambda: np.empty((0, 3), np.int32))


def has_duplicates(duplicates: DuplicateClusters) -> bool:
    clusters = duplicates.clusters
    return bool((find_first_occurrence(clusters) != np.arange(len(clusters))).any())


def _make_pair_table(
    first: np.ndarray, second: np.ndarray, similarity: np.ndarray | float
) -> "pd.DataFrame":
    """Return a table of pairs, higher index first, without self-pairs or negative indices."""
    import pandas as pd

    endpoints = dict(
        zip(_PAIR_COLUMNS, (np.maximum(first, second), np.minimum(first, second)), strict=True)
    )
    is_valid = (first != second) & (first >= 0) & (second >= 0)
    return pd.DataFrame(endpoints | {"likeness": similarity})[is_valid]


def _find_cross_part_pairs(
    near_pairs: "pd.DataFrame", identical: np.ndarray, parts: np.ndarray
) -> "pd.DataFrame":
    """Return a pair for each image and its most similar duplicate in another of `parts`.

    `near_pairs` lists the pairs whose pixels differ.
    """
    import pandas as pd

    images = pd.DataFrame({"image": identical, "part": parts}).reset_index(names="pattern")
    first_per_part = images.drop_duplicates(["image", "part"])
    multi_part_images = first_per_part.loc[first_per_part["image"].duplicated(), "image"].unique()
    links = pd.DataFrame(
        {
            "image": np.concatenate(
                [multi_part_images, near_pairs["pattern"], near_pairs["other_pattern"]]
            ),
            "match": np.concatenate(
                [multi_part_images, near_pairs["other_pattern"], near_pairs["pattern"]]
            ),
            "likeness": np.concatenate(
                [np.ones(len(multi_part_images)), *[near_pairs["likeness"]] * 2]
            ),
        }
    )
    # At least one of any two parts differs from the image's part, so two per image suffice.
    representatives = (
        first_per_part.groupby("image").head(2).set_axis(["other", "match", "other_part"], axis=1)
    )
    links = links.merge(representatives, on="match").sort_values(
        "likeness", ascending=False, kind="stable"
    )
    links = links.drop_duplicates(["image", "other_part"]).groupby("image").head(2)
    best_matches = images.merge(links, on="image").query("part != other_part")
    best_matches = best_matches.sort_values(
        "likeness", ascending=False, kind="stable"
    ).drop_duplicates("pattern")
    return _make_pair_table(
        *(best_matches[column].to_numpy() for column in ("pattern", "other", "likeness"))
    )


def list_duplicate_pairs(
    duplicates: DuplicateClusters, fingerprints: np.ndarray, rows: np.ndarray, parts: np.ndarray
) -> "pd.DataFrame":
    """Return a table with at least one pair for each of `rows` that has a duplicate among them.

    The higher index comes first. `likeness` is NaN if only a dropped image links the two.
    """
    import pandas as pd

    indices = np.arange(len(rows))
    identical = find_first_occurrence(fingerprints[rows])
    # Maps the first input row with given pixels to the first retained image with those pixels.
    retained_indices = np.full(len(fingerprints), -1)
    retained_indices[find_first_occurrence(fingerprints)[rows]] = identical
    first, second = retained_indices[duplicates.pairs.T]
    near_pairs = _make_pair_table(first, second, duplicates.similarity.astype(float))
    tables = [
        near_pairs,
        _make_pair_table(indices, identical, 1.0),
        _find_cross_part_pairs(near_pairs, identical, parts),
    ]
    is_listed = np.zeros(len(rows), bool)
    is_listed[pd.concat(tables)[_PAIR_COLUMNS].to_numpy()] = True
    first_members = find_first_occurrence(duplicates.clusters[rows])
    tables.append(_make_pair_table(indices[~is_listed], first_members[~is_listed], np.nan))
    is_listed[tables[-1][_PAIR_COLUMNS].to_numpy()] = True
    # Add one pair for each cluster whose first member is still in no pair.
    partners = np.flatnonzero((first_members != indices) & ~is_listed[first_members])
    partners = partners[np.unique(first_members[partners], return_index=True)[1]]
    tables.append(_make_pair_table(partners, first_members[partners], np.nan))
    return (
        pd.concat(tables)
        .drop_duplicates(_PAIR_COLUMNS)
        .sort_values(_PAIR_COLUMNS, ignore_index=True)
    )


def _is_supported_by_pages(pairs: np.ndarray, pages: np.ndarray) -> np.ndarray:
    """Return whether each of `pairs` joins two `pages` that share enough duplicate boxes.

    A pair in which either image has no page is always supported.
    """
    is_supported = (pages[pairs] < 0).any(axis=1)
    boxes = pairs[~is_supported]
    boxes = np.take_along_axis(boxes, pages[boxes].argsort(axis=1), axis=1)
    first_pages, second_pages = pages[boxes].T
    page_pairs = find_first_occurrence(first_pages.astype(np.int64) * len(pages) + second_pages)
    linked_counts = []
    for endpoints in boxes.T:
        unique_links = np.unique(np.column_stack([page_pairs, endpoints]), axis=0)
        linked_counts.append(np.bincount(unique_links[:, 0])[page_pairs])
    box_counts = np.bincount(pages[pages >= 0])[pages[boxes]].min(axis=1)
    min_counts = np.minimum(params.MIN_LINKED_BOX_COUNT, box_counts)
    required_counts = np.maximum(params.MIN_LINKED_BOX_FRACTION * box_counts, min_counts)
    is_supported[~is_supported] = (first_pages != second_pages) & (
        np.minimum(*linked_counts) >= required_counts
    )
    return is_supported


def _is_case_pair(pairs: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Return whether the two labels of each of `pairs` differ only in case.

    In one typeface, `o` and `O` differ by little more than a zoom.
    """
    casefolded_codes = find_first_occurrence(np.array([*(name.casefold() for name in classes), ""]))
    first_labels, second_labels = labels[pairs.T]
    mask: np.ndarray = (first_labels != second_labels) & (
        casefolded_codes[first_labels] == casefolded_codes[second_labels]
    )
    return mask


def _find_dominant_clusters(
    clusters: np.ndarray, resaved: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return the `clusters` that contain most of a class, which could then not be learned."""
    rows = np.flatnonzero(labels >= 0)
    rows = rows[np.unique(resaved[rows], return_index=True)[1]]
    class_sizes = np.bincount(labels[rows])
    rows = rows[np.bincount(clusters)[clusters[rows]] >= params.MIN_DOMINANT_CLUSTER_SIZE]
    counts = count_occurrences(combine_codes(clusters[rows], labels[rows]))
    is_dominant = counts > params.MAX_CLUSTER_CLASS_FRACTION * class_sizes[labels[rows]]
    is_dominant &= counts >= params.MIN_DOMINANT_CLUSTER_SIZE
    return np.unique(clusters[rows[is_dominant]])


def filter_by_context(
    duplicates: DuplicateClusters,
    identical: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    pages: np.ndarray,
) -> DuplicateClusters:
    """Return `duplicates` without the pairs that `labels` or `pages` contradict.

    Pixels alone cannot distinguish a duplicate from another noise-free print of the same typeface.

    Args:
        identical: (row_count,) index of the first row with equal pixels.
        labels: (row_count,) indices into `classes`, or -1.
        pages: (row_count,) index of the page that each image was cropped from, or a negative value.
    """
    pairs = duplicates.pairs
    row_count = len(identical)
    is_used = _is_supported_by_pages(pairs, pages)
    is_resaved = is_used & np.equal(*duplicates.resaved[pairs.T])
    resaved = find_components(row_count, pairs[is_resaved])[identical]
    is_used &= is_resaved | ~_is_case_pair(pairs, labels, classes)
    clusters = find_components(row_count, pairs[is_used])[identical]
    dominant_clusters = _find_dominant_clusters(clusters, resaved, labels)
    is_used &= is_resaved | ~np.isin(clusters[pairs[:, 0]], dominant_clusters)
    clusters = np.where(np.isin(clusters, dominant_clusters), resaved, clusters)
    similarity = duplicates.similarity[is_used]
    return replace(
        duplicates, clusters=clusters, pairs=pairs[is_used], similarity=similarity, resaved=resaved
    )
