"""The second paper's classifiers. Each fits a whole parameter grid, sharing computation."""

import pkgutil
import warnings
from collections.abc import Callable
from functools import partial
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from glyphscope.errors import InputError
from glyphscope.papers import linear
from glyphscope.papers.smo import solve_dual
from glyphscope.utils.progress import track_progress

_INITIAL_WORKING_SET_SIZE = 400  # images per class (heuristic)
_SMO_STEPS_PER_ITERATION = 10_000  # each SMO step updates only two dual coefficients
_KERNEL_BATCH_SIZE = 16  # rows, which stay in the CPU cache

ParameterSettings = list[dict[str, Any]]
# Labels of shape (setting_count, test_count), and a convergence flag for each setting.
GridPredictions = tuple[np.ndarray, np.ndarray]


class ClassifierData(NamedTuple):
    train: np.ndarray  # float32, with a mean squared norm of 1
    labels: np.ndarray  # consecutive integers from 0
    test: np.ndarray
    max_iterations: int


GridClassifier = Callable[[ClassifierData, ParameterSettings], GridPredictions]


def _fit_predict_linear(
    loss: linear.Loss, data: ClassifierData, grid: ParameterSettings
) -> GridPredictions:
    penalties = [setting["C"] for setting in grid]
    return linear.fit_predict_one_vs_one(*data[:3], loss, penalties, data.max_iterations)


def _compute_polynomial_kernel(
    rows: np.ndarray, columns: np.ndarray, constant: float
) -> np.ndarray:
    """Return `(x.y + constant)^4` in float32, the precision in which LIBSVM caches a kernel."""
    matrix: np.ndarray = rows @ columns.T
    for start in range(0, len(rows), _KERNEL_BATCH_SIZE):
        batch = matrix[start : start + _KERNEL_BATCH_SIZE]
        batch += constant
        np.square(np.square(batch, out=batch), out=batch)
    return matrix


def _fit_estimator(estimator: Any, inputs: np.ndarray, labels: np.ndarray) -> tuple[Any, bool]:
    """Fit `estimator`. Return it and whether it converged, and re-emit all other warnings."""
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        estimator.fit(inputs, labels)
    for other_warning in (
        warning for warning in caught_warnings if warning.category is not ConvergenceWarning
    ):
        warnings.warn_explicit(
            other_warning.message,
            other_warning.category,
            other_warning.filename,
            other_warning.lineno,
        )
    return estimator, not any(warning.category is ConvergenceWarning for warning in caught_warnings)


class _OneVsOneSvm(NamedTuple):
    """The SVMs of all class pairs. A positive decision is a vote for the first index's class."""

    coefficients: np.ndarray  # (train_count, class_count): each image's weight against each class
    biases: np.ndarray  # (class_count, class_count), antisymmetric
    converged: bool

    def predict(self, kernel: np.ndarray, class_bounds: np.ndarray) -> np.ndarray:
        scores = np.stack(
            [kernel[:, start:stop] @ self.coefficients[start:stop] for start, stop in class_bounds],
            axis=1,
        )
        decisions = scores - scores.swapaxes(1, 2) + self.biases
        labels: np.ndarray = (decisions > 0).sum(axis=2).argmax(axis=1)
        return labels


def _fit_one_vs_one_svm(
    kernel: np.ndarray, class_bounds: np.ndarray, penalty: float, max_iterations: int
) -> _OneVsOneSvm:
    """`class_bounds` holds each class's start and stop row in `kernel`."""
    class_count = len(class_bounds)
    coefficients = np.zeros((len(kernel), class_count))
    biases = np.zeros((class_count, class_count))
    converged = True
    for first, second in combinations(range(class_count), 2):
        bounds = class_bounds[[first, second]]
        weights, biases[first, second], has_converged = solve_dual(
            kernel, bounds, float(penalty), max_iterations * _SMO_STEPS_PER_ITERATION
        )
        first_count = bounds[0, 1] - bounds[0, 0]
        coefficients[slice(*bounds[0]), second] = weights[:first_count]
        coefficients[slice(*bounds[1]), first] = -weights[first_count:]
        converged &= has_converged
    return _OneVsOneSvm(coefficients, biases - biases.T, converged)


def _compute_class_bounds(labels: np.ndarray) -> np.ndarray:
    """Return each class's start and stop row once `labels` are sorted."""
    counts = np.bincount(labels)
    return np.c_[counts.cumsum() - counts, counts.cumsum()]


