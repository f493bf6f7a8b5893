"""In-memory comparison of a field set with its reference, on injected shifts."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage

from glyphscope import InputError, audit, export, load
from glyphscope.shift.selection import maximise_facility_location

SECTIONS = "transfer", "differences", "kinds", "label_next"


@pytest.fixture(scope="module")
def reference(mnist_arrays):
    return load(mnist_arrays[0][:1200], mnist_arrays[1][:1200])


@pytest.fixture(scope="module")
def field_arrays(mnist_arrays):
    return mnist_arrays[0][2000:2800], mnist_arrays[1][2000:2800]


def compare_field(images, labels, reference, *sections, **settings):
    field = load(images, labels, like=reference)
    return audit(field, reference=reference, analyses=list(sections or SECTIONS), **settings)


def get_detected_measures(result):
    return result.tables["differences"].query("found")["measure"].tolist()


def thicken_strokes(images):
    return ndimage.grey_dilation(images, (1, 2, 2))


def slant_images(images):
    return ndimage.affine_transform(
        images, [[1, 0, 0], [0, 1, 0], [0, 0.3, 1]], [0, 0, -4.2], order=1
    )


def make_line_overlay(row):
    return lambda images: np.where(np.arange(28)[:, None] == row, np.uint8(200), images)


SHIFTS = [
    (thicken_strokes, "stroke width", "thicker"),
    (slant_images, "slant", "to the right"),
    (make_line_overlay(1), "box lines", "100% of the field"),
    (make_line_overlay(21), "box lines", "99% of the field"),  # crosses the glyph
    (lambda images: images // 3, "contrast", "33%"),
    (lambda images: 255 - images, "polarity", "Normalisation removes"),
    (lambda images: ndimage.zoom(images, (1, 1, 0.6), order=1), "aspect", "narrower"),
]


@pytest.mark.parametrize(("shift", "measure", "expected_text"), SHIFTS)
@pytest.mark.slow
def test_injected_shift_is_reported_first(reference, field_arrays, shift, measure, expected_text):
    result = compare_field(shift(field_arrays[0][:400]), None, reference, "differences")
    assert (
        get_detected_measures(result)[0] == measure
        and expected_text in result.findings["differences"][0]
    )


@pytest.mark.parametrize("tilt", [0, 3])
@pytest.mark.slow
def test_box_line_next_to_tightly_cropped_glyph_is_detected(mnist_arrays, tilt):
    images = mnist_arrays[0][:1200, 4:24].copy()
    rows = np.arange(20)
    images[600::15, rows, tilt * rows // 20] = 255
    result = compare_field(
        images[600:], None, load(images[:600], mnist_arrays[1][:600]), "differences"
    )
    [row] = result.tables["differences"].query("measure == 'box lines'").itertuples()
    assert row.found and row.field == pytest.approx(1 / 15, abs=0.01)


@pytest.mark.slow
def test_random_halves_of_one_dataset_do_not_differ(mnist_arrays):
    false_positive_count = 0
    for seed in range(20):
        reference_rows, field_rows = (
            np.random.default_rng(seed).permutation(5000)[:600].reshape(2, -1)
        )
        reference_glyphs = load(mnist_arrays[0][reference_rows], mnist_arrays[1][reference_rows])
        result = compare_field(
            mnist_arrays[0][field_rows],
            mnist_arrays[1][field_rows] if seed % 2 else None,
            reference_glyphs,
            "differences",
        )
        false_positive_count += not result.findings["differences"][0].startswith(
            "No difference found"
        )
    assert false_positive_count <= 1


@pytest.fixture(scope="module")
def reference_without_sevens(mnist_arrays):
    images, labels = (array[:1500] for array in mnist_arrays)
    return load(images[labels != 7], labels[labels != 7])


@pytest.mark.slow
def test_new_class_is_detected_from_labels(reference_without_sevens, field_arrays):
    result = compare_field(*field_arrays, reference_without_sevens)
    assert (
        get_detected_measures(result)[0] == "new class"
        and "“7”" in result.findings["differences"][0]
    )
    assert result.tables["transfer_classes"].query("label == '7'")["error"].eq(1).all()


@pytest.mark.slow
def test_new_class_junk_and_duplicates_are_detected_without_labels(
    reference_without_sevens, field_arrays
):
    images = field_arrays[0].copy()
    images[:10] = np.random.default_rng(0).integers(256, size=(10, 28, 28))
    images[10:15] = 0
    images[15:20] = np.roll(reference_without_sevens.images[:5], 1, axis=2)
    result = compare_field(images, None, reference_without_sevens)
    is_seven = field_arrays[1] == 7
    clusters = result.tables["kind_images"]
    [shape_row] = result.tables["transfer"].head(1).itertuples()
    assert get_detected_measures(result)[0] == "unfamiliar shapes"
    largest_cluster_rows = clusters.query("kind == 'kind 1'")["row"]
    assert (
        is_seven[largest_cluster_rows].mean() > 0.9
        and len(largest_cluster_rows) > is_seven.sum() / 2
    )
    assert sorted(clusters.query("kind == 'junk'")["row"]) == list(range(15))
    copies = result.tables["reference_copies"]
    assert copies[["row", "other_row"]].to_numpy().tolist() == [
        [15 + index, index] for index in range(5)
    ]
    assert result.tables["label_next"]["row"].min() >= 20
    assert np.isnan(shape_row.error) and shape_row.estimated_high > 0.8 * is_seven.mean()


@pytest.mark.slow
def test_error_matches_predictions_and_estimate_ignores_labels(reference, field_arrays):
    with_labels, without_labels = (
        compare_field(thicken_strokes(field_arrays[0]), labels, reference)
        for labels in (field_arrays[1], None)
    )
    table = with_labels.tables["transfer"]
    predictions = with_labels.tables["predictions"]
    assert table["error"][0] == pytest.approx(
        np.mean(predictions["predicted"] != field_arrays[1].astype(str))
    )
    assert table["estimated_error"].equals(without_labels.tables["transfer"]["estimated_error"])
    assert (table["estimated_error"] - table["error"]).abs().max() < 0.015
    assert without_labels.tables["label_next"].equals(with_labels.tables["label_next"])


@pytest.mark.slow
def test_error_estimate_is_accurate_for_overconfident_recogniser(reference, field_arrays):
    recogniser_settings = {
        "estimator": "sklearn.linear_model.LogisticRegression",
        "tol": 0.01,
        "folds": 2,
    }
    shifted = np.roll(field_arrays[0], 3, axis=2)
    result = compare_field(
        shifted, field_arrays[1], reference, "transfer", recognisers={"mine": recogniser_settings}
    )
    [row] = result.tables["transfer"].head(1).itertuples()
    assert row.recogniser == "mine" and row.error > 3 * row.home_error
    assert row.estimated_error == pytest.approx(row.error, rel=0.1)


@pytest.mark.slow
def test_field_is_renormalised_like_its_reference(reference, mnist_arrays):
    enlarged_images = [
        np.array(Image.fromarray(255 - image).resize((70, 70))) for image in mnist_arrays[0][:100]
    ]
    independent_glyphs = load(enlarged_images, mnist_arrays[1][:100], size=16, fit="stretch")
    result = audit(independent_glyphs, reference=reference, analyses=["kinds"])
    assert result.tables["reference_copies"].query("row == other_row").shape[0] > 90
    assert load(enlarged_images, like=reference).images.shape == (100, 28, 28)


@pytest.mark.slow
def test_classes_are_matched_by_name_and_labels_may_be_partial(reference, field_arrays):
    labels = np.where(np.isin(field_arrays[1], [3, 9]), field_arrays[1].astype(str), "")
    result = compare_field(field_arrays[0], labels, reference)
    [row] = result.tables["transfer"].head(1).itertuples()
    assert (row.images, row.labelled) == (800, (labels != "").sum()) and row.error < 0.05
    assert (labels[result.tables["label_next"]["row"]] == "").all()


@pytest.mark.slow
def test_unmatched_class_names_are_not_counted_as_errors(reference, field_arrays):
    result = compare_field(
        field_arrays[0], [f"batch{index % 3}" for index in range(800)], reference
    )
    assert result.tables["transfer"]["error"].isna().all() and not get_detected_measures(result)
    assert "map them with `relabel`" in repr(result)


@pytest.mark.slow
def test_field_accepts_precomputed_predictions_and_embeddings(reference, field_arrays):
    predicted = np.where(np.arange(800) % 4, field_arrays[1], (field_arrays[1] + 1) % 10)
    vectors = tuple(
        images.reshape(len(images), -1) + 1000.0 for images in (reference.images, field_arrays[0])
    )
    result = compare_field(
        *field_arrays, reference, "transfer", predictions=(None, predicted), embeddings=vectors
    )
    table = result.tables["transfer"].set_index("recogniser")
    assert table.loc["predictions", "error"] == 0.25
    assert table.loc["predictions", "estimated_error"] == pytest.approx(0.25, abs=0.02)
    assert table.loc["embeddings", "error"] < 0.12
    with pytest.raises(InputError, match="is a pair"):
        compare_field(*field_arrays, reference, predictions=predicted)


def test_lazy_greedy_selection_matches_naive_greedy():
    points = np.random.default_rng(0).random((60, 3), np.float32)
    similarity = np.exp(-8 * np.square(points[:, None] - points).sum(axis=2))
    expected_rows = []
    for _ in range(15):
        expected_rows.append(
            max(range(60), key=lambda row: similarity[[*expected_rows, row]].max(axis=0).sum())
        )
    assert maximise_facility_location(similarity, 15) == expected_rows


@pytest.mark.slow
def test_unlabelled_images_of_one_dataset_are_ranked_for_labelling(mnist_arrays):
    labels = np.where(np.arange(900) < 300, mnist_arrays[1][:900].astype(str), "")
    with pytest.warns(UserWarning, match="no label"):
        glyphs = load(mnist_arrays[0][:900], labels)
    selection = audit(glyphs, analyses=["label_next"], field={"picks": 50}).tables["label_next"]
    assert selection["rank"].tolist() == list(range(1, 51)) and selection["row"].min() >= 300
    assert np.mean(selection["predicted"] == mnist_arrays[1][selection["row"]].astype(str)) > 0.6


@pytest.mark.slow
def test_unlabelled_dataset_yields_duplicates_junk_and_clusters(mnist_arrays, tmp_path):
    images = mnist_arrays[0][:600].copy()
    images[0] = 0
    images[1] = images[2]
    glyphs = load(images, labels=False)
    tables = audit(glyphs).tables
    assert tables["duplicates"][["pattern", "other_pattern"]].to_numpy().tolist() == [[2, 1]]
    clusters = tables["kind_images"]
    assert clusters.query("kind == 'junk'")["row"].tolist() == [0]
    contingency_table = pd.crosstab(clusters["kind"].to_numpy(), mnist_arrays[1][clusters["row"]])
    assert contingency_table.max(axis=1).sum() > 0.7 * len(clusters)
    assert set(mnist_arrays[1][tables["label_next"]["row"][:20]]) == set(range(10))
    with pytest.raises(InputError, match="nothing to export"):
        export(glyphs, tmp_path / "clean")


@pytest.mark.parametrize("image_count", [1, 3])
@pytest.mark.slow
def test_tiny_or_blank_field_yields_predictions_and_figures(reference, field_arrays, image_count):
    for images in field_arrays[0][:image_count], np.zeros((image_count, 9, 9)):
        result = compare_field(images, None, reference)
        assert len(result.tables["predictions"]) == image_count
        assert all(result.figure(name).axes is not None for name in result.figures)


def test_field_corrections_resolve_against_reference_classes(small_dataset, tmp_path):
    reference = load(small_dataset[0], ["a", "A", "07"] * 40)
    lines = [f"images:{row},,relabel,{label}\n" for row, label in enumerate(["A", "a", "7"])]
    (tmp_path / "a.csv").write_text("id,label,action,new_label\n" + "".join(lines))
    field = load(small_dataset[0][:5], like=reference, corrections=tmp_path / "a.csv")
    assert field.labels.tolist() == ["A", "a", "07", "", ""]
