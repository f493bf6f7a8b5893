"""Bilinear sampling, comparison of image pairs, and their affine alignment by Gauss-Newton steps.

A pose is a row of `compute_poses`. A warp holds the point of the moving image that corresponds
to the fixed image's centroid (y, x), a 2 x 2 matrix in row order, and the gain.
"""

import math

import numba
import numpy as np

from glyphscope.utils.jit import jit_cached, jit_inline

# Least-squares terms: translation (2), the matrix (4), gain, background level and sharpness.
# One more row holds the difference between the images.
TERM_COUNT = 9
TERM_PADDING = 32  # pixels; the length of an unrolled vector loop
_GAIN_TERM, _LEVEL_TERM, _SHARPNESS_TERM = 6, 7, 8
RESIDUAL, DETAIL, ISOTROPY = 0, 1, 2  # columns of `measures`, documented in `Alignment`
_MIN_MIDTONE, _MAX_MIDTONE = 8, 247  # grey levels; any two images share the values outside these
_MAX_STEPS = 7
# The solver settings below are heuristic.
_CONVERGED_STEP = 0.12  # pixels
_MIN_FOREGROUND_LEVEL = 0.04  # fraction of the peak intensity; fainter pixels are background
_MIN_OVERLAP = 0.35  # fraction of the fixed image's energy that must lie within both frames
_SHARPNESS_PENALTY = 5e-4  # ridge weight, relative to the images' energy
_MATRIX_DAMPING = 1e-2  # Levenberg weight; a straight stroke leaves the matrix undetermined
_ABORT_FACTOR = 4  # multiple of `max_residual` above which iteration stops
_STALLED_RATIO = 0.7  # ratio of successive residuals above which iteration has stalled
# Python literals would promote the arithmetic to float64.
_OUTSIDE, _HALF, _QUARTER = np.array([-1, 0.5, 0.25], np.float32)


@jit_inline
def _interpolate_pixel(image: np.ndarray, y: float, x: float) -> float:
    """Sample `image` bilinearly. Requires 0 <= `y` < height - 1 and 0 <= `x` < width - 1."""
    row, column = numba.uint32(y), numba.uint32(x)
    next_row, next_column = numba.uint32(row + 1), numba.uint32(column + 1)
    y_fraction, x_fraction = y - np.float32(row), x - np.float32(column)
    upper = image[row, column] + x_fraction * (image[row, next_column] - image[row, column])
    lower = image[next_row, column] + x_fraction * (
        image[next_row, next_column] - image[next_row, column]
    )
    value: float = upper + y_fraction * (lower - upper)
    return value


@jit_cached
def sample_points(
    images: np.ndarray, centroids: np.ndarray, axes: np.ndarray, points: np.ndarray, out: np.ndarray
) -> None:
    """Sample each image at `centroid + axes @ point`, for each of `points`."""
    for n in range(len(images)):
        image = images[n]
        for p in range(len(points)):
            y = centroids[n, 0] + axes[n, 0, 0] * points[p, 0] + axes[n, 0, 1] * points[p, 1]
            x = centroids[n, 1] + axes[n, 1, 0] * points[p, 0] + axes[n, 1, 1] * points[p, 1]
            is_inside = 0 <= y < image.shape[0] - 1 and 0 <= x < image.shape[1] - 1
            out[n, p] = _interpolate_pixel(image, y, x) if is_inside else 0


@jit_cached
def find_ranked_levels(images: np.ndarray, rank: int) -> np.ndarray:
    """Return the value at index `rank` of each sorted row of the uint8 `images`, by counting."""
    levels = np.zeros(len(images), np.float32)
    histogram = np.zeros(256, np.int64)
    for n in range(len(images)):
        for value in images[n]:
            histogram[value] += 1
        cumulative_count = 0
        for level in range(len(histogram)):
            cumulative_count += histogram[level]
            histogram[level] = 0
            if cumulative_count <= rank:
                levels[n] = level + 1
    return levels


