"""Photometric normalisation: polarity detection, shadow removal and exposure correction."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glyphscope.preprocessing import params
from glyphscope.preprocessing.segmentation import (
    compute_cumulative_histogram,
    estimate_levels,
    get_level_at_rank,
)
from glyphscope.utils.jit import jit_cached, jit_inline


class PolarityFeatures(NamedTuple):
    """One value per image. Scores range from -1 (low foreground) to 1 (high foreground)."""

    enclosure_score: np.ndarray  # score: the foreground lies between background pixels
    ridge_score: np.ndarray  # score: strokes are thinner than the gaps between them
    border_fraction: np.ndarray  # fraction of the border that is well above the minimum
    saturated_border_fraction: np.ndarray  # fraction of the border that is near the maximum
    # Border fraction of the inner region, which excludes adjacent glyphs.
    inner_border_fraction: np.ndarray
    # Enclosure score of the inner region, which excludes a meter's window.
    inner_enclosure_score: np.ndarray
    area_fraction: np.ndarray  # fraction of the pixels above the midrange


@jit_inline
def _compute_squared_excess(value: np.int64, reference: np.int64) -> int:
    return max(int(value - reference), 0) ** 2


@jit_inline
def _score_enclosure(image: np.ndarray) -> float:
    """Return a score in -1..1, positive if rows and columns mostly exceed both their endpoints.

    A shadow's edge or an illumination gradient is monotonic and contributes nothing.
    """
    height, width = image.shape
    peak_energy = trough_energy = 0
    for y in range(height):
        left, right = np.int64(image[y, 0]), np.int64(image[y, width - 1])
        for x in range(width):
            value = np.int64(image[y, x])
            top, bottom = np.int64(image[0, x]), np.int64(image[height - 1, x])
            peak_energy += _compute_squared_excess(
                value, max(left, right)
            ) + _compute_squared_excess(value, max(top, bottom))
            trough_energy += _compute_squared_excess(
                min(left, right), value
            ) + _compute_squared_excess(min(top, bottom), value)
    return (peak_energy - trough_energy) / (peak_energy + trough_energy + 1)


@jit_inline
def _score_ridges(image: np.ndarray) -> float:
    """Return a score in -1..1, positive if ridges outweigh valleys, weighted to the centre."""
    height, width = image.shape
    ridge_energy = valley_energy = 0.0
    for divisor in (params.FINE_RIDGE_DIVISOR, params.COARSE_RIDGE_DIVISOR):
        radius = max(1, (max(height, width) + divisor // 2) // divisor)
        for y in range(height):
            top_y, bottom_y = max(y - radius, 0), min(y + radius, height - 1)
            for x in range(width):
                value = np.int64(image[y, x])
                top, bottom = np.int64(image[top_y, x]), np.int64(image[bottom_y, x])
                left = np.int64(image[y, max(x - radius, 0)])
                right = np.int64(image[y, min(x + radius, width - 1)])
                weight = min(x + 1, width - x) * min(y + 1, height - y)
                ridge_energy += weight * _compute_squared_excess(
                    value, min(max(left, right), max(top, bottom))
                )
                valley_energy += weight * _compute_squared_excess(
                    max(min(left, right), min(top, bottom)), value
                )
    return (ridge_energy - valley_energy) / (ridge_energy + valley_energy + 1)


@jit_inline
def compute_border_fraction(image: np.ndarray, level: int) -> float:
    """Return the fraction of the border pixels of `image` that exceed `level`."""
    height, width = image.shape
    pixel_count = 0
    for x in range(width):
        pixel_count += (image[0, x] > level) + (image[height - 1, x] > level)
    for y in range(height):
        pixel_count += (image[y, 0] > level) + (image[y, width - 1] > level)
    return pixel_count / (2 * (height + width))


@jit_cached
def _fill_polarity_features(
    pixels: np.ndarray, layout: np.ndarray, min_border_fraction: float, out: np.ndarray
) -> None:
    for index in range(len(layout)):
        start, height, width = layout[index, 0], layout[index, 1], layout[index, 2]
        flat = pixels[start : start + height * width]
        min_level, max_level = 255, 0
        for i in range(len(flat)):
            min_level, max_level = min(min_level, flat[i]), max(max_level, flat[i])
        image = flat.reshape(height, width)
        tolerance = (max_level - min_level) // params.BORDER_LEVEL_DIVISOR
        border_fraction = compute_border_fraction(image, min_level + tolerance)
        if max_level - min_level < params.MIN_CONTRAST or border_fraction < min_border_fraction:
            continue
        high_count = 0
        for i in range(len(flat)):
            high_count += flat[i] > (min_level + max_level) // 2
        margin_y = height // params.INNER_MARGIN_DIVISOR
        margin_x = width // params.INNER_MARGIN_DIVISOR
        inner_region = image[margin_y : height - margin_y, margin_x : width - margin_x]
        out[0, index] = _score_enclosure(image)
        out[1, index] = _score_ridges(image)
        out[2, index] = border_fraction
        out[3, index] = compute_border_fraction(image, max_level - tolerance)
        out[4, index] = compute_border_fraction(inner_region, min_level + tolerance)
        out[5, index] = _score_enclosure(inner_region)
        out[6, index] = high_count / len(flat)


def compute_polarity_features(
    pixels: np.ndarray, layout: np.ndarray, min_border_fraction: float = 0.0
) -> PolarityFeatures:
    """Return the features of the images in `layout`.

    They are all zero for a uniform image, and for one whose border fraction is below
    `min_border_fraction`.
    """
    out = np.zeros((len(PolarityFeatures._fields), len(layout)))
    if len(layout):
        _fill_polarity_features(pixels, layout, min_border_fraction, out)
    return PolarityFeatures(*out)


def score_polarity(features: PolarityFeatures) -> np.ndarray:
    """Return a score per image, positive if the high values are more likely the foreground."""
    enclosure = (
        features.enclosure_score + params.INNER_ENCLOSURE_WEIGHT * features.inner_enclosure_score
    )
    scores = (
        enclosure + features.ridge_score + (params.NEUTRAL_AREA_FRACTION - features.area_fraction)
    )
    return np.where(features.area_fraction > 0, scores, 0)


def sample_thumbnails(pixels: np.ndarray, layout: np.ndarray) -> np.ndarray:
    """Return a subsampled grid of each image's pixels, with zero mean and about unit norm."""
    steps = np.linspace(0, 1, params.TEMPLATE_SIDE)
    starts, heights, widths = layout.T[:, :, None]
    row_starts = starts + np.rint(steps * (heights - 1)).astype(np.int64) * widths
    columns = np.rint(steps * (widths - 1)).astype(np.int64)
    grids = pixels[row_starts[:, :, None] + columns[:, None, :]].astype(np.float32)
    grids = grids.reshape(len(layout), params.TEMPLATE_SIDE**2)
    grids -= grids.mean(axis=1, keepdims=True)
    normalised: np.ndarray = grids / (np.linalg.norm(grids, axis=1, keepdims=True) + 1)
    return normalised


