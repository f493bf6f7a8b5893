"""Controls for the second paper's claims: synthetic data on which each must hold, or must fail."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from claim_controls import register_control
from glyphscope.papers.claims import FAILS, HOLDS, UNCLEAR, build_claims_table
from glyphscope.papers.margulis_values import PAPER_ERRORS, PAPER_KNEES, PAPER_PRESETS
from glyphscope.sections.classifiers import ClassifierSettings
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.pca import PcaSettings
from glyphscope.sections.plan import DatasetPlan
from glyphscope.sections.registry import load_all_sections
from glyphscope.stats.repeated_holdout import PooledSample
from glyphscope.steps.graph import STEPS_BY_KEY_TYPE

IMAGE_COUNT = 18_000
CLASSIFIERS = list(PAPER_ERRORS["MNIST"])
SEEDS = [0, 1, 2]
COMPONENT_COUNTS = [1, 2, 3, 5, 7, 10, 15, 20, 30, 40, 60, 100]


class SyntheticGlyphs:
    """The attributes of `Glyphs` that the second paper reads, with real-valued pixels."""

    summary = SimpleNamespace(synthetic=True)

    def __init__(self, pixels, labels):
        self.read_grey_images = pixels.astype(np.float32).__getitem__
        self.label_codes = labels.astype(int)
        self.classes = list(np.unique(labels))
        self.units = np.arange(len(labels))
        self.parts = np.where(self.units < 1000, "train", "test")

    def __len__(self):
        return len(self.units)


def analyse_dataset(
    glyphs, section_name, dataset_name="MNIST", models=CLASSIFIERS, analysis_name=None, **options
):
    """Run an analysis, and the steps that it needs unless `options` has `load_artifact`."""
    classifier_settings = ClassifierSettings(
        train_per_class=200,
        test_per_class=400,
        scalings=["plain"],
        models={"logistic": {"C": [10]}, "linear_svm": {"C": [1]}, "polynomial_svm": {"C": [10]}},
    )
    pca_settings = PcaSettings(
        components=options.get("components", COMPONENT_COUNTS), train=1000, test=3000
    )

    @cache
    def compute_artifact(key_type, key):
        return STEPS_BY_KEY_TYPE[key_type].function(store, key)

    store = SimpleNamespace(
        glyphs=glyphs,
        config={"classifiers": classifier_settings.model_dump(), "pca": pca_settings.model_dump()},
        get=options.get("load_artifact", lambda key: compute_artifact(type(key), key)),
    )
    preset = PAPER_PRESETS[dataset_name][0]
    plan = DatasetPlan._make([None] * len(DatasetPlan._fields))._replace(
        image_count=len(glyphs), seeds=SEEDS, models=models, preset=preset
    )
    section = load_all_sections()[section_name]
    analysis = section.get_analysis(analysis_name or section_name)
    settings = {"pca.margin": 0.01, "classifiers.max_iterations": 100}
    inputs = Inputs(glyphs, settings, 1, plan, analysis.needs, store.get)
    results = {section_name: section.get_function(analysis.name, "run")(inputs)}
    return SimpleNamespace(
        name=dataset_name, title=dataset_name, preset=preset, glyphs=glyphs, results=results
    )


def get_verdicts(*datasets):
    return build_claims_table(datasets).set_index("id")["verdict"]


def flip_labels(labels, rate, rng):
    return labels ^ (rng.random(len(labels)) < rate)


def make_checkerboard(square_count, noise_rate):
    """Return two classes on the squares of a board."""
    rng = np.random.default_rng(0)
    positions = rng.random((IMAGE_COUNT, 2))
    labels = (positions * square_count).astype(int).sum(axis=1) % 2
    return SyntheticGlyphs(positions, flip_labels(labels, noise_rate, rng))


def make_noisy_xor_clusters():
    """Return clusters that no line separates, with label noise that 3-NN does not average out."""
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], (IMAGE_COUNT, 2))
    pixels = signs + 0.1 * rng.standard_normal(signs.shape)
    return SyntheticGlyphs(pixels, flip_labels(signs[:, 0] == signs[:, 1], 0.2, rng))


def make_gaussian_classes(distance, dimension):
    """Return two spherical classes, for which a linear classifier is optimal."""
    rng = np.random.default_rng(0)
    labels = np.arange(IMAGE_COUNT) % 2
    pixels = rng.standard_normal((IMAGE_COUNT, dimension))
    pixels[:, 0] += distance * (labels - 0.5)
    return SyntheticGlyphs(pixels, labels)


@register_control("polynomial_svm_best", "knn_second")
@pytest.mark.slow
def test_ranking_holds_for_nonlinear_classes_and_fails_for_linear_ones():
    claim_ids = ["polynomial_svm_best", "knn_second"]
    nonlinear = analyse_dataset(make_noisy_xor_clusters(), "classifiers")
    linear = analyse_dataset(make_gaussian_classes(2, 20), "classifiers")
    assert set(get_verdicts(nonlinear)[claim_ids]) == {HOLDS}
    assert set(get_verdicts(linear)[claim_ids]) == {FAILS}


@pytest.mark.parametrize(
    ("square_count", "noise_rate", "expected"), [(10, 0, HOLDS), (2, 0.25, FAILS)]
)
@register_control("small_k_best")
def test_small_k_holds_for_fine_structure_and_fails_for_label_noise(
    square_count, noise_rate, expected
):
    glyphs = make_checkerboard(square_count, noise_rate)
    dataset = analyse_dataset(glyphs, "classifiers", models=["knn"])
    assert get_verdicts(dataset)["small_k_best"] == expected


@pytest.mark.parametrize(("distance", "expected"), [(6, HOLDS), (3, FAILS)])
@register_control("polynomial_svm_error_on_full_mnist")
def test_full_dataset_error_is_judged_against_three_percent(distance, expected):
    """The Bayes errors are 0.1% and 6.7%."""
    glyphs = make_gaussian_classes(distance, 1)
    glyphs = SyntheticGlyphs(
        np.c_[glyphs.read_grey_images(glyphs.units), np.full(IMAGE_COUNT, 5)], glyphs.label_codes
    )
    dataset = analyse_dataset(glyphs, "classifiers", analysis_name="whole_set")
    assert get_verdicts(dataset)["polynomial_svm_error_on_full_mnist"] == expected


def analyse_error_rates(dataset_name, error_rates):
    """Analyse simulated test losses, whose expected values by classifier are `error_rates`."""
    difficulties = np.random.default_rng(len(dataset_name)).random(IMAGE_COUNT)

    def simulate_result(key):
        test_rows = np.random.default_rng(key.seed).permutation(IMAGE_COUNT)[:9000]
        errors = (difficulties[test_rows] < error_rates[key.model]).astype(int).tolist()
        return {
            "train": 9000,
            "classes": 2,
            "hyperparameters": {"scaling": "plain", "setting": "", "grid": {"cv_error": []}},
            "converged": True,
            "wrong": errors,
            "test_rows": test_rows.tolist(),
            "by_k": {"k": [3], "cv_error": [0], "wrong": [errors]},
        }

    glyphs = make_gaussian_classes(1, 1)
    return analyse_dataset(glyphs, "classifiers", dataset_name, load_artifact=simulate_result)


TABLE_1_CLAIM_IDS = [
    *(f"{name}_error_on_{data}" for name in CLASSIFIERS for data in ("mnist", "notmnist")),
    "notmnist_harder",
    "notmnist_smaller_linear_gap",
]


@register_control(*TABLE_1_CLAIM_IDS)
@pytest.mark.slow
def test_table_1_claims_hold_at_the_papers_errors_and_fail_at_others():
    datasets = [analyse_error_rates(name, errors) for name, errors in PAPER_ERRORS.items()]
    assert set(get_verdicts(*datasets)[TABLE_1_CLAIM_IDS]) == {HOLDS}
    table = datasets[1].results["classifiers"].tables["classifiers"].set_index("classifier")
    assert table["paper_error"].to_dict() == PAPER_ERRORS["notMNIST"]

    # These make MNIST the harder set, and give it the smaller linear gap.
    mnist_errors = {name: error + 0.05 for name, error in PAPER_ERRORS["notMNIST"].items()}
    notmnist_errors = {"logistic": 0.08, "linear_svm": 0.1, "polynomial_svm": 0.03, "knn": 0.05}
    other_verdicts = get_verdicts(
        analyse_error_rates("MNIST", mnist_errors),
        analyse_error_rates("notMNIST", notmnist_errors),
    )
    assert set(other_verdicts[TABLE_1_CLAIM_IDS]) == {FAILS}


@cache
def make_classes_with_knee(knee):
    """Return classes that the first `knee` principal components separate, and fewer do not."""
    rng = np.random.default_rng(0)
    labels = np.arange(IMAGE_COUNT) % 2
    pixels = rng.standard_normal((IMAGE_COUNT, 100))
    pixels[:, knee - 1] += 3 * (labels - 0.5)
    pixels[:, : knee - 1] *= 4
    return SyntheticGlyphs(pixels, labels)


@pytest.mark.slow
@pytest.mark.parametrize("dataset_name", PAPER_KNEES)
@pytest.mark.parametrize(("factor", "expected"), [(0.4, FAILS), (1, HOLDS), (2.5, FAILS)])
@register_control("component_count_on_mnist", "component_count_on_notmnist")
def test_knee_holds_only_near_the_papers_value(dataset_name, factor, expected):
    true_knee = round(factor * PAPER_KNEES[dataset_name] * 0.9)
    dataset = analyse_dataset(make_classes_with_knee(true_knee), "pca", dataset_name, ["logistic"])
    assert get_verdicts(dataset)[f"component_count_on_{dataset_name.lower()}"] == expected
    assert true_knee / 1.5 < dataset.results["pca"].estimates["knee"].value < 1.5 * true_knee


@pytest.mark.slow
@pytest.mark.parametrize("components", [[40, 100], [2, 100], [10, 15, 20]])
def test_knee_is_unclear_if_the_sweep_cannot_locate_it(components):
    glyphs = make_classes_with_knee(18)
    dataset = analyse_dataset(glyphs, "pca", models=["logistic"], components=components)
    assert get_verdicts(dataset)["component_count_on_mnist"] == UNCLEAR


@pytest.mark.slow
@pytest.mark.parametrize(("notmnist_decay", "expected"), [(0.8, HOLDS), (0.95, FAILS)])
@register_control("notmnist_larger_leading_components")
def test_leading_components_follow_the_spectrum(notmnist_decay, expected):
    datasets = []
    for name, decay in ("MNIST", 0.9), ("notMNIST", notmnist_decay):
        variances = decay ** np.arange(0, 20, 2)
        pixels = np.random.default_rng(0).standard_normal((IMAGE_COUNT, 10)) * np.sqrt(variances)
        glyphs = SyntheticGlyphs(pixels, np.arange(IMAGE_COUNT) % 2)
        datasets.append(analyse_dataset(glyphs, "pca", name, ["logistic"], components=[2]))
        share = datasets[-1].results["pca"].estimates["leading_share"]
        assert share.value == pytest.approx(variances[:3].sum() / variances.sum(), abs=0.02)
    assert get_verdicts(*datasets)["notmnist_larger_leading_components"] == expected


def simulate_coverage(image_count, group_size, draw_deviation, trial_count, seed_count=3):
    """Return the coverage of an error of 10%, and the mean width, for 600 test images a draw.

    Most of a loss is a property of the image and its group. `draw_deviation` is the standard
    deviation of the error between training samples.
    """
    rng = np.random.default_rng(0)
    units = np.arange(image_count) // group_size
    intervals = []
    for _ in range(trial_count):
        is_shared = rng.random(image_count) < 0.3
        difficulties = np.where(
            is_shared, rng.random(units[-1] + 1)[units], rng.random(image_count)
        )
        rows = [rng.choice(image_count, 600, replace=False) for _ in range(seed_count)]
        thresholds = 0.1 + draw_deviation * rng.standard_normal((seed_count, 1))
        is_redrawn = rng.random((seed_count, 600)) < 0.2
        errors = np.where(is_redrawn, rng.random(is_redrawn.shape), difficulties[rows]) < thresholds
        intervals.append(PooledSample.from_draws(rows, units).estimate_rate(errors.ravel()))
    _, low, high = np.transpose(intervals)
    return np.mean((low < 0.1) & (high > 0.1)), np.mean(high - low)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("image_count", "group_size", "draw_deviation"),
    [(600, 1, 0), (3600, 1, 0), (3600, 40, 0), (3600, 1, 0.012)],
)
def test_pooled_interval_covers_the_error(image_count, group_size, draw_deviation):
    coverage, _ = simulate_coverage(image_count, group_size, draw_deviation, trial_count=400)
    assert 0.92 <= coverage < 0.995


def test_interval_widens_if_the_draws_disagree():
    sample = PooledSample.from_draws(np.arange(3000).reshape(3, -1), np.arange(3000))
    similar, different = (
        sample.estimate_rate((np.arange(1000) < np.array(counts)[:, None]).ravel())
        for counts in ([100, 100, 100], [50, 100, 150])
    )
    assert similar.value == different.value
    assert (
        different.low < 0.05 < 0.085 < similar.low and similar.high < 0.115 < 0.15 < different.high
    )
