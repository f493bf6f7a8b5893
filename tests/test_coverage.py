"""Seeded simulations of interval coverage, and the invariants of sampling units and folds."""

import numpy as np
import pytest
from scipy import stats

from glyphscope.dataset.glyphs import get_sampling_units
from glyphscope.model_selection.stratify import make_group_folds
from glyphscope.sections.error_law.error_law import fit_error_laws
from glyphscope.stats.forecasting import fit_power_law
from glyphscope.stats.intervals import (
    estimate_paired_difference,
    estimate_proportion,
    resample_mean,
    summarise_replicates,
)
from glyphscope.stats.learning_curve import LearningCurve

GROUP_SIZE_PROFILES = {
    "equal": lambda group_count: np.full(group_count, 200),
    "unequal": lambda group_count: np.geomspace(20, 600, group_count).astype(int),
    "one dominant": lambda group_count: np.append(1500, np.full(group_count - 1, 40)),
}
parametrize_group_sizes = pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(size_profile(group_count), id=f"{group_count} {name}")
        for group_count in (2, 3, 5, 10, 30)
        for name, size_profile in GROUP_SIZE_PROFILES.items()
    ],
)


def compute_coverage_rate(estimates, truth):
    return np.mean([low <= truth <= high for _, low, high in estimates])


def draw_error_probabilities(rng, sizes, mean, skew=2):
    """Return each image's error probability, from one beta-distributed rate per group."""
    return np.repeat(rng.beta(skew, skew * (1 - mean) / mean, len(sizes)), sizes)


def draw_errors(rng, error_probabilities):
    return rng.random(len(error_probabilities)) < error_probabilities


