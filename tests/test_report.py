"""The report's summary, the data embedded in its page, and pickling an `Audit`."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

import studies
from glyphscope import audit, load
from glyphscope.report import page

pytestmark = pytest.mark.slow


def read_embedded_json(path):
    return json.loads(re.search('class="dataset">(.*?)</script>', path.read_text("utf-8"))[1])


@pytest.fixture(scope="module")
def corrupted_audit(mnist_arrays, tmp_path_factory):
    images, labels = (part[:1500].copy() for part in mnist_arrays)
    images[1200:1224] = images[:24]
    labels[1200:1224] = labels[:24]
    labels[100:130] = (labels[100:130] + 3) % 10
    images[200] = 0
    arrays = {"x_train": images[:1200], "y_train": labels[:1200], "x_test": images[1200:]}
    path = tmp_path_factory.mktemp("corrupted") / "a.npz"
    np.savez(path, **arrays, y_test=labels[1200:])
    return audit(load(path), review={"overall": 5, "per_class": 0}, figures={"dpi": 50})


@pytest.fixture(scope="module")
def report_path(corrupted_audit, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    corrupted_audit.save_report(path)
    return path


def test_problems_are_sorted_by_harm_and_match_table_counts(corrupted_audit):
    titles = [finding["title"] for finding in corrupted_audit.summary["findings"]]
    wrong_label_count = round(corrupted_audit.tables["label_noise"]["estimate"].item())
    assert "(1,200 train, 300 test)" in repr(
        corrupted_audit
    ) and wrong_label_count == pytest.approx(30, abs=5)
    assert titles == [
        "8% of the test part has a duplicate in train (24 images)",
        f"About {wrong_label_count} labels are wrong",
        "24 images are duplicates of others",
        "1 image shows no character",
    ]
    assert all(
        f"({rank}) {title}." in repr(corrupted_audit) for rank, title in enumerate(titles, 1)
    )


def test_review_queues_contain_the_flagged_images(corrupted_audit, report_path):
    queues = {queue["name"]: queue for queue in read_embedded_json(report_path)["queues"]}
    flagged_rows = corrupted_audit.tables["suspects"].query("kind == 'wrong label'")["row"].tolist()
    assert [item["row"] for item in queues["Wrong labels"]["items"]] == flagged_rows
    assert [item["duplicateRow"] for item in queues["Copies"]["items"]] == list(range(24))


def test_minimal_byte_budget_leaves_no_gallery_empty(corrupted_audit, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_MAX_PAGE_BYTES", 0)
    monkeypatch.setattr(page, "_MIN_TOTAL_THUMBNAIL_BYTES", 200_000)
    corrupted_audit.save_report(tmp_path / "report.html")
    data = read_embedded_json(tmp_path / "report.html")
    assert len(json.dumps(data["images"])) < 200_000
    assert all(0 < len(gallery["rows"]) <= gallery["total"] for gallery in data["galleries"])


def test_placeholder_figures_are_omitted(corrupted_audit, report_path):
    titles = re.findall(
        '<img src="data:image/png[^"]*" alt="([^"]*)', report_path.read_text("utf-8")
    )
    assert (
        "Originals above their packed forms" in titles and "group_errors" in corrupted_audit.figures
    )
    assert corrupted_audit.tables["group_errors"].empty
    assert not [title for title in titles if "by group" in title or "each group" in title]


_USE_UNPICKLED_AUDIT = """
import json, pickle, sys
result = pickle.load(sys.stdin.buffer)
result.save_report("unpickled.html")
bar_count = len(result.figure("coverage").axes[0].patches)
print(json.dumps([len(result.tables["coverage"]), result.findings, result.summary, bar_count]))
"""


def test_audit_with_a_custom_section_unpickles_in_a_new_process(
    mnist_arrays, tmp_path, monkeypatch
):
    monkeypatch.chdir(studies.ROOT / "examples/section")  # the section's path is relative
    glyphs = load(mnist_arrays[0][:200], mnist_arrays[1][:200])
    result = audit(glyphs, sections=["ink"], analyses=["ink", "duplicates"], figures={"dpi": 50})
    result.save_report(tmp_path / "original.html")  # also fills the cached properties
    process = subprocess.run(
        [sys.executable, "-c", _USE_UNPICKLED_AUDIT],
        input=pickle.dumps(result),
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        check=True,
    )
    assert json.loads(process.stdout) == [10, result.findings, result.summary, 10]
    assert (tmp_path / "unpickled.html").read_bytes() == (tmp_path / "original.html").read_bytes()


def test_per_image_tables_have_ids_and_legend_uses_mathtext(mnist_arrays):
    glyphs = load(mnist_arrays[0][:300], mnist_arrays[1][:300])
    result = audit(glyphs, analyses=["errors", "distances", "error_law"], seeds=[0])
    for name in "samples", "closest_pairs", "neighbours", "twenty_nearest", "distance_points":
        table = result.tables[name]
        assert table["id"].tolist() == glyphs.ids[table["pattern"]].tolist() != []
    legend = result.figure("error_curve").legends[0].get_texts()[0]
    assert legend.get_parse_math() and re.search(r"N\^\{-0\.\d+\}\$", legend.get_text())


def test_example_patterns_are_not_duplicates(mnist_arrays):
    rows = np.concatenate([np.arange(300), np.arange(200), np.arange(200)])
    glyphs = load(mnist_arrays[0][rows], mnist_arrays[1][rows])
    tables = audit(glyphs, analyses=["distances"], seeds=[0]).tables
    for name in "neighbours", "twenty_nearest":
        assert tables[name]["pattern"].between(200, 299).all()
