"""Assign images to splits by hashes, so that connected groups and duplicates stay whole."""

from typing import NamedTuple

import numpy as np
from pandas.util import hash_array

from glyphscope.dataset.glyphs import Glyphs, get_split_blocks
from glyphscope.model_selection.fractions import (
    TRAIN,
    Fractions,
)
from glyphscope.model_selection.stratify import UNASSIGNED, split_groups
from glyphscope.utils.partitions import (
    combine_codes,
    count_occurrences,
    has_mixed_values,
    make_dense_codes,
    merge_partitions,
    select_representatives,
)

_MANTISSA_BITS = 53  # of float64
# Fraction of a class by which it may miss its target. A hash split is this accurate at a few
# thousand images per class, so larger sets need no moves and are fully stable.
SPLIT_TOLERANCE = 0.018
# Chi-square per fraction of the images moved. In simulations a 10% batch moved 8 to 30% of grouped
# images with 0, and 1 to 8% with this value; larger values unbalance small sets.
MOVE_COST = 300.0
# Fraction of a split's target size below which the largest component is cut; heuristic.
_MIN_USABLE_SIZE = 0.5


def hash_images(glyphs: Glyphs, digests: np.ndarray) -> np.ndarray:
    """Return a uint64 for each image: the hash of its group's name, or else of its digest.

    A group therefore keeps its hash when it gains images.
    """
    names = glyphs.labelled.patterns["group"].to_numpy(object)
    is_named = (glyphs.group_codes >= 0) & (names != "")
    hashes: np.ndarray = hash_array(np.where(is_named, names, digests), categorize=False)
    return hashes


def compute_unit_keys(hashes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return a key in [0, 1) for each unit, from the MinHash of its images' `hashes`."""
    minima = np.full(units.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(minima, units, hashes)
    # A minimum is biased towards 0 in a large unit, and its hash is not.
    keys: np.ndarray = (hash_array(minima) >> (64 - _MANTISSA_BITS)) / 2**_MANTISSA_BITS
    return keys


class SplitCandidates(NamedTuple):
    """The images to assign. Every array has shape (image_count,)."""

    labels: np.ndarray
    groups: np.ndarray
    clusters: np.ndarray  # of near duplicates
    hashes: np.ndarray  # from `hash_images`
    fixed_splits: np.ndarray  # `UNASSIGNED` for an image that may go to any split


def _split_units(images: SplitCandidates, units: np.ndarray, fractions: Fractions) -> np.ndarray:
    fixed_splits = np.full(units.max() + 1, UNASSIGNED)
    np.maximum.at(fixed_splits, units, images.fixed_splits)
    splits = split_groups(
        images.labels,
        units,
        compute_unit_keys(images.hashes, units),
        np.array(fractions),
        tolerance=SPLIT_TOLERANCE,
        move_cost=MOVE_COST,
        has_training_split=True,
        fixed_splits=fixed_splits,
    )
    return np.where(images.fixed_splits == UNASSIGNED, splits, images.fixed_splits)


def _cut_components(
    images: SplitCandidates, components: np.ndarray, is_cut: np.ndarray
) -> np.ndarray:
    """Return unit codes in which the `components` marked by `is_cut` are divided by group."""
    blocks = get_split_blocks(images.groups, images.clusters)
    # A group with fixed images cannot move with the other groups of its block.
    fixed_splits = images.fixed_splits[select_representatives(images.groups, images.fixed_splits)]
    blocks = combine_codes(blocks, np.where(images.groups >= 0, fixed_splits, UNASSIGNED))
    return make_dense_codes(np.where(is_cut, -1 - blocks, components))


def _is_usable(splits: np.ndarray, fractions: Fractions) -> bool:
    sizes = np.bincount(splits, minlength=len(fractions))
    return bool((sizes >= _MIN_USABLE_SIZE * len(splits) * np.array(fractions)).all())


def assign_splits(images: SplitCandidates, fractions: Fractions) -> np.ndarray:
    """Return each image's split. Connected components of groups and clusters stay whole.

    A component is cut only if it holds fixed images of two splits, or is so large that no usable
    split remains. Its groups then stay whole, and its clusters may cross splits.
    """
    components = merge_partitions(images.groups, images.clusters)
    is_fixed = images.fixed_splits != UNASSIGNED
    has_conflict = has_mixed_values(components[is_fixed], images.fixed_splits[is_fixed])
    is_cut = np.isin(components, components[is_fixed][has_conflict])
    splits = _split_units(images, _cut_components(images, components, is_cut), fractions)
    if _is_usable(splits, fractions):
        return splits
    is_cut |= count_occurrences(components) > fractions[TRAIN] * len(components)
    return _split_units(images, _cut_components(images, components, is_cut), fractions)


def move_classes_into_training(images: SplitCandidates, is_leak: np.ndarray) -> np.ndarray:
    """Return `images.fixed_splits`, with a component in train for each class that would lack one.

    `is_leak` marks the images that a repair would exclude. The smallest component is chosen.
    """
    is_trained = (images.fixed_splits == TRAIN) & ~is_leak
    is_missing = ~np.isin(images.labels, images.labels[is_trained])
    if not is_missing.any():
        return images.fixed_splits
    components = merge_partitions(images.groups, images.clusters)
    selected_indices = select_representatives(
        images.labels, -count_occurrences(components), images.hashes
    )[is_missing]
    return np.where(np.isin(components, components[selected_indices]), TRAIN, images.fixed_splits)
