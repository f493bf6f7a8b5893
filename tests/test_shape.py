from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from scipy.special import softmax
from sklearn.kernel_ridge import KernelRidge

import glyphscope
from glyphscope.artifacts import ALL, HALF, TrainingKey
from glyphscope.model_selection.stratify import make_group_folds
from glyphscope.preprocessing.features import (
    compute_gradient_features,
    compute_patch_features,
    fit_patch_filters,
    remove_slant,
    resize_full_frame,
)
from glyphscope.recognisers import cross_validation, kernel_ridge, shape
from glyphscope.recognisers.ensemble import combine_predictions, fit_ensemble_weight
from glyphscope.recognisers.kernel_ridge import fit_kernel_ridge, predict_kernel_ridge
from glyphscope.recognisers.shape import compute_shape_features
from glyphscope.recognisers.task import Predictions, TrainingTask


def make_blobs(point_count, class_count, noise, dimension_count=20):
    """Return synthetic Gaussian clusters around random centres, and their labels."""
    rng = np.random.default_rng(0)
    labels = np.arange(point_count) % class_count
    points = rng.normal(size=(class_count, dimension_count))[labels]
    return (points + noise * rng.normal(size=points.shape)).astype(np.float32), labels


def compute_error_rate(probabilities, labels):
    return (probabilities.argmax(axis=1) != labels).mean()


@pytest.fixture(scope="module")
def features_and_labels(mnist_arrays):
    glyphs = glyphscope.load(*mnist_arrays, ink="light", threads=1)
    order = np.random.default_rng(0).permutation(len(glyphs))
    return compute_shape_features(glyphs, 1)[order], glyphs.label_codes[order]


