"""Labelling a set round by round, and exporting the accepted predictions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from glyphscope import audit, export, load
from glyphscope.exporters import api
from glyphscope.model_selection.split_exclusion import REASON_HELD_OUT, REASON_NOT_ACCEPTED
from glyphscope.shift import labelling as labelling_module
from glyphscope.shift.labelling import ErrorCalibration, LabellingRound
from glyphscope.shift.self_training import smooth_features
from glyphscope.tables import read_table

pytestmark = pytest.mark.filterwarnings("ignore:.*no label")

BLOB_LABELS = np.arange(500) % 5


def make_blob_round(is_labelled):
    """Return a round on five synthetic, well separated classes."""
    noise = np.random.default_rng(0).normal(0, 0.08, (500, 20))
    features = (np.eye(20)[BLOB_LABELS] + noise).astype(np.float32)
    rows = np.arange(500)
    return LabellingRound(features, np.where(is_labelled, BLOB_LABELS, -1), rows, rows, rows < 0)


def test_smoothing_matches_a_naive_version():
    points = np.random.default_rng(0).normal(size=(300, 6))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    points[1] = points[0]
    clusters = np.maximum(np.arange(300), 1)
    smoothed = smooth_features(points, np.arange(300), clusters)
    for row in 0, 1, 299:
        others = points[clusters != clusters[row]]
        nearest = np.argsort(np.linalg.norm(others - points[row], axis=1))[:3]
        expected = points[row] + others[nearest].mean(axis=0)
        np.testing.assert_allclose(smoothed[row], expected / np.linalg.norm(expected), atol=1e-5)


def test_calibration_corrects_for_labels_chosen_by_margin():
    rng = np.random.default_rng(0)
    labelled_margins = rng.beta(1, 3, 1000)
    margins = rng.beta(3, 1, 5000)
    is_error = rng.random(1000) < 1 / (1 + np.exp(6 * labelled_margins - 1))
    true_error = np.mean(1 / (1 + np.exp(6 * margins - 1)))
    estimate = ErrorCalibration.fit(labelled_margins, is_error).estimate_error(margins, 0)
    assert estimate.low < true_error < estimate.high < is_error.mean() / 3


def test_class_without_labels_blocks_acceptance_and_is_picked_first():
    labelling = make_blob_round((np.arange(500) < 200) & (BLOB_LABELS != 4))
    true_error = np.mean(labelling.predicted != BLOB_LABELS[labelling.unlabelled])
    assert not labelling.is_accepted.any()
    assert labelling.estimate_error().high >= true_error > 0.25
    assert (BLOB_LABELS[labelling.select_picks(5)] == 4).all()


def test_junk_outliers_and_conflicting_duplicates_are_not_accepted():
    labelling = make_blob_round(np.arange(500) < 200)
    labelling.is_junk[200] = True
    labelling.features[201, 10] = 3
    labelling = replace(labelling, clusters=np.where(np.arange(500) == 202, 0, np.arange(500)))
    assert labelling.rejection_reasons[:3].tolist() == ["junk", "outlier", "duplicates disagree"]
    assert labelling.is_accepted.mean() > 0.8
    assert sorted(labelling.select_picks(500)) == [201, *range(203, 500)]


def test_duplicates_are_picked_once_nothing_else_is_left():
    labelling = replace(make_blob_round(np.arange(500) < 495), clusters=np.arange(500) % 495)
    assert labelling.select_picks(50).tolist() == list(range(495, 500))


@pytest.mark.parametrize("label_count", [2, 20])
def test_few_labels_accept_nothing(label_count):
    assert not make_blob_round(np.arange(500) < label_count).is_accepted.any()


def test_many_labels_use_the_supervised_recogniser(monkeypatch):
    monkeypatch.setattr(labelling_module, "_MAX_SELF_TRAINING_LABELS", 100)
    monkeypatch.setattr(labelling_module, "SelfTrainer", None)
    labelling = make_blob_round(np.arange(500) < 200)
    assert (labelling.predicted == BLOB_LABELS[200:]).all() and labelling.is_accepted.any()


@pytest.mark.slow
def test_rounds_from_no_labels_to_an_export(mnist_arrays, tmp_path):
    images = mnist_arrays[0][:900]
    truth = mnist_arrays[1][:900].astype(str)
    corrections = tmp_path / "corrections.csv"
    glyphs = load(images, labels=False)
    labelled_rows = set()
    for round_index in range(3):
        tables = audit(glyphs, analyses=["label_next"], field={"picks": 100}).tables
        assert len(tables["predictions"]) == (900 - len(labelled_rows) if round_index else 0)
        if round_index < 2:
            labelled_rows |= {*tables["label_next"]["row"], *tables["random_sample"]["row"]}
            lines = [f"images:{row},,relabel,{truth[row]}\n" for row in sorted(labelled_rows)]
            corrections.write_text("id,label,action,new_label\n" + "".join(lines))
            glyphs = load(images, labels=False, corrections=corrections)
    predictions = tables["predictions"]
    is_error = predictions["predicted"] != truth[predictions["row"]]
    errors = tables["prediction_error"].set_index("scope")
    assert errors.loc["all", "low"] <= is_error.mean() <= errors.loc["all", "high"]
    assert errors.loc["sample", "basis"] == "random sample"
    assert predictions["accepted"].mean() > 0.5 and is_error[predictions["accepted"]].mean() < 0.01
    manifest = export(glyphs, tmp_path / "clean", "npz", with_predictions=True).manifest
    columns = ["row", "predicted", "confidence"]
    exported = manifest.query("label_origin == 'predicted'").rename(columns={"label": "predicted"})
    assert (
        exported[columns].values.tolist() == predictions.query("accepted")[columns].values.tolist()
    )


@pytest.fixture
def partly_labelled(mnist_arrays, monkeypatch):
    """Return 160 digits, their labels and the labels of the first 60. Rows 60 to 149 are accepted.

    Rows 60 to 119 duplicate the labelled rows.
    """
    rows = np.r_[0:60, 0:100]
    truth = mnist_arrays[1][rows].astype(str)
    predictions = pd.DataFrame({"row": range(160), "predicted": truth, "confidence": 0.99})
    predictions = predictions.assign(accepted=predictions["row"] < 150)[60:]
    monkeypatch.setattr(api, "_predict_unlabelled", lambda glyphs: predictions)
    return mnist_arrays[0][rows], truth, np.where(np.arange(160) < 60, truth, "")


@pytest.mark.slow
def test_predictions_stay_out_of_held_out_splits_and_their_groups(partly_labelled, tmp_path):
    images, _, labels = partly_labelled
    groups = np.r_[np.arange(60) % 20, 100:160, np.arange(40)].astype(str)
    glyphs = load(images, labels, groups=groups)
    plain = export(glyphs, tmp_path / "plain", "npz", "60/20/20")
    result = export(glyphs, tmp_path / "clean", "npz", "60/20/20", with_predictions=True)
    assert "--with-predictions" in str(plain) and "--with-predictions" not in str(result)
    manifest = read_table(tmp_path / "clean/manifest.csv")
    assert manifest["split"][:60].tolist() == plain.manifest["split"][:60].tolist()
    held_out_groups = manifest.query("split in ('val', 'test')")["group"]
    is_added = ~np.isin(groups[120:150], held_out_groups)
    assert 10 < is_added.sum() < 30
    assert manifest["split"][120:150].tolist() == np.where(is_added, "train", "").tolist()
    assert (manifest["split"][60:120] == "").all()
    assert (manifest["reason"][150:] == REASON_NOT_ACCEPTED).all()
    assert manifest["label_origin"][:150].tolist() == ["given"] * 60 + ["predicted"] * 90


@pytest.mark.slow
def test_extension_keeps_predicted_images_and_their_groups_in_train(partly_labelled, tmp_path):
    images, truth, labels = partly_labelled
    groups = np.r_[0:120, 200:230, 200:210].astype(str)
    export(load(images, labels, groups=groups), tmp_path / "old", "npz", with_predictions=True)
    labels[140:] = truth[140:]
    glyphs = load(images, labels, groups=groups)
    result = export(glyphs, tmp_path / "new", "npz", "10/45/45", extend=tmp_path / "old")
    assert (result.manifest["split"][140:] == "train").all()


@pytest.mark.slow
def test_previously_held_out_image_is_not_added_as_predicted(partly_labelled, tmp_path):
    images, truth, labels = partly_labelled
    old = export(load(images, truth), tmp_path / "old", "npz", "50/50").manifest[120:150]
    options = {"extend": tmp_path / "old", "with_predictions": True}
    manifest = export(load(images, labels), tmp_path / "new", "npz", **options).manifest[120:150]
    assert (old["split"] == "test").any()
    assert (manifest["reason"] == REASON_HELD_OUT).tolist() == (old["split"] == "test").tolist()


@pytest.mark.slow
@pytest.mark.parametrize("export_format", ["folders", "npz", "parquet"])
def test_predicted_labels_are_read_back_as_missing(partly_labelled, tmp_path, export_format):
    images, _, labels = partly_labelled
    export(load(images, labels), tmp_path / "clean", export_format, with_predictions=True)
    glyphs = load(tmp_path / "clean")
    assert (len(glyphs), glyphs.summary.unlabelled) == (60, 30)
    assert any("30 labels as predicted" in note for note in glyphs.summary.notes)
