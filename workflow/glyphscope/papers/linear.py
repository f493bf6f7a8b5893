"""One-vs-one linear classifiers, with every class pair and every C in one Newton solver.

Each minimises `|w|^2 / 2 + C * sum(loss(margin))` with a constant bias feature, as LIBLINEAR does.
For speed, one matrix product evaluates a class's images against all of that class's pairs.
"""

from collections.abc import Callable
from itertools import combinations

import numpy as np

# Maps margins to the loss and its first and second derivatives.
Loss = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]

_GRADIENT_TOLERANCE = 3e-5  # relative to the initial gradient norm
_MAX_CG_ITERATIONS = 40
_CG_RESIDUAL_REDUCTION = 50  # factor of the squared residual norm at which CG stops (heuristic)
_MAX_LINE_SEARCH_STEPS = 12
_OBJECTIVE_TOLERANCE = 1e-6  # the relative increase that is attributed to float32 rounding
_MAX_LOGISTIC_MARGIN = 30  # larger margins lead to subnormal floats, which are slow


def compute_logistic_loss(margins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    exponential = np.exp(-np.minimum(np.abs(margins), _MAX_LOGISTIC_MARGIN))
    probability = exponential / (1 + exponential)
    slope = np.where(margins > 0, -probability, probability - 1)
    return np.log1p(exponential) + np.maximum(-margins, 0), slope, probability * (1 - probability)


def compute_squared_hinge_loss(margins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    violation = np.maximum(1 - margins, 0)
    return violation**2, -2 * violation, 2 * np.sign(violation)


class _ClassPairs:
    """The linear operator from weights to margins, for all class pairs.

    Weights have shape (pair_count, penalty_count, feature_count), and margins have shape
    (image_count, class_count - 1, penalty_count).
    """

    def __init__(self, inputs: np.ndarray, labels: np.ndarray) -> None:
        class_count = labels.max() + 1
        self.class_pairs = np.array(list(combinations(range(class_count), 2)))
        self.inputs = [inputs[labels == label] for label in range(class_count)]
        self.class_ends = np.cumsum([len(block) for block in self.inputs])
        self.pair_indices = [
            np.flatnonzero((self.class_pairs == label).any(axis=1)) for label in range(class_count)
        ]
        # In each pair, the class with the lower label is the positive class.
        self.signs = np.where(np.arange(class_count - 1) < np.arange(class_count)[:, None], -1, 1)
        self.signs = self.signs.astype(np.float32)[..., None]

    def compute_margins(self, weights: np.ndarray) -> np.ndarray:
        blocks = []
        for inputs, pair_indices, signs in zip(
            self.inputs, self.pair_indices, self.signs, strict=True
        ):
            products = inputs @ weights[pair_indices].reshape(-1, inputs.shape[1]).T
            blocks.append(products.reshape(len(inputs), len(pair_indices), -1) * signs)
        return np.concatenate(blocks)

    def apply_transpose(self, coefficients: np.ndarray) -> np.ndarray:
        """Apply the transpose of `compute_margins` to `coefficients`."""
        feature_count = self.inputs[0].shape[1]
        total = np.zeros((len(self.class_pairs), coefficients.shape[2], feature_count), np.float32)
        blocks = np.split(coefficients, self.class_ends[:-1])
        for inputs, pair_indices, signs, block in zip(
            self.inputs, self.pair_indices, self.signs, blocks, strict=True
        ):
            products = (block * signs).reshape(len(inputs), -1).T @ inputs
            total[pair_indices] += products.reshape(len(pair_indices), -1, feature_count)
        return total

    def sum_by_pair(self, values: np.ndarray) -> np.ndarray:
        total = np.zeros((len(self.class_pairs), values.shape[2], 1))
        for pair_indices, block in zip(
            self.pair_indices, np.split(values, self.class_ends[:-1]), strict=True
        ):
            total[pair_indices, :, 0] += block.sum(axis=0, dtype=float)
        return total


def _compute_dot_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    products: np.ndarray = np.vecdot(a, b)[..., None]
    return products


def _compute_newton_direction(
    pairs: _ClassPairs, gradient: np.ndarray, curvature: np.ndarray, eigenvalues: np.ndarray
) -> np.ndarray:
    """Solve the Newton system by conjugate gradients.

    The features are decorrelated, so a diagonal preconditioner is effective.
    """
    preconditioner = 1 / (1 + pairs.sum_by_pair(curvature).astype(np.float32) * eigenvalues)
    direction = np.zeros_like(gradient)
    residual = -gradient
    search_direction = preconditioner * residual
    squared_norm = _compute_dot_products(residual, search_direction)
    tolerance = squared_norm / _CG_RESIDUAL_REDUCTION
    for _ in range(_MAX_CG_ITERATIONS):
        is_active = squared_norm > tolerance
        if not is_active.any():
            break
        hessian_product = search_direction + pairs.apply_transpose(
            curvature * pairs.compute_margins(search_direction)
        )
        step_size = (
            is_active
            * squared_norm
            / np.maximum(_compute_dot_products(search_direction, hessian_product), 1e-30)
        )
        direction += step_size * search_direction
        residual -= step_size * hessian_product
        preconditioned_residual = preconditioner * residual
        previous_squared_norm = squared_norm
        squared_norm = _compute_dot_products(residual, preconditioned_residual)
        search_direction = (
            preconditioned_residual
            + is_active * squared_norm / np.maximum(previous_squared_norm, 1e-30) * search_direction
        )
    return direction


def _minimise_objective(
    pairs: _ClassPairs,
    eigenvalues: np.ndarray,
    loss: Loss,
    penalties: np.ndarray,
    max_iterations: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights from backtracking Newton steps, and a convergence flag per penalty."""

    def evaluate_objective(weights: np.ndarray) -> tuple[np.ndarray, ...]:
        value, slope, curvature = loss(pairs.compute_margins(weights))
        objective = (
            _compute_dot_products(weights, weights) / 2
            + pairs.sum_by_pair(value) * penalties[:, None]
        )
        return objective, slope * penalties, curvature * penalties

    weights = np.zeros((len(pairs.class_pairs), len(penalties), len(eigenvalues)), np.float32)
    objective, slope, curvature = evaluate_objective(weights)
    gradient = pairs.apply_transpose(slope)
    tolerance = _GRADIENT_TOLERANCE**2 * _compute_dot_products(gradient, gradient)
    for _ in range(max_iterations):
        is_active = _compute_dot_products(gradient, gradient) > tolerance
        if not is_active.any():
            break
        step = _compute_newton_direction(pairs, gradient * is_active, curvature, eigenvalues)
        for _ in range(_MAX_LINE_SEARCH_STEPS):
            trial_objective, slope, curvature = evaluate_objective(trial_weights := weights + step)
            if not (
                has_increased := trial_objective > objective * (1 + _OBJECTIVE_TOLERANCE)
            ).any():
                break
            step = np.where(has_increased, step / 2, step)
        weights = trial_weights
        objective = trial_objective
        gradient = trial_weights + pairs.apply_transpose(slope)
    return weights, (_compute_dot_products(gradient, gradient) <= tolerance).all(axis=(0, 2))


def fit_predict_one_vs_one(
    train: np.ndarray,
    labels: np.ndarray,
    test: np.ndarray,
    loss: Loss,
    penalties: list[float],
    max_iterations: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return predictions of shape (penalty_count, test_count), and a convergence flag per penalty.

    `labels` start at 0.
    """
    from scipy.linalg import eigh  # unlike NumPy's, it computes in float32

    is_used = train.any(axis=0)  # a feature that is always 0 gets the weight 0
    train, test = (
        np.pad(inputs.compress(is_used, axis=1), ((0, 0), (0, 1)), constant_values=1)
        for inputs in (train, test)
    )
    # L2 is rotation-invariant.
    eigenvalues, eigenvectors = eigh(train.T @ train / len(train), driver="evd")
    pairs = _ClassPairs(train @ eigenvectors, labels)
    weights, converged = _minimise_objective(
        pairs, np.maximum(eigenvalues, 0), loss, np.array(penalties, np.float32), max_iterations
    )
    positive_one_hot, negative_one_hot = np.eye(labels.max() + 1, dtype=np.float32)[
        pairs.class_pairs.T
    ]
    test = test @ eigenvectors
    predictions = []
    for penalty_weights in weights.swapaxes(0, 1):
        decisions = test @ penalty_weights.T
        votes = (decisions > 0) @ positive_one_hot + (decisions <= 0) @ negative_one_hot
        confidence = decisions @ (positive_one_hot - negative_one_hot)
        predictions.append(np.argmax(votes + np.arctan(confidence, dtype=float) / 4, axis=1))
    return np.array(predictions), converged
