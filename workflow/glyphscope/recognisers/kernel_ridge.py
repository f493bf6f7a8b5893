"""A Gaussian kernel ridge classifier that is tuned and calibrated by leave-one-out scores.

Each fit also computes the leave-one-out scores of its last `validation_count` points.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack, solve_triangular
from scipy.sparse import csr_array
from scipy.special import softmax

_BLOCK_SIZE = 1 << 19  # kernel values per block
_PROJECTION_BATCH_SIZE = 2048  # points
_BAND_SIZE = 160  # landmarks
_JITTER = 1e-3  # added to the kernel's diagonal, because landmarks may be identical

# Model selection and calibration. The thresholds without a stated origin are heuristic.
_TUNING_SAMPLE_SIZE = 300  # points
_WEIGHTING_SAMPLE_SIZE = 1000  # points
_MAX_UNFILTERED_SIZE = 2000  # points; up to this size all points are fitted exactly
_LARGE_DATASET_SIZE = 16_000  # points; above it the operation budget grows more slowly
_MAX_EXACT_FIT_SIZE = 16_000  # points; their float32 kernel matrix takes 1 GB
# The coarse fit only ranks points by difficulty, so a sample of them suffices.
_COARSE_FRACTION = 0.2
_MIN_COARSE_POINT_COUNT = 16_000
_MIN_COARSE_POINTS_PER_CLASS = 200
_MAX_COARSE_POINT_COUNT = 60_000
_MAX_COARSE_LANDMARK_COUNT = 800
# Margins under the coarse fit, where a perfect prediction has margin 1:
_MAX_MISLABELLED_MARGIN = -0.6
_MIN_EASY_MARGIN = 0.7
_MIN_POINTS_PER_CLASS = 20  # retained even if they are easy
_MAX_INVERSE_TEMPERATURE = 30
_TEMPERATURE_GRID_SIZE = 1024  # intervals between 1 and _MAX_INVERSE_TEMPERATURE
_MIN_LOGIT = -80  # exp(-80) is a normal float32


class GaussianKernel(NamedTuple):
    """A Gaussian kernel and a ridge penalty, for float32 points of about unit norm."""

    gamma: float
    penalty: float

    def compute_matrix(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        values: np.ndarray = (2 * self.gamma * rows) @ columns.T
        values -= self.gamma * np.vecdot(rows, rows)[:, None]
        values -= self.gamma * np.vecdot(columns, columns)
        np.exp(values.clip(-20, 0, out=values), out=values)  # the clip avoids slow subnormals
        return values


class KernelRidgeModel(NamedTuple):
    kernel: GaussianKernel
    centres: np.ndarray
    weights: np.ndarray  # centres x classes
    leave_one_out_scores: np.ndarray  # leave-one-out scores of the last points, points x classes

    def compute_scores(self, points: np.ndarray) -> np.ndarray:
        scores = np.empty((len(points), self.weights.shape[1]), np.float32)
        for block in make_row_blocks(len(points), len(self.centres)):
            scores[block] = self.kernel.compute_matrix(points[block], self.centres) @ self.weights
        return scores


def make_row_blocks(row_count: int, column_count: int) -> list[slice]:
    """Return slices over `row_count` rows that bound the size of a rows x `column_count` block."""
    step = max(_BLOCK_SIZE // column_count, 512)
    return [slice(start, start + step) for start in range(0, row_count, step)]


def encode_one_hot(labels: np.ndarray, class_count: int) -> csr_array:
    ones = np.ones(len(labels), np.float32)
    return csr_array((ones, labels, np.arange(len(labels) + 1)), (len(labels), class_count))


def _compute_cholesky(matrix: np.ndarray, penalty: float) -> np.ndarray:
    """Return the lower Cholesky factor of `matrix` + `penalty` * I.

    Only the upper triangle of `matrix` is read, and `matrix` is overwritten.
    """
    matrix[np.diag_indices(len(matrix))] += penalty
    factor: np.ndarray = cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    return factor


def fit_exact_ridge(
    kernel: GaussianKernel,
    points: np.ndarray,
    labels: np.ndarray,
    class_count: int,
    validation_count: int,
) -> KernelRidgeModel:
    """Fit all `points` exactly, with leave-one-out scores for the last `validation_count`."""
    gram = np.zeros((len(points), len(points)), np.float32)
    for block in make_row_blocks(len(points), len(points)):
        gram[block, block.start :] = kernel.compute_matrix(points[block], points[block.start :])
    factor = _compute_cholesky(gram, kernel.penalty)
    targets = encode_one_hot(labels, class_count).toarray()
    weights = cho_solve((factor, True), targets, check_finite=False)
    # The trailing block of the inverse depends only on the trailing block of the factor.
    inverse_block = lapack.strtri(factor[-validation_count:, -validation_count:], lower=True)[0].T
    residuals = weights[-validation_count:] / np.vecdot(inverse_block, inverse_block)[:, None]
    return KernelRidgeModel(kernel, points, weights, targets[-validation_count:] - residuals)


def _multiply_triangular(values: np.ndarray, lower: np.ndarray) -> np.ndarray:
    """Return `values @ lower.T` for a lower-triangular `lower`, in bands that skip most zeros.

    SciPy's triangular product would block other threads.
    """
    product = np.empty((len(values), len(lower)), np.float32)
    for start in range(0, len(lower), _BAND_SIZE):
        end = start + _BAND_SIZE
        np.matmul(values[:, :end], lower[start:end, :end].T, out=product[:, start:end])
    return product


def fit_nystrom_ridge(
    kernel: GaussianKernel,
    points: np.ndarray,
    labels: np.ndarray,
    class_count: int,
    validation_count: int,
    landmarks: np.ndarray,
) -> KernelRidgeModel:
    """Fit all `points` by Nyström's method, with kernel centres at `landmarks` only."""
    landmark_factor = _compute_cholesky(kernel.compute_matrix(landmarks, landmarks), _JITTER)
    whitening = lapack.strtri(landmark_factor, lower=True, overwrite_c=True)[0]

    def project_points(batch: np.ndarray) -> np.ndarray:
        return _multiply_triangular(kernel.compute_matrix(batch, landmarks), whitening)

    gram = np.zeros((len(landmarks), len(landmarks)), np.float32)
    class_sums = np.zeros((class_count, len(landmarks)), np.float32)
    for start in range(0, len(points), _PROJECTION_BATCH_SIZE):
        block = slice(start, start + _PROJECTION_BATCH_SIZE)
        values = project_points(points[block])
        gram += values.T @ values
        class_sums += encode_one_hot(labels[block], class_count).T @ values
    # The added penalty exceeds the rounding error of `gram`.
    factor = _compute_cholesky(gram, kernel.penalty + 1e-7 * len(points))
    weights = cho_solve((factor, True), class_sums.T, check_finite=False)
    validation_features = project_points(points[-validation_count:])
    targets = encode_one_hot(labels[-validation_count:], class_count).toarray()
    leverage = np.square(
        solve_triangular(factor, validation_features.T, lower=True, check_finite=False)
    ).sum(axis=0)
    residuals = (targets - validation_features @ weights) / np.maximum(1 - leverage, 1e-3)[:, None]
    return KernelRidgeModel(kernel, landmarks, whitening.T @ weights, targets - residuals)


