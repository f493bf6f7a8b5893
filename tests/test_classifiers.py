import numpy as np
import pytest
from sklearn.decomposition import PCA

import files
import glyphscope
import in_process
from benchmarks import tuning as sklearn_models
from glyphscope.model_selection import class_samples
from glyphscope.papers import classifiers, experiments
from glyphscope.papers.classifiers import CLASSIFIERS, ClassifierData
from glyphscope.papers.pca import fit_principal_axes
from glyphscope.sections.classifiers import ClassifierSettings
from glyphscope.sections.pca import pca
from glyphscope.sections.pca.spectrum import tabulate_spectrum
from glyphscope.stats.repeated_holdout import PooledSample

SKLEARN_FACTORIES = {
    "logistic": lambda C: sklearn_models.make_logistic(C, tol=1e-7),
    "linear_svm": lambda C: sklearn_models.make_linear_svm(C, dual=False, tol=1e-7),
    "polynomial_svm": sklearn_models.make_polynomial_svm,
    "polynomial_svm_constant": lambda C: sklearn_models.make_polynomial_svm(C, coef0=1),
    "knn": sklearn_models.make_knn,
}


@pytest.fixture(scope="module")
def classifier_data(mnist_arrays):
    pixels = mnist_arrays[0][:1600].reshape(1600, -1)
    train, test = experiments.scale_features("plain", pixels[:1000], pixels[1000:])
    return ClassifierData(train, mnist_arrays[1][:1000], test, 100)


@pytest.mark.slow
@pytest.mark.parametrize("name", SKLEARN_FACTORIES)
def test_predictions_match_sklearn(classifier_data, name):
    is_selected = classifier_data.labels < 6  # scikit-learn's time is quadratic in the class count
    classifier_data = classifier_data._replace(
        train=classifier_data.train[is_selected], labels=classifier_data.labels[is_selected]
    )
    values = [1, 4] if name == "knn" else [0.3, 30]
    predictions, converged = CLASSIFIERS[name](
        classifier_data, [{"k" if name == "knn" else "C": value} for value in values]
    )
    assert converged.all()
    for value, actual in zip(values, predictions, strict=True):
        reference = SKLEARN_FACTORIES[name](value).fit(
            classifier_data.train, classifier_data.labels
        )
        assert np.sum(actual != reference.predict(classifier_data.test)) <= 1


@pytest.mark.slow
def test_working_set_svm_matches_sklearn(classifier_data, monkeypatch):
    monkeypatch.setattr(classifiers, "_INITIAL_WORKING_SET_SIZE", 5)
    [actual], _ = classifiers.fit_predict_large_polynomial_svm(classifier_data, [{"C": 3}])
    expected = (
        sklearn_models.make_polynomial_svm(3)
        .fit(classifier_data.train, classifier_data.labels)
        .predict(classifier_data.test)
    )
    assert np.sum(actual != expected) <= 1


def test_iteration_limit_reports_non_convergence(classifier_data):
    assert not CLASSIFIERS["logistic"](classifier_data._replace(max_iterations=1), [{"C": 100}])[
        1
    ].any()


@pytest.mark.parametrize("scaling", ["plain", "centred", "standardised", "normalised"])
def test_scaling_is_independent_of_test_images(classifier_data, scaling):
    train, test = experiments.scale_features(scaling, classifier_data.train, classifier_data.test)
    train_with_outliers, test_with_outliers = experiments.scale_features(
        scaling,
        classifier_data.train,
        np.vstack([classifier_data.test[:1], 9 * classifier_data.test]),
    )
    np.testing.assert_array_equal(train, train_with_outliers)
    np.testing.assert_array_equal(test[0], test_with_outliers[0])
    assert np.square(train).sum(axis=1).mean() == pytest.approx(1, rel=1e-4)


def test_cross_validation_selects_the_better_penalty(classifier_data):
    settings = {"model": {"C": [1e-4, 10]}, "scalings": ["plain"], "folds": 2, "max_iterations": 50}
    sample = experiments.LabelledFeatures(classifier_data.train[:, ::5], classifier_data.labels)
    selected = experiments.select_hyperparameters("logistic", settings, sample, np.arange(1000))
    assert selected["values"] == {"C": 10}


@pytest.mark.slow
@pytest.mark.parametrize("split_name", ["plain", "strict"])
def test_seeds_differ_and_never_test_on_the_tuning_sample(mnist_glyphs, split_name):
    rows = np.r_[0:5000:10, 0:5000:100]  # a tenth of the images occur twice
    groups = np.random.default_rng(0).integers(24, size=len(rows))
    glyphs = in_process.load_from_bits(mnist_glyphs.bits[rows], mnist_glyphs.labels[rows], groups)
    settings = ClassifierSettings().model_dump() | {"model": {"k": [3]}, "scalings": ["plain"]}
    tuning = experiments.tune_classifier(glyphs, "knn", split_name, settings)
    test_rows = [
        experiments.evaluate_classifier(glyphs, "knn", split_name, seed, tuning, settings)[
            "test_rows"
        ]
        for seed in range(4)
    ]
    assert len(set(map(frozenset, test_rows))) > 2 and len(tuning["rows"]) > 100
    for codes in glyphs.get_exclusion_keys("row" if split_name == "plain" else "group"):
        assert not set(codes[tuning["rows"]]) & set(codes[np.concatenate(test_rows)])


