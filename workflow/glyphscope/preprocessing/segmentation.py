"""Glyph segmentation: grey levels, run-based connected components and border cleanup."""

import numpy as np
from numba import uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from glyphscope.preprocessing import params
from glyphscope.preprocessing._simd import BYTE_LANE_COUNT, compute_threshold_mask
from glyphscope.utils.jit import jit_inline

# Columns of the run table. A run is a maximal horizontal span of foreground pixels. The root run
# of each component also holds the component's bounding box (TOP to RIGHT), area and perimeter.
ROW, START, END, ROOT, TOP, LEFT, BOTTOM, RIGHT, AREA, PERIMETER, RUN_COLUMN_COUNT = range(11)
NO_DOTS, UPRIGHT_DOTS, ALL_DOTS = range(3)
DOT_POLICIES = {"none": NO_DOTS, "upright": UPRIGHT_DOTS, "all": ALL_DOTS}


_TOP_SIDE, _BOTTOM_SIDE, _LEFT_SIDE, _RIGHT_SIDE = 1, 2, 4, 8


@jit_inline
def compute_cumulative_histogram(pixels: np.ndarray, histogram: np.ndarray) -> None:
    """Set `histogram[v]`, for v in 0..256, to the number of `pixels` that are less than v."""
    for value in range(257):
        histogram[value] = 0
    vectorised_length = len(pixels) // BYTE_LANE_COUNT * BYTE_LANE_COUNT
    for start in range(0, vectorised_length, BYTE_LANE_COUNT):
        nonzero_mask = compute_threshold_mask(pixels, start, 0)
        while nonzero_mask:  # most pixels are zero; their count is derived at the end
            pixel = pixels[uint64(start + trailing_zeros(nonzero_mask))]
            histogram[uint64(pixel) + uint64(1)] += 1
            nonzero_mask &= nonzero_mask - 1
    for i in range(vectorised_length, len(pixels)):
        histogram[uint64(pixels[i]) + uint64(1)] += pixels[i] > 0
    nonzero_count = 0
    for value in range(2, 257):
        nonzero_count += histogram[value]
        histogram[value] = nonzero_count
    for value in range(1, 257):
        histogram[value] += len(pixels) - nonzero_count


@jit_inline
def get_level_at_rank(histogram: np.ndarray, rank: int) -> int:
    """Return the value of the pixel with the zero-based `rank` in a cumulative `histogram`."""
    value = 0
    for bit in range(7, -1, -1):
        value += (histogram[value + (1 << bit)] <= rank) << bit
    return value