def fit_ink_template(pixels: np.ndarray, layout: np.ndarray) -> tuple[float, ...]:
    """Return the weights of a ridge regression from thumbnails to the sign of the polarity score.

    The unambiguous majority thus determines the images whose strokes are as wide as their gaps.
    """
    thumbnails = sample_thumbnails(pixels, layout).astype(float)
    gram = thumbnails.T @ thumbnails + params.TEMPLATE_PENALTY * np.eye(params.TEMPLATE_SIDE**2)
    weights = np.linalg.solve(
        gram, thumbnails.T @ np.sign(score_polarity(compute_polarity_features(pixels, layout)))
    )
    return tuple(weights.round(3).tolist())


def detect_inverted(
    pixels: np.ndarray, layout: np.ndarray, confidence: str, template: Sequence[float] = ()
) -> np.ndarray:
    """Return a mask of the images in `layout` whose foreground is low.

    `confidence` is "likely", "clear" or "certain", in order of increasing strictness. `template` is
    the result of `fit_ink_template`, or empty.
    """
    min_border_fraction = 0.0 if confidence == "likely" else params.MIN_INVERTED_BORDER_FRACTION
    features = compute_polarity_features(pixels, layout, min_border_fraction)
    scores = score_polarity(features)
    if len(template):
        matches = np.vecdot(sample_thumbnails(pixels, layout), np.array(template))
        scores += np.where(features.area_fraction > 0, params.TEMPLATE_WEIGHT * matches, 0)
    is_likely: np.ndarray = scores < 0
    # The counter of a tightly cropped O is enclosed too, but the image's border is not closed.
    is_closed = features.border_fraction > params.MIN_CLOSED_BORDER_FRACTION
    is_closed |= features.inner_border_fraction > params.MIN_CLOSED_INNER_BORDER_FRACTION
    is_clear = is_likely & is_closed & (features.area_fraction > params.MIN_INVERTED_AREA_FRACTION)
    is_clear &= features.enclosure_score < params.MAX_INVERTED_ENCLOSURE
    is_certain = is_clear & (features.saturated_border_fraction == 1) & (features.ridge_score < 0)
    is_certain &= features.area_fraction < params.MAX_CERTAIN_AREA_FRACTION
    return {"likely": is_likely, "clear": is_clear, "certain": is_certain}[confidence]


