"""Galleries, search and the phone layout of the report, in a real browser."""

import json

import numpy as np
import pytest
from selenium.webdriver import Keys

import browsers
import files
import glyphscope
from glyphscope.report import browser_data
from glyphscope.report.name_index import build_name_index

pytestmark = pytest.mark.slow

PHONE_WIDTH = 390
MISLABELLED_ID = "a/flipped.png"  # an image of the class "A"
GET_BOX = "node.getBoundingClientRect().toJSON()"


@pytest.fixture(scope="module")
def scans_directory(tmp_path_factory, mnist_arrays):
    """Ones as "a", sevens as "A", zeros as "0" or "O", 4 fours as a rare class, and 5 copies."""
    zeros, ones, fours, sevens = (mnist_arrays[0][mnist_arrays[1] == n] for n in (0, 1, 4, 7))
    images = np.concatenate([zeros[:160], ones[:80], sevens[:80], fours[:4], zeros[:5]])
    labels = "0O" * 80 + "a" * 80 + "A" * 80 + "4444" + "0O0O0"
    names = [f"{label}/n{index}.png" for index, label in enumerate(labels)]
    directory = tmp_path_factory.mktemp("browsing") / "scans"
    files.write_images(directory, [*images, sevens[99]], [*names, MISLABELLED_ID])
    return directory


@pytest.fixture(scope="module")
def audits(scans_directory, mnist_arrays):
    images, labels = mnist_arrays
    is_reference = np.isin(labels, [0, 1])
    reference = glyphscope.load(images[is_reference][:200], labels[is_reference][:200])
    # Synthetic shift: transposed ones are unlike both classes of the reference.
    field_images = [*images[labels == 1][-90:].swapaxes(1, 2), *images[labels == 0][-60:]]
    field = glyphscope.load(np.array(field_images), [1] * 90 + [0] * 60)
    return {
        "audit": glyphscope.audit(
            glyphscope.load(scans_directory),
            analyses=["suspects", "duplicates", "recognisers"],
            figures={"dpi": 50},
        ),
        "comparison": glyphscope.audit(
            field, reference=reference, analyses=["differences", "transfer"], figures={"dpi": 50}
        ),
    }


@pytest.fixture(scope="module")
def open_page(audits, tmp_path_factory):
    """A function that opens the report of one of `audits`, with thumbnails only for galleries."""
    directory = tmp_path_factory.mktemp("pages")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(browser_data, "_MAX_COMPLETE_IMAGE_COUNT", 0)
        for name, result in audits.items():
            result.save_report(directory / f"{name}.html")
    page = browsers.Page(browsers.start_chromium(directory), directory)
    yield lambda name: page.open_report(directory / f"{name}.html")
    errors = page.browser.get_log("browser")
    page.browser.quit()
    assert errors == []


def open_problem_gallery(page, title):
    titles = page.query_values(".problems [data-gallery]", "node.closest('li').textContent")
    index = next(index for index, text in enumerate(titles) if title in text)
    page.browser.execute_script(
        "arguments[0].click()", page.find_elements(".problems [data-gallery]")[index]
    )


def search_ids(page, query):
    search_input = page.find_element("dialog input")
    search_input.send_keys(Keys.CONTROL, "a", Keys.NULL, query)
    return page.query_values(".cards figcaption > span:last-child")


def test_truncated_gallery_gives_its_total_and_the_table_of_its_ids(open_page, audits):
    uncovered_ids = set(audits["comparison"].tables["kind_images"]["id"].astype(str))
    page = open_page("comparison")
    open_problem_gallery(page, "out of distribution")
    note = page.find_element("dialog .note").text
    assert len(uncovered_ids) > 60 and f"60 of {len(uncovered_ids)} images" in note
    assert "kind_images" in note
    assert set(page.query_values(".cards img", "node.alt")) < uncovered_ids


@pytest.mark.parametrize("name", ["audit", "comparison"])
def test_every_linked_table_lists_the_images_of_its_gallery(open_page, audits, name):
    [data] = open_page(name).query_values("script.dataset", "JSON.parse(node.textContent)")
    galleries = [gallery for gallery in data["galleries"] if gallery["table"]]
    assert len(galleries) > 3
    for gallery in galleries:
        table_ids = set(audits[name].tables[gallery["table"]]["id"].astype(str))
        rows = gallery["rows"][:: 2 if gallery["isPaired"] else 1]
        assert {data["images"][str(row)][0] for row in rows} <= table_ids, gallery["title"]


