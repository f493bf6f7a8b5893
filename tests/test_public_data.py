"""Compare results on the full public datasets with independently obtained values."""

import numpy as np
import pandas as pd
import pytest

import glyphscope
import studies
from benchmarks import pairs
from glyphscope.io.readers import read_batches
from glyphscope.io.source import Source
from glyphscope.papers.classifiers import CLASSIFIERS, ClassifierData
from glyphscope.recognisers.shape import compute_shape_features, fit_shape_model
from glyphscope.utils.paths import get_user_cache_directory

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def notmnist(public_data):
    """notMNIST-small, whose archive contains two empty files."""
    with pytest.warns(UserWarning, match="skipped 2"):
        return glyphscope.load(next((public_data / "notmnist").glob("notMNIST_small*.tar.gz")))


def test_euclidean_1nn_reproduces_the_published_309_errors(public_data):
    batches = list(read_batches(Source(public_data / "mnist")))
    images = np.concatenate([batch.images for batch in batches])
    pixels = images.reshape(70_000, -1) / np.float32(256)
    labels = np.concatenate([batch.labels for batch in batches]).astype(int)
    data = ClassifierData(pixels[:60_000], labels[:60_000], pixels[60_000:], 1)
    error_rows = np.flatnonzero(CLASSIFIERS["knn"](data, [{"k": 1}])[0][0] != labels[60_000:])
    assert len(error_rows) == 309 and error_rows[:5].tolist() == [115, 195, 241, 268, 300]


@pytest.mark.parametrize(
    ("fit", "expected_error", "correct_distance", "incorrect_distance"),
    [("stretch", 0.029, 110, 179), ("aspect", 0.0395, 89, 140), ("frame", 0.036, 45, 72)],
)
def test_mnist_statistics_match_bilinear_resize_reference(
    public_data, fit, expected_error, correct_distance, incorrect_distance
):
    glyphs = glyphscope.load(public_data / "mnist", fit=fit)
    result = glyphscope.neighbors(glyphs.bits, glyphs.labels, k=1)
    assert result.error.mean() == pytest.approx(expected_error, rel=0.05)
    assert result.correct_distance.mean() == pytest.approx(correct_distance, rel=0.03)
    assert result.incorrect_distance.mean() == pytest.approx(incorrect_distance, rel=0.03)


def test_notmnist_size_classes_and_error(notmnist):
    assert len(notmnist) == 18_724 and "".join(np.unique(notmnist.labels)) == "ABCDEFGHIJ"
    assert glyphscope.neighbors(notmnist.bits, notmnist.labels, k=1).error.mean() < 0.159


@pytest.mark.parametrize(
    ("name", "max_error"),
    [
        ("more/chars74k-2000.zip", 0.5),
        ("more/meter-digits.zip", 0.3),
        ("more/kmnist", 0.09),
        ("more/hijja-12000.npz", 0.55),
    ],
)
def test_1nn_error_is_bounded_on_photographs_and_low_contrast_images(public_data, name, max_error):
    if not (public_data / name).exists():
        pytest.skip(f"{name} is not in GLYPHSCOPE_TEST_DATA")
    glyphs = glyphscope.load(public_data / name)
    assert glyphscope.neighbors(glyphs.bits, glyphs.labels, k=1).error.mean() < max_error
    assert np.isin(np.bitwise_count(glyphs.bits).sum(axis=1), (0, 1024)).mean() < 0.005


def test_mnist_preset_runs_from_a_prepopulated_cache(public_data, tmp_path, monkeypatch):
    (tmp_path / "cache" / "data").mkdir(parents=True)
    (tmp_path / "cache" / "data" / "mnist").symlink_to(public_data / "mnist")
    (tmp_path / "cache" / "compiled").symlink_to(get_user_cache_directory() / "compiled")
    monkeypatch.setenv("GLYPHSCOPE_CACHE", str(tmp_path / "cache"))
    mnist = {"name": "mnist", "preset": "mnist", "groups": str(public_data / "qmnist-labels")}
    studies.write_config(tmp_path, datasets=[mnist], seeds=[0], fractions=[1])
    studies.run_snakemake(tmp_path, "error_law")
    last_row = pd.read_csv(tmp_path / "results/mnist/tables/error_curve.csv").iloc[-1]
    assert last_row[["error", "error_strict"]].tolist() == pytest.approx([0.038, 0.045], rel=0.05)
    error_fit = pd.read_csv(tmp_path / "results/mnist/tables/error_fit.csv")
    assert error_fit["b"][0] == pytest.approx(0.34, abs=0.03)


def test_forecast_interval_covers_error_after_a_plateau(notmnist):
    """Ridge regression improves little until it has more images than pixels."""
    rows = np.random.default_rng(0).permutation(len(notmnist))
    recognisers = {
        "ridge": {"estimator": "sklearn.linear_model.RidgeClassifier"},
        "shape": {"folds": 2, "curve": False},  # always trained, and not under test here
    }

    def get_last_ridge_row(subset, name):
        glyphs = glyphscope.load(notmnist.images[subset], notmnist.labels[subset])
        result = glyphscope.audit(glyphs, analyses=[name], recognisers=recognisers, seeds=[0])
        return result.tables[name].query("recogniser == 'ridge'").iloc[-1]

    subsets = rows[:4500].reshape(3, -1)
    forecasts = [get_last_ridge_row(subset, "recogniser_forecast") for subset in subsets]
    measured_error = get_last_ridge_row(rows[:15_000], "recognisers")["error"]
    assert all(forecast["low"] < measured_error < forecast["high"] for forecast in forecasts)
    # One forecast has a standard deviation of about 11% between draws.
    mean_forecast = np.mean([forecast["error"] for forecast in forecasts])
    assert mean_forecast == pytest.approx(measured_error, rel=0.15)


def test_an_easy_training_set_generalises_to_shifted_images(public_data):
    """Nearly all synthetic letters are easy. An exact fit of all 4,200 errs on 8.1% of notMNIST."""
    with pytest.warns(UserWarning, match="skipped 2"):
        reference, field = pairs.load_pair(public_data, "Rendered letters to notMNIST")
    rows = np.arange(len(reference))
    features = compute_shape_features(reference, 1)
    model = fit_shape_model(reference, features, rows, reference.label_codes, seed=0)
    predicted = model.predict_proba(compute_shape_features(field, 1, reference)).argmax(axis=1)
    assert np.mean(predicted != field.label_codes) < 0.087