@jit_inline
def _erode_values(values: np.ndarray, scratch: np.ndarray, window_length: int, stride: int) -> None:
    """Apply a minimum filter of `window_length` elements, `stride` apart, to `values` in place."""
    eroded_length = 1
    while eroded_length < window_length:
        shift = min(eroded_length, window_length - eroded_length)
        shifted = values[shift * stride :]
        for i in range(len(shifted)):
            scratch[i] = min(values[i], shifted[i])
        for i in range(len(shifted)):
            values[i] = scratch[i]
        eroded_length += shift


@jit_inline
def _estimate_background(image: np.ndarray, can_overhang: bool, workspace: np.ndarray) -> int:
    """Write the per-pixel background of `image` to `workspace[0]`, and return its row stride.

    A morphological opening removes strokes and preserves the sharp edge of a shadow. If
    `can_overhang`, the window may extend past the image, so a shadow on the border is background.
    """
    height, width = image.shape
    window_side = int(max(height, width) * params.OPENING_WINDOW_FRACTION) + 1
    window_height, window_width = min(window_side, height), min(window_side, width)
    row_count, row_stride = height + window_height - 1, width + window_width - 1
    flat = workspace[0, : row_count * row_stride]
    scratch = workspace[1]
    grid = flat.reshape(row_count, row_stride)
    for i in range(len(flat)):
        flat[i] = 255 if can_overhang else 0
    for y in range(height):
        for x in range(width):
            grid[y + window_height - 1, x + window_width - 1] = image[y, x]
    for _ in range(2):  # dilation is erosion of the inverted image
        for window_length, stride in ((window_width, np.int64(1)), (window_height, row_stride)):
            _erode_values(flat, scratch, window_length, stride)
        for i in range(len(flat)):
            flat[i] = 255 - flat[i]
    return row_stride


@jit_inline
def _add_bands(image: np.ndarray, background_map: np.ndarray) -> None:
    """Raise each row of `background_map` to the minimum of that row of `image`.

    A full-width band, such as a pen's shadow, thus becomes background.
    """
    for y in range(len(image)):
        row_minimum = 255
        for x in range(image.shape[1]):
            row_minimum = min(row_minimum, image[y, x])
        for x in range(image.shape[1]):
            background_map[y, x] = max(background_map[y, x], row_minimum)


@jit_inline
def _compute_shaded_fraction(
    image: np.ndarray, background_map: np.ndarray, background: int, foreground: int
) -> float:
    """Return the shaded fraction of `image`, or -1 if the shade may be a stem of the glyph.

    A stem has sharp edges and about the same contrast as the other strokes.
    """
    contrast = foreground - background
    max_background = max_stroke = np.int64(0)
    sharp_count = shaded_count = shaded_sum = stroke_count = np.int64(0)
    for y in range(len(image)):
        for x in range(image.shape[1]):
            value = np.int64(background_map[y, x])
            pixel = np.int64(image[y, x])
            max_background = max(max_background, value)
            gradient = abs(value - background_map[max(y - 1, 0), x]) + abs(
                value - background_map[y, max(x - 1, 0)]
            )
            sharp_count += params.SHARP_GRADIENT_DIVISOR * gradient > contrast
            if value > background + contrast // params.SHADE_LEVEL_DIVISOR:
                shaded_count += 1
                shaded_sum += pixel
            if pixel > value + contrast // params.STROKE_LEVEL_DIVISOR:
                stroke_count += 1
                max_stroke = max(max_stroke, pixel)
    is_large = params.LARGE_SHADE_DIVISOR * shaded_count > image.size
    max_depth = params.MAX_LARGE_SHADE_DEPTH if is_large else params.MAX_SMALL_SHADE_DEPTH
    limit = background + max_depth * contrast
    mean_limit = limit - params.MEAN_SHADE_MARGIN * contrast
    is_weaker = max_background < limit and shaded_sum <= shaded_count * mean_limit
    has_strokes = params.MIN_STROKE_AREA_DIVISOR * stroke_count > image.size
    stroke_limit = params.MAX_STROKE_TO_SHADE_RATIO * (max_background - background)
    is_stronger = has_strokes and max_stroke - background < stroke_limit
    is_soft = is_large and params.SHARP_EDGE_DIVISOR * sharp_count < min(image.shape)
    return float(shaded_count / image.size) if is_weaker or is_stronger or is_soft else -1.0