@jit_cached
def correlate_harmonics(
    harmonics: np.ndarray, first: np.ndarray, second: np.ndarray, phases: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the column of `phases` that maximises each pair's correlation, and that maximum."""
    columns = np.zeros(len(first), np.int64)
    maxima = np.empty(len(first), np.float32)
    correlations = np.zeros(phases.shape[1], np.float32)
    for n in range(len(first)):
        first_harmonics, second_harmonics = harmonics[first[n]], harmonics[second[n]]
        for frequency in range(harmonics.shape[1]):
            product = np.complex64(0)
            for profile in range(harmonics.shape[2]):
                coefficient = first_harmonics[frequency, profile]
                product += coefficient.conjugate() * second_harmonics[frequency, profile]
            for column in range(len(correlations)):
                correlations[column] += (product * phases[frequency, column]).real
        maxima[n] = -np.inf
        for column in range(len(correlations)):
            if correlations[column] > maxima[n]:
                maxima[n] = correlations[column]
                columns[n] = column
            correlations[column] = 0
    return columns, maxima


@jit_cached
def count_shared_midtones(
    targets: np.ndarray,
    sources: np.ndarray,
    target_centroids: np.ndarray,
    source_centroids: np.ndarray,
    matrices: np.ndarray,
) -> np.ndarray:
    """Return (pair_count, 4) counts over the midtone pixels of the uint8 `targets`.

    The columns count the pixels, those equal to the corresponding pixel of the source, and the
    distinct values of each of these two sets.
    """
    height, width = targets.shape[1:]
    counts = np.zeros((len(targets), 4), np.int64)
    last_pairs = np.full((2, 256), -1)  # the last pair in which each set had each value
    for n in range(len(targets)):
        for row in range(height):
            for column in range(width):
                value = targets[n, row, column]
                if not _MIN_MIDTONE <= value <= _MAX_MIDTONE:
                    continue
                v, u = row - target_centroids[n, 0], column - target_centroids[n, 1]
                y = source_centroids[n, 0] + matrices[n, 0, 0] * v + matrices[n, 0, 1] * u
                x = source_centroids[n, 1] + matrices[n, 1, 0] * v + matrices[n, 1, 1] * u
                source_row = min(max(int(y + 0.5), 0), height - 1)
                source_column = min(max(int(x + 0.5), 0), width - 1)
                for subset in range(1 + (sources[n, source_row, source_column] == value)):
                    counts[n, subset] += 1
                    counts[n, 2 + subset] += last_pairs[subset, value] != n
                    last_pairs[subset, value] = n
    return counts


@numba.njit(_nrt=False, fastmath={"reassoc", "contract"})
def _compute_gram_matrix(terms: np.ndarray, pixel_count: int, gram_matrix: np.ndarray) -> None:
    # Zero padding to whole vectors avoids a scalar remainder loop for each product.
    padded_count = -(-pixel_count // TERM_PADDING) * TERM_PADDING
    for i in range(TERM_COUNT + 1):
        for p in range(pixel_count, padded_count):
            terms[i, p] = 0
    for i in range(TERM_COUNT + 1):
        for j in range(i, TERM_COUNT + 1):
            total = np.float32(0)
            for p in range(padded_count):
                total += terms[i, p] * terms[j, p]
            gram_matrix[i, j] = total


@jit_inline
def _solve_least_squares(gram_matrix: np.ndarray, step: np.ndarray) -> float:
    """Solve for `step` by elimination in `gram_matrix`. Return the residual sum of squares."""
    for i in range(TERM_COUNT):
        for j in range(i + 1, TERM_COUNT + 1):
            factor = gram_matrix[i, j] / gram_matrix[i, i]
            for k in range(j, TERM_COUNT + 1):
                gram_matrix[j, k] -= factor * gram_matrix[i, k]
    for i in range(TERM_COUNT - 1, -1, -1):
        remainder = gram_matrix[i, TERM_COUNT]
        for j in range(i + 1, TERM_COUNT):
            remainder -= gram_matrix[i, j] * step[j]
        step[i] = remainder / gram_matrix[i, i]
    residual: float = gram_matrix[TERM_COUNT, TERM_COUNT]
    return residual


@jit_inline
def _warp_image(moving: np.ndarray, pose: np.ndarray, warp: np.ndarray, warped: np.ndarray) -> None:
    """Resample `moving` into `warped`. Pixels that map outside `moving` are set to -1."""
    height, width = moving.shape
    max_y, max_x = np.float32(height - 1), np.float32(width - 1)
    y_step, x_step = np.float32(warp[3]), np.float32(warp[5])
    for row in range(height):
        y = np.float32(warp[0] + warp[2] * (row - pose[0]) - y_step * pose[1])
        x = np.float32(warp[1] + warp[4] * (row - pose[0]) - x_step * pose[1])
        for column in range(width):
            is_inside = min(y, x) >= 0 and y < max_y and x < max_x
            warped[row, column] = _interpolate_pixel(moving, y, x) if is_inside else _OUTSIDE
            y += y_step
            x += x_step


@jit_cached
def warp_images(moving: np.ndarray, poses: np.ndarray, warps: np.ndarray, out: np.ndarray) -> None:
    for n in range(len(moving)):
        _warp_image(moving[n], poses[n], warps[n], out[n])


@jit_inline
def _fill_terms(
    fixed: np.ndarray,
    warped: np.ndarray,
    pose: np.ndarray,
    warp: np.ndarray,
    blur_variance: float,
    terms: np.ndarray,
) -> int:
    """Fill `terms` with the Jacobian at each shared foreground pixel, and return the pixel count.

    The Jacobian is that of the mean of both images. Shear makes the blur of `warped` anisotropic.
    The anisotropy is known from `warp`, so it is subtracted to first order and adds no free
    parameter.
    """
    weight = blur_variance / (4 * (warp[2] * warp[5] - warp[3] * warp[4]) ** 2 + 1e-9)
    # Unsigned indices skip numba's wraparound check, and float32 operands skip conversions.
    axial = np.float32(weight * (warp[5] ** 2 + warp[3] ** 2 - warp[4] ** 2 - warp[2] ** 2) / 2)
    diagonal = np.float32(-weight * (warp[5] * warp[4] + warp[3] * warp[2]))
    gain = np.float32(warp[6])
    one = numba.uint64(1)
    pixel_count = numba.uint64(0)
    for y in range(one, numba.uint64(fixed.shape[0] - 1)):
        v = np.float32(y) - pose[0]
        for x in range(one, numba.uint64(fixed.shape[1] - 1)):
            centre = warped[y, x]
            if fixed[y, x] + centre < np.float32(_MIN_FOREGROUND_LEVEL):
                continue
            up, down = warped[y - one, x], warped[y + one, x]
            left, right = warped[y, x - one], warped[y, x + one]
            upper_left, lower_right = fixed[y - one, x - one], fixed[y + one, x + one]
            if min(up, down, left, right, centre, upper_left, lower_right) < 0:
                continue
            mixed_derivative = (
                upper_left + lower_right - fixed[y - one, x + one] - fixed[y + one, x - one]
            )
            up, down = fixed[y - one, x] + gain * up, fixed[y + one, x] + gain * down
            left, right = fixed[y, x - one] + gain * left, fixed[y, x + one] + gain * right
            centre_sum = fixed[y, x] + gain * centre
            dy, dx = (down - up) * _QUARTER, (right - left) * _QUARTER
            u = np.float32(numba.int32(x)) - pose[1]
            terms[0, pixel_count], terms[1, pixel_count] = dy, dx
            terms[2, pixel_count], terms[3, pixel_count] = dy * v, dy * u
            terms[4, pixel_count], terms[5, pixel_count] = dx * v, dx * u
            terms[_GAIN_TERM, pixel_count] = centre_sum * _HALF
            terms[_LEVEL_TERM, pixel_count] = 1
            laplacian = (up + down + left + right) * _HALF - (centre_sum + centre_sum)
            terms[_SHARPNESS_TERM, pixel_count] = laplacian
            excess_blur = axial * (up + down - left - right) + diagonal * mixed_derivative
            terms[TERM_COUNT, pixel_count] = fixed[y, x] - gain * centre + excess_blur
            pixel_count += one
    return int(pixel_count)


@jit_inline
def _compose_step(warp: np.ndarray, step: np.ndarray) -> None:
    for axis in range(2):
        first, second = warp[2 + 2 * axis], warp[3 + 2 * axis]
        warp[axis] += first * step[0] + second * step[1]
        warp[2 + 2 * axis] += first * step[2] + second * step[4]
        warp[3 + 2 * axis] += first * step[3] + second * step[5]
    warp[6] *= math.exp(step[_GAIN_TERM])


@jit_cached
def align_pairs(
    fixed: np.ndarray,
    moving: np.ndarray,
    poses: np.ndarray,
    warps: np.ndarray,
    blur_variances: np.ndarray,
    max_residual: float,
    buffers: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    measures: np.ndarray,
) -> None:
    """Refine `warps` in place and fill `measures`. Stop early above `max_residual`."""
    warped, terms, gram_matrix, step = buffers
    for n in range(len(fixed)):
        pose = poses[n]
        warp = warps[n]
        previous_residual = 1.0
        for _ in range(_MAX_STEPS):
            _warp_image(moving[n], pose, warp, warped)
            pixel_count = _fill_terms(fixed[n], warped, pose, warp, blur_variances[n], terms)
            _compute_gram_matrix(terms, pixel_count, gram_matrix)
            energy = gram_matrix[_GAIN_TERM, _GAIN_TERM] + 1e-9
            trace = gram_matrix[0, 0] + gram_matrix[1, 1]
            eigenvalue_gap = math.hypot(
                gram_matrix[0, 0] - gram_matrix[1, 1], 2 * gram_matrix[0, 1]
            )
            measures[n, DETAIL] = gram_matrix[_SHARPNESS_TERM, _SHARPNESS_TERM] / energy
            measures[n, ISOTROPY] = 1 - eigenvalue_gap / (trace + 1e-9)
            for i in range(TERM_COUNT):
                gram_matrix[i, i] += (_MATRIX_DAMPING if 2 <= i < _GAIN_TERM else 1e-5) * energy
            gram_matrix[_SHARPNESS_TERM, _SHARPNESS_TERM] += _SHARPNESS_PENALTY * energy
            residual = max(_solve_least_squares(gram_matrix, step) / energy, 0.0)
            measures[n, RESIDUAL] = residual if energy > _MIN_OVERLAP * pose[3] else 1.0
            is_stalled = (
                residual > _ABORT_FACTOR * max_residual
                or residual > _STALLED_RATIO * previous_residual
            )
            if residual > max_residual and is_stalled:
                break
            previous_residual = residual
            _compose_step(warp, step)
            matrix_step = abs(step[2]) + abs(step[3]) + abs(step[4]) + abs(step[5])
            if abs(step[0]) + abs(step[1]) + pose[2] * matrix_step / 2 < _CONVERGED_STEP:
                break