@jit_inline
def estimate_levels(histogram: np.ndarray, min_contrast: int) -> tuple[int, int]:
    """Return the background and foreground levels.

    They are equal if no pixel exceeds the background by `min_contrast`.
    """
    pixel_count = np.int64(histogram[256])
    min_level = get_level_at_rank(histogram, np.int64(0))
    max_level = get_level_at_rank(histogram, pixel_count - 1)
    background = get_level_at_rank(histogram, histogram[(min_level + max_level) // 2 + 1] // 2)
    if max_level < background + min_contrast:
        return background, background
    # Skip the highest pixels, which may be noise, unless they make up the whole glyph.
    outlier_count = pixel_count // params.OUTLIER_DIVISOR
    while outlier_count >= pixel_count - histogram[background + min_contrast]:
        outlier_count //= params.OUTLIER_BACKOFF_DIVISOR
    foreground = get_level_at_rank(histogram, pixel_count - 1 - outlier_count)
    foreground_count = pixel_count - histogram[(background + foreground) // 2 + 1]
    return background, get_level_at_rank(
        histogram, pixel_count - 1 - foreground_count // params.FOREGROUND_RANK_DIVISOR
    )


@jit_inline
def _find_root(runs: np.ndarray, run_index: int) -> int:
    while runs[uint64(run_index), ROOT] != run_index:
        runs[uint64(run_index), ROOT] = runs[uint64(runs[uint64(run_index), ROOT]), ROOT]
        run_index = runs[uint64(run_index), ROOT]
    return run_index


@jit_inline
def _add_run(
    runs: np.ndarray, new_index: int, y: int, start: int, end: int, first_candidate: int
) -> int:
    """Store a run at `new_index` and merge it with the 8-connected runs of the previous row.

    Return the index of the first run that a later run could touch.
    """
    run = runs[uint64(new_index)]
    run[ROW] = y
    run[START], run[END] = start, end
    run[ROOT] = new_index
    run[TOP], run[LEFT], run[BOTTOM], run[RIGHT] = y, start, y + 1, end
    run[AREA] = end - start
    run[PERIMETER] = 2 * (end - start) + 2
    while runs[first_candidate, ROW] < y - 1 or (
        runs[first_candidate, ROW] < y and runs[first_candidate, END] < start
    ):
        first_candidate += 1
    other_index = first_candidate
    while runs[other_index, ROW] < y and runs[other_index, START] <= end:
        run[PERIMETER] -= 2 * (
            min(end, runs[other_index, END]) - max(start, runs[other_index, START])
        )
        other_root, new_root = _find_root(runs, other_index), _find_root(runs, new_index)
        runs[uint64(max(other_root, new_root)), ROOT] = min(other_root, new_root)
        other_index += 1
    return first_candidate


@jit_inline
def label_runs(image: np.ndarray, threshold: int, runs: np.ndarray) -> int:
    """Fill `runs` with the labelled runs of pixels above `threshold`, and return their count.

    `image` must be followed in memory by one readable vector of bytes.
    """
    height, width = image.shape
    run_count = np.int64(0)
    first_candidate = np.int64(0)
    for y in range(height):
        start = np.int64(-1)  # start of the open run, or -1 if there is none
        for offset in range(0, width + 1, BYTE_LANE_COUNT):
            foreground_mask = compute_threshold_mask(image, y * width + offset, threshold)
            if width - offset < BYTE_LANE_COUNT:
                foreground_mask &= ~(-1 << (width - offset))
            transitions = foreground_mask ^ (foreground_mask << 1 | (start >= 0))
            while transitions:
                x = offset + trailing_zeros(transitions)
                transitions &= transitions - 1
                if start < 0:
                    start = x
                else:
                    first_candidate = _add_run(runs, run_count, y, start, x, first_candidate)
                    run_count += 1
                    start = np.int64(-1)
    for index in range(run_count):
        run = runs[index]
        root = _find_root(runs, index)
        run[ROOT] = root
        component = runs[uint64(root)]
        if root != index:
            component[LEFT], component[RIGHT] = (
                min(component[LEFT], run[START]),
                max(component[RIGHT], run[END]),
            )
            component[BOTTOM] = run[BOTTOM]
            component[AREA] += run[AREA]
            component[PERIMETER] += run[PERIMETER]
    return int(run_count)


@jit_inline
def _compute_local_mass(
    component: np.ndarray, image: np.ndarray, background: int, foreground: int
) -> float:
    """Return the summed intensity within one pixel of `component`, in foreground pixels.

    A small dot has much of its intensity in a blurred edge, whereas impulse noise has none.
    """
    total = 0
    for y in range(max(component[TOP] - 1, 0), min(component[BOTTOM] + 1, len(image))):
        for x in range(max(component[LEFT] - 1, 0), min(component[RIGHT] + 1, image.shape[1])):
            total += max(0, min(image[y, x], foreground) - background)
    return total / (foreground - background)


@jit_inline
def compute_glyph_box(
    runs: np.ndarray, image: np.ndarray, background: int, foreground: int, dot_policy: int
) -> tuple[int, int, int, int, float]:
    """Return the glyph's top, left, bottom and right, excluding noise, and its stroke width.

    A small component is a dot, as of `i` or an Arabic letter, if it is near the glyph or another
    dot. The allowed gap shrinks with its area. If `dot_policy` is UPRIGHT_DOTS, a dot must lie
    above or below the glyph, or be thick and horizontally close to it.
    """
    largest = runs[0]
    for index in range(len(runs)):
        if runs[index, ROOT] == index and runs[index, AREA] > largest[AREA]:
            largest = runs[index]
    stroke_width = 2 * largest[AREA] / largest[PERIMETER]
    major_area = max(params.MAJOR_AREA_RATIO * stroke_width**2, params.MIN_MAJOR_AREA)
    major_area = min(major_area, largest[AREA] / params.MAJOR_AREA_DIVISOR)
    min_dot_area = params.MIN_DOT_AREA_RATIO * stroke_width**2 + params.DOT_AREA_OFFSET
    min_dot_mass = max(params.MIN_FAINT_DOT_MASS_RATIO * stroke_width**2, params.MIN_FAINT_DOT_MASS)
    top, left, bottom, right = largest[TOP], largest[LEFT], largest[BOTTOM], largest[RIGHT]
    # The passes add the major components, the dots near them, and the dots near those dots.
    for pass_index in range(1 if dot_policy == NO_DOTS else 3):
        glyph_size = max(bottom - top, right - left)
        for index in range(len(runs)):
            component = runs[index]
            if component[ROOT] != index:
                continue
            is_included = component[AREA] >= major_area
            if pass_index and not is_included:
                gap_x = max(left - component[RIGHT], component[LEFT] - right)
                gap_y = max(top - component[BOTTOM], component[TOP] - bottom)
                gap = max(gap_x, gap_y)
                if component[AREA] >= min_dot_area:
                    # A single pixel may be noise, so its search radius is smaller.
                    radius = (
                        glyph_size / params.SINGLE_PIXEL_RADIUS_DIVISOR
                        if component[AREA] == 1
                        else glyph_size
                    )
                    is_included = (
                        gap_x <= radius / params.DOT_HORIZONTAL_GAP_DIVISOR
                        and gap <= params.MAX_DOT_GAP_TO_RADIUS * radius
                        and gap <= params.MAX_DOT_GAP_TO_SIZE * glyph_size
                    )
                elif gap <= glyph_size / params.FAINT_DOT_GAP_DIVISOR:
                    is_included = (
                        _compute_local_mass(component, image, background, foreground)
                        >= min_dot_mass
                    )
                if dot_policy == UPRIGHT_DOTS:
                    is_thick = component[AREA] >= params.MIN_THICK_DOT_AREA_RATIO * stroke_width**2
                    is_aligned = gap_x <= glyph_size / params.UPRIGHT_DOT_GAP_DIVISOR
                    is_included &= is_aligned and (is_thick or gap_x < 0 <= gap_y)
            if is_included:
                top, bottom = min(top, component[TOP]), max(bottom, component[BOTTOM])
                left, right = min(left, component[LEFT]), max(right, component[RIGHT])
    return top, left, bottom, right, stroke_width


@jit_inline
def _divide_rounded(length: int, divisor: int) -> int:
    return (length + divisor // 2) // divisor


@jit_inline
def _is_line(row: np.ndarray, threshold: int) -> bool:
    gap_count = 0
    for x in range(len(row)):
        gap_count += row[x] <= threshold
        if params.LINE_GAP_DIVISOR * gap_count > len(row):
            return False
    return True


@jit_inline
def erase_horizontal_lines(image: np.ndarray, threshold: int, background: int) -> bool:
    """Erase full-width lines in the top and bottom margins of `image`.

    Lines that touch the glyph are erased too. Return True if any was erased.
    """
    height = len(image)
    is_erased = False
    for border_y, direction in ((0, 1), (height - 1, -1)):
        inner_y = border_y + direction * _divide_rounded(
            height, np.int64(params.LINE_MARGIN_DIVISOR)
        )
        if _is_line(image[inner_y], threshold):  # too thick for a line
            continue
        for y in range(border_y, inner_y, direction):
            if _is_line(image[y], threshold):
                is_erased = True
                for x in range(image.shape[1]):
                    image[y, x] = background
    return is_erased


@jit_inline
def _get_touched_sides(component: np.ndarray, height: int, width: int, tolerance: int) -> int:
    """Return a bit mask of the image sides that are within `tolerance` pixels of `component`."""
    return (
        (component[TOP] <= tolerance) * _TOP_SIDE
        + (component[BOTTOM] >= height - tolerance) * _BOTTOM_SIDE
        + (component[LEFT] <= tolerance) * _LEFT_SIDE
        + (component[RIGHT] >= width - tolerance) * _RIGHT_SIDE
    )


@jit_inline
def is_tight_crop(image: np.ndarray, runs: np.ndarray) -> bool:
    """Return True if `image` is cropped to the glyph, whose strokes then lie along the border.

    A form's box also reaches all four sides, but contains a separate component.
    """
    height, width = image.shape
    longer_side = max(height, width)
    tolerance = _divide_rounded(longer_side, np.int64(params.TIGHT_TOLERANCE_DIVISOR))
    reached_sides = 0
    for index in range(len(runs)):
        component = runs[index]
        if component[ROOT] == index and params.SPECK_AREA_DIVISOR * component[AREA] > longer_side:
            sides = _get_touched_sides(component, height, width, tolerance)
            is_tall = params.INTERIOR_HEIGHT_DIVISOR * (component[BOTTOM] - component[TOP]) > height
            if not sides and is_tall:
                return False
            reached_sides |= sides
    return reached_sides == _TOP_SIDE | _BOTTOM_SIDE | _LEFT_SIDE | _RIGHT_SIDE


@jit_inline
def _is_border_component(runs: np.ndarray, root: int, height: int, width: int) -> bool:
    """Return True if the component at `root` touches the border and lies within the margins."""
    if not _get_touched_sides(runs[root], height, width, np.int64(0)):
        return False
    margin_y = _divide_rounded(height, np.int64(params.FRAGMENT_MARGIN_DIVISOR))
    margin_x = _divide_rounded(width, np.int64(params.FRAGMENT_MARGIN_DIVISOR))
    for index in range(root, len(runs)):
        run = runs[index]
        is_inner_row = margin_y <= run[ROW] < height - margin_y
        has_inner_column = run[END] > margin_x and run[START] < width - margin_x
        if run[ROOT] == root and is_inner_row and has_inner_column:
            return False
    return True


@jit_inline
def _is_accent(component: np.ndarray, glyph: np.ndarray, height: int, width: int) -> bool:
    """Return True if `component` is an accent above or below `glyph`.

    An accent is a nearby dot, or touches the border opposite to the one that `glyph` touches.
    """
    component_size = max(component[BOTTOM] - component[TOP], component[RIGHT] - component[LEFT])
    stroke_width = 2 * glyph[AREA] / glyph[PERIMETER]
    if max(glyph[LEFT] - component[RIGHT], component[LEFT] - glyph[RIGHT]) > stroke_width:
        return False
    component_sides = _get_touched_sides(component, height, width, np.int64(0))
    glyph_sides = _get_touched_sides(glyph, height, width, np.int64(0))
    is_opposite = (component_sides | glyph_sides) & (
        _TOP_SIDE | _BOTTOM_SIDE
    ) == _TOP_SIDE | _BOTTOM_SIDE
    gap = max(glyph[TOP] - component[BOTTOM], component[TOP] - glyph[BOTTOM])
    glyph_size = max(glyph[BOTTOM] - glyph[TOP], glyph[RIGHT] - glyph[LEFT])
    is_small = component_size <= params.MAX_ACCENT_SIDE_RATIO * stroke_width + 1
    is_dot = is_small and params.ACCENT_GAP_DIVISOR * gap <= glyph_size
    return component_sides in (_TOP_SIDE, _BOTTOM_SIDE) and (
        is_dot or (is_opposite and not component_sides & glyph_sides)
    )


@jit_inline
def erase_border_components(image: np.ndarray, runs: np.ndarray, background: int) -> bool:
    """Erase the border components that are not accents. Return True if any was erased.

    These are fragments of adjacent glyphs and broken lines.
    """
    height, width = image.shape
    is_erased = False
    largest_root = -1
    for root in range(len(runs)):
        is_larger = runs[root, ROOT] == root and (
            largest_root < 0 or runs[root, AREA] > runs[largest_root, AREA]
        )
        if is_larger and not _is_border_component(runs, root, height, width):
            largest_root = root
    for root in range(len(runs)):
        if (
            runs[root, ROOT] == root
            and _is_border_component(runs, root, height, width)
            and (largest_root < 0 or not _is_accent(runs[root], runs[largest_root], height, width))
        ):
            is_erased = True
            for index in range(root, len(runs)):
                if runs[index, ROOT] == root:
                    for x in range(runs[index, START], runs[index, END]):
                        image[runs[index, ROW], x] = background
    return is_erased
