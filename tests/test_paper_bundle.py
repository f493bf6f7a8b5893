"""The paper bundle: its plan, its LaTeX and its figures."""

import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import yaml
from matplotlib.text import Text

import glyphscope
import studies
from glyphscope.bundle import TEMPLATE_DIRECTORY
from glyphscope.bundle.contents import COMMON_FILES, ITEMS, list_item_files
from glyphscope.bundle.figures import draw_item
from glyphscope.bundle.latex import escape_latex
from glyphscope.bundle.macros import build_macros
from glyphscope.bundle.tables import render_table
from glyphscope.bundle.writing import write_bundle
from glyphscope.errors import InputError
from glyphscope.papers.claims import build_claims_table
from glyphscope.pipeline import paper_bundle
from glyphscope.pipeline.study import Study
from glyphscope.sections.result import Result
from glyphscope.steps.bundling import remove_stale_files
from glyphscope.steps.graph import get_analysis_rule

LABELS = ["50%", "a_b", "R&D", "#1", "あ", "Ж", "[x]", "\\{$^~", "*ą", "--"]
SECTIONS = list(dict.fromkeys(item.section for item in ITEMS))
ITEMS_BY_STEM = {item.stem: item for item in ITEMS}
CONFIG = {"figures": {"font_size": 9}, "seeds": [0]}


def plan_bundle(*dataset_names, **config):
    datasets = [{"name": name, "preset": "mnist-5k"} for name in dataset_names]
    return paper_bundle.BundleJob(Study({"datasets": datasets} | config, None))


def build_bundle(directory, datasets, names_by_analysis):
    file_names = [*COMMON_FILES, *(file.name for file in list_item_files(names_by_analysis))]
    directory.mkdir(exist_ok=True)
    output_paths = {name: directory / name for name in file_names}
    write_bundle(output_paths, names_by_analysis, datasets, build_claims_table(datasets), CONFIG)
    return directory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def list_texts(page):
    return [text.get_text() for text in page.findobj(Text) if text.get_text()]


@pytest.fixture(scope="module")
def dataset(mnist_arrays):
    """The results of 300 digits whose labels and name need escaping."""
    images, labels = (array[:300] for array in mnist_arrays)
    glyphs = glyphscope.load(images, np.array(LABELS)[labels])
    settings = {
        "fractions": [0.5, 1.0],
        "seeds": [0],
        "inpainting": {"samples": 20},
        "pca": {"components": [2, 5]},
        "classifiers": {"scalings": ["plain"], "folds": 2, "models": {"linear_svm": None}},
    }
    return glyphscope.audit(glyphs, name="цифры_1", analyses=SECTIONS, **settings)._dataset


@pytest.fixture(scope="module")
def tiny_dataset(mnist_arrays):
    """A synthetic set that is too small for most analyses."""
    glyphs = glyphscope.load(mnist_arrays[0][:4], ["a", "a", "b", " "])
    summary = replace(glyphs.summary, synthetic=True)
    glyphs = replace(glyphs, labelled=replace(glyphs.labelled, summary=summary))
    return glyphscope.audit(glyphs, name="tiny_set", analyses=SECTIONS)._dataset


@pytest.fixture(scope="module")
def bundle(dataset, tiny_dataset, tmp_path_factory):
    analyses = {item.analysis for item in ITEMS} - {"whole_set"}
    names = {analysis: [dataset.name] for analysis in analyses}
    for analysis in "overview", "classifiers", "spectrum":
        names[analysis].append(tiny_dataset.name)
    return build_bundle(tmp_path_factory.mktemp("paper"), [dataset, tiny_dataset], names)


def test_documented_table_matches_the_items():
    page = (studies.ROOT / "docs" / "papers.md").read_text("utf-8")
    lines = re.findall(r"^\| ((?:Uchida|Margulis).*) \|$", page, re.MULTILINE)
    rows = [line.replace("`", "").split(" | ") for line in lines]
    expected = [
        [
            file.item.paper.short_name,
            file.item.heading,
            get_analysis_rule(file.item.analysis),
            file.name,
            "all" if file.item.is_combined else "one",
        ]
        for file in list_item_files({item.analysis: ["set"] for item in ITEMS})
    ]
    assert [row[:2] + row[3:] for row in rows] == expected


