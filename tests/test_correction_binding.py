"""Corrections follow their image when the source changes, or fail with the line number."""

import hashlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import files
import glyphscope
import studies
from glyphscope import InputError
from glyphscope.dataset.store import STORE_SCHEMA, ImageStore, compute_content_hashes, encode_record
from glyphscope.io.corrections import apply_corrections
from glyphscope.pipeline.sources import Sources
from glyphscope.preprocessing.records import make_image_batch
from glyphscope.sections.config import resolve_config
from glyphscope.sections.result import DatasetResult, Result
from glyphscope.sections.suspects.suspects import WRONG_LABEL
from glyphscope.steps.correction_bindings import save_bindings
from glyphscope.steps.run_diff import describe_changes

HASH_A, HASH_B, HASH_C = (f"px{digit * 16}" for digit in "abc")


def write_decisions(path, *lines):
    return files.write_lines(path, ["id,label,action,new_label,hash", *lines], "\n", "utf-8")


def correct_images(images, path):
    """Apply `path` to `images` (id to label and hash); return the labels and the warnings."""
    labels, hashes = zip(*images.values(), strict=True)
    records = pd.DataFrame({"id": list(images), "label": labels, "correction": ""})
    summary = apply_corrections(records, path, {}, hashes=hashes)
    return records["label"].tolist(), " ".join(summary.warnings)


def test_content_hash_is_independent_of_settings_and_other_images(small_dataset):
    images, labels = small_dataset
    expected = "px" + hashlib.sha256(b"28x28:" + images[0].tobytes()).hexdigest()[:16]
    for settings in {}, {"size": 16, "fit": "frame", "ink": "dark"}:
        assert (
            compute_content_hashes(glyphscope.load(*small_dataset, **settings).store)[0] == expected
        )
    mixed = np.stack([images[0], images[1] + 0.5, images[0]])
    store = replace(glyphscope.load(images, labels).store, memory_batches=[make_image_batch(mixed)])
    assert compute_content_hashes(store)[::2] == [f"{expected}-2"] * 2


@pytest.mark.parametrize(
    ("line", "images", "expected", "warning"),
    [
        (f"x,1,drop,,{HASH_A}", {"y": ("junk", HASH_A), "z": ("1", HASH_B)}, ["", "1"], "followed"),
        (
            f"x,1,relabel,2,{HASH_A}",
            {"x": ("1", HASH_B), "y": ("1", HASH_A)},
            ["1", "2"],
            "followed",
        ),
        (f"1.2E+11,1,drop,,{HASH_A}", {"y": ("1", HASH_A)}, [""], "followed"),
        (f"x,1,drop,,{HASH_A}-2", {"y": ("7", HASH_A), "z": ("1", HASH_A)}, ["7", ""], "followed"),
        (f"x,1,drop,,{HASH_A}-2", {"original": ("1", HASH_A)}, ["1"], "not applied"),
        (f"x,1,drop,,{HASH_A}-3", {"original": ("1", HASH_A), "x": ("1", HASH_A)}, ["1", ""], ""),
    ],
)
def test_decision_is_matched_by_content_hash(tmp_path, line, images, expected, warning):
    labels, warnings = correct_images(images, write_decisions(tmp_path / "c.csv", line))
    assert labels == expected and warning in warnings and bool(warning) == bool(warnings)


@pytest.mark.parametrize(
    ("line", "images", "message"),
    [
        (f"x,1,drop,,{HASH_A}", {"x": ("1", HASH_B)}, "x: the id now has other pixels"),
        (
            f"x,1,drop,,{HASH_A}",
            {"y": ("1", HASH_A), "z": ("1", HASH_A)},
            "2 other ids have its pixels",
        ),
        (f"a:0,1,drop,,{HASH_A}-2", {"a:0": ("1", HASH_A)}, "one of its copies was deleted"),
        (
            f"a:1,1,drop,,{HASH_A}-2",
            {"a:0": ("1", HASH_A), "a:1": ("7", HASH_A)},
            "reviewed as '1'",
        ),
        (f"6/x,6,keep,,{HASH_A}", {"9/x": ("9", HASH_A)}, "reviewed as '6'"),
        ("x,1,drop,,1.2E+11", {"x": ("1", HASH_A)}, "`hash` must be"),
    ],
)
def test_ambiguous_decision_error_names_its_line(tmp_path, line, images, message):
    with pytest.raises(InputError, match=f"c.csv, line 2.*{message}"):
        correct_images(images, write_decisions(tmp_path / "c.csv", line))


def test_field_labels_follow_their_rows_in_python(tmp_path, small_dataset):
    images, labels = small_dataset
    reference = glyphscope.load(images, labels)
    field = glyphscope.load(images, like=reference)
    rows = zip(field.ids, labels, compute_content_hashes(field.store), strict=True)
    lines = [f"{name},,relabel,{label},{content_hash}" for name, label, content_hash in rows]
    path = write_decisions(tmp_path / "c.csv", *lines[1:])
    with pytest.warns(UserWarning, match="followed their image to another id: 119"):
        shifted = glyphscope.load(images[1:], like=reference, corrections=path)
    assert shifted.labels.tolist() == reference.labels[1:].tolist()