@pytest.mark.parametrize("has_landmarks", [False, True])
def test_kernel_ridge_and_leave_one_out_scores_match_sklearn(has_landmarks):
    points, labels = make_blobs(60, 3, 1)
    points = points / 6
    targets = np.eye(3)[labels]
    arguments = kernel_ridge.GaussianKernel(0.5, 0.1), points, labels, 3, 5
    model = (
        kernel_ridge.fit_nystrom_ridge(*arguments, points)
        if has_landmarks
        else kernel_ridge.fit_exact_ridge(*arguments)
    )
    reference = KernelRidge(0.1, kernel="rbf", gamma=0.5)
    tolerance = 1e-2 if has_landmarks else 1e-4
    expected = reference.fit(points, targets).predict(points)
    np.testing.assert_allclose(model.compute_scores(points), expected, atol=tolerance)
    for row, scores in zip(range(55, 60), model.leave_one_out_scores, strict=True):
        reference.fit(np.delete(points, row, 0), np.delete(targets, row, 0))
        np.testing.assert_allclose(scores, reference.predict(points[[row]])[0], atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("noise_rate", [0, 0.05])
def test_mnist_error_is_low_under_label_noise(features_and_labels, noise_rate):
    points, true_labels = features_and_labels
    rng = np.random.default_rng(1)
    wrong_labels = (true_labels + rng.integers(1, 10, len(true_labels))) % 10
    labels = np.where(rng.random(len(true_labels)) < noise_rate, wrong_labels, true_labels)
    probabilities = predict_kernel_ridge(points[1000:], labels[1000:], points[:1000], 10, 0)
    assert compute_error_rate(probabilities, true_labels[:1000]) < 0.016
    assert probabilities.min() > 0


def test_probabilities_are_calibrated_where_classes_overlap():
    points, labels = make_blobs(6000, 8, 2)
    probabilities = predict_kernel_ridge(points[:3000], labels[:3000], points[3000:], 8, 0)
    error_rate = compute_error_rate(probabilities, labels[3000:])
    assert error_rate > 0.1
    assert 1 - probabilities.max(axis=1).mean() == pytest.approx(error_rate, abs=0.04)


def test_validation_scores_are_left_out_inside_and_outside_the_working_set(monkeypatch):
    monkeypatch.setattr(kernel_ridge, "_MAX_UNFILTERED_SIZE", 100)
    monkeypatch.setattr(kernel_ridge, "_get_validation_count", lambda point_count: 20)
    points, labels = make_blobs(300, 3, 1)
    points /= 6
    model = kernel_ridge._fit_model(points, labels, 3, np.zeros(300, bool))
    matches = (points[:, None] == model.centres).all(axis=2)
    is_fitted = matches.any(axis=1)
    assert 1 < is_fitted[-20:].sum() < 20
    reference = KernelRidge(model.kernel.penalty, kernel="rbf", gamma=model.kernel.gamma)
    for row, scores in zip(range(280, 300), model.leave_one_out_scores, strict=True):
        is_training = is_fitted & (np.arange(300) != row)
        reference.fit(points[is_training], np.eye(3)[labels[is_training]])
        np.testing.assert_allclose(scores, reference.predict(points[[row]])[0], atol=1e-3)


@pytest.mark.parametrize("training", [ALL, HALF])
def test_held_out_predictions_ignore_the_labels_of_their_fold(mnist_arrays, monkeypatch, training):
    glyphs = glyphscope.load(*(values[::10] for values in mnist_arrays), ink="light", threads=1)
    rows = np.arange(len(glyphs))
    folds = make_group_folds(-1 - rows, rows, glyphs.label_codes)
    # The folds are stratified by label, so they are fixed. The fit must select a working set.
    monkeypatch.setattr(cross_validation, "make_group_folds", lambda *arguments: folds)
    monkeypatch.setattr(kernel_ridge, "_MAX_UNFILTERED_SIZE", 100)
    features = compute_shape_features(glyphs, 1)
    settings = {"folds": 5, "estimator": None, "command": None}

    def predict_first_fold(relabelled_rows):
        labels = glyphs.label_codes.copy()
        labels[relabelled_rows] = (labels[relabelled_rows] + 1) % 10
        codes = replace(glyphs.labelled.codes, labels=labels)
        relabelled = replace(glyphs, labelled=replace(glyphs.labelled, codes=codes))
        inputs = cross_validation.TrialInputs(relabelled, lambda: features, None, 1)
        trial = TrainingKey("shape", training, 0, "fold0")
        predictions = cross_validation.run_trial(inputs, trial, settings)[training]
        return np.hstack([predictions.classes, predictions.probabilities])

    expected = predict_first_fold([])
    np.testing.assert_array_equal(predict_first_fold(folds[0].test), expected)
    assert not np.array_equal(predict_first_fold(folds[1].test), expected)


def test_kernel_bandwidth_adapts_to_a_rescaled_checkerboard():
    points = np.random.default_rng(0).random((1500, 2))
    labels = (4 * points).astype(int).sum(axis=1) % 2
    points = 1e4 * points + 1e6
    probabilities = predict_kernel_ridge(points[:1000], labels[:1000], points[1000:], 2, 0)
    assert compute_error_rate(probabilities, labels[1000:]) < 0.12


def test_error_is_low_with_500_separable_classes():
    points, labels = make_blobs(3000, 500, 0.3)
    probabilities = predict_kernel_ridge(points[500:], labels[500:], points[:500], 500, 0)
    assert compute_error_rate(probabilities, labels[:500]) < 0.02


def test_a_rare_class_is_not_dropped_as_mislabelled():
    points, labels = make_blobs(4000, 5, 0.5)
    train_rows = np.flatnonzero((labels > 0) | (np.arange(4000) < 20))
    probabilities = predict_kernel_ridge(
        points[train_rows], labels[train_rows], points[20::5], 5, 0
    )
    assert compute_error_rate(probabilities, 0) < 0.1


@pytest.mark.parametrize(
    ("point_count", "class_count"), [(1, 1), (2, 2), (10, 2), (10, 10), (2500, 1)]
)
def test_probabilities_are_valid_with_few_points_and_absent_classes(point_count, class_count):
    points, labels = make_blobs(point_count, class_count, 0.1)
    probabilities = predict_kernel_ridge(points, labels + 1, points, 12, 0)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)
    assert compute_error_rate(probabilities, labels + 1) == 0
    assert (probabilities[:, 0] > 0).all()
    assert (probabilities[:, 0] < probabilities[:, 1 : class_count + 1].min(axis=1)).all()