def make_unit_codes(sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


@parametrize_group_sizes
@pytest.mark.parametrize(("mean", "skew"), [(0.01, 2), (0.1, 1), (0.1, 50), (0.4, 2)])
@pytest.mark.slow
def test_proportion_interval_has_nominal_coverage(sizes, mean, skew):
    rng = np.random.default_rng(0)
    samples = (
        draw_errors(rng, draw_error_probabilities(rng, sizes, mean, skew)) for _ in range(400)
    )
    assert (
        compute_coverage_rate(
            [estimate_proportion(is_error, make_unit_codes(sizes)) for is_error in samples], mean
        )
        >= 0.92
    )


@parametrize_group_sizes
@pytest.mark.parametrize("other_mean", [0.1, 0.06])
@pytest.mark.slow
def test_paired_difference_interval_has_nominal_coverage(sizes, other_mean):
    rng = np.random.default_rng(0)
    pairs = (
        [draw_errors(rng, draw_error_probabilities(rng, sizes, mean)) for mean in (0.1, other_mean)]
        for _ in range(400)
    )
    estimates, p_values = zip(
        *(estimate_paired_difference(*pair, make_unit_codes(sizes)) for pair in pairs), strict=True
    )
    assert compute_coverage_rate(estimates, 0.1 - other_mean) >= 0.92
    assert other_mean != 0.1 or np.mean(np.array(p_values) < 0.05) <= 0.08


@pytest.mark.parametrize("group_count", [3, 10])
@pytest.mark.parametrize("size_profile", GROUP_SIZE_PROFILES)
@pytest.mark.slow
def test_replicate_difference_interval_has_nominal_coverage(group_count, size_profile):
    rng = np.random.default_rng(0)
    sizes = GROUP_SIZE_PROFILES[size_profile](group_count)
    estimates = []
    for _ in range(150):
        first, second = (
            draw_errors(rng, draw_error_probabilities(rng, sizes, mean, 4)) for mean in (0.3, 0.2)
        )
        differences = resample_mean(first, make_unit_codes(sizes)) - resample_mean(
            second, make_unit_codes(sizes)
        )
        estimates.append(summarise_replicates(differences))
    assert compute_coverage_rate(estimates, 0.1) >= 0.92


@pytest.mark.parametrize("group_count", [3, 5, 10])
@pytest.mark.parametrize("size_profile", ["equal", "unequal"])
@pytest.mark.slow
def test_curve_point_and_exponent_intervals_have_nominal_coverage(group_count, size_profile):
    """Each group has a random level and slope, and each seed adds subset noise."""
    rng = np.random.default_rng(0)
    query_counts = GROUP_SIZE_PROFILES[size_profile](group_count)
    sizes = np.array([100, 300, 1000, 3000])
    truth = 1.2 * sizes**-0.35
    points = []
    exponents = []
    for _ in range(150):
        levels = rng.gamma(8, 1 / 8, (group_count, 1))
        slopes = 1 + rng.normal(0, 0.1, (group_count, 1)) * np.linspace(-1, 1, 4)
        subset_noise = 1 + rng.normal(0, 1, (3, 1, 4)) * [0.1, 0.05, 0.03, 0]
        uniform_draws = np.split(rng.random(query_counts.sum()), np.cumsum(query_counts)[:-1])
        error_probabilities = (truth * levels * slopes * subset_noise).swapaxes(0, 1)
        error_counts = [
            (draws[:, None, None] < probabilities).sum(axis=0)
            for draws, probabilities in zip(uniform_draws, error_probabilities, strict=True)
        ]
        curve = LearningCurve(sizes, np.swapaxes(error_counts, 0, 1), query_counts)
        points.append(curve.estimate_errors())
        exponents.append(summarise_replicates(fit_power_law(sizes, curve.sample_replicates(400)).b))
    assert min(map(compute_coverage_rate, zip(*points, strict=True), truth)) >= 0.92
    assert compute_coverage_rate(exponents, 0.35) >= 0.92


def test_interval_width_matches_standard_error_with_many_groups():
    rng = np.random.default_rng(0)
    sizes = np.full(400, 50)
    intervals = [
        estimate_proportion(
            draw_errors(rng, draw_error_probabilities(rng, sizes, 0.1)), make_unit_codes(sizes)
        )
        for _ in range(200)
    ]
    values, low, high = np.transpose(intervals)
    assert np.mean(high - low) == pytest.approx(2 * 1.96 * values.std(), rel=0.12)


def test_single_group_yields_uninformative_intervals():
    is_error = np.arange(100) < 10
    single_group = np.zeros(100, int)
    assert estimate_proportion(is_error, single_group) == (0.1, 0, 1)
    assert estimate_paired_difference(is_error, ~is_error, single_group) == ((-0.8, -1, 1), 1)
    assert np.isnan(summarise_replicates(resample_mean(is_error, single_group)).low)


def test_paired_difference_of_independent_images_equals_mcnemar_test():
    first, second = np.repeat([[1, 0, 1, 0], [0, 1, 1, 0]], [12, 3, 20, 200], axis=1)
    p_value = estimate_paired_difference(first, second, np.arange(235))[1]
    assert p_value == pytest.approx(stats.binomtest(3, 15).pvalue)
    assert estimate_paired_difference(first, first, np.arange(235))[1] == 1


def test_tenfold_error_ratio_ignores_small_sizes_and_widens_with_curvature():
    sizes = np.geomspace(70, 70_000, 10).round().astype(int)
    query_counts = np.full(400, 500)

    def estimate_error_ratio(rates, point_count=10):
        curve = LearningCurve(sizes, np.outer(query_counts, rates)[None], query_counts).take_points(
            point_count
        )
        return fit_error_laws(curve).estimates.get("left_by_ten_times")

    power_law_rates = 1.27 * sizes**-0.4
    assert estimate_error_ratio(power_law_rates * np.where(sizes < 500, 2, 1)) == pytest.approx(
        [10**-0.4] * 3
    )
    floor_estimate = estimate_error_ratio(power_law_rates + 0.02)
    assert floor_estimate.high - floor_estimate.low > 0.04
    assert estimate_error_ratio(power_law_rates, point_count=5) is None


def make_linked_groups(group_count, image_count=3000, pair_count=60):
    """Return group codes, duplicate clusters and labels. Duplicate pairs connect all groups."""
    rng = np.random.default_rng(0)
    weights = np.linspace(1, 3, max(1, group_count))
    group_codes = rng.choice(len(weights), image_count, p=weights / weights.sum()) - (
        group_count == 0
    )
    copies = np.arange(image_count)
    copies[-pair_count:] = np.arange(pair_count)
    return group_codes, copies, rng.integers(10, size=image_count)[copies]


@pytest.mark.parametrize("group_count", [3, 10, 40])
def test_cross_group_duplicates_do_not_merge_sampling_units(group_count):
    group_codes, copies, _ = make_linked_groups(group_count)
    unit_codes = get_sampling_units(group_codes, copies)
    assert (unit_codes == unit_codes[copies]).all()
    sizes = np.sort(np.bincount(unit_codes))[-group_count:]
    np.testing.assert_allclose(sizes, np.sort(np.bincount(group_codes)), atol=60)


def test_duplicated_group_shares_a_unit_with_its_original():
    group_codes = np.arange(600) // 100
    copies = np.arange(600) % 300
    assert len(set(get_sampling_units(group_codes, copies))) == 3
    folds = make_group_folds(group_codes, copies, copies % 2)
    assert [(len(fold.test), len(fold.train)) for fold in folds] == [(200, 400)] * 3


@pytest.mark.parametrize("group_count", [0, 2, 3, 40, 1500])
def test_groups_and_duplicates_do_not_cross_folds(group_count):
    group_codes, copies, labels = make_linked_groups(group_count)
    folds = make_group_folds(group_codes, copies, labels)
    assert len(folds) == min(group_count or 5, 5)
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(3000))
    for test, train in folds:
        assert not set(copies[test]) & set(copies[train])
        assert set(group_codes[test]) & set(group_codes[train]) <= {-1}
        assert len(test) + len(train) >= 3000 - 60
        if group_count not in (2, 3):
            assert len(test) == pytest.approx(600, rel=0.05)
            np.testing.assert_allclose(
                np.bincount(labels[test]), np.bincount(labels) / 5, rtol=0.25
            )


def test_folds_stratify_single_class_groups():
    group_codes = np.arange(1000) // 50
    for test, _ in make_group_folds(group_codes, np.arange(1000), group_codes % 4):
        assert np.bincount(group_codes[test] % 4).tolist() == [50] * 4
