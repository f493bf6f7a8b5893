"""The compiled per-pixel loops of `features`. All arrays are C-contiguous float32."""

import numpy as np
from numba import float32

from glyphscope.preprocessing._simd import FLOAT_LANE_COUNT, add_scaled_vector
from glyphscope.utils.jit import jit_cached

FEATURE_IMAGE_SIDE = 24  # pixels
GRADIENT_MARGIN = 2  # pixels beyond each edge of the image at which gradients are computed
GRADIENT_SIDE = FEATURE_IMAGE_SIDE + 2 * GRADIENT_MARGIN
DIRECTION_COUNT = 8
# Rows are one vector long, and their zero padding separates them, so filters run on flat arrays.
ROW_STRIDE = FLOAT_LANE_COUNT
_PLANE_SIZE = GRADIENT_SIDE * ROW_STRIDE

_GRADIENT_SIGMA = 0.8  # standard deviation in pixels
_FILTER_RADIUS = 4  # pixels; the next tap would be below float32 precision
_TAP_COUNT = 2 * _FILTER_RADIUS + 1
_PADDING = GRADIENT_MARGIN + _FILTER_RADIUS
_TAP_OFFSETS = np.arange(-_FILTER_RADIUS, _FILTER_RADIUS + 1, dtype=np.float32)
_SMOOTHING_TAPS = np.exp(-0.5 * (_TAP_OFFSETS / _GRADIENT_SIGMA) ** 2)
_DERIVATIVE_TAPS = _SMOOTHING_TAPS * _TAP_OFFSETS


@jit_cached
def fill_resampling_weights(
    coordinates: np.ndarray, radii: np.ndarray, weights: np.ndarray
) -> None:
    """Write a triangle of unit area at each of `coordinates` to its row of the zeroed `weights`."""
    for row in range(len(coordinates)):
        centre = coordinates[row]
        radius = radii[row]
        scale = float32(1) / (radius * radius)
        start = max(int(centre - radius + 1), 0)
        for pixel in range(start, min(int(centre + radius + 1), weights.shape[1])):
            weights[row, pixel] = (radius - abs(centre - float32(pixel))) * scale


@jit_cached
def add_shifted_rows(rows: np.ndarray, shifts: np.ndarray, output: np.ndarray) -> None:
    """Add each of `rows` to `output`, moved right by its shift with linear interpolation.

    Each of `shifts` must be between 0 and the difference in width between `output` and `rows`.
    """
    width = rows.shape[1]
    for row in range(len(rows)):
        start = min(int(shifts[row]), output.shape[1] - width)
        fraction = shifts[row] - float32(start)
        for column in range(width):
            output[row, np.uint64(start + column)] += (float32(1) - fraction) * rows[row, column]
        for column in range(min(width, output.shape[1] - start - 1)):
            output[row, np.uint64(start + column + 1)] += fraction * rows[row, column]


@jit_cached
def pool_gradient_rows(images: np.ndarray, pooling: np.ndarray, pooled: np.ndarray) -> None:
    """Split each gradient between the 2 nearest of 8 directions, and pool the rows.

    Args:
        images: N x FEATURE_IMAGE_SIDE x FEATURE_IMAGE_SIDE.
        pooling: cells x GRADIENT_SIDE weights.
        pooled: N x DIRECTION_COUNT x cells x ROW_STRIDE zeros, to which the result is added. The
            columns from GRADIENT_SIDE on are padding, with arbitrary values.
    """
    zero = float32(0)
    padded = np.zeros((FEATURE_IMAGE_SIDE + 2 * _PADDING) * ROW_STRIDE, np.float32)
    smoothed = np.zeros(_PLANE_SIZE + _TAP_COUNT, np.float32)
    differentiated = np.zeros(_PLANE_SIZE + _TAP_COUNT, np.float32)
    planes = np.zeros(DIRECTION_COUNT * _PLANE_SIZE, np.float32)
    for image in range(len(images)):
        for row in range(FEATURE_IMAGE_SIDE):
            for column in range(FEATURE_IMAGE_SIDE):
                padded[(row + _PADDING) * ROW_STRIDE + column + _PADDING] = images[
                    image, row, column
                ]
        for pixel in range(_PLANE_SIZE):
            x = y = zero
            for tap in range(_TAP_COUNT):
                x += _SMOOTHING_TAPS[tap] * padded[pixel + tap * ROW_STRIDE]
                y += _DERIVATIVE_TAPS[tap] * padded[pixel + tap * ROW_STRIDE]
            smoothed[pixel] = x
            differentiated[pixel] = y
        for pixel in range(_PLANE_SIZE):
            x = y = zero
            for tap in range(_TAP_COUNT):
                x += _DERIVATIVE_TAPS[tap] * smoothed[pixel + tap]
                y += _SMOOTHING_TAPS[tap] * differentiated[pixel + tap]
            diagonal = min(abs(x), abs(y))
            diagonal_x = np.copysign(diagonal, x)
            diagonal_y = np.copysign(diagonal, y)
            components = (
                x - diagonal_x,
                y - diagonal_y,
                (diagonal_x + diagonal_y) * float32(0.5**0.5),
                (diagonal_x - diagonal_y) * float32(0.5**0.5),
            )
            for axis in range(DIRECTION_COUNT // 2):
                planes[2 * axis * _PLANE_SIZE + pixel] = max(components[axis], zero)
                planes[(2 * axis + 1) * _PLANE_SIZE + pixel] = max(-components[axis], zero)
        for direction in range(DIRECTION_COUNT):
            for cell in range(len(pooling)):
                target = ((image * DIRECTION_COUNT + direction) * len(pooling) + cell) * ROW_STRIDE
                for row in range(GRADIENT_SIDE):
                    source = direction * _PLANE_SIZE + row * ROW_STRIDE
                    add_scaled_vector(pooled, target, planes, source, pooling[cell, row])
