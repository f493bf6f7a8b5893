"""Dataset shift: compare a field set, or unlabelled images, with the training images."""

from dataclasses import dataclass

import numpy as np

# Fraction of the reference's held-out images beyond the threshold.
REFERENCE_UNCOVERED_FRACTION = 0.01


@dataclass(frozen=True)
class FieldFeatures:
    features: np.ndarray  # shape features of the field's images, without the reference's
    codes: np.ndarray  # binary codes of the reference's and the field's images, for the search


@dataclass(frozen=True)
class Coverage:
    """Each field except `held_out_count` has one value per image of `FieldDataset.test`."""

    nearest: np.ndarray  # the nearest training image by shape features, as a `FieldDataset` index
    distance: np.ndarray
    is_covered: np.ndarray
    is_junk: np.ndarray
    duplicate_index: np.ndarray  # the index of a duplicate in the reference, or -1
    held_out_count: np.ndarray  # the number of reference images that set the distance threshold
