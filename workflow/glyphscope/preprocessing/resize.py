"""Cropping of images to their glyphs, and bilinear resizing."""

from typing import NamedTuple

import numpy as np
from numba import float32, uint64

from glyphscope.preprocessing import params
from glyphscope.preprocessing._simd import (
    BYTE_LANE_COUNT,
    FLOAT_LANE_COUNT,
    add_scaled_vector,
)
from glyphscope.preprocessing.segmentation import (
    DOT_POLICIES,
    RUN_COLUMN_COUNT,
    compute_cumulative_histogram,
    compute_glyph_box,
    erase_border_components,
    erase_horizontal_lines,
    estimate_levels,
    is_tight_crop,
    label_runs,
)
from glyphscope.utils.jit import jit_cached, jit_inline

_WEIGHT_CACHE_SIZE = 2**20  # float32 values in the cache of interpolation weights


ASPECT, STRETCH, FRAME = range(3)
FIT_MODES = {"aspect": ASPECT, "stretch": STRETCH, "frame": FRAME}


class ResizeBuffers(NamedTuple):
    """Scratch buffers for resizing. Rows are padded to a multiple of the vector length."""

    keys: np.ndarray  # axis x slot: encodes the source and target lengths of the cached weights
    weights: np.ndarray  # axis x slot x source pixel x target pixel
    spans: np.ndarray  # axis x slot x target pixel: the half-open range of its source pixels
    rows: np.ndarray  # the crop after horizontal scaling
    scaled: np.ndarray  # the crop after both passes


