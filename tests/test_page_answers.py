"""The numbers and advice of an audit's page, read in a browser and compared with planted faults."""

import re

import numpy as np
import pytest
from sklearn.naive_bayes import BernoulliNB

import glyphscope
from browsers import Page, start_chromium
from glyphscope.sections.recognisers.adjusted_error import estimate_adjusted_error
from glyphscope.sections.rendering import Report, render_report
from glyphscope.sections.spending.page import describe_recommendation
from glyphscope.sections.summary import ReportSummary
from glyphscope.sections.suspects.suspects import _round_estimate
from glyphscope.stats.intervals import Estimate

pytestmark = pytest.mark.slow

FLIPPED_ROWS = np.arange(100, 130)
LEAK_COUNT = 25
IMAGE_COUNT = 800
TRAIN_COUNT = 600
ANALYSES = ["recognisers", "leakage", "suspects", "recogniser_forecast", "spending", "splits"]
BLANK_PNG = b"\x89PNG\r\n\x1a\n"


@pytest.fixture(scope="module")
def open_page(tmp_path_factory):
    """A function that opens an audit's page, without figures, which take most of the time."""
    directory = tmp_path_factory.mktemp("pages")

    def open_audit(audit, is_reference=False):
        summary = ReportSummary(audit._dataset, audit._sections, is_reference=is_reference)
        report = Report([summary], audit._sections, lambda *_: BLANK_PNG, audit._settings)
        path = directory / f"{len(list(directory.iterdir()))}.html"
        path.write_text(render_report(report), "utf-8")
        return Page(browser, directory).open_report(path)

    with start_chromium(directory) as browser:
        yield open_audit


@pytest.fixture(scope="module")
def faulty_glyphs(mnist_arrays, tmp_path_factory):
    """Digits with wrong labels, test images that are shifted from train, and one conflict."""
    images, labels = (array[:IMAGE_COUNT].copy() for array in mnist_arrays)
    images[-LEAK_COUNT:] = np.roll(images[:LEAK_COUNT], 1, axis=2)
    labels[-LEAK_COUNT:] = labels[:LEAK_COUNT]
    offsets = np.random.default_rng(0).integers(1, 10, len(FLIPPED_ROWS))
    labels[FLIPPED_ROWS] = (labels[FLIPPED_ROWS] + offsets) % 10
    images[201] = images[200]
    labels[201] = (labels[200] + 1) % 10
    path = tmp_path_factory.mktemp("faulty") / "a.npz"
    np.savez(
        path,
        x_train=images[:TRAIN_COUNT],
        y_train=labels[:TRAIN_COUNT],
        x_test=images[TRAIN_COUNT:],
        y_test=labels[TRAIN_COUNT:],
    )
    return glyphscope.load(path)


@pytest.fixture(scope="module")
def faulty_audit(faulty_glyphs):
    return glyphscope.audit(faulty_glyphs, analyses=ANALYSES, threads=1)


def read_scores(page):
    """Return each score's (value, detail) by name, in the page's order."""
    columns = (page.query_values(f".scores {tag}") for tag in ("dt", "b", "span"))
    return {name: (value, detail) for name, value, detail in zip(*columns, strict=True)}


def read_text(page, selector="main"):
    return " ".join(" ".join(page.query_values(selector)).split())


def parse_percentages(text):
    return [float(number) / 100 for number in re.findall(r"([\d.]+)%", text)]


def test_page_leads_with_both_errors_of_one_recogniser(open_page, faulty_audit):
    scores = read_scores(open_page(faulty_audit))
    assert list(scores)[:2] == ["Error", "Error without label noise"]
    given, adjusted = list(scores.values())[:2]
    misread = faulty_audit.tables["misread"].query("recogniser == 'shape'")["row"]
    assert parse_percentages(given[0]) == [pytest.approx(len(misread) / IMAGE_COUNT, rel=0.01)]
    wrong_rows = [*FLIPPED_ROWS, 201]
    true_error = np.sum(~misread.isin(wrong_rows)) / (IMAGE_COUNT - len(wrong_rows))
    low, high = parse_percentages(adjusted[1])
    assert low < true_error < high < parse_percentages(given[0])[0]
    assert "shape" in given[1] and "shape" in adjusted[1] and "optimistic" in adjusted[1]


def test_adjusted_interval_widens_with_the_uncertainty_of_the_label_noise():
    errors = (np.arange(1000) < 100).astype(float)
    probabilities = (np.arange(1000) < 50).astype(float)
    certain, uncertain = (
        estimate_adjusted_error(errors, probabilities, fraction, np.arange(1000))
        for fraction in (Estimate(0.05, 0.05, 0.05), Estimate(0.05, 0.01, 0.09))
    )
    assert certain.value == uncertain.value == pytest.approx(50 / 950)
    assert uncertain.low < certain.value - 0.04 < certain.low
    assert certain.high < certain.value + 0.04 < uncertain.high