def test_papers_config_yields_every_numbered_item():
    config = yaml.safe_load((studies.ROOT / "config" / "papers.yaml").read_text("utf-8"))
    job = plan_bundle(**config)
    expected = {"uchida_table1.tex", "margulis_table1.tex", "margulis_whole_set.tex"}
    expected |= {f"uchida_fig{number}.pdf" for number in range(1, 9)}
    expected |= {f"margulis_fig{number}.pdf" for number in range(1, 5)}
    assert expected | {"margulis_k_choice.pdf"} <= set(job.outputs)
    assert "mnist/whole_set.csv" in job.get_inputs(None)
    assert "notmnist/whole_set.csv" not in job.get_inputs(None)


def test_later_sets_get_a_suffix_unless_the_file_combines_them():
    outputs = plan_bundle("first", "second", "третий").outputs
    assert [name for name in outputs if name.startswith(("uchida_fig2", "margulis_fig4"))] == [
        "uchida_fig2.pdf",
        "uchida_fig2-second.pdf",
        "uchida_fig2-3.pdf",
        "margulis_fig4.pdf",
    ]


def test_only_configured_sections_are_inputs_and_outputs():
    job = plan_bundle("digits", analyses=["error_law", "suspects"])
    expected = {"uchida_table1.tex", "uchida_fig1.pdf", "uchida_fig2.pdf", "margulis_fig1.pdf"}
    assert set(job.outputs) - set(COMMON_FILES) == expected
    assert {key: paths for key, paths in job.get_inputs(None).items() if "/section/" in key} == {
        f"digits/section/{name}": [f"results/digits/cache/analyses/{name}.npz"]
        for name in ("overview", "error_law")
    }


def test_study_without_labelled_set_is_rejected():
    job = plan_bundle(datasets=[{"name": "scans", "path": "scans", "labels": False}])
    with pytest.raises(InputError, match="needs a labelled data set"):
        job.get_inputs(None)


def test_edited_template_changes_the_tracked_digest(tmp_path, monkeypatch):
    templates = shutil.copytree(TEMPLATE_DIRECTORY, tmp_path / "templates")
    monkeypatch.setattr(paper_bundle, "TEMPLATE_DIRECTORY", templates)
    job = plan_bundle("digits")
    digest = job.hash_text_files(None)
    (templates / "table.tex").write_text("edited")
    assert job.hash_text_files(None) != digest


def test_only_files_of_the_previous_bundle_are_removed(tmp_path):
    manifest_path = tmp_path / "manifest.json"
    remove_stale_files(tmp_path, ["current.pdf", "stale.pdf"], manifest_path)
    for name in "current.pdf", "stale.pdf", "user.pdf":
        (tmp_path / name).touch()
    remove_stale_files(tmp_path, ["current.pdf"], manifest_path)
    assert {path.name for path in tmp_path.glob("*.pdf")} == {"current.pdf", "user.pdf"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a&b#c{d}$", r"a\&b\#c\{d\}\$"),
        (r"\input", r"\textbackslash{}input"),
        ("[1]*", "{[}1{]}{*}"),
        ("a\nb", "a{[}U+000A{]}b"),
        ("e\u0301あ", "éあ"),
    ],
)
def test_text_is_escaped(text, expected):
    assert escape_latex(text) == expected


@pytest.mark.slow
def test_classifier_table_puts_our_errors_beside_the_papers(bundle, dataset):
    source = (bundle / "margulis_table1.tex").read_text("utf-8")
    errors = dataset.results["classifiers"].tables["classifiers"].set_index("classifier")
    error, low, high = 100 * errors.loc["polynomial_svm", ["error", "low", "high"]]
    assert f"polynomial SVM & {error:.1f} ({low:.1f}–{high:.1f}) & – & 4.1 & 7.7 \\\\" in source
    assert r"linear SVM & – & – & 11.1 & 14.6 \\" in source
    assert r"цифры\_1 & tiny\_set (synthetic) & MNIST & notMNIST" in source


@pytest.mark.slow
def test_class_table_lists_each_label_with_its_count(bundle, dataset):
    source = (bundle / "uchida_table1.tex").read_text("utf-8")
    labels, counts = (
        " & ".join(re.findall(rf"^{heading} & (.*) \\\\$", source, re.MULTILINE)).split(" & ")
        for heading in ("Class", "Patterns")
    )
    expected = {
        escape_latex(label): str((dataset.glyphs.labels == label).sum()) for label in LABELS
    }
    assert dict(zip(labels, counts, strict=True)) == expected
    assert "Synthetic" not in source
    assert "Synthetic" in (bundle / "uchida_table1-tiny_set.tex").read_text("utf-8")