def test_identical_points_predict_label_frequencies():
    points = np.ones((3000, 4))
    probabilities = predict_kernel_ridge(points, np.arange(3000) % 2, points[:1], 2, 0)
    np.testing.assert_allclose(probabilities, 0.5, atol=0.05)


@pytest.mark.slow
def test_features_depend_on_neither_labels_nor_threads(mnist_arrays, monkeypatch):
    monkeypatch.setattr(shape, "AXIS_SAMPLE_SIZE", 200)
    monkeypatch.setattr(shape, "_FEATURE_TASK_SIZE", 100)
    images, labels = (values[::10] for values in mnist_arrays)
    first_features, second_features = (
        compute_shape_features(glyphscope.load(images, run_labels, ink="light"), threads)
        for run_labels, threads in ((labels, 1), (labels[::-1], 2))
    )
    np.testing.assert_array_equal(first_features, second_features)
    assert first_features[0].nbytes < 1000
    np.testing.assert_allclose(np.linalg.norm(first_features, axis=1), 1, atol=0.15)


@pytest.mark.parametrize("shape", [(8, 8), (3, 40), (60, 60)])
def test_features_of_constant_images_are_finite(shape):
    images = np.zeros((10, *shape), np.uint8)
    images[3:6] = 255
    images[6:, 1:3, 2:5] = 255
    glyphs = glyphscope.load(images, np.arange(10) % 2, ink="light")
    assert np.isfinite(compute_shape_features(glyphs, 1)).all()


def test_size_features_separate_classes_that_differ_only_in_scale():
    """The synthetic rings are in frames so large that only their crops are stored."""
    rng = np.random.default_rng(0)
    labels = np.arange(80) % 2
    radii = (np.where(labels, 22, 14) + rng.uniform(-2, 2, 80))[:, None, None]
    distances = np.hypot(*np.mgrid[-32:32, -32:32]) / radii
    images = 255 * (np.abs(distances - 0.85) < 0.15).astype(np.uint8)
    points = compute_shape_features(glyphscope.load(images, labels, ink="light"), 1)[:, -3:]
    probabilities = predict_kernel_ridge(points[:60], labels[:60], points[60:], 2, 0)
    assert compute_error_rate(probabilities, labels[60:]) == 0


@pytest.mark.parametrize("informative_block", [0, 1])
def test_column_weights_select_the_informative_block(informative_block):
    points, labels = make_blobs(200, 4, 1)
    noise = 3 * np.random.default_rng(1).normal(size=points.shape)
    points = np.hstack([noise, points] if informative_block else [points, noise])
    candidates = list(np.array([[1, 0], [0, 1], [1, 1]], np.float32).repeat(20, axis=1))
    model = fit_kernel_ridge(points[:100], labels[:100], 4, 0, weight_candidates=candidates)
    np.testing.assert_array_equal(model.column_weights, candidates[informative_block])
    assert compute_error_rate(model.predict_proba(points[100:]), labels[100:]) < 0.05


