"""Label-free shift metrics: glyph measurements, and estimates of a recogniser's error rate."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import ndimage

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.dataset.pack import UncorrectedImage, read_uncorrected_images
from glyphscope.preprocessing.records import make_image_batch
from glyphscope.preprocessing.resize import crop_and_resize
from glyphscope.recognisers.task import Predictions, compute_confidence
from glyphscope.stats.intervals import Estimate, estimate_binomial_proportion, estimate_proportion

# Fractions of the frame's side, all heuristic:
_MIN_LINE_LENGTH = 0.8
_MAX_LINE_WIDTH = 0.22
_MAX_GLYPH_EXTENT = 0.85  # of a glyph that is distinct from the lines in its frame
_MARGIN_FRACTION = 0.25  # on each side; a box line lies within it
_MAX_CLUTTER_FRACTION = 0.04  # fraction of the foreground outside the glyph's box; heuristic
_FULL_SCALES = 1, 16, 255  # the common maxima of pixel values


_INTERVAL_FACTOR = 1.5  # ratio by which the estimates missed on real pairs of datasets
_MIN_BIAS_CORRECTION = 0.5  # factor on the estimate; heuristic
# The fraction of held-out images, besides the misclassified, that counts as having a low margin.
# Chosen on the MNIST and KMNIST fields of benchmarks/shifts.py.
_LOW_MARGIN_FRACTION = 0.075
_MAX_LOW_MARGIN_FRACTION = 0.5  # the usual limit of Storey's lambda


def _measure_bitmaps(bitmaps: np.ndarray) -> dict[str, np.ndarray]:
    """Return the stroke width, slant and deskewing correction of each of `bitmaps`."""
    foreground = bitmaps.astype(np.float32)
    side = bitmaps.shape[1]
    area = foreground.sum(axis=(1, 2)) + 1e-6
    padded = np.pad(foreground, [(0, 0), (1, 1), (1, 1)])
    perimeter = sum(np.abs(np.diff(padded, axis=axis)).sum(axis=(1, 2)) for axis in (1, 2))
    y, x = np.indices((side, side), np.float32).reshape(2, -1)
    sums = foreground.reshape(len(foreground), -1) @ np.column_stack([y, x, y * y, x * x, x * y])
    mean_y, mean_x, yy, xx, xy = sums.T / area
    variance_y = yy - mean_y**2 + 1
    variance_x = xx - mean_x**2 + 1
    covariance = xy - mean_y * mean_x
    return {
        "stroke width": np.log(2 * area / (perimeter + 1) / side + 1e-3),
        "slant": -covariance / variance_y,
        "upright": np.log(1 - covariance**2 / (variance_y * variance_x))
        / 2,  # log width ratio after deskewing
    }


def _compute_extents(is_ink: np.ndarray) -> list[float]:
    """Return the fractions of the frame's height and width that the foreground spans."""
    foreground_indices = (np.flatnonzero(is_ink.any(axis=1 - axis)) for axis in (0, 1))
    return [
        (indices[-1] - indices[0] + 1) / side if len(indices) else 1
        for indices, side in zip(foreground_indices, is_ink.shape, strict=True)
    ]


def _find_ruled_lines(is_ink: np.ndarray) -> np.ndarray | None:
    """Return the mask of thin lines that span the frame, or None if there are none.

    The remaining foreground must be small and clear of the border, or the lines may be strokes.
    """
    rows, columns = (is_ink.mean(axis=axis) >= _MIN_LINE_LENGTH for axis in (1, 0))
    # A full-height stroke in the middle of the frame is a stem, as of a "1" or a "4".
    margin = int(_MARGIN_FRACTION * len(columns))
    columns[margin : len(columns) - margin] = False
    if not 0 < max(rows.mean(), columns.mean()) <= _MAX_LINE_WIDTH:
        return None
    lines: np.ndarray = rows[:, None] | columns
    glyph_mask = is_ink & ~lines
    is_clear_of_border = not (glyph_mask[[0, -1]].any() or glyph_mask[:, [0, -1]].any())
    return (
        lines
        if is_clear_of_border and max(_compute_extents(glyph_mask)) < _MAX_GLYPH_EXTENT
        else None
    )