@pytest.mark.slow
def test_outlier_table_says_if_queries_are_sampled(dataset):
    item = ITEMS_BY_STEM["uchida_fig6_table"]
    assert "sample" not in render_table(item, [dataset])
    result = replace(dataset.results["outliers"], arrays={"query_count": np.array(100)})
    sampled_dataset = replace(dataset, results={"outliers": result})
    assert "sample of 100 patterns" in render_table(item, [sampled_dataset])


@pytest.mark.slow
def test_tally_counts_every_verdict(dataset):
    claims = build_claims_table([dataset])
    macros = build_macros([], [], claims)
    assert sum(macros.values()) == len(claims)


@pytest.mark.slow
def test_impossible_analysis_gives_its_reason(tiny_dataset):
    result = tiny_dataset.results["classifiers"]
    assert result.not_possible
    [reason] = result.findings
    assert reason[:30] in render_table(ITEMS_BY_STEM["margulis_table1"], [tiny_dataset])
    assert reason in list_texts(draw_item(ITEMS_BY_STEM["margulis_k_choice"], [tiny_dataset], 9))


@pytest.mark.slow
def test_whole_set_table_gives_the_papers_bound(dataset):
    row = {"error": 0.0143, "low": 0.011, "high": 0.018, "train": 60_000, "test": 10_000}
    result = Result({"whole_set": pd.DataFrame([row | {"converged": False}])})
    datasets = [replace(dataset, results={"classifiers": result})]
    source = render_table(ITEMS_BY_STEM["margulis_whole_set"], datasets)
    assert "60,000 & 10,000 & 1.4 (1.1–1.8)†" in source
    assert "under 3" in source and "did not converge" in source


@pytest.mark.slow
def test_figures_have_no_title_and_mark_synthetic_data(dataset, tiny_dataset):
    item = ITEMS_BY_STEM["uchida_fig1"]
    assert len(list_texts(draw_item(item, [dataset], 9))) == len(LABELS)
    assert "synthetic data" in list_texts(draw_item(item, [tiny_dataset], 9))


@pytest.mark.slow
def test_panels_are_stacked_inside_the_page(dataset, tiny_dataset):
    page = draw_item(ITEMS_BY_STEM["margulis_fig1"], [dataset, tiny_dataset], 9)
    page.set_dpi(72)
    upper, lower = (panel.axes[0].bbox for panel in page.artists)
    assert 0 <= lower.y0 < lower.y1 < upper.y0 < upper.y1 <= page.bbox.y1
    assert 0 <= upper.x0 < upper.x1 <= page.bbox.x1
    assert [text.get_text() for text in page.texts] == ["цифры_1", "tiny_set (synthetic)"]


@pytest.mark.slow
def test_bundle_is_reproducible_and_document_holds_no_result(dataset, tiny_dataset, tmp_path):
    other_dataset = replace(dataset, name=tiny_dataset.name)
    first, second, other = (
        read_files(build_bundle(tmp_path / str(index), [item], {"overview": [item.name]}))
        for index, item in enumerate([tiny_dataset, tiny_dataset, other_dataset])
    )
    assert first == second
    assert other["paper.tex"] == first["paper.tex"]
    assert other["macros.tex"] != first["macros.tex"]


@pytest.mark.slow
def test_document_includes_every_file_and_uses_defined_macros(bundle, dataset):
    document = (bundle / "paper.tex").read_text("utf-8")
    included = re.findall(r"\\(?:input|includegraphics\[.*?\])\{(.*?)\}", document)
    assert {"paper.tex", *included} == set(read_files(bundle))
    macros = dict(re.findall(r"\\gsdefine\{(.*?)\}\{(.*)\}", (bundle / "macros.tex").read_text()))
    assert set(re.findall(r"\\gsvalue\{(.*?)\}", document)) <= set(macros)
    error = dataset.results["classifiers"].estimates["error_of_knn"]
    high_percent = float(macros["data/1/classifiers/error_of_knn/high/percent"])
    assert high_percent == pytest.approx(100 * error.high, rel=0.005)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_document_compiles(bundle, tmp_path):
    options = ["-draftmode", "-halt-on-error", "-interaction=nonstopmode"]
    command = ["pdflatex", *options, f"-output-directory={tmp_path}", "paper"]
    process = subprocess.run(command, cwd=bundle, capture_output=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    assert "Overfull" not in process.stdout