@jit_inline
def _subtract_background(image: np.ndarray, background_map: np.ndarray, has_dark_ink: bool) -> None:
    """Subtract `background_map` from `image` in place, and restore the contrast.

    The contrast is proportional to the illumination.
    """
    inversion_mask = 255 if has_dark_ink else 0
    max_gain = params.MAX_DARK_INK_GAIN if has_dark_ink else params.MAX_LIGHT_INK_GAIN
    max_illumination = 0
    for y in range(len(image)):
        for x in range(image.shape[1]):
            max_illumination = max(max_illumination, background_map[y, x] ^ inversion_mask)
    for y in range(len(image)):
        for x in range(image.shape[1]):
            illumination = background_map[y, x] ^ inversion_mask
            gain = (max_illumination + params.FLARE_LEVEL) / (illumination + params.FLARE_LEVEL)
            image[y, x] = min(255, int((image[y, x] - background_map[y, x]) * min(gain, max_gain)))


@jit_inline
def remove_shadows(
    image: np.ndarray, background: int, foreground: int, has_dark_ink: bool, workspace: np.ndarray
) -> bool:
    """Remove shadows from `image` in place, and return True if it changed.

    Three background estimates are tried, from the most inclusive to the least.
    """
    for attempt in range(3):
        row_stride = _estimate_background(image, attempt < 2, workspace)
        background_map = workspace[0, : len(image) * row_stride].reshape(len(image), row_stride)[
            :, : image.shape[1]
        ]
        if attempt == 0:
            _add_bands(image[:, :], background_map)
            _add_bands(image.T[:, :], background_map.T)
        shaded_fraction = _compute_shaded_fraction(image, background_map, background, foreground)
        if shaded_fraction >= 0:
            if background == 0 and shaded_fraction < params.MAX_SCAN_SHADE_FRACTION:
                # An evenly lit scan.
                return False
            _subtract_background(image, background_map, has_dark_ink)
            return True
    return False


@jit_cached
def _mark_clean_images(pixels: np.ndarray, layout: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(layout)):
        start, height, width = layout[index, 0], layout[index, 1], layout[index, 2]
        flat = pixels[start : start + height * width]
        max_level = np.uint8(0)
        for i in range(len(flat)):
            max_level = max(max_level, flat[i])
        border_fraction = compute_border_fraction(
            flat.reshape(height, width), np.int64(params.MAX_CLEAN_BORDER_LEVEL)
        )
        has_clean_border = border_fraction < params.MAX_CLEAN_BORDER_FRACTION
        out[index] = max_level == 0 or (max_level >= params.MIN_STRONG_LEVEL and has_clean_border)


def is_clean(pixels: np.ndarray, layout: np.ndarray) -> np.ndarray:
    """Return a mask of the images in `layout` that need no correction.

    Such an image is all zero, or has a strong foreground and a border near 0.
    """
    out = np.empty(len(layout), bool)
    _mark_clean_images(pixels, layout, out)
    return out