def test_gradient_features_match_a_naive_version():
    images = np.random.default_rng(0).integers(256, size=(3, 24, 24), dtype=np.uint8)
    coordinates = np.arange(-2, 26)
    offsets = np.arange(24) - coordinates[:, None]
    smoothing = np.exp(-0.5 * (offsets / 0.8) ** 2)
    x = smoothing @ images[-1] @ (smoothing * offsets).T
    y = (smoothing * offsets) @ images[-1] @ smoothing.T
    angles = np.radians([0, 180, 90, 270, 45, 225, 315, 135])
    # The law of sines gives the component along each of the two adjacent directions.
    distances = np.abs(np.angle((x + 1j * y) * np.exp(-1j * angles)[:, None, None]))
    planes = np.hypot(x, y) * np.sin((np.pi / 4 - distances).clip(0))
    cell_centres = (np.arange(6) + 0.5) * 26 / 6 - 1.5
    pooling = np.exp(-2 * ((cell_centres[:, None] - coordinates) * 6 / 26) ** 2)
    pooled = (pooling @ planes @ pooling.T).ravel()
    expected = np.sqrt(pooled / pooled.sum())
    np.testing.assert_allclose(compute_gradient_features(images)[-1], expected, atol=1e-5)


@pytest.mark.parametrize("image_shape", [(28, 28), (40, 9), (5, 3)])
@pytest.mark.parametrize("slope", [-0.4, 1])
def test_deslanting_matches_scipy(image_shape, slope):
    y, x = np.indices(image_shape) - np.array(image_shape)[:, None, None] / 2
    image = np.exp(-np.square(x - slope * y) / 4) + 0.01
    covariance = np.cov(y.ravel(), x.ravel(), aweights=image.ravel(), bias=True)
    slant = np.clip(covariance[0, 1] / (covariance[0, 0] + 1), -0.6, 0.6)
    margin = image_shape[1] // 4
    shifts = (slant * (y[:, 0] - np.average(y, weights=image))).clip(-margin, margin)
    expected = [
        ndimage.shift(np.pad(row, margin), -shift, order=1, mode="grid-constant")
        for row, shift in zip(image, shifts, strict=True)
    ]
    np.testing.assert_allclose(remove_slant(image[None])[0], expected, atol=1e-4)


def test_resizing_matches_naive_triangle_filters():
    image = np.random.default_rng(0).random((60, 7))
    weights = []
    for length in image.shape:
        centres = (np.arange(24) + 0.5) * length / 24 - 0.5
        triangles = (max(length / 24, 1) - np.abs(centres[:, None] - np.arange(length))).clip(0)
        weights.append(triangles / triangles.sum(axis=1, keepdims=True))
    expected = weights[0] @ image @ weights[1].T
    np.testing.assert_allclose(resize_full_frame(image[None])[0], expected, atol=1e-4)


def test_patch_features_match_a_naive_version_and_ignore_polarity():
    images = np.random.default_rng(0).integers(256, size=(9, 24, 24), dtype=np.uint8)
    filters = fit_patch_filters(images)
    padded = np.pad(images[-1] / (images[-1].std() + 1), 2, mode="edge")
    expected = np.zeros((len(filters), 8, 8))
    for row, column in np.ndindex(24, 24):
        patch = padded[row : row + 5, column : column + 5].ravel()
        responses = filters @ (patch - patch.mean()) / np.sqrt(patch.var() + 0.3)
        cell_offsets = np.mgrid[1:24:3, 1:24:3] - np.array([row, column])[:, None, None]
        pooling_weights = np.exp(-2 * np.square(cell_offsets / 3).sum(axis=0))
        expected += np.maximum(np.abs(responses) - 1, 0)[:, None, None] * pooling_weights
    expected = np.sqrt(expected / expected.sum()).ravel()
    for variant in images, 255 - images:
        np.testing.assert_allclose(
            compute_patch_features(variant, filters)[-1], expected, atol=1e-4
        )


