"""Confirm augmentation families, the augmented versions of one source image, with labels."""

import numpy as np

from glyphscope.dataset.records import LabelCodes
from glyphscope.duplicates import params
from glyphscope.duplicates.records import DuplicateClusters
from glyphscope.utils.partitions import combine_codes, count_occurrences


def select_families(duplicates: DuplicateClusters, codes: LabelCodes) -> np.ndarray | None:
    """Return the family of each retained image, or None unless the labels confirm the families.

    Independent images also form clusters, but excluding those raises the 1-NN error far less. A
    cluster that holds much of a class, as the captures of one typeface do, is not a family either.
    """
    if not len(duplicates.families):
        return None
    retained_indices = np.full(len(duplicates.families), -1)
    retained_indices[codes.rows] = np.arange(len(codes.rows))
    probes = retained_indices[duplicates.family_probes]
    probes = probes[(probes >= 0).all(axis=1)]
    if np.sum(codes.groups[probes[:, 0]] == codes.groups[probes[:, 1]]) >= len(probes) / 2:
        return None  # the groups already keep the versions together
    labels = codes.labels[probes]
    labels = labels[(labels >= 0).all(axis=1)]
    included_error_count, excluded_error_count = np.sum(labels[:, 1:] != labels[:, :1], axis=0)
    families: np.ndarray = duplicates.families[codes.rows]
    family_size = np.median(count_occurrences(families))
    member_counts = count_occurrences(combine_codes(families, codes.labels))
    class_fraction = np.median(member_counts / count_occurrences(codes.labels))
    min_ratio = max(
        params.MIN_ERROR_RATIO,
        params.ERROR_RATIO_PER_ROOT_SIZE * np.sqrt(family_size),
        params.ERROR_RATIO_PER_CLASS_FRACTION * class_fraction,
    )
    is_confirmed = excluded_error_count >= min_ratio * (
        included_error_count + params.ERROR_PRIOR_COUNT
    )
    return families if is_confirmed and class_fraction < params.MAX_FAMILY_CLASS_FRACTION else None
