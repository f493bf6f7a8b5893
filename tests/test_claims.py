"""Controls of the first paper's claims on synthetic data, and the table of verdicts."""

import importlib
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtri

import in_process
from claim_controls import (
    CONTROL_MODULES,
    assert_verdicts,
    controlled_claim_ids,
    get_estimate,
    get_verdict,
    register_control,
)
from glyphscope.duplicates.records import DuplicateClusters
from glyphscope.papers.claims import CLAIMS_BY_ID, FAILS, HOLDS, UNTESTED, build_claims_table
from glyphscope.sections.config import resolve_config
from glyphscope.sections.error_law import figures
from glyphscope.sections.error_law.error_law import JUDGED_LAW, fit_error_laws
from glyphscope.sections.registry import load_section
from glyphscope.sections.result import DatasetResult, FigureData, Result
from glyphscope.stats.intervals import Estimate, summarise_replicates
from glyphscope.stats.learning_curve import LearningCurve
from glyphscope.stats.seed_averaging import average_seed_replicates
from glyphscope.steps.memory_store import MemoryStore

THREE_FRACTIONS = [0.05, 0.2, 1]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def run_section(glyphs, section_name, **settings):
    """Return the Result of a section, from the same searches and analyses as in a study."""
    config, sections = resolve_config(settings | {"datasets": [{"name": "a", "path": "."}]})
    store = MemoryStore(glyphs, "a", config, threads=1)
    return store.compute_results([sections[section_name]])[section_name]


def analyse_pixels(pixels, labels, section_name, **settings):
    """Run a section on boolean `pixels` of shape (image_count, side * side).

    Duplicate detection is skipped: it would take most of the time, and no image is a copy.
    """
    glyphs = in_process.load_from_bits(np.packbits(pixels, axis=1), labels)
    rows = np.arange(len(pixels))
    no_duplicates = DuplicateClusters(rows, np.empty((0, 2), int), np.empty(0), rows)
    glyphs = replace(glyphs, find_copies=lambda threads=None: no_duplicates)
    return run_section(glyphs, section_name, **{"fractions": THREE_FRACTIONS} | settings)


def sample_pixels(rng, image_count, pixel_count=256, probability=0.5):
    return rng.random((image_count, pixel_count)) < probability


def sample_clusters(rng, cluster_indices, pixel_count=256, flip_probability=0.1):
    """Return a random centre for each of `cluster_indices`, with independently flipped pixels."""
    centres = sample_pixels(rng, cluster_indices.max() + 1, pixel_count)
    noise = sample_pixels(rng, len(cluster_indices), pixel_count, flip_probability)
    return centres[cluster_indices] ^ noise