@pytest.mark.slow
def test_splits_are_class_balanced_and_disjoint(mnist_glyphs):
    bits = mnist_glyphs.bits[np.arange(5000) // 2 * 2]
    groups = np.random.default_rng(0).integers(60, size=5000)
    glyphs = in_process.load_from_bits(bits, mnist_glyphs.labels, groups)
    plain_split = class_samples.make_random_split(glyphs, 100, 20)
    assert set(np.bincount(glyphs.label_codes[plain_split.train])) == {100}
    assert set(np.bincount(glyphs.label_codes[plain_split.test])) == {20}
    assert not set(plain_split.train) & set(plain_split.test)
    assert len(class_samples.make_random_split(glyphs, 1500, 300).test) == 830
    strict_split = class_samples.make_strict_split(glyphs, 100, 20)
    assert len(strict_split.test) == 200
    for key in glyphs.group_codes, glyphs.copies:
        assert not set(key[strict_split.train]) & set(key[strict_split.test])
    assert len(set(zip(groups[strict_split.train], strict_split.fold_order, strict=True))) == len(
        set(groups[strict_split.train])
    )
    clusters = glyphs.copies[strict_split.train]
    assert len(set(zip(clusters, strict_split.fold_order, strict=True))) == len(set(clusters))


@pytest.mark.slow
def test_whole_set_svm_uses_the_predefined_split(tmp_path, mnist_arrays):
    """10% of the test labels are corrupted, so the error rate identifies the test images."""
    images, labels = mnist_arrays[0][:900], mnist_arrays[1][:900].copy()
    labels[870:] = (labels[870:] + 1) % 10
    files.write_idx(tmp_path, images[:600], labels[:600], "train")
    files.write_idx(tmp_path, images[600:], labels[600:], "t10k")
    models = dict.fromkeys(["logistic", "linear_svm", "knn"]) | {"polynomial_svm": {"C": [3]}}
    settings = {"models": models, "scalings": ["plain"], "train_per_class": 10}

    def run_audit(glyphs, *dataset_names):
        classifier_settings = settings | {"on_whole_set": list(dataset_names)}
        return glyphscope.audit(
            glyphs, name="a", analyses=["classifiers"], classifiers=classifier_settings
        )

    [row] = run_audit(glyphs := glyphscope.load(tmp_path), "a").tables["whole_set"].itertuples()
    pixels = images.reshape(900, -1).astype(float)
    pixels /= np.sqrt(np.square(pixels[:600]).sum(axis=1).mean())
    reference = sklearn_models.make_polynomial_svm(3).fit(pixels[:600], labels[:600])
    assert (row.train, row.test, row.converged) == (600, 300, True)
    assert row.error == pytest.approx(
        1 - reference.score(pixels[600:], labels[600:]), abs=1.1 / 300
    )
    assert "whole_set" not in run_audit(glyphs).tables
    unsplit_audit = run_audit(glyphscope.load(images, labels), "a")
    assert unsplit_audit.tables["whole_set"].empty
    assert "needs train and test parts" in unsplit_audit.findings["classifiers"][-1]
    with pytest.raises(glyphscope.InputError, match="no data set is called `b`"):
        run_audit(glyphs, "b")


@pytest.mark.parametrize("image_count", [100, 1000])
def test_pca_matches_sklearn(classifier_data, image_count):
    axes = fit_principal_axes(classifier_data.train[:image_count])
    reference = PCA(30, svd_solver="full").fit(classifier_data.train[:image_count])
    np.testing.assert_allclose(
        tabulate_spectrum([axes.variances])["share"], reference.explained_variance_ratio_, rtol=1e-3
    )
    np.testing.assert_allclose(
        axes.transform(classifier_data.test, 3),
        reference.transform(classifier_data.test)[:, :3],
        atol=1e-3,
    )


def test_minimum_component_count_pools_the_seeds():
    seed_sweeps = [
        {
            "components": [5, 10, 20, rank],
            "converged": [True] * 4,
            "wrong": np.arange(1000) < np.array(error_counts)[:, None],
        }
        for rank, error_counts in ((38, [400, 118, 100, 104]), (37, [400, 100, 100, 104]))
    ]
    sample = PooledSample.from_draws([np.arange(1000)] * 2, np.arange(1000))
    table = pca.tabulate_accuracies({"knn": pca.pool_sweeps(seed_sweeps)}, sample)
    assert table["components"].tolist() == [5, 10, 20, 37]
    assert table["accuracy"].tolist() == pytest.approx([0.6, 0.891, 0.9, 0.896])
    assert pca.find_min_components(table, 0.01)["components"].tolist() == [10]
