"""The label check on independent errors, junk, rare classes and confusable classes."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import glyphscope
from glyphscope.io.presets import LETTER_FONTS, PRESETS
from glyphscope.io.readers import read_batches
from glyphscope.io.source import Source
from glyphscope.label_issues.estimate import estimate_label_issues
from glyphscope.recognisers import shape
from glyphscope.recognisers.shape import compute_shape_features
from glyphscope.recognisers.task import Predictions, TrainingTask, concat_folds

pytestmark = pytest.mark.slow


def audit_labels(images, labels, writers=None, **settings):
    """Return the `suspects` table in input order, the `label_noise` row and the audit."""
    glyphs = glyphscope.load(images, labels, writers, **settings)
    result = glyphscope.audit(glyphs, analyses=["suspects"])
    table = result.tables["suspects"].set_index("row").sort_index()
    return table, result.tables["label_noise"].iloc[0], result


def flip_labels(truth, flip_count):
    labels = truth.copy()
    labels[:flip_count] = (
        truth[:flip_count] + np.random.default_rng(0).integers(1, 10, flip_count)
    ) % 10
    return labels


@pytest.fixture(scope="module")
def mnist_subset(mnist_arrays):
    return tuple(array[:2000] for array in mnist_arrays)


@pytest.mark.parametrize("noise_type", ["at random", "to look-alikes"])
def test_flipped_labels_are_ranked_flagged_and_counted(mnist_subset, noise_type):
    images, truth = mnist_subset
    labels = flip_labels(truth, 80)
    if noise_type == "to look-alikes":
        neighbors = glyphscope.neighbors(glyphscope.load(images, truth).bits, truth, k=1)
        labels[:80] = truth[neighbors.incorrect_index[:80]]
    table, noise, _ = audit_labels(images, labels)
    is_called = table["kind"] == "wrong label"
    assert average_precision_score(labels != truth, table["score"]) > 0.93
    assert np.mean(table["suggested"][:80] == truth[:80].astype(str)) > 0.9
    assert is_called.equals(table["probability"] >= 0.8)
    assert is_called[:80].sum() > max(55, 0.9 * is_called.sum())
    assert np.mean(table["kind"][80:] == "fine") > 0.95
    assert 65 < noise["estimate"] < 95 and 50 < noise["low"] <= 80 <= noise["high"] < 110
    assert table["probability"].sum() == pytest.approx(noise["estimate"], abs=1)


def test_clean_labels_yield_few_issues(mnist_subset):
    table, noise, result = audit_labels(*mnist_subset)
    assert np.sum(table["kind"] == "wrong label") <= 4 and noise["high"] < 15
    assert "do not distinguish" not in str(result.findings)


@pytest.mark.parametrize("class_count", [2, 10])
def test_shuffled_labels_yield_no_estimate(mnist_subset, class_count):
    table, noise, result = audit_labels(
        mnist_subset[0][:600], mnist_subset[1][600:1200] % class_count
    )
    assert np.isnan(noise["estimate"]) and table["probability"].isna().all()
    assert "wrong label" not in set(table["kind"]) and "cannot be counted" in str(result.findings)


def test_junk_and_conflicting_duplicates_are_detected(mnist_subset):
    images = mnist_subset[0].copy()
    labels = mnist_subset[1].copy()
    images[:30] = np.random.default_rng(0).integers(256, size=(30, 28, 28))
    images[30:33] = 0
    images[33:36] = 255
    images[36] = images[37]
    labels[36] = (labels[37] + 1) % 10
    images[38:42] = images[42]
    labels[38:42] = labels[42]
    labels[38] = (labels[42] + 1) % 10
    table, noise, _ = audit_labels(images, labels, ink="light")
    kinds = table["kind"]
    assert np.mean(kinds[:30] == "junk") > 0.85 and set(kinds[30:36]) == {"junk"}
    assert set(kinds[36:39]) == {"conflicting duplicates"} and set(kinds[39:43]) == {"fine"}
    assert "junk" not in set(kinds[36:]) and noise["estimate"] < 10


def test_class_of_solid_glyphs_is_not_junk(mnist_subset):
    images = mnist_subset[0][:500].copy()
    labels = mnist_subset[1][:500]
    images[labels == 0] = np.pad(np.full((6, 6), 255), 11)
    assert "junk" not in set(audit_labels(images, labels)[0]["kind"])


def test_stretched_stroke_is_not_junk(mnist_subset):
    images = mnist_subset[0][:500].copy()
    labels = mnist_subset[1][:500]
    stroke_rows, solid_rows = np.split(np.flatnonzero(labels == 1)[:6], [4])
    images[stroke_rows] = np.pad(np.full((20, 3), 255), ((4, 4), (12, 13)))
    images[stroke_rows, 4, 12] = 0
    images[solid_rows] = 255
    kinds = audit_labels(images, labels, fit="stretch", ink="light")[0]["kind"]
    assert np.flatnonzero(kinds == "junk").tolist() == solid_rows.tolist()


def test_rare_classes_are_not_flagged(mnist_arrays):
    rows = np.hstack(
        [np.flatnonzero(mnist_arrays[1] == digit)[: 6 if digit % 2 else 300] for digit in range(10)]
    )
    images = mnist_arrays[0][rows]
    labels = mnist_arrays[1][rows]
    labels[:20] = 4  # makes the fitted noise rate nonzero
    kinds = audit_labels(images, labels)[0]["kind"]
    assert np.sum(kinds[labels % 2 == 1] == "wrong label") <= 1
    assert np.sum(kinds[:20] == "wrong label") >= 8 and np.sum(kinds[:20] == "fine") <= 2


def test_class_dominated_by_one_group_is_not_flagged(mnist_subset):
    images, labels = mnist_subset
    class_rows = np.flatnonzero(labels == 9)
    writers = np.arange(2000) % 30
    writers[class_rows[3:]] = 0
    table, noise, _ = audit_labels(images, labels, writers)
    assert np.mean(table["kind"][class_rows] == "fine") > 0.85 and noise["estimate"] < 10


def test_issues_are_estimated_without_recogniser_predictions(mnist_subset):
    images, truth = mnist_subset
    glyphs = glyphscope.load(images, flip_labels(truth, 60))
    issues = estimate_label_issues(glyphs, compute_shape_features(glyphs, 1), {}, 1)
    assert 45 < issues.wrong_labels[0] < 80 and np.sum(issues.corrected != truth) < 25


@pytest.mark.parametrize("stride", [2, 4])
def test_confusable_classes_are_reported(mnist_subset, stride):
    labels = mnist_subset[1].astype(str)
    labels[np.flatnonzero(labels == "0")[::stride]] = "O"
    table, noise, result = audit_labels(mnist_subset[0], labels)
    assert "do not distinguish “0” and “O”." in str(result.findings)
    assert np.mean(table["kind"][mnist_subset[1] == 0] == "fine") > 0.97 and noise["estimate"] < 10


def test_case_pairs_with_equal_shape_are_not_flagged():
    source = Source(PRESETS["fonts"].path, characters="cCoOsSxX", variants=6, fonts=LETTER_FONTS)
    batches = list(read_batches(source))
    images = np.concatenate([batch.images for batch in batches])
    labels = np.concatenate([batch.labels for batch in batches])
    table = audit_labels(images, labels)[0]
    # The rate is 0.07 to 0.10, depending on the arbitrary signs of the principal axes.
    assert np.mean(table["suggested"] != labels) < 0.12
    assert np.mean(table["kind"] == "wrong label") <= 0.002


def test_reviewed_labels_are_excluded_from_count_and_review(mnist_subset):
    glyphs = glyphscope.load(mnist_subset[0], flip_labels(mnist_subset[1], 40))
    glyphs.labelled.decided.loc[:29, "correction"] = "keep"
    glyphs.summary.digests["corrections"] = "placeholder digest"
    result = glyphscope.audit(glyphs, analyses=["suspects"])
    table = result.tables["suspects"].sort_values("row")
    noise = result.tables["label_noise"].iloc[0]
    assert set(table["kind"][:30]) == {"fine"} and not table["probability"][:30].any()
    assert result.tables["review"]["row"].min() == 30 and 6 < noise["estimate"] < 18
    assert "beside the 30 that you have kept" in str(result.findings)


def test_predictions_reduce_the_error_only_if_accurate_and_held_out(mnist_subset):
    truth = mnist_subset[1][:1000]
    labels = flip_labels(truth, 50)
    glyphs = glyphscope.load(mnist_subset[0][:1000], labels)
    all_rows = np.arange(1000)
    features = compute_shape_features(glyphs, 1)
    rng = np.random.default_rng(0)
    task = TrainingTask("shape", {}, glyphs, lambda: features, all_rows, labels, all_rows, 0, 1)

    def predict_fold(test):
        train = np.setdiff1d(all_rows, test)
        probabilities = shape.run(replace(task, train=train, labels=labels[train], test=test))
        return Predictions.from_probabilities(glyphs, test, probabilities)

    def simulate_predictions(accuracy, rows=all_rows):
        predicted = np.where(rng.random(1000) < accuracy, truth, rng.integers(10, size=1000))
        return Predictions.from_probabilities(glyphs, rows, np.eye(10)[predicted[rows]])

    def compute_squared_error(**extra_predictions):
        issues = estimate_label_issues(
            glyphs, features, {"shape": shape_predictions, **extra_predictions}, 1
        )
        return np.sum((issues.probability - (labels != truth)) ** 2)

    shape_predictions = concat_folds(map(predict_fold, np.array_split(all_rows, 5)))
    baseline_error = compute_squared_error()
    in_sample_predictions = Predictions.from_probabilities(glyphs, all_rows, np.eye(10)[labels])
    assert compute_squared_error(in_sample=in_sample_predictions) == baseline_error
    assert compute_squared_error(accurate=simulate_predictions(1)) < baseline_error / 2
    error = compute_squared_error(
        chance=simulate_predictions(0),
        weak=simulate_predictions(0.5),
        partial=simulate_predictions(0.7, all_rows[::3]),
    )
    assert error < baseline_error + 1.5