@pytest.fixture
def study(tmp_path, monkeypatch):
    (tmp_path / "one").mkdir()
    studies.write_config(tmp_path / "study", datasets=[{"name": "one", "path": "../one"}])
    monkeypatch.chdir(tmp_path / "study")
    return Path()


def run_label_step(images):
    """Plan, apply and bind corrections as a run does; return the labels and the rerun digest."""
    sources = Sources(resolve_config(studies.read_config(Path()))[0].datasets[0])
    digest = sources.digests["corrections"]
    labels, _ = correct_images(images, sources.label_files["corrections"])
    hashes = [content_hash for _, content_hash in images.values()]
    save_bindings(Path(), "one", sources.corrections, list(images), hashes)
    return labels, digest


@pytest.mark.parametrize("mode", ["remembered", "forget", "configured"])
def test_file_without_hashes_is_bound_once_without_a_rerun(study, mode):
    path = write_decisions(study / "c.csv", "a:1,1,drop,")
    text = path.read_text()
    if mode == "configured":
        studies.write_config(
            study, datasets=[{"name": "one", "path": "../one", "corrections": "c.csv"}]
        )
    results = []
    for images in (
        {"a:0": ("1", HASH_A), "a:1": ("1", HASH_B)},
        {"a:0": ("1", HASH_B), "a:1": ("1", HASH_C)},
    ):
        if mode != "configured":
            studies.prepare_study(
                study_directory=".", corrections=[path], forget_corrections=mode == "forget"
            )
        results.append(run_label_step(images))
    (labels_before, first_digest), (labels_after, second_digest) = results
    assert labels_before == ["1", ""] and labels_after == ["", "1"]
    assert first_digest == second_digest and path.read_text() == text


def test_a_later_undo_clears_a_decision_whose_image_was_replaced(study):
    studies.prepare_study(
        study_directory=".", corrections=[write_decisions(study / "c.csv", f"x,1,drop,,{HASH_A}")]
    )
    studies.prepare_study(
        study_directory=".", corrections=[write_decisions(study / "c.csv", "x,,undo,")]
    )
    assert run_label_step({"x": ("1", HASH_B)})[0] == ["1"]


def test_redundant_file_note_names_the_newer_download(study):
    path = write_decisions(study / "one-corrections.csv", f"x,1,drop,,{HASH_A}")
    assert studies.prepare_study(study_directory=".", corrections=[path]).notes == []
    shutil.copy(path, "one-corrections (1).csv")
    os.utime(path, (0, 0))
    [note] = studies.prepare_study(study_directory=".", corrections=[path]).notes
    assert "adds nothing" in note and "one-corrections (1).csv" in note


def test_version_1_corrections_bind_to_cached_images_after_a_source_change(study, small_dataset):
    (cache := study / "results/one/cache").mkdir(parents=True)
    with pa.ipc.new_file(cache / "images.arrow", STORE_SCHEMA) as writer:
        writer.write(encode_record(make_image_batch(small_dataset[0][:3])))
    records = pd.DataFrame({"id": ["a:0", "a:1", "a:2"], "correction": ["", "drop", ""]})
    records.to_parquet(cache / "decided.parquet")
    (cache / "summary.json").write_text("{}")
    (study / "remembered_corrections").mkdir()
    (study / "remembered_corrections/one.csv").write_text(
        '\ufeff"id","label","action","new_label","given_in","round"\n'
        '"a:1","1","relabel","2","c.csv, line 2","0"\n"a:1","1","drop","","d.csv, line 2","1"\n',
        "utf-8",
    )
    _, second_hash, third_hash = compute_content_hashes(ImageStore(cache / "images.arrow"))
    assert run_label_step({"a:0": ("1", second_hash), "a:1": ("1", third_hash)})[0] == ["", "1"]


def test_run_diff_counts_changed_labels_and_decided_suspects(tmp_path, small_dataset):
    images, labels = small_dataset

    def get_change_text(glyphs, suspect_rows):
        review = pd.DataFrame({"row": suspect_rows, "kind": WRONG_LABEL})
        dataset_result = DatasetResult(
            "one", None, glyphs, {"suspects": Result({"review": review})}
        )
        return " ".join(describe_changes([dataset_result], tmp_path / "last_run.json")["one"])

    first_glyphs = glyphscope.load(images, labels)
    get_change_text(first_glyphs, range(42))
    path = write_decisions(
        tmp_path / "c.csv", *(f"{name},,relabel,5" for name in first_glyphs.ids[:30])
    )
    text = get_change_text(glyphscope.load(images, labels, corrections=path), [])
    assert "30 earlier suspects are settled" in text and "another label" not in text
    assert "12 earlier suspects are undecided" in text
    is_swapped = np.isin(labels, [6, 9])
    swapped = glyphscope.load(images[::-1], np.where(is_swapped, 15 - labels, labels)[::-1])
    for _ in range(2):
        assert f"{is_swapped.sum()} images have another label" in get_change_text(swapped, [])