def test_leak_quotes_the_recogniser_of_the_headline(open_page, faulty_audit):
    text = read_text(open_page(faulty_audit), ".problems > li:first-child > p")
    errors = parse_percentages(text)
    assert "the recogniser shape" in text and len(errors) == 2
    assert max(errors) < faulty_audit.tables["part_errors"]["error"].item() / 2


def test_each_count_has_one_value(open_page, faulty_audit):
    page = open_page(faulty_audit)
    scores = read_scores(page)
    text = read_text(page)
    wrong_counts = re.findall(r"Wrong labels:? ?about (\d+)|(\d+) labels are", text)
    assert len(wrong_counts) >= 3 and len({"".join(groups) for groups in wrong_counts}) == 1
    assert scores["Leaks into test"][0] == str(LEAK_COUNT)
    assert f"in train ({LEAK_COUNT} images)" in text and f"{LEAK_COUNT} (a copy of a test" in text
    assert scores["Duplicates"][0] == str(LEAK_COUNT + 1)
    assert set(re.findall(r"(\d+) images are duplicates", text)) == {str(LEAK_COUNT + 1)}
    conflict_counts = re.findall(r"(\d+) (?:duplicates with conf|images have a dup\w+ with)", text)
    assert conflict_counts == ["2", "2"] and "under each label. " in text
    page.click(".problems button", "See the images")
    assert f"{LEAK_COUNT} pairs" in read_text(page, "dialog")


def test_wrong_label_count_is_at_least_the_number_listed():
    assert _round_estimate(np.array([45.2, 41.0, 45.4]), 46) == [46, 41, 46]
    assert _round_estimate(np.array([45.2, 41.0, 49.4]), 40) == [45, 41, 49]
    assert _round_estimate(np.array([0.1, 0.0, 0.3]), 0) == [0, 0, 1]


def test_forecasts_are_ranges(open_page, faulty_audit):
    page = open_page(faulty_audit)
    [row] = faulty_audit.tables["recogniser_forecast"].query("factor == 10").head(1).itertuples()
    value, _ = read_scores(page)["Error with ten times the data"]
    assert parse_percentages(value) == pytest.approx([row.low, row.high], rel=0.05)
    text = read_text(page)
    assert f"expect shape to misread {value} " in text
    assert re.search(r"forecasts [\d.]+% to [\d.]+% at the current size", text)


def test_advice_gives_each_gain_as_a_range():
    gains = {"more images": [0.0063, 0.0014, 0.011], "cleaning": [0.005, -0.0009, 0.012]}
    text = describe_recommendation("mine", 0.02, gains, list(gains))
    assert "0.14 to 1.1 percentage points from more images" in text
    assert "at most 1.2 percentage points from cleaning" in text and "0.63" not in text


def test_user_recogniser_leads_although_shape_is_better(open_page, faulty_glyphs):
    recognisers = {"mine": BernoulliNB(binarize=0.5)}
    audit = glyphscope.audit(faulty_glyphs, analyses=ANALYSES, recognisers=recognisers, threads=1)
    assert audit.tables["recognisers"]["recogniser"][0] == "shape"
    page = open_page(audit)
    scores = read_scores(page)
    assert sum("mine" in detail for _, detail in scores.values()) == 3
    assert "recogniser mine" in read_text(page, ".steps")
    assert "shape" not in read_text(page, ".top")


def test_reference_names_the_checks_that_did_not_run(open_page, faulty_glyphs):
    audit = glyphscope.audit(faulty_glyphs, analyses=["duplicates"], threads=1)
    page = open_page(audit, is_reference=True)
    assert not page.find_elements(".verdict.sound")
    text = read_text(page, ".checks")
    assert re.search(r"Not checked: data leakage, wrong labels.*does not audit its reference", text)
    assert "Audit this reference set" in read_text(page, ".steps")


def test_box_lines_in_few_field_images_are_named(open_page, mnist_arrays):
    images = mnist_arrays[0][:700].copy()
    images[300::20, :, 1] = 255
    reference = glyphscope.load(images[:300], mnist_arrays[1][:300])
    field = glyphscope.load(images[300:], False, like=reference)
    audit = glyphscope.audit(field, reference=reference, analyses=["differences"], threads=1)
    titles = open_page(audit).query_values(".problems h3")
    assert any("box lines or ruled lines in 5% of the field" in title for title in titles)


def test_set_without_wrong_labels_has_a_positive_upper_bound(open_page, mnist_arrays):
    rows = np.flatnonzero(mnist_arrays[1] < 2)[:200]
    glyphs = glyphscope.load(mnist_arrays[0][rows], mnist_arrays[1][rows])
    page = open_page(glyphscope.audit(glyphs, analyses=["suspects"], threads=1))
    value, detail = read_scores(page)["Wrong labels"]
    assert value == "none found" and re.fullmatch(r"95% upper bound: [1-9]\d*", detail)
    assert f"Wrong labels: none found ({detail})" in read_text(page)
