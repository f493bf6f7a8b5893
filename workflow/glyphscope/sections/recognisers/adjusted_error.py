"""Estimate a recogniser's error on the correctly labelled images."""

import numpy as np

from glyphscope.stats.intervals import Estimate, estimate_proportion


def estimate_adjusted_error(
    errors: np.ndarray,
    wrong_probabilities: np.ndarray,
    wrong_fraction: Estimate,
    units: np.ndarray,
) -> Estimate:
    """Return the mean of `errors`, weighted by the probability that each label is correct.

    The noise model uses the same predictions, so an image that is merely misclassified can be
    discounted, which biases the result down. Undetected label errors bias it up. The interval
    therefore combines the sampling error with the uncertainty of `wrong_fraction`.

    Args:
        errors: Each image's out-of-fold error against its given label.
        wrong_probabilities: Each image's posterior probability that its label is wrong.
        wrong_fraction: The estimated fraction of wrong labels, with its interval.
        units: Each image's sampling unit, as dense codes.
    """
    weights = 1 - wrong_probabilities
    # The error rate among all images, rescaled to those whose label is correct.
    value, low, high = np.divide(estimate_proportion(errors * weights, units), weights.mean())
    # Nearly every wrong label counts as an error, so one more of them is one true error fewer.
    low = value - np.hypot(value - low, wrong_fraction.high - wrong_fraction.value)
    high = value + np.hypot(high - value, wrong_fraction.value - wrong_fraction.low)
    return Estimate(*np.clip([value, low, high], 0, 1).tolist())