def simulate_curve(rng, prefactor, exponent, max_size=400_000):
    sizes = (max_size * 10 ** (np.arange(-10, 1) / 3)).round().astype(int)
    query_counts = np.full(200, max_size // 200)
    rates = np.minimum(prefactor * sizes**-exponent, 0.9)
    errors = rng.binomial(query_counts[:, None], rates, (3, 200, len(sizes))).astype(float)
    errors[:, :, -1] = errors[0, :, -1]
    return LearningCurve(sizes, errors, query_counts)


def test_every_claim_has_a_control():
    for module_name in CONTROL_MODULES:
        importlib.import_module(module_name)
    assert controlled_claim_ids == set(CLAIMS_BY_ID)


@register_control("tenfold_error_ratio", "error_at_paper_size")
@pytest.mark.slow
def test_error_law_controls(rng):
    paper_law, shallow_law, steep_law, higher_law = (
        fit_error_laws(simulate_curve(rng, *parameters))
        for parameters in ((1.27, 0.4), (1.27, 0.3), (1.27, 0.5), (2, 0.4))
    )
    for failing in shallow_law, steep_law:
        assert_verdicts("tenfold_error_ratio", paper_law, failing)
    for failing in higher_law, steep_law:
        assert_verdicts("error_at_paper_size", paper_law, failing)


@register_control("correct_distance", "incorrect_distance")
@pytest.mark.slow
def test_mean_distance_controls(rng):
    """Noise gives about 100 pixels within a class, and the class centres add about 80."""
    labels = np.arange(300) % 3
    offsets = sample_pixels(rng, 3, 1024, 0.05)[labels]
    paper_like = sample_clusters(rng, 0 * labels, 1024, 0.06) ^ offsets
    results = [
        analyse_pixels(pixels, labels, "distances", fractions=[1])
        for pixels in (paper_like, sample_clusters(rng, labels, 1024, 0.15))
    ]
    assert_verdicts("correct_distance", *results)
    assert_verdicts("incorrect_distance", *results)


@register_control("correct_distance_shrinks_more")
@pytest.mark.slow
def test_distance_decrease_controls(rng):
    """Each pattern has one close partner, which small subsets lack."""
    pair_indices = np.arange(600) // 2
    same_class = sample_clusters(rng, pair_indices)
    holding = analyse_pixels(same_class, pair_indices % 2, "distances")
    labels = np.arange(600) % 2
    failing = analyse_pixels(same_class, labels, "distances")
    assert_verdicts("correct_distance_shrinks_more", holding, failing)


@pytest.mark.slow
def test_equal_decreases_in_pixels_do_not_confirm_the_claim(rng):
    """A class offset adds a constant to incorrect distances, so only relative decreases differ."""
    labels = np.arange(600) % 2
    pixels = sample_clusters(rng, np.arange(600) // 4)
    pixels[:, :64] = labels[:, None]
    result = analyse_pixels(pixels, labels, "distances")
    means = result.tables["distances"][["mean_correct", "mean_incorrect"]]
    correct_ratio, incorrect_ratio = means.iloc[-1] / means.iloc[0]
    assert correct_ratio < incorrect_ratio - 0.1
    assert get_verdict("correct_distance_shrinks_more", result) != HOLDS


@register_control("unstable_near_diagonal")
@pytest.mark.slow
def test_unstable_pattern_controls(rng):
    """Unstable patterns are in a cluster of mixed classes, or in styles that subsets miss."""
    labels = np.arange(900) % 2
    overlapping = sample_clusters(rng, np.where(np.arange(900) < 200, 2, labels))
    holding = analyse_pixels(overlapping, labels, "distances")
    style_indices = np.arange(900) % 100
    rare_styles = sample_clusters(rng, np.where(np.arange(900) < 600, style_indices + 2, labels))
    assert_verdicts(
        "unstable_near_diagonal", holding, analyse_pixels(rare_styles, labels, "distances")
    )


@pytest.mark.slow
def test_selection_alone_does_not_confirm_the_unstable_claim(rng):
    """With random labels no region is a boundary, yet unstable patterns have smaller margins."""
    result = analyse_pixels(sample_pixels(rng, 900), rng.integers(2, size=900), "distances")
    assert get_estimate("unstable_near_diagonal", result).value < 1
    assert get_verdict("unstable_near_diagonal", result) == FAILS


@register_control("incorrect_class_oscillates")
@pytest.mark.slow
def test_oscillation_controls(rng):
    """The other classes are equally near, or each class has one sibling that is always nearest."""
    labels = np.arange(800) % 4
    holding = analyse_pixels(
        sample_clusters(rng, 0 * labels, flip_probability=0.3), labels, "distances"
    )
    siblings = sample_clusters(rng, labels // 2) ^ sample_pixels(rng, 4, probability=0.1)[labels]
    failing = analyse_pixels(siblings, labels, "distances")
    assert_verdicts("incorrect_class_oscillates", holding, failing)


def add_label_noise(rng, labels, error_count):
    noisy_labels = labels.copy()
    class_count = labels.max() + 1
    noisy_labels[:error_count] += rng.integers(1, class_count, error_count)
    return noisy_labels % class_count


@register_control("outliers_fall")
@pytest.mark.slow
def test_outlier_decrease_controls(rng):
    """More data supplies missing styles, or surrounds each wrong label with its own style."""
    style_indices = np.arange(1500) % 100
    pixels = sample_clusters(rng, style_indices)
    holding = analyse_pixels(pixels, style_indices % 10, "outliers")
    failing = analyse_pixels(pixels, add_label_noise(rng, style_indices % 2, 100), "outliers")
    assert_verdicts("outliers_fall", holding, failing)


def test_no_outliers_in_a_small_sample_gives_a_nonzero_upper_bound(rng):
    style_indices = np.arange(300) % 20
    result = analyse_pixels(sample_clusters(rng, style_indices), style_indices % 2, "outliers")
    estimate = get_estimate("outliers_fall", result)
    assert estimate.value == 0 < estimate.high


@register_control("outliers_remain")
@pytest.mark.slow
def test_outlier_floor_controls(rng):
    """Excluding the paper's 0.024% takes over 16,000 patterns without an outlier."""
    labels = np.arange(18_000) % 4
    pixels = sample_clusters(rng, labels)
    noisy_labels = add_label_noise(rng, labels[:500], 10)
    holding = analyse_pixels(pixels[:500], noisy_labels, "outliers", fractions=[1])
    failing = analyse_pixels(pixels, labels, "outliers", fractions=[1], k=7)
    assert_verdicts("outliers_remain", holding, failing)


@register_control("outlier_fraction_of_errors")
@pytest.mark.slow
def test_outliers_per_error_controls(rng):
    """A wrong label is an outlier and causes one more error on average; overlap makes none."""
    labels = np.arange(3000) % 10
    pixels = sample_clusters(rng, labels)
    holding = analyse_pixels(pixels, add_label_noise(rng, labels, 200), "outliers", fractions=[1])
    failing = analyse_pixels(pixels[:500], rng.integers(2, size=500), "outliers", fractions=[1])
    assert_verdicts("outlier_fraction_of_errors", holding, failing)


@register_control("inpainting_improves")
@pytest.mark.slow
def test_inpainting_controls(rng):
    """Each pattern has one close partner, whose hole is similar, inverted or independent."""
    images = sample_clusters(rng, np.arange(400) // 2).reshape(-1, 16, 16)
    holes = images[::2, 4:12, 4:12].copy()
    results = []
    for partner_holes in holes, ~holes, rng.permutation(holes):
        images[::2, 4:12, 4:12] = partner_holes
        pixels = images.reshape(400, -1)
        labels = np.arange(400) % 2
        results.append(analyse_pixels(pixels, labels, "inpainting", inpainting={"hole": 0.5}))
    holding, failing, independent = results
    assert_verdicts("inpainting_improves", holding, failing)
    assert get_verdict("inpainting_improves", independent) != HOLDS


def sample_manifold(rng, dimension_count, image_count=16_500):
    """Return pixels that threshold random projections of a Gaussian of `dimension_count`."""
    directions = rng.normal(size=(dimension_count, 256)) / np.sqrt(dimension_count)
    thresholds = ndtri(rng.uniform(0.2, 0.8, 256))
    return rng.normal(size=(image_count, dimension_count)) @ directions > thresholds


@register_control("notmnist_lower_dimension")
@pytest.mark.slow
def test_intrinsic_dimension_controls(rng):
    low, high = (
        analyse_pixels(sample_manifold(rng, dimension_count), np.zeros(16_500, int), "shape")
        for dimension_count in (6, 8)
    )
    assert_verdicts("notmnist_lower_dimension", holding=(low, high), failing=(high, low))


def test_seed_variance_widens_the_interval():
    """Three seeds with no query variance give Student's interval with 2 degrees of freedom."""
    replicates = [np.full(2001, value) for value in (9.0, 10.0, 11.0)]
    estimate = summarise_replicates(average_seed_replicates(replicates))
    half_width = 4.303 / np.sqrt(3)
    assert estimate == pytest.approx((10, 10 - half_width, 10 + half_width), abs=0.35)
    assert summarise_replicates(average_seed_replicates(replicates[:1])) == (9, 9, 9)


@pytest.mark.slow
def test_figure_draws_the_judged_fit_with_an_added_fraction(mnist_glyphs):
    result = run_section(mnist_glyphs, "error_law", fractions=[0.3], seeds=[0, 1])
    table = result.tables["error_law"]
    added_point = table.set_index("prototypes").loc[1500]
    seed_errors = result.tables["error_curve"].query("fraction == 0.3")["error"]
    assert added_point["fitted"] and added_point["error"] == pytest.approx(seed_errors.mean())

    [axes] = figures.error_curve(FigureData(table, result, mnist_glyphs)).axes
    sizes, errors = axes.lines[0].get_data()
    assert (sizes[0], sizes[-1]) == (1075, 500_000)
    slope = np.polyfit(np.log10(sizes), np.log10(errors), 1)[0]
    assert 10**slope == pytest.approx(get_estimate("tenfold_error_ratio", result).value)
    assert -slope == pytest.approx(result.tables["error_fit"].set_index("law")["b"][JUDGED_LAW])
    assert [[832_612, 0.0054]] in [line.get_xydata().tolist() for line in axes.lines]


def test_evidence_is_a_figure_of_the_claims_section():
    for claim in CLAIMS_BY_ID.values():
        section = load_section(claim.section)
        figure_names = [item.name for item in (*section.figures, section.comparison) if item]
        assert claim.evidence in figure_names, claim.id


def test_untested_claims_have_a_reason_and_a_command_but_no_interval(mnist_glyphs):
    results = {
        "distances": Result(estimates={"correct": Estimate(100, 99, 101)}),
        "outliers": Result(estimates={"left": Estimate(0.2, 0.1, 0.3)}),
        "error_law": Result(not_possible="no image is misread"),
    }
    dataset = DatasetResult("digits", "mnist-5k", mnist_glyphs, results)
    table = build_claims_table([dataset]).set_index("id")
    assert table.loc["outliers_fall", ["verdict", "reason", "command"]].tolist() == [HOLDS, "", ""]
    untested = table.drop("outliers_fall")
    assert (untested["verdict"] == UNTESTED).all()
    assert untested[["ours", "low", "high"]].isna().all(axis=None)
    assert untested["command"].str.startswith("snakemake").all() and untested["reason"].all()
    for claim_id, expected in {
        "correct_distance": "need size: 32 and fit: stretch",
        "error_at_paper_size": "has 5,000 images, and the test needs 333,045",
        "tenfold_error_ratio": "no image is misread",
        "outlier_fraction_of_errors": "needs a setting k of 7",
        "inpainting_improves": "without the section inpainting",
        "notmnist_lower_dimension": "no preset of notMNIST",
    }.items():
        assert expected in table["reason"][claim_id]

    other_dataset = replace(dataset, name="other", results={})
    reason = build_claims_table([dataset, other_dataset])["reason"][0]
    assert "The set digits" in reason and "The set other" in reason
