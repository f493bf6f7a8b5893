"""The reject threshold, on synthetic predictions whose true risk is known."""

import numpy as np
import pytest

from glyphscope.stats.selective import compute_risk_coverage, fit_reject_threshold


def draw_calibrated_predictions(rng, count):
    confidence = 1 - rng.beta(0.15, 5, count)
    return confidence, rng.random(count) > confidence


def test_curve_matches_naive_computation_with_ties():
    confidence, is_error = draw_calibrated_predictions(np.random.default_rng(0), 500)
    confidence = confidence.round(2)
    curve = compute_risk_coverage(confidence, is_error)
    for threshold, coverage, error, bound in zip(*curve, strict=True):
        assert coverage == np.mean(confidence >= threshold)
        assert error == pytest.approx(is_error[confidence >= threshold].mean()) and error < bound
    assert curve.coverage[-1] == 1


def test_true_risk_is_within_the_target_and_most_predictions_are_accepted():
    rng = np.random.default_rng(0)
    population, _ = draw_calibrated_predictions(rng, 100_000)
    thresholds = [
        fit_reject_threshold(*draw_calibrated_predictions(rng, 2000), 0.01) for _ in range(20)
    ]
    risks = np.array([1 - population[population >= threshold].mean() for threshold in thresholds])
    assert np.mean(risks <= 0.01) >= 0.9
    assert np.mean(population >= np.median(thresholds)) > 0.7


def test_too_few_predictions_accept_nothing():
    assert fit_reject_threshold(np.ones(100), np.zeros(100), 0.005) == np.inf


def test_errors_that_cluster_in_one_unit_widen_the_bound():
    confidence = np.ones(4000)
    is_error = np.arange(4000) < 20
    assert fit_reject_threshold(confidence, is_error, 0.01) == 1
    assert fit_reject_threshold(confidence, is_error, 0.01, np.arange(4000) // 100) == np.inf