@jit_inline
def _estimate_noise(image: np.ndarray, workspace: np.ndarray, histogram: np.ndarray) -> int:
    """Return the median absolute mixed second difference: 0 on ramps and axis-aligned edges."""
    pixel_count = 0
    for y in range(1, len(image)):
        for x in range(1, image.shape[1]):
            difference = np.int64(image[y, x]) - np.int64(image[y, x - 1])
            workspace[pixel_count] = min(
                255, abs(difference - np.int64(image[y - 1, x]) + np.int64(image[y - 1, x - 1]))
            )
            pixel_count += 1
    compute_cumulative_histogram(workspace[:pixel_count], histogram)
    return (
        get_level_at_rank(histogram, pixel_count // 2)
        if pixel_count > params.MIN_NOISE_SAMPLE_SIZE
        else 0
    )


@jit_inline
def _clamp_to_central_background(
    image: np.ndarray, min_contrast: int, buffer: np.ndarray, histogram: np.ndarray
) -> None:
    """Clamp `image` from below, in place, relative to the background of its central region.

    A display's bezel would otherwise be estimated as background, and the true background as
    foreground. The image is unchanged if the centre may be the interior of one thick stroke.
    """
    height, width = image.shape
    margin_y = height // params.CENTRE_MARGIN_DIVISOR
    margin_x = width // params.CENTRE_MARGIN_DIVISOR
    pixel_count = 0
    for y in range(margin_y, height - margin_y):
        for x in range(margin_x, width - margin_x):
            buffer[pixel_count] = image[y, x]
            pixel_count += 1
    compute_cumulative_histogram(buffer[:pixel_count], histogram)
    background = get_level_at_rank(histogram, pixel_count // params.CENTRE_BACKGROUND_RANK_DIVISOR)
    quartile = get_level_at_rank(histogram, pixel_count // 4)
    contrast = (
        get_level_at_rank(histogram, pixel_count - 1 - pixel_count // params.OUTLIER_DIVISOR)
        - background
    )
    if (
        contrast >= min_contrast
        and params.CENTRE_QUARTILE_DIVISOR * (quartile - background) < contrast
    ):
        floor = max(background - contrast // params.CENTRE_FLOOR_DIVISOR, 0)
        for y in range(height):
            for x in range(width):
                image[y, x] = max(image[y, x], floor)


@jit_cached
def _correct_images(
    pixels: np.ndarray,
    layout: np.ndarray,
    has_dark_ink: np.ndarray,
    workspace: np.ndarray,
    histogram: np.ndarray,
) -> None:
    for index in range(len(layout)):
        start, height, width = layout[index, 0], layout[index, 1], layout[index, 2]
        flat = pixels[start : start + height * width]
        image = flat.reshape(height, width)
        compute_cumulative_histogram(flat, histogram)
        max_level = get_level_at_rank(histogram, len(flat) - 1)
        is_strong = max_level >= params.MIN_STRONG_LEVEL
        zero_divisor = params.DIM_ZERO_COUNT_DIVISOR
        if max_level > params.MIN_BRIGHT_LEVEL:
            zero_divisor = params.BRIGHT_ZERO_COUNT_DIVISOR
        is_clipped = histogram[1] > len(flat) / zero_divisor
        is_saturated = 2 * histogram[params.MIN_SATURATED_LEVEL] < len(flat)
        if not has_dark_ink[index] and is_strong and (is_clipped or is_saturated):
            continue  # light ink has no shadows if either end of the range is clipped
        noise = _estimate_noise(image, workspace[0], histogram)
        min_contrast = params.NOISE_CONTRAST_GAIN * noise + params.NOISE_CONTRAST_OFFSET
        min_contrast = max(
            params.MIN_REQUIRED_CONTRAST, min(min_contrast, params.MAX_REQUIRED_CONTRAST)
        )
        _clamp_to_central_background(image, min_contrast, workspace[0], histogram)
        compute_cumulative_histogram(flat, histogram)
        background, foreground = estimate_levels(histogram, min_contrast)
        if foreground == background:
            for i in range(len(flat)):
                flat[i] = 255 if background >= params.MIN_SOLID_LEVEL else 0
            continue
        peak_level = get_level_at_rank(
            histogram, len(flat) - 1 - len(flat) // params.PEAK_RANK_DIVISOR
        )
        is_changed = remove_shadows(image, background, peak_level, has_dark_ink[index], workspace)
        if not is_changed and background == 0 and is_strong:
            continue
        compute_cumulative_histogram(flat, histogram)
        background, foreground = estimate_levels(histogram, min_contrast)
        gain = 255 / (foreground - background) if foreground > background else 0.0
        for i in range(len(flat)):
            flat[i] = min(255, max(0, np.int64((flat[i] - background) * gain + 0.5)))


def correct_illumination(pixels: np.ndarray, layout: np.ndarray, has_dark_ink: np.ndarray) -> None:
    """Correct the shadows and exposure of the images in `layout`, in place.

    `has_dark_ink` marks the images whose foreground was darker than their background.
    """
    if len(layout):
        workspace = np.empty((2, 4 * layout[:, 1:].prod(axis=1).max()), np.uint8)
        _correct_images(pixels, layout, has_dark_ink, workspace, np.empty(257, np.int32))
