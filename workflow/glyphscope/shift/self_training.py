"""Semi-supervised classification of a partly labelled set: neighbor smoothing and self-training."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, solve_triangular
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import normalize
from sklearn.utils import gen_batches

# The constants were tuned on KMNIST and Hijja; see benchmarks/labelling.py.
_NEIGHBOR_COUNT = 8
_IMAGES_PER_NEIGHBOR = 100  # a smaller pool gets fewer neighbors, since its classes are small
_KERNEL_GAMMA = 0.5  # per squared distance of unit-norm features
_RIDGE_PENALTY = 0.1
_PSEUDO_LABEL_FRACTIONS = 0.5, 0.7, 0.9  # of each predicted class, in successive iterations
_LANDMARK_COUNT = 1000
_JITTER = 1e-3  # added to the landmarks' kernel diagonal, because landmarks may be identical
_BATCH_SIZE = 1024  # images


def compute_margins(scores: np.ndarray) -> np.ndarray:
    """Return each row's highest score minus its second highest.

    >>> compute_margins(np.array([[1, 5, 3]])).tolist()
    [2]
    """
    top_scores = np.partition(scores, -2, axis=1)
    margins: np.ndarray = top_scores[:, -1] - top_scores[:, -2]
    return margins


def smooth_features(features: np.ndarray, pool: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Average each row with the mean of its nearest neighbors, which reduces within-class variance.

    This is one step of simple graph convolution. No label is used.

    Args:
        features: Shape (N, dimensions).
        pool: Indices of the rows that may serve as neighbors.
        clusters: Shape (N,): duplicate cluster codes. A duplicate is not a neighbor.

    Returns:
        Unit-norm float32 rows of the shape of `features`.
    """
    points: np.ndarray = normalize(features.astype(np.float32, copy=False))
    neighbor_count = min(_NEIGHBOR_COUNT, len(pool) // _IMAGES_PER_NEIGHBOR)
    if not neighbor_count:
        return points
    pool_points = points[pool]
    for batch in gen_batches(len(points), _BATCH_SIZE):
        similarity = points[batch] @ pool_points.T
        similarity[clusters[batch, None] == clusters[pool]] = -np.inf
        neighbors = np.argpartition(similarity, -neighbor_count, axis=1)[:, -neighbor_count:]
        points[batch] = normalize(points[batch] + pool_points[neighbors].mean(axis=1))
    return points


def _compute_kernel(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    values: np.ndarray = rbf_kernel(rows, columns, gamma=_KERNEL_GAMMA)
    return values


def _assign_pseudo_labels(scores: np.ndarray, fraction: float) -> np.ndarray:
    """Return `scores` with one-hot rows for the most confident `fraction` of each class."""
    classes = scores.argmax(axis=1)
    order = np.lexsort((-compute_margins(scores), classes))
    sorted_classes = classes[order]
    ranks = np.arange(len(order)) - np.searchsorted(sorted_classes, sorted_classes)
    rows = order[ranks < fraction * np.bincount(classes)[sorted_classes]]
    targets = scores.copy()
    targets[rows] = 0
    targets[rows, classes[rows]] = 1
    return targets


class _NystromBasis(NamedTuple):
    projection: np.ndarray  # maps kernel values at the landmarks to rows of `coordinates`
    coordinates: np.ndarray  # pool x landmarks; its Gram matrix is the ridge fit's hat matrix
    leverage: np.ndarray  # pool x 1: the diagonal of the hat matrix


class SelfTrainer:
    """Self-trained kernel ridge regression.

    The fit on the pool is factorised once, so an iteration costs two matrix products and
    cross-validation can repeat the whole procedure.

    Args:
        points: Shape (N, dimensions), from `smooth_features`.
        pool: Indices, in random order, of the rows that get pseudo-labels.
    """

    def __init__(self, points: np.ndarray, pool: np.ndarray) -> None:
        self._points = points
        self._pool = pool
        self._pool_indices = np.full(len(points), -1)
        self._pool_indices[pool] = np.arange(len(pool))
        self._landmarks = points[pool[:_LANDMARK_COUNT]]

    @cached_property
    def _basis(self) -> _NystromBasis:
        identity = np.eye(len(self._landmarks), dtype=np.float32)
        kernel = _compute_kernel(self._points[self._pool], self._landmarks)
        factor = cholesky(kernel[: len(identity)] + _JITTER * identity, lower=True)
        whitening = solve_triangular(factor, identity, lower=True)
        whitened = kernel @ whitening.T
        factor = cholesky(whitened.T @ whitened + _RIDGE_PENALTY * identity, lower=True)
        projection = solve_triangular(factor, whitening, lower=True).T
        coordinates = kernel @ projection
        return _NystromBasis(projection, coordinates, np.vecdot(coordinates, coordinates)[:, None])

    def compute_scores(
        self, train: np.ndarray, labels: np.ndarray, test: np.ndarray, class_count: int
    ) -> np.ndarray:
        """Return scores of shape (len(test), class_count). `train` must be a subset of the pool.

        The score is the mean of the supervised and the self-trained fit, so its margin is small
        where self-training changed the prediction.
        """
        basis = self._basis
        train_indices = self._pool_indices[train]
        train_points = self._points[train]
        one_hot = np.eye(class_count, dtype=np.float32)[labels]
        kernel = _compute_kernel(self._points[self._pool], train_points)
        gram = kernel[train_indices] + _RIDGE_PENALTY * np.eye(len(train), dtype=np.float32)
        supervised_weights = cho_solve(cho_factor(gram), one_hot)
        pool_scores = kernel @ supervised_weights
        for fraction in _PSEUDO_LABEL_FRACTIONS:
            targets = _assign_pseudo_labels(pool_scores, fraction)
            targets[train_indices] = one_hot
            weights = basis.coordinates.T @ targets
            # Leave-one-out scores, so that a pseudo-label does not confirm itself.
            fitted = basis.coordinates @ weights
            pool_scores = (fitted - basis.leverage * targets) / (1 - basis.leverage)
        landmark_weights = basis.projection @ weights
        scores = np.empty((len(test), class_count), np.float32)
        for batch in gen_batches(len(test), _BATCH_SIZE):
            points = self._points[test[batch]]
            pool_indices = self._pool_indices[test[batch]]
            self_trained = pool_scores[pool_indices]
            if (is_outside := pool_indices < 0).any():
                outside_kernel = _compute_kernel(points[is_outside], self._landmarks)
                self_trained[is_outside] = outside_kernel @ landmark_weights
            supervised = _compute_kernel(points, train_points) @ supervised_weights
            scores[batch] = (supervised + self_trained) / 2
        return scores
