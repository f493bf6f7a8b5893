"""`glyphscope compare`, and applying the labels that it requests."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import files
import glyphscope
import studies
from glyphscope.sections.config import resolve_config
from glyphscope.tables import read_table


def read_field_table(study, name):
    return read_table(study / f"results/scans/tables/{name}.csv")


@pytest.fixture(scope="module")
def study(mnist_arrays, tmp_path_factory):
    """A comparison whose reference has no 7, and whose field set is unlabelled and resized."""
    directory = tmp_path_factory.mktemp("compare")
    images, labels = mnist_arrays
    reference_rows = np.flatnonzero(labels[:600] != 7)
    files.write_npz(directory / "train.npz", images[reference_rows], labels[reference_rows])
    (directory / "scans").mkdir()
    for row in range(1000, 1400):
        Image.fromarray(255 - images[row]).resize((42, 42)).save(directory / f"scans/{row}.png")
    process = studies.run_glyphscope(directory, "compare", "train.npz", "scans", "-o", "study")
    assert (
        "estimated without labels" in process.stdout and "Since the last run" not in process.stdout
    )
    assert "is sound" not in process.stdout and "$ glyphscope run -o study\n" in process.stdout
    return directory / "study"


@pytest.mark.slow
def test_study_and_audit_produce_equal_tables(study):
    reference = glyphscope.load(study.parent / "train.npz")
    field = glyphscope.load(study.parent / "scans", like=reference)
    result = glyphscope.audit(field, reference=reference)
    for name in "transfer", "predictions", "label_next", "differences", "kind_images":
        pd.testing.assert_frame_equal(
            read_field_table(study, name), result.tables[name], check_dtype=False
        )


@pytest.mark.slow
def test_summary_reports_skipped_checks_of_the_reference(study):
    datasets = json.loads((study / "results/summary.json").read_text("utf-8"))["sets"]
    statuses = {check["id"]: check["status"] for check in datasets["train"]["checks"]}
    assert statuses == {
        "copies": "ran",
        "wrong_labels": "skipped",
        "junk": "skipped",
        "error": "ran",
    }
    assert datasets["train"]["verdict"] != "sound"
    assert (
        datasets["scans"]["scores"][0]["values"]["high"]
        == read_field_table(study, "transfer")["estimated_high"][0]
    )
    assert "verdict sound" not in (study / "results/report.html").read_text("utf-8")


@pytest.mark.slow
def test_tables_are_independent_of_shard_size(study):
    initial_tables = studies.read_results(study, "scans/tables/*.csv")
    arguments = "--config", "search.shard_pairs=2e6", "--", "--forcerun", "field_merge"
    studies.run_glyphscope(study.parent, "compare", "train.npz", "scans", "-o", "study", *arguments)
    assert len(list(study.glob("logs/scans/field/shard/shapes_*"))) > 2
    assert not studies.list_differences(
        initial_tables, studies.read_results(study, "scans/tables/*.csv")
    )


@pytest.mark.slow
def test_field_labels_applied_as_corrections_reduce_the_error(study, mnist_arrays):
    def compute_error_rate():
        predictions = read_field_table(study, "predictions")
        true_labels = mnist_arrays[1][predictions["id"].str[:4].astype(int)].astype(str)
        return (predictions["predicted"] != true_labels)[
            ~predictions["id"].isin(selected_ids)
        ].mean()

    selected_ids = read_field_table(study, "label_next")["id"][:40]
    initial_error_rate = compute_error_rate()
    lines = [
        f"{image_id},,relabel,{mnist_arrays[1][int(image_id[:4])]}\n" for image_id in selected_ids
    ]
    (study.parent / "scans-corrections.csv").write_text(
        "id,label,action,new_label\n" + "".join(lines)
    )
    command = "compare", "train.npz", "scans", "--corrections", "scans-corrections.csv", "-o"
    output = studies.run_glyphscope(study.parent, *command, "study").stdout
    assert compute_error_rate() < initial_error_rate / 2
    assert not read_field_table(study, "label_next")["id"].isin(selected_ids).any()
    test_image_count = 360 - len(read_field_table(study, "reference_copies"))
    transfer = read_field_table(study, "transfer")
    assert transfer[["images", "learnt"]].iloc[0].tolist() == [test_image_count, 40]
    assert "now has the 40 field images" in output and "you decided went from 0 to 40" in output

    studies.run_glyphscope(study.parent, *command, "fresh")
    rerun_tables, fresh_tables = (
        studies.read_results(directory, "*/tables/*.csv")
        for directory in (study, study.parent / "fresh")
    )
    assert not studies.list_differences(rerun_tables, fresh_tables)

    studies.run_glyphscope(study.parent, "export", "study", "--dataset", "scans", "-o", "clean")
    assert len(list((study.parent / "clean").rglob("*.png"))) == 40


@pytest.mark.parametrize("reference", ["field", "nobody"])
def test_a_reference_must_be_a_labelled_set(reference):
    datasets = [{"name": "field", "path": ".", "reference": reference}]
    with pytest.raises(glyphscope.InputError, match="must be the name of a labelled set"):
        resolve_config({"datasets": datasets})


@pytest.mark.slow
def test_unlabelled_dataset_requires_the_no_labels_option(study):
    process = studies.run_glyphscope(study.parent, "run", "scans", "-o", "alone", status=1)
    assert "--no-labels" in process.stderr
    output = studies.run_glyphscope(
        study.parent, "run", "scans", "-o", "alone", "--no-labels"
    ).stdout
    assert "400 images without labels" in output
    assert len(read_field_table(study.parent / "alone", "label_next")) == 400