def _allocate_aligned_zeros(*shape: int) -> np.ndarray:
    """Return float32 zeros aligned to a 64-byte cache line, which doubles SIMD throughput."""
    buffer = np.zeros(np.prod(shape) + 16, np.float32)
    return buffer[-buffer.ctypes.data % 64 // 4 :][: np.prod(shape)].reshape(shape)


def allocate_resize_buffers(max_side: int, size: int, image_count: int) -> ResizeBuffers:
    padded_size = -(-size // FLOAT_LANE_COUNT) * FLOAT_LANE_COUNT
    slot_count = 1 << (_WEIGHT_CACHE_SIZE // (2 * max_side * padded_size) // 2).bit_length()
    slot_count = min(slot_count, 1 << image_count.bit_length())  # zeroing unused slots is slow
    return ResizeBuffers(
        keys=np.zeros((2, slot_count), np.int64),
        weights=_allocate_aligned_zeros(2, slot_count, max_side, padded_size),
        spans=np.zeros((2, slot_count, size, 2), np.int32),
        rows=_allocate_aligned_zeros(max_side * padded_size),
        scaled=_allocate_aligned_zeros(size * padded_size),
    )


@jit_inline
def _get_weight_slot(
    buffers: ResizeBuffers, axis: int, source_length: int, target_length: int
) -> int:
    """Return the cache slot of the weights from `source_length` to `target_length` pixels.

    The interpolation weights are computed on a cache miss.
    """
    size = buffers.spans.shape[2]
    key = source_length * (size + 1) + target_length
    slot = key & (buffers.keys.shape[1] - 1)
    if buffers.keys[axis, slot] == key:
        return slot
    buffers.keys[axis, slot] = key
    weights, spans = buffers.weights[axis, slot], buffers.spans[axis, slot]
    for x in range(source_length):
        for t in range(size):
            weights[x, t] = 0
    for t in range(size):
        spans[t, 0] = spans[t, 1] = 0
    step = source_length / target_length
    margin = (size - target_length) // 2
    radius = max(step, 1.0)
    slope = 1 / radius
    for t in range(target_length):
        centre = (t + 0.5) * step - 0.5
        start, stop = max(0, int(centre - radius + 1)), min(source_length, int(centre + radius) + 1)
        spans[margin + t, 0], spans[margin + t, 1] = start, stop
        weight_sum = 0.0
        for x in range(start, stop):
            weight_sum += 1 - abs(x - centre) * slope
        normalisation_factor = 1 / weight_sum
        for x in range(start, stop):
            weights[uint64(x), uint64(margin + t)] = (
                1 - abs(x - centre) * slope
            ) * normalisation_factor
    return slot


@jit_inline
def _interpolate_crop(
    crop: np.ndarray,
    background: int,
    vertical_slot: int,
    horizontal_slot: int,
    buffers: ResizeBuffers,
) -> None:
    """Fill `buffers.scaled`, using the weights in `vertical_slot` and `horizontal_slot`."""
    height, width = crop.shape
    rows = buffers.rows
    scaled = buffers.scaled
    padded_size = buffers.weights.shape[3]
    spans = buffers.spans[0, vertical_slot]
    vertical_weights, horizontal_weights = (
        buffers.weights[0, vertical_slot],
        buffers.weights[1, horizontal_slot],
    )
    for i in range(height * padded_size):
        rows[i] = 0
    for i in range(len(scaled)):
        scaled[i] = 0
    for t in range(0, padded_size, FLOAT_LANE_COUNT):
        for x in range(width):
            for y in range(height):
                value = float32(max(crop[y, x] - background, 0))
                add_scaled_vector(
                    rows, y * padded_size + t, horizontal_weights, x * padded_size + t, value
                )
        for target_y in range(len(spans)):
            for y in range(spans[target_y, 0], spans[target_y, 1]):
                weight = vertical_weights[uint64(y), target_y]
                add_scaled_vector(
                    scaled, target_y * padded_size + t, rows, y * padded_size + t, weight
                )


@jit_inline
def resize_crop(
    crop: np.ndarray,
    background: int,
    gain: float,
    side: int,
    keep_aspect: bool,
    buffers: ResizeBuffers,
    out: np.ndarray,
) -> tuple[int, int]:
    """Resize `crop` to `side` pixels in the centre of the flattened square `out`.

    Return the minimum and maximum of `out`.
    """
    height, width = crop.shape
    max_side = max(height, width)
    size = buffers.spans.shape[2]
    padded_size = buffers.weights.shape[3]
    target_height = max(1, (side * height + max_side // 2) // max_side) if keep_aspect else side
    target_width = max(1, (side * width + max_side // 2) // max_side) if keep_aspect else side
    vertical_slot = _get_weight_slot(buffers, np.int64(0), height, target_height)
    horizontal_slot = _get_weight_slot(buffers, np.int64(1), width, target_width)
    _interpolate_crop(crop, background, vertical_slot, horizontal_slot, buffers)
    span_length = len(out) if padded_size == size else size  # longest span without row padding
    for index in range(len(out) // span_length):
        values = buffers.scaled[index * padded_size :]
        pixels = out[index * span_length :]
        for i in range(span_length):
            pixels[i] = np.int32(min(values[i] * float32(gain) + float32(0.5), float32(255)))
    min_level, max_level = np.uint8(255), np.uint8(0)
    for i in range(len(out)):
        min_level, max_level = min(min_level, out[i]), max(max_level, out[i])
    return int(min_level), int(max_level)


class _Workspace(NamedTuple):
    pixels: np.ndarray  # the current image, with its box lines and border fragments erased
    histogram: np.ndarray  # cumulative
    runs: np.ndarray


@jit_inline
def _segment_image(
    pixels: np.ndarray,
    image: np.ndarray,
    erase_borders: bool,
    threshold_fraction: float,
    workspace: _Workspace,
) -> tuple[int, int, int]:
    """Copy `pixels` to `image`, clear its border if `erase_borders`, and label its runs.

    Return the background level, the foreground level and the run count.
    """
    flat = workspace.pixels[: len(pixels)]
    remaining_passes = params.MAX_BORDER_PASS_COUNT if erase_borders else 0
    is_erased = False
    while True:
        for i in range(0 if is_erased else len(pixels)):
            flat[i] = pixels[i]
        compute_cumulative_histogram(flat, workspace.histogram)
        background, foreground = estimate_levels(workspace.histogram, np.int64(params.MIN_CONTRAST))
        if foreground == background >= params.MIN_SOLID_LEVEL:
            background = 0
        if foreground == background:
            if not is_erased:
                return background, foreground, 0
            remaining_passes = 0  # the erased line was the glyph, so restore it
            is_erased = False
            continue
        threshold = background + int((foreground - background) * threshold_fraction)
        run_count = label_runs(image, threshold, workspace.runs)
        if not remaining_passes or (
            not is_erased and is_tight_crop(image, workspace.runs[:run_count])
        ):
            return background, foreground, run_count
        # The slices give both calls one array layout, and thus one compiled specialisation.
        if not (
            erase_horizontal_lines(image[:, :], threshold, background)
            or erase_horizontal_lines(image.T[:, :], threshold, background)
            or erase_border_components(image, workspace.runs[:run_count], background)
        ):
            return background, foreground, run_count
        remaining_passes -= 1
        is_erased = True


@jit_cached
def _crop_and_resize_images(
    pixels: np.ndarray,
    shapes: np.ndarray,
    fit: int,
    erase_borders: bool,
    threshold_fraction: float,
    dot_policy: int,
    workspace: _Workspace,
    buffers: ResizeBuffers,
    grey: np.ndarray,
    boxes: np.ndarray,
) -> None:
    start = 0
    size = buffers.spans.shape[2]
    for index in range(len(shapes)):
        height, width = shapes[index, 0], shapes[index, 1]
        image = workspace.pixels[: height * width].reshape(height, width)
        should_erase = erase_borders and not (fit == FRAME and height == width == size)
        background, foreground, run_count = _segment_image(
            pixels[start : start + height * width],
            image,
            should_erase,
            threshold_fraction,
            workspace,
        )
        start += height * width
        if run_count == 0:
            continue
        top, left, bottom, right, stroke_width = compute_glyph_box(
            workspace.runs[:run_count], image, background, foreground, dot_policy
        )
        box = boxes[index]
        box[0], box[1], box[2], box[3] = top, left, bottom - top, right - left
        crop = image[:, :] if fit == FRAME else image[top:bottom, left:right]
        max_side = max(crop.shape)
        gain = 255 / (foreground - background)
        if max_side > size:  # compensate for the fading of strokes that shrink below one pixel
            gain /= min(1.0, params.THIN_STROKE_COVERAGE * stroke_width * size / max_side)
        has_background = fit != FRAME and crop.size < params.MAX_PADDED_CROP_FRACTION * image.size
        side = size
        keep_aspect = fit == ASPECT
        for _ in range(3):  # one resize, and one retry for each case below
            min_level, max_level = resize_crop(
                crop, background, gain, side, keep_aspect, buffers, grey[index]
            )
            if max_level <= 255 * threshold_fraction:
                # Isolated points would binarise to a blank image.
                gain *= 255 / max(max_level, 1)
            elif min_level > 255 * threshold_fraction and has_background:
                # A full stop would binarise to a solid image.
                side = int(params.SOLID_GLYPH_SCALE * size)
                keep_aspect = True
            else:
                break


def crop_and_resize(
    pixels: np.ndarray,
    shapes: np.ndarray,
    size: int,
    fit: str,
    erase_borders: bool,
    threshold_fraction: float = params.DEFAULT_THRESHOLD_FRACTION,
    dot_policy: str = "all",
) -> tuple[np.ndarray, np.ndarray]:
    """Crop each image to its glyph and resize it.

    Args:
        pixels: N concatenated uint8 images with high foreground.
        shapes: N x 2 heights and widths.
        size: Side of the output, in pixels.
        fit: "aspect", "stretch" or "frame".
        erase_borders: Whether to erase box lines and fragments of adjacent glyphs.
        threshold_fraction: Fraction of the contrast above which a pixel is foreground.
        dot_policy: Which small components belong to the glyph: "all", "upright" or "none".

    Returns:
        N x size x size uint8 images, and N x 4 bounding boxes as top, left, height and width.
    """
    max_area = int(shapes.prod(axis=1).max())
    height, width = shapes.max(axis=0)
    workspace = _Workspace(
        pixels=np.zeros(
            max_area + BYTE_LANE_COUNT, np.uint8
        ),  # the last vector reads past the image
        histogram=np.empty(257, np.int32),
        runs=np.empty(((max_area + height) // 2 + 1, RUN_COLUMN_COUNT), np.int32),
    )
    buffers = allocate_resize_buffers(int(max(height, width)), size, len(shapes))
    grey = np.zeros((len(shapes), size * size), np.uint8)
    boxes = np.zeros((len(shapes), 4), np.int32)
    pixels = np.require(pixels, None, ["C", "W"])  # a single type signature avoids recompilation
    _crop_and_resize_images(
        pixels,
        shapes.astype(np.int64),
        FIT_MODES[fit],
        erase_borders,
        threshold_fraction,
        DOT_POLICIES[dot_policy],
        workspace,
        buffers,
        grey,
        boxes,
    )
    return grey.reshape(-1, size, size), boxes