def _find_detached_lines(is_ink: np.ndarray) -> np.ndarray | None:
    """Return the mask of long, thin components in the frame's margin, or None if it has none.

    These may be tilted, and the glyph beside them may fill the frame.
    """
    components, _ = ndimage.label(is_ink, np.ones((3, 3)))
    line_labels = []
    has_central_ink = False
    for label, slices in enumerate(ndimage.find_objects(components), 1):
        starts, stops = (
            np.array([(axis_slice.start, axis_slice.stop) for axis_slice in slices]).T
            / is_ink.shape
        )
        extents = stops - starts
        is_in_margin = (stops <= _MARGIN_FRACTION) | (starts >= 1 - _MARGIN_FRACTION)
        has_central_ink |= not is_in_margin.any() and extents.max() > _MAX_LINE_WIDTH
        if (
            is_in_margin & (extents <= _MAX_LINE_WIDTH) & (extents[::-1] >= _MIN_LINE_LENGTH)
        ).any():
            line_labels.append(label)
    return np.isin(components, line_labels) if line_labels and has_central_ink else None


class _FrameMeasurements(NamedTuple):
    has_dark_ink: bool
    contrast: float
    has_clutter: bool
    without_lines: np.ndarray | None  # light on dark, with lines erased; None if there are none


def _measure_frame(original: UncorrectedImage, box: np.ndarray) -> _FrameMeasurements:
    """Measure the polarity, contrast, clutter and box lines of `original` with glyph `box`."""
    levels = ~original.pixels if original.has_dark_ink else original.pixels
    ranks = [levels.size // 5, levels.size - 1 - levels.size // 500]
    background_level, foreground_level = np.partition(levels.ravel(), ranks)[ranks].tolist()
    is_ink = levels > (2 * background_level + foreground_level) / 3
    top, left, height, width = box[:4].tolist()
    lines = _find_ruled_lines(is_ink)
    if lines is None:
        lines = _find_detached_lines(is_ink)
    clutter_mask = is_ink.copy() if lines is None else is_ink & ~lines
    clutter_mask[max(top - 1, 0) : top + height + 1, max(left - 1, 0) : left + width + 1] = False
    without_lines = None if lines is None else np.where(lines, np.uint8(background_level), levels)
    has_clutter = clutter_mask.sum() > _MAX_CLUTTER_FRACTION * is_ink.sum()
    return _FrameMeasurements(
        original.has_dark_ink,
        (foreground_level - background_level) / 255,
        has_clutter,
        without_lines,
    )


def _compute_range_fraction(glyphs: Glyphs) -> float:
    """Return the fraction of full scale that the pixel values spanned before rescaling."""
    min_value, max_value = glyphs.ingest_metadata.range
    full_scale = next((scale for scale in _FULL_SCALES if max_value <= scale), None)
    return (max_value - min_value) / full_scale if full_scale and min_value >= 0 else 1


def measure_glyphs(glyphs: Glyphs, indices: np.ndarray) -> pd.DataFrame:
    """Return one row of measurements per image. `indices` must ascend. Sizes are logarithms."""
    rows = glyphs.rows[indices]
    boxes = glyphs.packed.boxes[rows]
    bitmaps = glyphs.unpack_bitmaps(indices)
    measurements = map(_measure_frame, read_uncorrected_images(glyphs, rows), boxes)
    polarity, contrast, clutter, without_lines = zip(*measurements, strict=True)
    if len(line_rows := np.flatnonzero([image is not None for image in without_lines])):
        # Renormalise without the lines: one that crosses the glyph enlarges its bounding box.
        erased_images = make_image_batch([without_lines[row] for row in line_rows])
        recipe = glyphs.recipe
        grey, boxes[line_rows, :4] = crop_and_resize(
            erased_images.pixels,
            erased_images.shapes,
            recipe.size,
            recipe.fit,
            True,
            recipe.threshold_fraction,
        )
        bitmaps[line_rows] = grey > 255 * recipe.threshold_fraction
    bitmap_measurements = _measure_bitmaps(bitmaps)
    height, width = np.log(np.maximum(boxes[:, 2:4].T, 1))
    longer_side = np.maximum(height, width)
    return pd.DataFrame(
        {
            "size": longer_side - np.log(boxes[:, 4:].max(axis=1)),
            "resolution": longer_side,
            "aspect": width - height + bitmap_measurements.pop("upright"),
            **bitmap_measurements,
            "contrast": np.array(contrast) * _compute_range_fraction(glyphs),
            "polarity": polarity,
            "box lines": [image is not None for image in without_lines],
            "clutter": clutter,
        },
        dtype=float,
    )


def is_low_confidence(reference_predictions: Predictions, predictions: Predictions) -> np.ndarray:
    """Return a mask of the `predictions` whose confidence is below a calibrated threshold.

    The threshold is the confidence quantile of `reference_predictions` at their error rate: average
    thresholded confidence (Garg et al., 2022).
    """
    threshold = np.quantile(
        compute_confidence(reference_predictions),
        max(reference_predictions.error.mean(), 0.5 / len(reference_predictions.error)),
    )
    is_below_threshold: np.ndarray = compute_confidence(predictions) < threshold
    return is_below_threshold


def estimate_error_by_disagreement(
    predictions: Predictions, shape_predictions: Predictions, reference_predictions: Predictions
) -> np.ndarray:
    """Return the error probability of each of `predictions`, from disagreement with `shape`.

    The recogniser's confidence is not used, because it stays high on out-of-distribution images.
    """
    indices = np.searchsorted(shape_predictions.images, predictions.images)
    is_different = predictions.classes[:, 0] != shape_predictions.classes[indices, 0]
    return np.where(
        is_different, 1, is_low_confidence(reference_predictions, shape_predictions)[indices] / 2
    )


def compute_prediction_margins(predictions: Predictions) -> np.ndarray:
    """Return the log-probability of the top class minus that of the second.

    Unlike `compute_confidence`, this margin shrinks far from the training images.
    """
    top_two = np.log(np.maximum(predictions.probabilities[:, :2], 1e-35))
    margins: np.ndarray = top_two[:, 0] - top_two[:, -1]
    return margins


def bound_shifted_fraction(
    reference_margins: np.ndarray,
    reference_error: float,
    field_margins: np.ndarray,
    units: np.ndarray,
) -> float:
    """Return an upper confidence limit for the fraction of the field that is out of distribution.

    The field is modelled as a mixture of images like the reference's and others, which have low
    margins. Storey's estimator (2002) gives the mixture weight from the excess of low margins.
    `units` has the sampling unit of each of `field_margins`.
    """
    expected = min(reference_error + _LOW_MARGIN_FRACTION, _MAX_LOW_MARGIN_FRACTION)
    observed = estimate_proportion(field_margins <= np.quantile(reference_margins, expected), units)
    reference_fraction = estimate_binomial_proportion(expected, len(reference_margins))
    # Newcombe's interval for a difference of proportions
    sampling_error = np.hypot(observed.high - observed.value, expected - reference_fraction.low)
    excess = max(observed.value - expected, 0) + sampling_error
    return float(min(excess / (1 - expected), 1))


def estimate_field_error(
    error_probabilities: np.ndarray, bias: float, units: np.ndarray, shifted_fraction: float
) -> Estimate:
    """Return the mean of `error_probabilities` with an interval, corrected for `bias`.

    `bias` is the method's overestimate on the reference. Confidence is uninformative on
    out-of-distribution images, so the upper bound counts all of `shifted_fraction` as errors.
    """
    value, low, high = estimate_proportion(error_probabilities, units)
    correction_factor = max(1 - bias / value, _MIN_BIAS_CORRECTION) if value and bias > 0 else 1
    high = max(
        correction_factor * high * _INTERVAL_FACTOR, correction_factor * high + shifted_fraction
    )
    return Estimate(
        correction_factor * value, correction_factor * low / _INTERVAL_FACTOR, min(high, 1)
    )
