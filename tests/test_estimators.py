"""The statistical estimators, on data with known parameters."""

from itertools import permutations

import numpy as np
import pytest
from scipy import stats

import glyphscope
import in_process
from glyphscope import neighbors
from glyphscope.errors import NotPossible
from glyphscope.papers import claims
from glyphscope.sections.distances.distances import Distances
from glyphscope.sections.error_law.error_law import fit_error_laws
from glyphscope.sections.errors.errors import tabulate_class_pairs
from glyphscope.sections.leakage import leakage
from glyphscope.sections.outliers import outliers
from glyphscope.sections.shape import shape
from glyphscope.stats import forecasting as forecast
from glyphscope.stats.forecasting import fit_power_law, fit_power_law_with_floor
from glyphscope.stats.intervals import Estimate, estimate_proportion
from glyphscope.stats.learning_curve import LearningCurve, sum_errors_by_bin

SIZES = np.geomspace(70, 70_000, 10).round().astype(int)


def simulate_curve(a, b, floor, query_count=20_000, seed=0):
    """Return a simulated curve whose errors are correlated across sizes, as in real curves."""
    rng = np.random.default_rng(seed)
    rates = a * SIZES**-b + floor
    shared_draws = rng.random((query_count, 1))
    draws_by_seed = [
        np.where(rng.random((query_count, 10)) < 0.5, shared_draws, rng.random((query_count, 10)))
        for _ in range(3)
    ]
    bins = np.arange(query_count) % 200
    errors = np.array([sum_errors_by_bin(draws < rates, bins) for draws in draws_by_seed])
    errors[:, :, -1] = errors[0, :, -1]
    return LearningCurve(SIZES, errors, np.bincount(bins))


@pytest.mark.parametrize(("a", "b", "floor"), [(1.27, 0.4, 0), (2, 0.6, 0.1), (0.8, 0.25, 0.02)])
def test_parameters_are_recovered_from_noiseless_curves(a, b, floor):
    rates = (a * SIZES**-b + floor)[None]
    np.testing.assert_allclose(
        np.ravel(fit_power_law_with_floor(SIZES, rates)), [a, b, floor], rtol=0.03, atol=5e-4
    )
    np.testing.assert_allclose(np.ravel(fit_power_law(SIZES, rates - floor)), [a, b, 0], rtol=1e-4)


@pytest.mark.slow
def test_intervals_cover_the_exponent_and_the_floor():
    exponents = [
        fit_error_laws(simulate_curve(1.27, 0.4, 0, seed=seed)).estimates["b"] for seed in range(20)
    ]
    assert sum(low < 0.4 < high for _, low, high in exponents) >= 17
    assert all(high - low < 0.05 for _, low, high in exponents)
    floors = [
        fit_error_laws(simulate_curve(2, 0.6, 0.1, seed=seed)).estimates["floor"]
        for seed in range(20)
    ]
    assert sum(low < 0.1 < high for _, low, high in floors) >= 17


def test_fit_includes_points_with_zero_errors():
    curve = simulate_curve(20, 1.2, 0, query_count=2000)
    assert not curve.errors[..., -1].any()
    assert fit_error_laws(curve).estimates["b"].value == pytest.approx(1.2, abs=0.1)
    with pytest.raises(NotPossible, match="needs 3 sizes"):
        fit_error_laws(curve.take_points(2))


@pytest.mark.parametrize(("a", "b", "floor"), [(1.27, 0.4, 0), (2, 0.5, 0.1)])
@pytest.mark.slow
def test_forecast_matches_the_generating_law(a, b, floor):
    curves = [simulate_curve(a, b, floor, seed=seed) for seed in range(20)]
    truth = a * 700_000**-b + floor
    rows = [
        forecast.build_forecast_table(forecast.fit_blended_forecast(curve))
        .set_index("factor")
        .loc[10]
        for curve in curves
    ]
    assert sum(row["low"] < truth < row["high"] for row in rows) >= 17
    assert np.median([abs(row["error"] / truth - 1) for row in rows]) < 0.15
    assert (
        np.median([forecast.backtest_forecast(curve)["miss"].abs().max() for curve in curves[:5]])
        < 0.2
    )


