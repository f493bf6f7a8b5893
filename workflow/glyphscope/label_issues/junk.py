"""Detect images that show no character.

The distance to other images is not used, because ornate glyphs are outliers too.
"""

import numpy as np

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.label_issues import params

_BATCH_SIZE = 4096  # images
_REFERENCE_SAMPLE_SIZE = 1000  # images


def _compute_speckle_rates(glyphs: Glyphs, rows: np.ndarray) -> np.ndarray:
    """Return the foreground-background transitions per pixel for each of `rows`.

    The minimum over both axes is used, so that hatching has a low rate.
    """
    rates = []
    for batch in np.array_split(rows, len(rows) // _BATCH_SIZE + 1):
        bitmaps = glyphs.unpack_bitmaps(batch).view(bool)
        rates.append(
            np.minimum(*(np.diff(bitmaps, axis=axis).mean(axis=(1, 2)) for axis in (1, 2)))
        )
    return np.concatenate(rates)


def _compute_smoothness(glyphs: Glyphs, rows: np.ndarray) -> np.ndarray:
    """Return the lag-1 autocorrelation of the grey values of `rows`, along the smoother axis."""
    correlations = []
    for batch in np.array_split(rows, len(rows) // _BATCH_SIZE + 1):
        grey = glyphs.read_grey_images(batch).astype(np.float32)
        squared_differences = np.minimum(
            *(np.square(np.diff(grey, axis=axis)).mean(axis=(1, 2)) for axis in (1, 2))
        )
        correlations.append(1 - squared_differences / (2 * grey.var(axis=(1, 2)) + 1))
    return np.concatenate(correlations)


def _compute_ink_fractions(glyphs: Glyphs) -> np.ndarray:
    """Return the fraction of each image's pixels that are foreground."""
    fractions: np.ndarray = np.bitwise_count(glyphs.bits).sum(axis=1) / glyphs.size**2
    if glyphs.recipe.fit == "stretch":  # undo the stretch, which makes a single stroke solid
        sides = np.maximum(glyphs.packed.boxes[glyphs.rows, 2:4], 1)
        fractions *= sides.min(axis=1) / sides.max(axis=1)
    return fractions


def find_blob_classes(glyphs: Glyphs) -> np.ndarray:
    """Return a mask of the classes whose images are mostly foreground, such as a full stop."""
    labels = glyphs.label_codes
    blob_counts = np.bincount(labels, _compute_ink_fractions(glyphs) > params.MIN_BLOB_INK_FRACTION)
    is_blob_class: np.ndarray = blob_counts > np.bincount(labels) / 2
    return is_blob_class


def detect_junk_against_reference(
    glyphs: Glyphs, is_unrecognised: np.ndarray, may_be_solid: np.ndarray | bool, reference: Glyphs
) -> np.ndarray:
    """Return a mask of the images that are blank, solid or noise.

    Solid images are accepted where `may_be_solid` is True. Only `is_unrecognised` images are
    tested for noise, against the median speckle rate and smoothness of `reference`.
    """
    ink_fractions = _compute_ink_fractions(glyphs)
    is_junk: np.ndarray = (ink_fractions == 0) | (
        ink_fractions >= params.MIN_SOLID_INK_FRACTION
    ) & np.logical_not(may_be_solid)
    sample_rows = np.arange(0, len(reference), len(reference) // _REFERENCE_SAMPLE_SIZE + 1)
    max_speckle = max(
        params.MAX_SPECKLE_RATE,
        params.MAX_SPECKLE_RATIO * np.median(_compute_speckle_rates(reference, sample_rows)),
    )
    min_smoothness = params.MIN_SMOOTHNESS_RATIO * np.median(
        _compute_smoothness(reference, sample_rows)
    )
    rows = np.flatnonzero(is_unrecognised)
    is_junk[rows] |= _compute_speckle_rates(glyphs, rows) > max_speckle
    is_junk[rows] |= _compute_smoothness(glyphs, rows) < min_smoothness
    return is_junk


def detect_junk(glyphs: Glyphs, margins: np.ndarray) -> np.ndarray:
    """Return the junk mask of a labelled dataset. `margins` has each image's top-2 logit margin."""
    may_be_solid = find_blob_classes(glyphs)[glyphs.label_codes]
    return detect_junk_against_reference(
        glyphs, margins < params.MIN_RECOGNISED_MARGIN, may_be_solid, glyphs
    )
