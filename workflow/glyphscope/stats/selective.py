"""Selective classification: the error on accepted predictions against their coverage."""

import math
from typing import NamedTuple

import numpy as np

from glyphscope.stats.intervals import estimate_proportion

# The bound is one-sided at 99%, not 95%: the threshold is the lowest of many that pass, and the
# batch on which a user measures the error has sampling noise of its own.
_BOUND_TAIL_PROBABILITY = 0.01
_COVERAGE_STEP_COUNT = 200


class RiskCoverage(NamedTuple):
    """The risk-coverage curve. Each array has one value per threshold, in descending order."""

    threshold: np.ndarray  # a prediction is accepted if its confidence is at least this
    coverage: np.ndarray  # the fraction of the predictions that are accepted
    error: np.ndarray  # on the accepted predictions
    error_bound: np.ndarray  # the upper confidence bound of `error`

    def find_index(self, target_error: float) -> int | None:
        """Return the point of largest coverage whose bound is within `target_error`, if any."""
        indices = np.flatnonzero(self.error_bound <= target_error)
        return int(indices[-1]) if len(indices) else None


def compute_risk_coverage(
    confidence: np.ndarray, is_error: np.ndarray, units: np.ndarray | None = None
) -> RiskCoverage:
    """Compute the curve from held-out predictions, in steps of 0.5% of coverage.

    Args:
        confidence: Shape (N,): the highest class probability of each prediction.
        is_error: Shape (N,): whether the prediction differs from the label.
        units: Shape (N,): codes of the sampling units, such as writers. Errors that cluster in a
            few units widen the bound. By default the predictions are independent.
    """
    order = np.argsort(-confidence, kind="stable")
    confidence = confidence[order]
    errors = np.asarray(is_error, float)[order]
    unit_codes = order if units is None else np.unique(units, return_inverse=True)[1][order]
    ranks = np.ceil(np.linspace(0, len(order), _COVERAGE_STEP_COUNT + 1)[1:]).astype(int) - 1
    thresholds = np.unique(confidence[ranks])[::-1]
    accepted_counts = np.searchsorted(-confidence, -thresholds, side="right")
    estimates = np.array(
        [
            estimate_proportion(errors[:count], unit_codes[:count], _BOUND_TAIL_PROBABILITY)
            for count in accepted_counts
        ]
    )
    return RiskCoverage(thresholds, accepted_counts / len(order), estimates[:, 0], estimates[:, 2])


def fit_reject_threshold(
    confidence: np.ndarray,
    is_error: np.ndarray,
    target_error: float,
    units: np.ndarray | None = None,
) -> float:
    """Return the lowest confidence that keeps the error bound within `target_error`, or infinity.

    The arrays are those of `compute_risk_coverage`.

    Example:
        >>> confidence = np.repeat([0.99, 0.6], [2000, 100])
        >>> fit_reject_threshold(confidence, np.arange(2100) >= 2060, target_error=0.005)
        0.99
    """
    curve = compute_risk_coverage(confidence, is_error, units)
    index = curve.find_index(target_error)
    return math.inf if index is None else float(curve.threshold[index])