def test_required_size_is_estimated_only_up_to_tenfold():
    queries = np.full(400, 500)
    curve = LearningCurve(SIZES, np.outer(queries, 1.27 * SIZES**-0.4)[None], queries)
    predict = forecast.fit_blended_forecast(curve)
    expected_size = (1.27 / 0.009) ** (1 / 0.4)
    required_size = forecast.estimate_required_size(predict, 0.009)
    assert (
        required_size.min_size < expected_size < required_size.max_size
        and required_size.expected_size == pytest.approx(expected_size, rel=0.05)
    )
    assert forecast.estimate_required_size(predict, 0.003) == (0.003, False, None, None, None)
    assert forecast.estimate_required_size(predict, 0.02).is_reached


@pytest.mark.parametrize("error_count", [0, 1, 300])
def test_curve_interval_matches_wilson_at_extreme_error_counts(error_count):
    is_error = np.arange(300)[None, :, None] < error_count
    curve = LearningCurve(np.array([300]), is_error.astype(float), np.ones(300, int))
    row = leakage.tabulate_leakage_curves(curve, curve).iloc[0]
    expected = stats.binomtest(error_count, 300).proportion_ci(method="wilson")
    assert row["low"] <= expected.low + 1e-9 and row["high"] == pytest.approx(
        expected.high, rel=0.02
    )


@pytest.mark.parametrize(("floor", "has_errors"), [(0, False), (0.001, True)])
def test_current_upper_bound_caps_the_forecast_with_few_errors(floor, has_errors):
    rows = forecast.build_forecast_table(
        forecast.fit_blended_forecast(simulate_curve(20, 1.2, floor, query_count=2000))
    )
    current = rows.iloc[0]
    assert (current["error"] > 0) == has_errors and current["high"] > 0.001
    assert (rows["high"] <= current["high"]).all()
    assert has_errors or (rows["high"] == current["high"]).all()