def _fit_predict_polynomial_svm(
    constant: float, data: ClassifierData, grid: ParameterSettings
) -> GridPredictions:
    """Fit and predict with a degree-4 SVM.

    Input scaling replaces gamma, since only `C * gamma^4` matters.
    """
    train = data.train[np.argsort(data.labels, kind="stable")]
    class_bounds = _compute_class_bounds(data.labels)
    kernel = _compute_polynomial_kernel(train, train, constant)
    svms = [
        _fit_one_vs_one_svm(kernel, class_bounds, setting["C"], data.max_iterations)
        for setting in grid
    ]
    del kernel
    batches = np.array_split(data.test, len(data.test) // 500 + 1)
    kernels = (_compute_polynomial_kernel(batch, train, constant) for batch in batches)
    predictions = [[svm.predict(kernel, class_bounds) for svm in svms] for kernel in kernels]
    return np.hstack(predictions), np.array([svm.converged for svm in svms])


def _fit_predict_class_pair(
    data: ClassifierData, pair: tuple[int, int], setting: dict[str, Any]
) -> tuple[np.ndarray, bool]:
    """Return whether each test image is assigned to `pair[1]`, and whether the fit converged.

    Only images within the margin affect an SVM, so margin violators are added to the working set
    until none remains.
    """
    class_rows = [np.flatnonzero(data.labels == label) for label in pair]
    train = data.train[np.concatenate(class_rows)]
    labels = np.repeat([0, 1], list(map(len, class_rows)))
    is_in_working_set = np.concatenate(
        [np.arange(len(rows)) < _INITIAL_WORKING_SET_SIZE for rows in class_rows]
    )
    while True:
        working_set = train[is_in_working_set]
        weights, bias, converged = solve_dual(
            _compute_polynomial_kernel(working_set, working_set, 0),
            _compute_class_bounds(labels[is_in_working_set]),
            float(setting["C"]),
            data.max_iterations * _SMO_STEPS_PER_ITERATION,
        )
        support = working_set[weights != 0]
        weights = weights[weights != 0]
        decisions = _compute_polynomial_kernel(train, support, 0) @ weights + bias
        is_violator = ~is_in_working_set & ((1 - 2 * labels) * decisions < 1)
        if not is_violator.any():
            return _compute_polynomial_kernel(data.test, support, 0) @ weights + bias < 0, converged
        is_in_working_set |= is_violator


def fit_predict_large_polynomial_svm(
    data: ClassifierData, grid: ParameterSettings
) -> GridPredictions:
    """Fit and predict with the degree-4 SVM one class pair at a time, to bound memory."""
    class_count = data.labels.max() + 1
    test_rows = np.arange(len(data.test))
    votes = np.zeros((len(grid), len(test_rows), class_count))
    converged = np.ones(len(grid), bool)
    subproblems = list(product(range(len(grid)), combinations(range(class_count), 2)))
    for setting_index, pair in track_progress(subproblems, "fitting pairs", len(subproblems)):
        is_second, has_converged = _fit_predict_class_pair(data, pair, grid[setting_index])
        votes[setting_index, test_rows, np.where(is_second, pair[1], pair[0])] += 1
        converged[setting_index] &= has_converged
    return votes.argmax(axis=2), converged


def compute_vote_weights(k: int) -> np.ndarray:
    """Return `k` vote weights that break ties by the nearest neighbor, not by label order."""
    return 1 + 0.5 ** np.arange(2, k + 2)


def _fit_predict_knn(data: ClassifierData, grid: ParameterSettings) -> GridPredictions:
    max_k = min(max(setting["k"] for setting in grid), len(data.train))
    half_squared_norms = np.vecdot(data.train, data.train) / 2
    neighbor_labels = []
    for batch in np.array_split(data.test, len(data.test) // 500 + 1):
        distances = half_squared_norms - batch @ data.train.T
        nearest = np.argpartition(distances, max_k - 1, axis=1)[:, :max_k]
        order = np.take_along_axis(distances, nearest, axis=1).argsort(axis=1)
        neighbor_labels.append(data.labels[np.take_along_axis(nearest, order, axis=1)])
    weighted_votes = (
        np.eye(data.labels.max() + 1)[np.vstack(neighbor_labels)]
        * compute_vote_weights(max_k)[:, None]
    )
    predictions = [weighted_votes[:, : setting["k"]].sum(axis=1).argmax(axis=1) for setting in grid]
    return np.array(predictions), np.ones(len(grid), bool)


def _fit_predict_estimator(
    name: str, data: ClassifierData, grid: ParameterSettings
) -> GridPredictions:
    """Fit and predict with the scikit-learn-compatible class at the import path `name`."""
    try:
        estimators = [pkgutil.resolve_name(name)(**setting) for setting in grid]
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"classifiers.models: cannot make `{name}`: {error}") from None
    for estimator in estimators:
        if getattr(estimator, "random_state", 0) is None:
            estimator.random_state = 0
    fits = [_fit_estimator(estimator, data.train, data.labels) for estimator in estimators]
    predictions = [model.predict(data.test) for model, _ in fits]
    return np.array(predictions), np.array([converged for _, converged in fits])


CLASSIFIERS: dict[str, GridClassifier] = {
    "logistic": partial(_fit_predict_linear, linear.compute_logistic_loss),
    "linear_svm": partial(_fit_predict_linear, linear.compute_squared_hinge_loss),
    "polynomial_svm": partial(_fit_predict_polynomial_svm, 0),
    "polynomial_svm_constant": partial(_fit_predict_polynomial_svm, 1),
    "knn": _fit_predict_knn,
}


def get_classifier(name: str, settings: dict[str, Any]) -> GridClassifier:
    return (
        partial(_fit_predict_estimator, settings["estimator"])
        if "estimator" in settings
        else CLASSIFIERS[name]
    )