_INITIAL_KERNEL = GaussianKernel(gamma=0.5, penalty=0.03)  # heuristic


def _select_tuning_rows(labels: np.ndarray, sample_size: int) -> np.ndarray:
    # With many classes, sample only the first few, so that each point has same-class neighbors.
    is_class_sampled = np.minimum(np.bincount(labels), 10).cumsum() <= sample_size
    return np.flatnonzero(is_class_sampled[labels])[:sample_size]


def _compute_leave_one_out_loss(
    kernel: GaussianKernel, points: np.ndarray, labels: np.ndarray
) -> float:
    targets = encode_one_hot(labels, labels.max() + 1).toarray()
    model = fit_exact_ridge(kernel, points, labels, targets.shape[1], len(points))
    return float(np.square(model.leave_one_out_scores - targets).sum())


def _compute_scale(points: np.ndarray) -> float:
    """Return the root mean square norm of `points`, or 1 if it is 0."""
    return float(np.vecdot(points, points).mean()) ** 0.5 or 1


def _select_column_weights(
    points: np.ndarray, labels: np.ndarray, candidates: Sequence[np.ndarray]
) -> np.ndarray:
    """Return the candidate with the least leave-one-out loss on a sample of the centred points."""
    sample_rows = _select_tuning_rows(labels, _WEIGHTING_SAMPLE_SIZE)

    def compute_loss(column_weights: np.ndarray) -> float:
        sample = points[sample_rows] * column_weights
        sample /= _compute_scale(sample)
        return _compute_leave_one_out_loss(_INITIAL_KERNEL, sample, labels[sample_rows])

    return min(candidates, key=compute_loss)