def test_proportion_matches_wilson_and_widens_for_clustered_errors():
    is_error = np.arange(200) < 20
    expected = stats.binomtest(20, 200).proportion_ci(method="wilson")
    assert estimate_proportion(is_error, np.arange(200))[1:] == pytest.approx(expected, rel=0.02)
    assert estimate_proportion(is_error, np.arange(200) // 10).high > expected.high + 0.1


@pytest.mark.parametrize("seed", range(8))
def test_outlier_counts_are_the_mean_over_all_row_orders(seed):
    rng = np.random.default_rng(seed)
    bits = rng.integers(4, size=(6, 1), dtype=np.uint8)
    labels = rng.integers(3, size=6)
    k = 1 + seed % 6
    counts = []
    for order in map(list, permutations(range(6))):
        distances = np.bitwise_count(bits[order] ^ bits[order].T) + 99 * np.eye(6)
        nearest = distances.argsort(axis=1, kind="stable")[:, :5]
        counts.append(
            np.cumprod(labels[order][nearest] != labels[order][:, None], axis=1).sum(axis=0)
        )
    expected = [*np.mean(counts, axis=0), 0][:k]
    np.testing.assert_allclose(
        outliers.count_outliers(neighbors(bits, labels, k))["count"], expected
    )


@pytest.mark.slow
def test_markers_match_the_errors_at_each_fraction(mnist_glyphs):
    glyphs = in_process.load_from_bits(mnist_glyphs.bits, mnist_glyphs.labels)
    neighbors_by_fraction = {
        0.5: neighbors(mnist_glyphs.bits[:, :64], mnist_glyphs.labels),
        1: neighbors(mnist_glyphs.bits, mnist_glyphs.labels),
    }
    markers = Distances(glyphs, neighbors_by_fraction).markers
    errors = np.array([result.error for result in neighbors_by_fraction.values()])
    assert set(markers[errors.sum(axis=0) == 0]) == {"always right"}
    assert set(markers[errors.sum(axis=0) == 2]) == {"always wrong"}
    assert set(markers[np.ptp(errors, axis=0) == 1]) == {"changes"}


@pytest.mark.parametrize("is_hole_predictable", [True, False])
@pytest.mark.slow
def test_inpainting_uses_only_pixels_outside_the_hole(is_hole_predictable):
    rng = np.random.default_rng(0)
    images = (rng.random((20, 16, 16)) < 0.5)[np.arange(400) % 20]
    images[:, [0, 1, 2, 14, 15]] = rng.random((400, 5, 16)) < 0.5  # prevents duplicates
    if not is_hole_predictable:
        images[:, 4:12, 4:12] = rng.random((400, 8, 8)) < 0.5
    glyphs = in_process.load_from_bits(
        np.packbits(images.reshape(400, -1), axis=1), np.zeros(400, int)
    )
    settings = {"fractions": [1], "inpainting": {"hole": 0.5, "samples": 400}}
    table = in_process.compute_tables(glyphs, "inpainting", **settings)["inpainting"]
    wrong_pixels = table.set_index("fill")["wrong_pixels"]
    assert wrong_pixels["nearest"] == pytest.approx(0 if is_hole_predictable else 0.5, abs=0.015)
    assert wrong_pixels["blank"] == pytest.approx(images[:, 4:12, 4:12].mean())


@pytest.mark.parametrize("dimension_count", [2, 4, 8])
@pytest.mark.slow
def test_intrinsic_dimension_of_a_gaussian_is_recovered(dimension_count):
    """Rounded squared Euclidean distances replace Hamming distances. 50 points are duplicates."""
    points = np.random.default_rng(0).normal(size=(2000, dimension_count)) * 1000
    points[:50] = points[50:100]
    squared_distances = np.square(points[:, None] - points).sum(axis=2).round().astype(int)
    estimate = shape.estimate_intrinsic_dimension(
        np.sort(squared_distances, axis=1)[:, 1:11], np.arange(2000) % 100
    )[0]
    assert estimate == pytest.approx(dimension_count, rel=0.08)


@pytest.mark.slow
@pytest.mark.parametrize(("is_gaussian", "expected_count"), [(True, 0), (False, 3)])
def test_gaussian_table_rejects_digits_and_accepts_their_gaussian_models(
    mnist_arrays, is_gaussian, expected_count
):
    images, labels = (array[mnist_arrays[1] < 3] for array in mnist_arrays)
    pixels = images.reshape(len(images), -1).astype(float)
    rng = np.random.default_rng(0)
    for label in range(3) if is_gaussian else ():
        members = pixels[labels == label]
        _, scales, axes = np.linalg.svd(members - members.mean(axis=0), full_matrices=False)
        scores = rng.normal(size=(len(members), 30)) * scales[:30] / len(members) ** 0.5
        # Low contrast on a grey background, so that no value is clipped.
        pixels[labels == label] = 60 + 0.5 * members.mean(axis=0) + 0.12 * scores @ axes[:30]
    images = pixels.round().astype(np.uint8).reshape(images.shape)
    table = shape.tabulate_gaussian_tests(glyphscope.load(images, labels, fit="frame", ink="light"))
    assert len(table) == 3 and (table["low"] > 1).sum() == expected_count


def test_gaussian_test_accepts_a_gaussian_and_rejects_a_ring():
    points = np.random.default_rng(0).normal(size=(2, 1000, 6)) * [5, 5, 2, 1, 1, 1]
    gaussian = shape.compare_with_gaussian(*points, np.arange(1000))
    assert gaussian["ratio"] == pytest.approx(1, abs=0.04) and gaussian["in_holes"] < 0.08
    points[..., :2] *= 20 / np.linalg.norm(points[..., :2], axis=2, keepdims=True)
    ring = shape.compare_with_gaussian(*points, np.arange(1000))
    assert ring["low"] > 2 and ring["in_holes"] > 0.5


@pytest.mark.slow
def test_halves_of_one_class_have_the_highest_overlap(mnist_glyphs):
    labels = np.where(
        (mnist_glyphs.labels == "0") & (np.arange(5000) % 2 == 0),
        10,
        mnist_glyphs.labels.astype(int),
    )
    top_pairs = tabulate_class_pairs(
        in_process.load_from_bits(mnist_glyphs.bits, labels), neighbors(mnist_glyphs.bits, labels)
    ).head(2)
    assert set(top_pairs["label"]) == set(top_pairs["other_label"]) == {0, 10}
    np.testing.assert_allclose(top_pairs["overlap"], 0.5, atol=0.08)


@pytest.mark.parametrize(
    ("estimate", "expected"),
    [
        (Estimate(0.4, 0.38, 0.42), "holds"),
        (Estimate(0.44, 0.42, 0.46), "cannot be told"),
        (Estimate(0.5, 0.46, 0.54), "does not hold"),
        (None, "not tested on this data"),
    ],
)
def test_verdict_compares_the_interval_with_the_claimed_range(estimate, expected):
    assert claims.evaluate_claim(estimate, (0.35, 0.45)) == expected
