"""The offline default study, end to end."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import glyphscope
import studies
from glyphscope.papers.claims import CROSS_DATASET_CLAIMS, FIRST_PAPER_CLAIMS, SECOND_PAPER_CLAIMS
from glyphscope.report.page import to_png_data_url
from glyphscope.report.plots.placeholder import is_placeholder_png

pytestmark = pytest.mark.slow
SETS = "digits", "letters"
COLUMNS = {
    "classes": "label count",
    "error_curve": "fraction seed prototypes error",
    "outlier_counts": "fraction seed k count",
    "forecast": "factor prototypes error low high",
    "suspects": "rank row id label suggested score kind",
    "classifiers": "classifier error low high",
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("default")
    studies.run_and_check(studies.build_command(directory), directory)
    return directory


def read_result_table(study, name, dataset_name="digits"):
    return pd.read_csv(study / "results" / dataset_name / "tables" / f"{name}.csv")


@pytest.mark.parametrize("name", COLUMNS)
def test_documented_columns_exist(study, name):
    assert set(COLUMNS[name].split()) <= set(read_result_table(study, name))
    assert read_result_table(study, name, "letters")["synthetic"].all()


def test_the_study_agrees_with_the_python_calls(study, mnist_glyphs):
    expected = glyphscope.neighbors(mnist_glyphs.bits, mnist_glyphs.labels)
    cached = glyphscope.Neighbors.load(study / "results/digits/cache/neighbors/row/1.0_seed0.npz")
    np.testing.assert_array_equal(cached.index, expected.index)
    errors = read_result_table(study, "error_curve").groupby("fraction")["error"].mean()
    assert errors[1.0] == pytest.approx(expected.error.mean()) and errors.is_monotonic_decreasing
    counts = read_result_table(study, "outlier_counts").query("fraction == 1 and k == 1")["count"]
    np.testing.assert_allclose(counts, expected.error.sum())
    assert sorted(read_result_table(study, "suspects")["row"]) == list(range(5000))


def test_leaving_the_font_out_raises_the_error(study):
    last_row = read_result_table(study, "error_curve", "letters").iloc[-1]
    assert read_result_table(study, "forecast", "letters")["error"][0] == pytest.approx(
        last_row["error_strict"]
    )
    assert last_row["error_strict"] > last_row["error"]


def test_claims_are_not_tested_on_substitute_data(study):
    claims = pd.read_csv(study / "results/claims.csv")
    all_claims = FIRST_PAPER_CLAIMS + SECOND_PAPER_CLAIMS + CROSS_DATASET_CLAIMS
    assert set(claims["claim"]) == {claim.text for claim in all_claims}
    absolute = claims[claims["claim"].str.contains("notMNIST|0.54%|near 100")]
    assert set(absolute["verdict"]) == {"not tested on this data"}
    synthetic = claims["claim"][claims["data"] == "letters (synthetic)"]
    assert len(synthetic) and not synthetic.str.contains("Ten times|About half").any()


def test_each_verdict_follows_from_the_tables(study):
    claims = pd.read_csv(study / "results/claims.csv").query("data == 'digits'").set_index("claim")
    errors = read_result_table(study, "classifiers").set_index("classifier")["error"]
    outliers = (
        read_result_table(study, "outlier_counts")
        .query("fraction == 1 and seed == 0")
        .set_index("k")
    )
    exponents = read_result_table(study, "error_fit").set_index("law")["b"]
    pixel_errors = (
        read_result_table(study, "inpainting").query("fill == 'nearest'")["wrong_pixels"].tolist()
    )
    expected = {
        "Ten times the data leaves 40% of the error": 10 ** -exponents["power_at_paper_sizes"],
        "About half of the 1-NN errors are still outliers at k = 7": (
            outliers["count"][7] / outliers["count"][1]
        ),
        "In-painting improves with data": pixel_errors[0] - pixel_errors[-1],
        "The polynomial SVM is best": errors.drop("polynomial_svm").min()
        - errors["polynomial_svm"],
    }
    assert claims["ours"][list(expected)].to_dict() == pytest.approx(expected, abs=1e-4)
    assert claims["verdict"]["In-painting improves with data"] == "holds"

    ranges = {
        claim.text: claim.accepted_range for claim in FIRST_PAPER_CLAIMS + SECOND_PAPER_CLAIMS
    }
    tested = claims[claims["verdict"] != "not tested on this data"]
    assert set(expected) < set(tested.index)
    for text, claim in tested.iterrows():
        lower_bound, upper_bound = ranges[text]
        assert (claim["verdict"] == "holds") == (
            lower_bound < claim["low"] and claim["high"] < upper_bound
        )
        assert (claim["verdict"] == "does not hold") == (
            claim["high"] < lower_bound or claim["low"] > upper_bound
        )


def test_page_embeds_its_figures(study):
    page = (study / "results/report.html").read_text("utf-8")
    figures = []
    for section in studies.LABELLED_SECTIONS:
        figures += [
            f"{dataset_name}/figures/{figure.name}"
            for figure in section.figures
            for dataset_name in SETS
        ]
        if section.comparison:
            figures.append(f"comparison/figures/{section.comparison.name}")
    omitted_figures = {
        figure.name
        for section in studies.LABELLED_SECTIONS
        for figure in section.figures
        if not figure.in_page
    }
    for name in figures:
        png = (study / f"results/{name}.png").read_bytes()
        assert (to_png_data_url(png) in page) != (
            is_placeholder_png(png) or name.split("/")[-1] in omitted_figures
        ), name
    assert not re.search(r"""(src|href)=["']?(https?:)?//""", page)
    assert all((study / f"results/{name}.pdf").read_bytes()[:4] == b"%PDF" for name in figures)
    assert "Fractions left out, with under five prototypes a class: 0.001." in page


def test_jobs_stay_within_requested_memory(study):
    costs = pd.read_csv(study / "results/provenance/costs.csv")
    assert len(costs) > 100 and (costs["peak_mb"] < costs["asked_mb"]).all()
    provenance = json.loads((study / "results/provenance/run.json").read_text("utf-8"))
    assert provenance["config"]["k"] == 20 and provenance["versions"]["numpy"] == np.__version__


def test_a_second_run_does_nothing(study):
    assert studies.run_snakemake(study) == set()


def test_snakemake_report_includes_figures(study):
    studies.run_snakemake(study, "--report", "snakemake.html")
    assert "error_curve.png" in (study / "snakemake.html").read_text("utf-8")


def test_paper_bundle_needs_only_its_own_job(study):
    assert studies.run_snakemake(study, "paper_bundle") == {"paper_bundle"}
    assert (study / "results/paper/uchida_fig2.pdf").read_bytes()[:4] == b"%PDF"
    assert r"\toprule" in (study / "results/paper/margulis_table1.tex").read_text("utf-8")
