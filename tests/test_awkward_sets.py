"""The audit and paper sections on degenerate datasets.

Each analysis either runs or reports why it could not, and the remaining analyses still finish.
"""

import numpy as np
import pandas as pd
import pytest

import files
import glyphscope
import studies
from glyphscope.sections.registry import load_all_sections
from glyphscope.tables import read_table

pytestmark = pytest.mark.slow

LABELS = ["NA", "007", "=1+1", "<b>", "$x^$", "あ", "ক", "a", "A", "/"]
SETTINGS = {
    "seeds": [0],
    "classifiers": {"models": {"linear_svm": None, "polynomial_svm": None}},
    "figures": {"dpi": 50},
}
AUDIT_SECTIONS = "overview", "recognisers", "recogniser_forecast", "spending", "splits"
AUDIT_SECTIONS += "errors", "duplicates", "leakage", "forecast", "suspects", "label_next"
TARGETS = "claims.csv", "thirty/figures/classes.pdf", "thirty/tables/error_curve.csv"


@pytest.fixture(scope="module")
def study(tmp_path_factory, mnist_arrays):
    study_directory = tmp_path_factory.mktemp("degenerate")
    images = mnist_arrays[0]
    files.write_npz(
        study_directory / "thirty.npz", images[:30], LABELS * 3, groups=["one writer"] * 30
    )
    files.write_npz(
        study_directory / "blank.npz", np.zeros_like(images[:2000]), np.zeros(2000, int)
    )
    datasets = [{"name": name, "path": f"{name}.npz"} for name in ("thirty", "blank")]
    return studies.write_config(study_directory, datasets=datasets, **SETTINGS)


def run_and_read_results(study, *arguments):
    """Run the command with `arguments`, and return the bytes of each result file by path."""
    process = studies.run_glyphscope(study, "run", "-o", ".", "--verbose", *arguments)
    assert "Warning" not in process.stderr
    results = studies.read_results(study, "*.*", "*/tables/*", "*/figures/*")
    return {name.removeprefix("results/"): data for name, data in results.items()}


@pytest.fixture(scope="module")
def audit_outputs(study):
    return run_and_read_results(study)


@pytest.fixture(scope="module")
def target_outputs(study, audit_outputs):
    return run_and_read_results(study, "--", *(f"results/{target}" for target in TARGETS))


@pytest.fixture(scope="module")
def paper_outputs(study, target_outputs):
    return run_and_read_results(study, "--papers")


def get_declared_files(sections, *extensions):
    """Return the result paths that `sections` declare for both datasets."""
    paths = set()
    for section in sections:
        section_paths = [f"tables/{table}.csv" for table in section.tables if table != "whole_set"]
        section_paths += [
            f"figures/{figure.name}.{extension}"
            for figure in section.figures
            for extension in extensions
        ]
        paths |= {f"{dataset}/{name}" for dataset in ("thirty", "blank") for name in section_paths}
        if comparison := section.comparison:
            paths |= {
                f"comparison/figures/{comparison.name}.{extension}" for extension in extensions
            }
            paths |= {f"comparison/tables/{comparison.name}.csv"}
    return paths | {"report.html", "findings.txt", "summary.json"}


def test_default_run_writes_only_audit_outputs(audit_outputs):
    assert set(audit_outputs) == get_declared_files(
        map(load_all_sections().get, AUDIT_SECTIONS), "png"
    )
    assert b'id="claims"' not in audit_outputs["report.html"]


def test_pdf_claims_and_paper_table_can_be_requested_as_targets(
    audit_outputs, target_outputs, paper_outputs
):
    assert set(TARGETS) <= set(target_outputs) - set(audit_outputs)
    expected_pdfs = {f"thirty/figures/{name}.pdf" for name in ("packing", "classes", "samples")}
    assert {name for name in target_outputs if name.endswith(".pdf")} == expected_pdfs
    assert target_outputs[TARGETS[1]].startswith(b"%PDF")
    assert all(
        target_outputs[name] == paper_outputs[name] for name in TARGETS if name.endswith(".csv")
    )


def test_papers_flag_adds_sections_claims_and_pdfs(audit_outputs, paper_outputs):
    assert set(paper_outputs) == get_declared_files(studies.LABELLED_SECTIONS, "png", "pdf") | {
        "claims.csv"
    }
    assert b'id="claims"' in paper_outputs["report.html"]
    assert all(
        paper_outputs[name] == audit_outputs[name]
        for name in audit_outputs
        if name.endswith(".csv")
    )


def test_labels_are_preserved_as_strings_and_escaped(study, paper_outputs):
    page = paper_outputs["report.html"].decode()
    classes = read_table(study / "results/thirty/tables/classes.csv")
    assert sorted(classes["label"]) == sorted(LABELS)
    assert '<b>"' not in page and "“<b>" not in page and r"\u003cb\u003e" in page


def test_report_lists_skipped_analyses_with_reasons(study, paper_outputs):
    page = paper_outputs["report.html"].decode()
    for reason in "all the images are copies", "the curve needs 3 sizes", "it takes two classes":
        assert f"Not possible: {reason}" in page
    assert "Blank: 2,000." in page and "1,999 images are duplicates" in page
    assert pd.read_csv(study / "results/blank/tables/forecast.csv").columns[0] == "factor"


def test_single_group_disables_group_exclusion(study, paper_outputs):
    assert [path.name for path in study.glob("results/thirty/cache/neighbors/*")] == ["row"]
    assert b"No class occurs in two groups" in paper_outputs["report.html"]


@pytest.mark.filterwarnings("error")
def test_audit_handles_thousands_of_classes_and_singleton_classes(mnist_arrays, tmp_path):
    glyphs = glyphscope.load(mnist_arrays[0][:4000], np.minimum(np.arange(4000) * 7 % 3998, 2999))
    result = glyphscope.audit(glyphs, papers=True, **SETTINGS)
    assert len(result.tables["classes"]) == 3000 and len(result.tables["suspects"]) == 4000
    assert result.tables["error_curve"]["fraction"].tolist() == [1]
    result.save_report(tmp_path / "report.html")
    assert "3,000 classes" in (tmp_path / "report.html").read_text("utf-8")