@pytest.fixture(scope="module")
def synthetic_photographs(mnist_arrays):
    """Return MNIST digits of either polarity on noisy, unevenly lit backgrounds."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(mnist_arrays[0]))[:200]
    images, labels = (values[rows] for values in mnist_arrays)
    contrasts = rng.choice([-0.25, 0.25], (len(rows), 1, 1))
    lighting = rng.uniform(-2, 2, (len(rows), 1, 1)) * np.arange(-14, 14)
    images = 128 + contrasts * images + lighting + rng.normal(0, 6, images.shape)
    glyphs = glyphscope.load(images.astype(np.uint8), labels, threads=1)
    assert glyphs.recipe.has_full_frames
    return glyphs


@pytest.mark.slow
def test_restored_models_predict_a_single_photograph_as_the_audit_does(synthetic_photographs):
    glyphs = synthetic_photographs
    extractor, features = shape.ShapeFeatureExtractor.fit_transform(glyphs, 1)
    train, test = np.arange(150), np.arange(150, 200)
    labels = glyphs.label_codes[train]
    expected = shape.run(
        TrainingTask("shape", {}, glyphs, lambda: features, train, labels, test, 0, 1)
    )
    assert compute_error_rate(expected, glyphs.label_codes[test]) < 0.25
    model = shape.fit_shape_model(glyphs, features, train, labels, 0)
    model = type(model).from_arrays(model.to_arrays())
    extractor = type(extractor).from_arrays(extractor.to_arrays())
    packed = glyphs.packed
    row = extractor.transform(
        packed.grey[-1:], packed.frames[-1:], packed.boxes[-1:], glyphs.recipe
    )
    np.testing.assert_allclose(model.predict_proba(row), expected[-1:], atol=1e-3)


def test_embeddings_of_photographs_may_have_any_width(synthetic_photographs):
    labels = synthetic_photographs.label_codes
    rows = np.arange(len(labels))
    task = TrainingTask(
        "embeddings",
        {},
        synthetic_photographs,
        lambda: np.eye(10)[labels],
        rows,
        labels,
        rows,
        0,
        1,
    )
    assert compute_error_rate(shape.run(task), labels) == 0


def make_posteriors(labels, separation, seed):
    """Return the exact posteriors of synthetic scores with unit Gaussian noise."""
    scores = separation * np.eye(10)[labels] + np.random.default_rng(seed).normal(
        size=(len(labels), 10)
    )
    return softmax(separation * scores, axis=1)


def test_ensemble_weight_is_bayes_optimal_for_independent_recognisers():
    labels = np.arange(4000) % 10
    shape_probabilities = make_posteriors(labels, 2, 0)
    # The square root needs an exponent of 2, against 1 for `shape`.
    cnn_probabilities = softmax(np.log(make_posteriors(labels, 2, 1)) / 2, axis=1)
    weight = fit_ensemble_weight(shape_probabilities, cnn_probabilities, labels)
    assert weight == pytest.approx(2 / 3, abs=0.03)
    assert fit_ensemble_weight(shape_probabilities, shape_probabilities, labels) == 0


def test_combined_predictions_need_a_gain_on_the_other_folds():
    images = np.arange(2000)
    labels = images % 10
    folds = make_group_folds(-1 - images, images, labels)
    shape_probabilities, cnn_probabilities = (make_posteriors(labels, 2, seed) for seed in (0, 1))

    def combine_with_shape(probabilities):
        pair = shape_probabilities, probabilities
        return combine_predictions(
            *(Predictions.from_labels(images, labels, each) for each in pair), labels, folds
        )

    combined = combine_with_shape(cnn_probabilities)
    np.testing.assert_array_equal(combined.images, images)
    optimal_error = compute_error_rate(shape_probabilities * cnn_probabilities, labels)
    assert combined.error.mean() == pytest.approx(optimal_error, abs=0.01)
    assert combine_with_shape(make_posteriors(np.roll(labels, 1), 2, 1)) is None
    is_in_first_fold = np.isin(images, folds[0].test)[:, None]
    locally_better = np.where(is_in_first_fold, make_posteriors(labels, 5, 1), shape_probabilities)
    assert combine_with_shape(locally_better) is None
