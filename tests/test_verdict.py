"""The verdict requires evidence from every check, and the summary lists checks and findings."""

import json

import numpy as np
import pytest

from glyphscope import audit, load
from glyphscope.sections.registry import load_section
from glyphscope.sections.result import DatasetResult, Finding, Result
from glyphscope.sections.summary import ReportSummary, serialize_summaries

ANALYSES = ["recognisers", "duplicates", "suspects"]


def get_statuses(result):
    return {check["id"]: check["status"] for check in result.summary["checks"]}


def get_finding_ids(result):
    return [finding["id"] for finding in result.summary["findings"]]


@pytest.fixture(scope="module")
def clean_glyphs(mnist_arrays):
    return load(mnist_arrays[0][:800], mnist_arrays[1][:800])


def test_summary_json_lists_section_findings_as_data(tmp_path):
    directory = tmp_path / "strokes"
    directory.mkdir()
    (directory / "__init__.py").write_text(
        "from glyphscope.sections.section import Section\nSECTION = Section('Strokes', ())\n"
    )
    (directory / "page.py").write_text("def describe_width(mean):\n    return f'Width: {mean}.'\n")
    images = np.random.default_rng(0).integers(0, 256, (4, 8, 8), np.uint8)
    glyphs = load(images, list("abab"), ink="light", fit="frame")
    result = Result(findings=[Finding("width", {"mean": np.float32(2.5)}), "Plain text."])
    dataset = DatasetResult("scans", None, glyphs, {"strokes": result})
    contents = serialize_summaries([ReportSummary(dataset, [load_section(str(directory))])])
    assert json.loads(json.dumps(contents))["sets"]["scans"]["sections"] == {
        "strokes": [
            {"id": "width", "values": {"mean": 2.5}, "text": "Width: 2.5."},
            {"text": "Plain text."},
        ]
    }


@pytest.mark.slow
def test_sound_verdict_lists_its_checks(clean_glyphs):
    result = audit(clean_glyphs, analyses=ANALYSES)
    assert "This set is sound. No duplicates, wrong labels or junk images were found." in repr(
        result
    )
    assert "Checked: duplicates, wrong labels, junk images, recognition error." in repr(result)
    assert "Not checked" not in repr(result)
    assert json.loads(json.dumps(result.summary, allow_nan=False))["verdict"] == "sound"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("omitted_section", "check_id"),
    [("recognisers", "error"), ("duplicates", "copies"), ("suspects", "wrong_labels")],
)
def test_skipped_check_prevents_sound_verdict(clean_glyphs, omitted_section, check_id):
    result = audit(clean_glyphs, analyses=[name for name in ANALYSES if name != omitted_section])
    assert result.summary["verdict"] == "incomplete" and "sound" not in repr(result)
    assert get_statuses(result)[check_id] == "skipped"
    assert f"`analyses` omits `{omitted_section}`" in repr(result)


def test_set_with_a_test_split_needs_the_leak_check(mnist_arrays, tmp_path):
    images, labels = mnist_arrays
    train_arrays = {"x_train": images[:100], "y_train": labels[:100]}
    np.savez(tmp_path / "a.npz", **train_arrays, x_test=images[100:150], y_test=labels[100:150])
    result = audit(load(tmp_path / "a.npz"), analyses=["duplicates"])
    assert get_statuses(result)["leaks"] == "skipped"


@pytest.mark.slow
def test_unlabelled_set_is_not_sound(mnist_arrays):
    result = audit(load(mnist_arrays[0][:200], labels=False))
    assert result.summary["verdict"] == "incomplete" and "sound" not in repr(result)
    assert "Not checked: wrong labels, recognition error (the set has no labels)." in repr(result)


@pytest.mark.slow
def test_mostly_unlabelled_set_is_not_sound(mnist_arrays):
    labels = np.where(np.arange(2000) < 800, mnist_arrays[1][:2000].astype(str), "")
    with pytest.warns(UserWarning, match="no label"):
        result = audit(load(mnist_arrays[0][:2000], labels), analyses=ANALYSES)
    assert result.summary["verdict"] == "incomplete"
    assert "only the 40% of the images that have a label" in repr(result)


def test_small_set_is_inconclusive(mnist_arrays):
    rows = np.flatnonzero(mnist_arrays[1] < 2)[:20]
    result = audit(load(mnist_arrays[0][rows], mnist_arrays[1][rows]), analyses=ANALYSES)
    assert get_statuses(result)["error"] == "inconclusive" and "sound" not in repr(result)


@pytest.mark.slow
def test_large_error_and_confusion_are_problems(mnist_arrays):
    images = mnist_arrays[0][:800]
    labels = mnist_arrays[1][:800].copy()
    labels[(labels < 2) & (np.arange(800) % 2 == 0)] += 10  # two classes, each split at random
    result = audit(load(images, labels), analyses=["recognisers"])
    assert result.summary["verdict"] == "problems"
    assert get_finding_ids(result) == ["unexplained_error", "unexplained_confusion"]


@pytest.mark.slow
def test_error_that_wrong_labels_explain_is_not_reported_again(mnist_arrays):
    images = mnist_arrays[0][:800]
    labels = mnist_arrays[1][:800].copy()
    labels[:64] = (labels[:64] + np.random.default_rng(0).integers(1, 10, 64)) % 10
    result = audit(load(images, labels), analyses=ANALYSES)
    assert result.tables["recognisers"]["error"][0] > 0.08
    assert result.summary["verdict"] == "problems"
    assert "unexplained_error" not in get_finding_ids(result)
