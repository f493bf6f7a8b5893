"""The combination of `shape` and `cnn`: a weighted geometric mean of their probabilities."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from glyphscope.model_selection.stratify import Fold
from glyphscope.recognisers.kernel_ridge import make_row_blocks
from glyphscope.recognisers.task import Predictions, concat_folds

_MIN_PROBABILITY = 1e-35  # a normal float32
_MAX_VALIDATION_CELL_COUNT = 5_000_000  # images x classes; bounds the memory of fitting a weight
# Precision of a Gaussian prior on each exponent; keeps them finite if there are no errors.
_EXPONENT_PRIOR_PRECISION = 1


def _compute_logits(probabilities: np.ndarray) -> np.ndarray:
    logits: np.ndarray = np.log(np.maximum(probabilities, _MIN_PROBABILITY))
    return logits


def combine_probabilities(
    shape_probabilities: np.ndarray, cnn_probabilities: np.ndarray, weight: float
) -> np.ndarray:
    """Return the normalised geometric mean of two N x classes arrays; `weight` is the CNN's.

    >>> combine_probabilities(np.array([[0.5, 0.5]]), np.array([[0.9, 0.1]]), 0.5).round(2)
    array([[0.75, 0.25]])
    """
    logits = (1 - weight) * _compute_logits(shape_probabilities)
    logits += weight * _compute_logits(cnn_probabilities)
    combined: np.ndarray = softmax(logits, axis=1)
    return combined


def fit_ensemble_weight(
    shape_probabilities: np.ndarray, cnn_probabilities: np.ndarray, labels: np.ndarray
) -> float:
    """Return the `weight` for `combine_probabilities`, or 0 if it shows no gain over `shape`.

    An exponent per recogniser is fitted by log loss, which is less noisy than the error count, and
    the weight is the CNN's fraction of their sum. A gain is a decrease in the error count by more
    than its standard error.

    Args:
        shape_probabilities, cnn_probabilities: N x classes, for images held out from training.
        labels: N class indices.

    >>> right, wrong = np.tile([0.8, 0.2], (20, 1)), np.tile([0.4, 0.6], (20, 1))
    >>> labels = np.zeros(20, int)
    >>> fit_ensemble_weight(right, wrong, labels), fit_ensemble_weight(wrong, right, labels)
    (0.0, 1.0)
    """
    logits = _compute_logits(np.array([shape_probabilities, cnn_probabilities], float))
    label_cells = np.arange(len(labels)), labels
    label_logit_sums = logits[:, *label_cells].sum(axis=1)

    def compute_loss_and_gradient(exponents: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(np.tensordot(exponents, logits, 1), axis=1)
        prior_gradient = _EXPONENT_PRIOR_PRECISION * exponents
        loss = prior_gradient @ exponents / 2 - log_probabilities[label_cells].sum()
        expected_logit_sums = np.tensordot(logits, np.exp(log_probabilities))
        return loss, expected_logit_sums - label_logit_sums + prior_gradient

    exponents = minimize(compute_loss_and_gradient, [0.5, 0.5], jac=True, bounds=[(0, None)] * 2).x
    if not exponents[1]:
        return 0.0
    weight = float(exponents[1] / exponents.sum())
    combined = combine_probabilities(shape_probabilities, cnn_probabilities, weight)
    is_shape_error = shape_probabilities.argmax(axis=1) != labels
    error_changes = (combined.argmax(axis=1) != labels).astype(int) - is_shape_error
    has_gain = -error_changes.sum() > np.count_nonzero(error_changes) ** 0.5
    return weight if has_gain else 0.0


def _expand_probabilities(
    predictions: Predictions, images: np.ndarray, class_count: int
) -> np.ndarray:
    """Return len(images) x `class_count` probabilities; unstored classes share the remainder."""
    rows = np.searchsorted(predictions.images, images)
    stored = predictions.probabilities[rows]
    remainder = (1 - stored.sum(axis=1, keepdims=True)) / max(class_count - stored.shape[1], 1)
    # Rounding can make the remainder 0 or negative, so it is bounded by the least stored value.
    upper_bound = stored[:, -1:]
    probabilities = remainder.clip(upper_bound / class_count, upper_bound).repeat(class_count, 1)
    np.put_along_axis(probabilities, predictions.classes[rows], stored, axis=1)
    return probabilities


def combine_predictions(
    shape_predictions: Predictions,
    cnn_predictions: Predictions,
    labels: np.ndarray,
    folds: Sequence[Fold],
) -> Predictions | None:
    """Return the combined held-out predictions, or None unless they err less than `shape`'s.

    Each fold's weight is fitted on that fold's training images, so never on its own labels.

    Args:
        shape_predictions, cnn_predictions: Out-of-fold predictions for the same images.
        labels: The class index of every image of the dataset.
        folds: Folds whose test sets partition those images.
    """
    images = shape_predictions.images
    recognisers = shape_predictions, cnn_predictions
    class_count = 1 + int(max(labels.max(), *(each.classes.max() for each in recognisers)))

    def expand_both(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (
            _expand_probabilities(shape_predictions, rows, class_count),
            _expand_probabilities(cnn_predictions, rows, class_count),
        )

    parts = []
    for fold in folds:
        validation = np.random.default_rng(0).permutation(np.intersect1d(fold.train, images))
        validation = validation[: _MAX_VALIDATION_CELL_COUNT // class_count]
        weight = fit_ensemble_weight(*expand_both(validation), labels[validation])
        test = np.intersect1d(fold.test, images)
        for block in make_row_blocks(len(test), class_count):
            probabilities = combine_probabilities(*expand_both(test[block]), weight)
            parts.append(Predictions.from_labels(test[block], labels[test[block]], probabilities))
    combined = concat_folds(parts)
    return combined if combined.error.mean() < shape_predictions.error.mean() else None