def test_confusion_flags_suspected_labels_and_shows_both_classes(open_page):
    page = open_page("audit")
    page.click(".matrix [aria-label^='a read as A']")
    flags = page.query_values(
        ".cards mark", "[node.closest('.card').querySelector('img').alt, node.textContent]"
    )
    assert [MISLABELLED_ID, "label probably wrong"] in flags
    examples = page.query_values(
        ".examples figure", "[...node.querySelectorAll('img')].map(img => img.alt)"
    )
    assert [[name[0] for name in names] for names in examples] == [["a"] * 6, ["A"] * 6]
    assert MISLABELLED_ID not in examples[0]


def test_field_confusion_shows_examples_from_the_reference(open_page):
    page = open_page("comparison")
    page.click(".matrix [aria-label^='1 read as 0']")
    assert page.query_values(".examples figcaption") == [
        f"Examples of “{label}” in the reference" for label in "10"
    ]


def test_confusable_classes_are_shown_in_pairs(open_page):
    page = open_page("audit")
    page.click(".listing .link", "0 and O")
    pairs = page.query_values(
        ".cards .pair", "[...node.querySelectorAll('img')].map(img => img.alt[0])"
    )
    assert pairs == [["0", "O"]] * 30
    assert page.find_element("dialog .note").text == "These are examples."


def test_search_finds_every_name_by_id_path_or_exact_label(open_page, scans_directory):
    page = open_page("audit")
    [names] = page.query_values("script.dataset", "JSON.parse(node.textContent).names")
    image_id = names[0][-1][0]  # it has no thumbnail
    page.click(".search-all")
    assert "330 of 330 images" in page.find_element("dialog .note").text
    windows_path = '"C:\\scans\\' + image_id.replace("/", "\\") + '"'
    for query in image_id, f"/data/scans/{image_id}", windows_path:
        assert search_ids(page, query) == [image_id]
    assert search_ids(page, "/data/scans/4/missing.png") == []
    for query, label in ("a", "a"), ("A", "A"), ("scans/4/", "4"), ("scans/A", "A"):
        expected = {f"{label}/{path.name}" for path in (scans_directory / label).iterdir()}
        assert set(search_ids(page, query)) == expected
    page.click("dialog .close")
    page.click(".listing .link", "A")
    assert search_ids(page, "a") == []


def test_listing_filter_matches_labels_exactly(open_page, mnist_arrays, tmp_path):
    glyphs = glyphscope.load(mnist_arrays[0][:28], [*"aAbBcCdDeEfF", "aa", "Ba"] * 2)
    result = glyphscope.audit(glyphs, analyses=[], figures={"dpi": 50})
    result.save_report(tmp_path / "report.html")
    page = open_page("audit").open_report(tmp_path / "report.html")
    page.click(".listing input")
    page.press_keys("a")
    assert page.query_values(".listing tr:not([hidden]) .link") == ["a"]


def test_name_index_fills_its_byte_budget(scans_directory):
    records = glyphscope.load(scans_directory).labelled.decided
    assert 1960 < len(json.dumps(build_name_index(records, 2000))) <= 2000
    assert build_name_index(records, -1) == []


def test_phone_keeps_close_figures_and_pairs_on_screen(open_page):
    page = open_page("audit")
    with page.emulate_device(width=PHONE_WIDTH):
        figures = page.query_values(".chart img", GET_BOX)
        assert figures and all(0 <= box["left"] < box["right"] <= PHONE_WIDTH for box in figures)
        page.click(".chart img")
        assert page.query_values(".chart img", GET_BOX)[0]["width"] > PHONE_WIDTH
        page.click(".tabs button", "Copies")
        review_tops = page.query_values(".items > li > .card", f"{GET_BOX}.top")
        assert review_tops and review_tops[::2] == review_tops[1::2]
        open_problem_gallery(page, "duplicates of others")
        assert "5 of 5 pairs" in page.find_element("dialog .note").text
        tops = page.query_values(".cards .glyph", f"{GET_BOX}.top")
        assert len(tops) == 10 and tops[::2] == tops[1::2]
        page.click("dialog .close")
        page.click(".listing .link", "A")
        assert page.query_values("dialog", "(node.scrollTop = 1000, node.scrollTop)") == [1000]
        [close_box] = page.query_values("dialog .close", GET_BOX)
        assert close_box["top"] >= 0 and close_box["right"] <= PHONE_WIDTH
