"""The papers' part of the page, of findings.txt and of summary.json, and the shown tables."""

import io
import json
import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import browsers
import glyphscope
from glyphscope.papers.citations import CITATIONS
from glyphscope.papers.claims import CLAIMS_BY_ID, UNTESTED, build_claims_table
from glyphscope.report.table_display import build_table_view
from glyphscope.sections.registry import load_all_sections
from glyphscope.sections.rendering import Report, format_report, render_report, serialize_report
from glyphscope.sections.summary import ReportSummary
from glyphscope.sections.table_definitions import TABLE_DEFINITIONS
from glyphscope.tables import read_table, write_table

LAPTOP = (1366, 768)
PHONE = (390, 844)
MAIN_SECTIONS = {
    "Log-log error law": "error_law",
    "Outlier table": "outliers",
    "Classifier comparison": "classifiers",
    "PCA comparison": "pca",
}
SECTIONS = load_all_sections()
SHOWN_TABLES = [name for section in SECTIONS.values() for name in section.shown_tables]


@pytest.fixture(scope="module")
def paper_audit(mnist_arrays):
    """An audit with groups, and enough images that every shown table has all its columns."""
    images, labels = (array[:600] for array in mnist_arrays)
    return glyphscope.audit(
        glyphscope.load(images, labels, groups=np.arange(600) // 10),
        papers=True,
        name="first",
        threads=1,
        seeds=[0],
        inpainting={"samples": 20},
        pca={"components": [2, 10], "train": 200, "test": 100},
        classifiers={"train_per_class": 15, "test_per_class": 10, "scalings": ["plain"]},
    )


def encode_blank_png(directory, figure_name):
    """Stand in for a figure, which takes longer to draw than the page to test."""
    buffer = io.BytesIO()
    Image.new("L", (800, 500), 255).save(buffer, "png")
    return buffer.getvalue()


def make_report(datasets, sections, claims=None):
    summaries = [ReportSummary(dataset, sections) for dataset in datasets]
    return Report(summaries, sections, encode_blank_png, {}, claims=claims)


@pytest.fixture(scope="module")
def paper_report(paper_audit, tmp_path_factory):
    """A report of two sets, whose claims went through their CSV file as in a study."""
    datasets = [paper_audit._dataset, replace(paper_audit._dataset, name="second")]
    path = tmp_path_factory.mktemp("claims") / "claims.csv"
    write_table(build_claims_table(datasets), path)
    return make_report(datasets, paper_audit._sections, read_table(path))


@pytest.fixture(scope="module")
def audit_only_report(paper_audit):
    sections = [section for section in paper_audit._sections if not section.paper]
    results = {section.name: paper_audit._dataset.results[section.name] for section in sections}
    return make_report([replace(paper_audit._dataset, results=results)], sections)


@pytest.fixture(scope="module")
def open_page(paper_report, audit_only_report, tmp_path_factory):
    """A function that opens the page of the kind `papers` or `audit`, unless it is open."""
    directory = tmp_path_factory.mktemp("pages")
    for kind, report in ("papers", paper_report), ("audit", audit_only_report):
        (directory / f"{kind}.html").write_text(render_report(report), "utf-8")
    page = browsers.Page(browsers.start_chromium(directory), directory)

    def open_kind(kind):
        path = directory / f"{kind}.html"
        is_open = page.browser.current_url.startswith(path.as_uri())
        return page if is_open else page.open_report(path)

    yield open_kind
    page.browser.quit()


@contextmanager
def emulate_viewport(page, width, height):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    page.browser.execute_script("scrollTo(0, 0)")
    try:
        yield
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


@pytest.mark.slow
@pytest.mark.parametrize("viewport", [LAPTOP, PHONE])
def test_first_screen_shows_citations_and_verdict_counts(open_page, paper_report, viewport):
    page = open_page("papers")
    with emulate_viewport(page, *viewport):
        selector = ".tally, .main-results h2" if viewport == LAPTOP else ".tally"
        assert max(page.query_values(selector, "node.getBoundingClientRect().bottom")) < viewport[1]
        assert page.query_values("html", "node.scrollWidth")[0] <= viewport[0]
    assert page.query_values(".tally cite") == [citation.title for citation in CITATIONS]
    claims = paper_report.claims
    for row, citation in enumerate(CITATIONS, 1):
        cells = page.query_values(
            f".tally tbody tr:nth-child({row}) td", "[node.dataset.verdict, +node.textContent]"
        )
        expected = Counter(claims["verdict"][claims["paper"] == citation.short_name])
        assert expected and +Counter(dict(cells)) == expected


@pytest.mark.slow
def test_main_results_link_to_their_sections(open_page, paper_audit):
    page = open_page("papers")
    assert page.query_values(".main-results h2 a") == list(MAIN_SECTIONS)
    cards = page.query_values(".main-results li")
    for card, (title, name) in zip(cards, MAIN_SECTIONS.items(), strict=True):
        assert f"second: {paper_audit.findings[name][0]}" in card
        page.click(".main-results a", title)
        assert page.query_values(":target > h2") == [SECTIONS[name].title]
        assert page.query_values(":target .shown-table")


@pytest.mark.slow
def test_contents_lists_every_section(open_page, paper_report):
    titles = Counter(open_page("papers").query_values("nav a"))
    for section in paper_report.sections:
        if paper_report.summaries[0].dataset.results[section.name].findings:
            assert titles[section.title] == (1 if section.paper else 2), section.name


@pytest.mark.slow
def test_claims_show_their_paper_and_their_evidence_or_reason(open_page, paper_report):
    page = open_page("papers")
    outcomes = page.query_values(
        ".claim-list .outcome",
        """({
          paper: node.closest("li").querySelector(".paper").textContent,
          target: node.querySelector(".evidence").hash,
          command: node.querySelector("code")?.textContent,
          text: node.textContent,
        })""",
    )
    claims = paper_report.claims
    assert 0 < (claims["verdict"] == UNTESTED).sum() < len(claims)
    for outcome, row in zip(outcomes, claims.itertuples(), strict=True):
        assert outcome["paper"] == row.paper and row.verdict in outcome["text"]
        if row.verdict == UNTESTED:
            assert row.reason and row.reason in outcome["text"]
            assert outcome["command"] == row.command
            assert outcome["target"] == f"#paper-{row.section}"
        else:
            assert outcome["target"] == f"#figure-{row.data}-{row.evidence}"
            assert outcome["command"] is None
    assert "between 0.43% and 0.65%" in page.query_values("#claim-error_at_paper_size")[0]


@pytest.mark.slow
def test_outlier_table_is_shown_with_its_definitions(open_page, paper_audit):
    page = open_page("papers")
    selector = "#outliers-0 [data-table=outlier_table]"
    shown_counts = page.query_values(f"{selector} td:last-child", "+node.textContent")
    expected_counts = paper_audit.tables["outlier_table"].iloc[:, -1]
    np.testing.assert_allclose(shown_counts, expected_counts, atol=0.051)
    assert page.query_values(f"{selector} dt") == ["k:", "Fraction f:"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["papers", "audit"])
def test_every_internal_link_has_exactly_one_target(open_page, kind):
    page = open_page(kind)
    id_counts = Counter(page.query_values("[id]", "node.id"))
    targets = set(page.query_values("a[href^='#']", "decodeURIComponent(node.hash.slice(1))"))
    assert len(targets) > 10
    assert {target for target in targets - {""} if id_counts[target] != 1} == set()


@pytest.mark.slow
def test_audit_only_report_opens_with_the_audit(open_page, audit_only_report):
    page = open_page("audit")
    assert page.query_values("main > :first-child", "node.id") == ["summary-0"]
    assert page.query_values("#papers, #claims") == []
    assert page.query_values("#errors-0, #terms", "node.id") == ["terms", "errors-0"]
    assert format_report(audit_only_report).startswith("first: 600 images")
    assert "papers" not in serialize_report(audit_only_report)


@pytest.mark.slow
def test_findings_text_opens_with_the_papers(paper_report, paper_audit):
    text = format_report(paper_report).partition("first: 600 images")[0]
    assert all(citation.text in text for citation in CITATIONS)
    untested_counts = map(int, re.findall(rf"{UNTESTED}: (\d+)", text))
    assert sum(untested_counts) == (paper_report.claims["verdict"] == UNTESTED).sum()
    for title, name in MAIN_SECTIONS.items():
        assert title in text and f"second: {paper_audit.findings[name][0]}" in text


@pytest.mark.slow
def test_summary_json_holds_the_claims(paper_report):
    content = json.loads(json.dumps(serialize_report(paper_report), allow_nan=False))
    claims = pd.DataFrame(content["papers"]["claims"])
    assert set(claims["id"]) == set(CLAIMS_BY_ID)
    assert claims["verdict"].tolist() == paper_report.claims["verdict"].tolist()
    np.testing.assert_allclose(claims["ours"], paper_report.claims["ours"], rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHOWN_TABLES)
def test_shown_table_defines_every_column(paper_audit, name):
    table = paper_audit.tables[name]
    view = build_table_view(table, TABLE_DEFINITIONS[name])
    assert len(table.columns) > 1
    assert [column.keys for column in view.columns if not column.definition] == []
    assert len({column.header for column in view.columns}) == len(view.columns)


def test_errors_are_percentages_and_empty_columns_are_omitted():
    record = {"fitted_up_to": 7000.0, "error": 0.00282, "low": 0.002, "high": 0.0041}
    table = pd.DataFrame([record | {"floor": np.nan, "miss": -0.1185}])
    view = build_table_view(table, TABLE_DEFINITIONS["backtest"])
    assert dict(zip(view.definitions, view.rows[0], strict=True)) == {
        "Fitted up to": "7,000",
        "Forecast range": "0.2% to 0.41%",
        "Central estimate": "0.282%",
        "Relative deviation": "-11.8%",
    }


def test_table_without_a_definition_keeps_its_column_names():
    table = pd.DataFrame({"mean_ink": [0.12345, 999.7, 0.0], 7: [True, False, True]})
    view = build_table_view(table, max_rows=2)
    assert [column.header for column in view.columns] == ["mean ink", "7"]
    assert view.rows == [["0.123", "yes"], ["1,000", "no"]]
    assert view.total_count == 3 and not view.definitions
