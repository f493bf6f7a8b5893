"""The registry of the claims' controls: tests on simulated data with a known verdict.

A control runs the real analysis on data where a claim is true and on data where it is false:

    @register_control("outliers_fall")
    def test_outlier_decrease_controls():
        assert_verdicts("outliers_fall", holding=analyse(true_data), failing=analyse(false_data))
"""

from glyphscope.papers.claims import (
    CLAIMS_BY_ID,
    CROSS_DATASET_CLAIMS,
    FAILS,
    HOLDS,
    evaluate_claim,
    subtract_estimates,
)

CONTROL_MODULES = ("test_claims", "test_second_paper_claims")
controlled_claim_ids = set()


def register_control(*claim_ids):
    """Return a decorator that records a test as the control of each of `claim_ids`."""

    def register_test(test_function):
        controlled_claim_ids.update(claim_ids)
        return test_function

    return register_test


def get_estimate(claim_id, result):
    """Return the claim's estimate in `result`: a Result, or a pair (notMNIST's, MNIST's)."""
    claim = CLAIMS_BY_ID[claim_id]
    if claim in CROSS_DATASET_CLAIMS:
        return subtract_estimates(*(item.estimates[claim.estimate_name] for item in result))
    return result.estimates[claim.estimate_name]


def get_verdict(claim_id, result):
    return evaluate_claim(get_estimate(claim_id, result), CLAIMS_BY_ID[claim_id].accepted_range)


def assert_verdicts(claim_id, holding, failing):
    """Assert that the claim holds on the result `holding`, and does not hold on `failing`."""
    assert get_verdict(claim_id, holding) == HOLDS, get_estimate(claim_id, holding)
    assert get_verdict(claim_id, failing) == FAILS, get_estimate(claim_id, failing)