def _tune_kernel(points: np.ndarray, labels: np.ndarray) -> GaussianKernel:
    """Return a kernel tuned by greedily raising gamma, then the penalty, on leave-one-out loss."""
    sample_rows = _select_tuning_rows(labels, _TUNING_SAMPLE_SIZE)

    def compute_loss(kernel: GaussianKernel) -> float:
        return _compute_leave_one_out_loss(kernel, points[sample_rows], labels[sample_rows])

    best_kernel = _INITIAL_KERNEL
    best_loss = compute_loss(best_kernel)
    for gamma_factor, penalty_factor, max_loss_ratio in (4, 1, 0.9), (1, 5, 0.99):
        for _ in range(3):
            candidate = GaussianKernel(
                best_kernel.gamma * gamma_factor, best_kernel.penalty * penalty_factor
            )
            if (candidate_loss := compute_loss(candidate)) > max_loss_ratio * best_loss:
                break
            best_kernel = candidate
            best_loss = candidate_loss
    return best_kernel


def _compute_label_margins(
    model: KernelRidgeModel, points: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return the score of each point's label minus the highest score of another class."""
    margins = np.empty(len(points), np.float32)
    for block in make_row_blocks(len(points), model.weights.shape[1]):
        scores = model.compute_scores(points[block])
        label_cells = np.arange(len(scores)), labels[block]
        margins[block] = scores[label_cells]
        scores[label_cells] = -np.inf
        margins[block] -= scores.max(axis=1)
    return margins


def _fit_coarse_model(
    kernel: GaussianKernel, points: np.ndarray, labels: np.ndarray, class_count: int
) -> KernelRidgeModel:
    """Fit a sample of `points` with few landmarks. `points` must be in random order."""
    sample_size = max(
        int(_COARSE_FRACTION * len(points)),
        _MIN_COARSE_POINT_COUNT,
        _MIN_COARSE_POINTS_PER_CLASS * class_count,
    )
    sample = points[: min(sample_size, _MAX_COARSE_POINT_COUNT)]
    landmarks = sample[: min(int(5 * len(sample) ** 0.5), _MAX_COARSE_LANDMARK_COUNT)]
    return fit_nystrom_ridge(kernel, sample, labels[: len(sample)], class_count, 1, landmarks)


def _select_working_set(
    margins: np.ndarray, labels: np.ndarray, is_trusted: np.ndarray
) -> np.ndarray:
    """Return the indices of the points that the final fit uses.

    Easy and clearly mislabelled points are dropped, except for `is_trusted` points and a minimum
    of easy points per class. If a third of a class appears mislabelled, the class is assumed to be
    rare or hard, and none of its points counts as mislabelled.

    The `_MAX_UNFILTERED_SIZE` hardest points never count as easy: the few hard points of an easy
    set fit that set well, but not shifted data.
    """
    is_mislabelled = margins < _MAX_MISLABELLED_MARGIN
    is_mislabelled &= (np.bincount(labels, is_mislabelled) < np.bincount(labels) / 3)[labels]
    by_class = np.argsort(labels, kind="stable")
    is_retained = margins < _MIN_EASY_MARGIN
    is_retained[np.argsort(margins)[:_MAX_UNFILTERED_SIZE]] = True
    ranks = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    is_retained[by_class[ranks < _MIN_POINTS_PER_CLASS]] = True
    is_retained = is_retained & ~is_mislabelled | is_trusted
    is_retained[-1] = True  # a fit needs at least one validation point
    return np.flatnonzero(is_retained)


def _get_operation_budget(point_count: int) -> float:
    """Return the final fit's operation count, which is sublinear like the count of hard points."""
    operation_budget = 2e10 * (min(point_count, _LARGE_DATASET_SIZE) / 4000) ** 1.05
    return float(operation_budget * max(point_count / _LARGE_DATASET_SIZE, 1) ** 0.4)


def _select_landmarks(margins: np.ndarray, landmark_count: int) -> np.ndarray:
    """Return the first `landmark_count` indices among the harder half of the points."""
    hard_count = max(landmark_count, len(margins) // 2)
    return np.sort(np.argsort(margins)[:hard_count])[:landmark_count]


def _get_validation_count(point_count: int) -> int:
    """Return the number of trailing points whose leave-one-out scores are used for calibration."""
    return int(np.clip(point_count // 10, min(point_count, 400), 2000))


def _fit_model(
    points: np.ndarray, labels: np.ndarray, class_count: int, is_trusted: np.ndarray
) -> KernelRidgeModel:
    """Tune and fit a model within an operation budget. `points` must be in random order."""
    kernel = _tune_kernel(points, labels)
    point_count = len(points)
    validation_count = _get_validation_count(point_count)
    if point_count <= _MAX_UNFILTERED_SIZE:
        return fit_exact_ridge(kernel, points, labels, class_count, validation_count)
    coarse_model = _fit_coarse_model(kernel, points, labels, class_count)
    margins = _compute_label_margins(coarse_model, points, labels)
    operation_budget = _get_operation_budget(point_count)
    rows = _select_working_set(margins, labels, is_trusted)
    is_fitted = np.isin(np.arange(point_count - validation_count, point_count), rows)
    fitted_count = int(is_fitted.sum())
    fit_arguments = kernel, points[rows], labels[rows], class_count, fitted_count
    if len(rows) <= min((3 * operation_budget) ** (1 / 3), _MAX_EXACT_FIT_SIZE):
        model = fit_exact_ridge(*fit_arguments)
    else:
        landmark_count = max(int((operation_budget / 2 / len(rows)) ** 0.5), 2 * class_count)
        # Validation points are not landmarks, because a landmark contributes to its own score.
        landmark_rows = rows[_select_landmarks(margins[rows[:-fitted_count]], landmark_count)]
        model = fit_nystrom_ridge(*fit_arguments, points[landmark_rows])
    # A validation point outside the working set is already left out.
    scores = np.empty((validation_count, class_count), np.float32)
    scores[is_fitted] = model.leave_one_out_scores
    scores[~is_fitted] = model.compute_scores(points[-validation_count:][~is_fitted])
    return model._replace(leave_one_out_scores=scores)


def _fit_inverse_temperature(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the factor on `scores` that minimises the log loss of `labels` (temperature scaling).

    One pseudo-observation with a uniform label keeps the optimum finite if there are no errors.
    """
    scores = scores - scores.max(axis=1, keepdims=True)
    observed_score = scores[np.arange(len(labels)), labels].sum() + scores.mean()
    step = (_MAX_INVERSE_TEMPERATURE - 1) / _TEMPERATURE_GRID_SIZE

    def is_loss_increasing(grid_index: int) -> bool:
        expected = np.vecdot(softmax((1 + grid_index * step) * scores, axis=1), scores)
        return bool(expected.sum() + expected.mean() >= observed_score)

    # The loss is convex, so the sign of its derivative changes at most once.
    interval = bisect_left(range(1, _TEMPERATURE_GRID_SIZE), True, key=is_loss_increasing)
    return 1 + (interval + 0.5) * step


@dataclass(frozen=True, eq=False)
class KernelRidgeClassifier:
    """A fitted and calibrated classifier, as returned by `fit_kernel_ridge`."""

    ridge: KernelRidgeModel  # on standardised points, with a column per trained class
    mean: np.ndarray  # of the training points
    column_weights: np.ndarray  # factors on the centred points
    scale: float  # the root mean square norm of the weighted training points
    inverse_temperature: float
    trained_classes: np.ndarray  # indices of the classes that have training points
    class_count: int
    point_count: int

    def predict_proba(self, points: np.ndarray) -> np.ndarray:
        """Return strictly positive probabilities with shape (len(points), class_count)."""
        probabilities = np.empty((len(points), self.class_count), np.float32)
        for block in make_row_blocks(len(probabilities), self.class_count):
            trained_logits = self.inverse_temperature * self.ridge.compute_scores(
                ((points[block] - self.mean) * self.column_weights / self.scale).astype(np.float32)
            )
            trained_logits -= trained_logits.max(axis=1, keepdims=True)
            # A class without training points gets a lower probability than every trained class.
            untrained_logits = trained_logits.min(axis=1, keepdims=True) - np.log(
                self.point_count + 1
            )
            logits = np.repeat(untrained_logits, self.class_count, axis=1)
            logits[:, self.trained_classes] = trained_logits
            probabilities[block] = softmax(np.maximum(logits, _MIN_LOGIT), axis=1)
        return probabilities

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the numeric arrays from which `from_arrays` restores the predictions."""
        values = vars(self) | self.ridge.kernel._asdict()
        values |= {"centres": self.ridge.centres, "weights": self.ridge.weights}
        return {name: np.asarray(value) for name, value in values.items() if name != "ridge"}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Invert `to_arrays`. The leave-one-out scores are not restored."""
        kernel = GaussianKernel(float(arrays["gamma"]), float(arrays["penalty"]))
        weights = arrays["weights"]
        return cls(
            KernelRidgeModel(kernel, arrays["centres"], weights, weights[:0]),
            arrays["mean"],
            arrays["column_weights"],
            float(arrays["scale"]),
            float(arrays["inverse_temperature"]),
            arrays["trained_classes"],
            int(arrays["class_count"]),
            int(arrays["point_count"]),
        )


def fit_kernel_ridge(
    points: np.ndarray,
    labels: np.ndarray,
    class_count: int,
    seed: int,
    is_trusted: np.ndarray | None = None,
    weight_candidates: Sequence[np.ndarray] = (),
) -> KernelRidgeClassifier:
    """Tune, fit and calibrate a classifier.

    Args:
        points: N x dimensions, of any scale.
        labels: N class indices below `class_count`. A class may be absent.
        class_count: The number of columns that the classifier predicts.
        seed: Seeds the choice of validation points and landmarks.
        is_trusted: N booleans: the points that are fitted even if they appear mislabelled.
        weight_candidates: Vectors with a factor per dimension, of which validation selects one.

    >>> model = fit_kernel_ridge(np.array([[0.0], [1], [8], [9]]), np.array([0, 0, 1, 1]), 2, 0)
    >>> model.predict_proba(np.array([[0.5], [8.5]])).argmax(axis=1).tolist()
    [0, 1]
    """
    order = np.random.default_rng(seed).permutation(len(points))
    trained_classes, labels = np.unique(labels[order], return_inverse=True)
    is_trusted = np.zeros(len(order), bool) if is_trusted is None else is_trusted[order]
    mean = points.mean(axis=0, dtype=np.result_type(points, np.float32))
    points = points[order].astype(np.float32, copy=False)
    points -= mean
    column_weights = np.ones(points.shape[1], np.float32)
    if weight_candidates:
        column_weights = _select_column_weights(points, labels, weight_candidates)
        points *= column_weights
    scale = _compute_scale(points)
    points /= scale
    model = _fit_model(points, labels, len(trained_classes), is_trusted)
    inverse_temperature = _fit_inverse_temperature(
        model.leave_one_out_scores, labels[-len(model.leave_one_out_scores) :]
    )
    return KernelRidgeClassifier(
        model,
        mean,
        column_weights,
        scale,
        inverse_temperature,
        trained_classes,
        class_count,
        len(points),
    )


def predict_kernel_ridge(
    points: np.ndarray,
    labels: np.ndarray,
    test_points: np.ndarray,
    class_count: int,
    seed: int,
    is_trusted: np.ndarray | None = None,
) -> np.ndarray:
    """Fit as `fit_kernel_ridge` does, and return the probabilities of `test_points`."""
    model = fit_kernel_ridge(points, labels, class_count, seed, is_trusted)
    return model.predict_proba(test_points)
