"""The dual of a two-class SVM, by sequential minimal optimisation with shrinking.

The second-order working set selection and the stopping rule follow LIBSVM (Fan, Chen and Lin,
2005). For speed, the passes over the images have no branches, so that they are vectorised.
"""

import numba
import numpy as np

from glyphscope.utils.jit import jit_cached

_KKT_TOLERANCE = 1e-3  # LIBSVM's default
_MIN_CURVATURE = 1e-12  # LIBSVM's tau, for identical images
_STEPS_PER_ROUND = 100  # on all images; a smaller active set gets as much time (heuristic)
_INDEX_MASK = 2**20 - 1  # the low bits of a float64 that `_find_argmax` replaces with an index
_MAGNITUDE_MASK = 2**63 - 1

_jit = numba.njit(error_model="numpy")


@_jit
def _find_argmax(value_bits: np.ndarray) -> int:
    """Return the index of the largest float64, to 32 bits of mantissa, from its int64 view.

    LLVM vectorises an integer maximum, but not a floating-point one or an argmax.
    """
    max_key = -_MAGNITUDE_MASK
    for index in range(len(value_bits)):
        ordered_bits = value_bits[index] ^ ((value_bits[index] >> 63) & _MAGNITUDE_MASK)
        max_key = max(max_key, (ordered_bits & ~_INDEX_MASK) | index)
    return max_key & _INDEX_MASK


@_jit
def _optimise_active_set(
    kernel: np.ndarray,
    rows: np.ndarray,
    gradient: np.ndarray,
    upper_slacks: np.ndarray,
    penalty: float,
    max_steps: int,
) -> int:
    """Update `gradient` and `upper_slacks` of `rows` in place, and return the step count."""
    count = len(rows)
    cached_rows = np.empty((count, count), np.float32)
    is_cached = np.zeros(count, np.bool_)
    scores = np.empty(count)
    score_bits = scores.view(np.int64)
    diagonal = np.empty(count)
    for index in range(count):
        diagonal[index] = kernel[rows[index], rows[index]]

    def get_kernel_row(position: int) -> np.ndarray:
        target: np.ndarray = cached_rows[position]
        if not is_cached[position]:
            is_cached[position] = True
            source = kernel[rows[position]]
            for column in range(count):
                target[column] = source[rows[column]]
        return target

    for step_count in range(max_steps):
        for index in range(count):
            value = gradient[index]
            scores[index] = value if upper_slacks[index] > 0 else -np.inf
        first = _find_argmax(score_bits)
        first_row = get_kernel_row(first)
        first_diagonal = diagonal[first]
        max_gradient = scores[first]
        for index in range(count):
            violation = max_gradient - gradient[index]
            curvature = max(first_diagonal + diagonal[index] - 2 * first_row[index], _MIN_CURVATURE)
            gain = violation * violation / curvature
            is_candidate = (upper_slacks[index] < penalty) & (violation >= _KKT_TOLERANCE)
            scores[index] = gain if is_candidate else 0.0
        second = _find_argmax(score_bits)
        if scores[second] == 0:
            return step_count
        second_row = get_kernel_row(second)

        second_slack = penalty - upper_slacks[second]
        newton_step = scores[second] / (max_gradient - gradient[second])
        step = min(newton_step, min(upper_slacks[first], second_slack))
        upper_slacks[first] -= step
        upper_slacks[second] = penalty if step == second_slack else upper_slacks[second] + step
        for index in range(count):
            gradient[index] -= step * first_row[index] - step * second_row[index]
    return max_steps


@jit_cached
def solve_dual(
    kernel: np.ndarray, bounds: np.ndarray, penalty: float, max_steps: int
) -> tuple[np.ndarray, float, bool]:
    """Return the signed dual coefficients, the bias, and whether the solver converged.

    Args:
        kernel: (image_count, image_count) float32, of which the pair's rows and columns are read.
        bounds: (2, 2), the start and stop rows of the positive class and of the negative class.
        penalty: The parameter C.
        max_steps: The limit on the number of two-coefficient updates.
    """
    positive_count = bounds[0, 1] - bounds[0, 0]
    count = positive_count + bounds[1, 1] - bounds[1, 0]
    rows = np.empty(count, np.uint64)  # unsigned, so that indexing needs no wraparound check
    coefficients = np.empty(count)
    gradient = np.empty(count)
    upper_slacks = np.empty(count)  # by how much each coefficient can increase; from 0 to penalty
    for index in range(count):
        is_positive = index < positive_count
        rows[index] = index + (bounds[0, 0] if is_positive else bounds[1, 0] - positive_count)
        coefficients[index] = 0
        gradient[index] = 1.0 if is_positive else -1.0
        upper_slacks[index] = penalty if is_positive else 0.0
    active_indices = np.empty(count, np.uint64)
    active_rows = np.empty(count, np.uint64)
    active_gradient = np.empty(count)
    active_slacks = np.empty(count)
    while True:
        min_gradient = np.inf  # of the coefficients that can decrease
        max_gradient = -np.inf  # of those that can increase
        for index in range(count):
            if upper_slacks[index] < penalty:
                min_gradient = min(min_gradient, gradient[index])
            if upper_slacks[index] > 0:
                max_gradient = max(max_gradient, gradient[index])
        bias = (min_gradient + max_gradient) / 2
        if max_steps <= 0:
            return coefficients, bias, max_gradient - min_gradient < _KKT_TOLERANCE

        active_count = 0
        for index in range(count):
            can_increase = upper_slacks[index] > 0 and gradient[index] >= min_gradient
            if can_increase or (upper_slacks[index] < penalty and gradient[index] <= max_gradient):
                active_indices[active_count] = index
                active_rows[active_count] = rows[index]
                active_gradient[active_count] = gradient[index]
                active_slacks[active_count] = upper_slacks[index]
                active_count += 1
        if active_count == 0:
            return coefficients, bias, True
        step_count = _optimise_active_set(
            kernel,
            active_rows[:active_count],
            active_gradient[:active_count],
            active_slacks[:active_count],
            penalty,
            min(max_steps, _STEPS_PER_ROUND * count // active_count),
        )
        if step_count == 0:
            return coefficients, bias, True
        max_steps -= step_count

        for position in range(active_count):
            changed_index = active_indices[position]
            change = upper_slacks[changed_index] - active_slacks[position]
            if change != 0:
                upper_slacks[changed_index] = active_slacks[position]
                coefficients[changed_index] += change
                kernel_row = kernel[active_rows[position]]
                for index in range(count):
                    gradient[index] -= change * kernel_row[rows[index]]
