"""The review preserves decisions across downloads, reloads, batches and releases."""

import json

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys

import browsers
import glyphscope
from glyphscope.io.corrections import read_decisions
from glyphscope.report.page import render_page
from glyphscope.report.parts import Action, Item, Queue
from glyphscope.report.views import DatasetView

pytestmark = pytest.mark.slow

IMAGE_COUNT = 60
SUSPECT_COUNT = 42
BATCH_START = 40


def make_images(image_count):
    return np.random.default_rng(0).integers(0, 256, (image_count, 8, 8), np.uint8)


def write_report(path, corrections=None, withdrawn=None, images=None):
    """Write a page without analyses. All but two labels are `a`, each with `b` suggested."""
    images = make_images(IMAGE_COUNT) if images is None else images
    labels = ["a"] * (len(images) - 2) + ["b", "c"]
    glyphs = glyphscope.load(images, labels, corrections=corrections, ink="light", fit="frame")
    items = [Item(row, "", "b") for row in range(len(images) - 2)]
    queues = [
        Queue("Suspects", "", SUSPECT_COUNT, "suspects", items[:SUSPECT_COUNT]),
        Queue("Batch", "", len(items) - BATCH_START, "suspects", items[BATCH_START:], True),
    ]
    withdrawn_decisions = read_decisions(withdrawn) if withdrawn else ()
    commands = {Action.CORRECT: ""}
    dataset = DatasetView("scans", "scans", glyphs, queues, commands, withdrawn=withdrawn_decisions)
    path.write_text(render_page([dataset], {}), "utf-8")
    return glyphs


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    download_directory = tmp_path_factory.mktemp("downloads")
    page = browsers.Page(browsers.start_chromium(download_directory), download_directory)
    yield page
    page.browser.quit()


@pytest.fixture
def report(tmp_path):
    write_report(tmp_path / "report.html")
    return tmp_path / "report.html"


@pytest.fixture
def page(chromium, report):
    chromium.open_report(report).click(".items .about")
    yield chromium
    assert chromium.browser.get_log("browser") == []


def get_message(page):
    return page.query_values(".message")[0]


def download_actions(page):
    return [line["action"] for line in page.download_corrections()[1].values()]


def download_to(page, path):
    return page.download_corrections()[0].rename(path)


def test_decisions_after_an_applied_download_stay_pending(page, report, tmp_path):
    page.press_keys("d" * 30)
    write_report(report, download_to(page, tmp_path / "first.csv"))
    page.find_elements(".items > li")[29].send_keys("k")  # overrides a line of the applied file
    page.press_keys("k" * 12)
    page.download_corrections()
    assert download_actions(page.open_report(report)) == ["drop"] * 29 + ["keep"] * 13


@pytest.mark.parametrize("is_reloaded_between", [False, True])
def test_withdrawn_corrections_are_discarded_from_storage(
    page, report, tmp_path, is_reloaded_between
):
    page.press_keys("dk")
    page.click(".tabs button", "Batch")
    page.click(".batch .accept")
    file = download_to(page, tmp_path / "first.csv")
    if is_reloaded_between:
        write_report(report, file)
        page.open_report(report)
    write_report(report, withdrawn=file)
    assert download_actions(page.open_report(report)) == []
    page.click(".items .drop")
    assert download_actions(page) == download_actions(page.open_report(report)) == ["drop"]


@pytest.mark.parametrize("action", ["keep", "drop"])
def test_a_double_click_acts_once_and_moves_no_button(page, action):
    get_position = "[node.getBoundingClientRect().x, node.offsetTop]"
    positions = page.query_values(".items button", get_position)
    ActionChains(page.browser, duration=0).double_click(
        page.find_element(f".items .{action}")
    ).perform()
    assert page.actions[:2] == [action, None]
    assert page.query_values(".items button", get_position) == positions
    page.press_keys("u")
    assert page.actions[0] is None


def test_select_all_leaves_decided_images_unchanged(page):
    page.press_keys("kdk")
    page.click(".select-all")
    page.click(".selection .accept")
    assert page.actions == ["keep", "drop", "keep"] + ["relabel"] * (SUSPECT_COUNT - 3)
    assert "Already decided and unchanged: 3." in get_message(page)


def test_undo_after_download_requests_a_new_download_that_reverts_it(page, report, tmp_path):
    page.press_keys("kd")
    file = download_to(page, tmp_path / "first.csv")
    assert get_message(page) == ""
    page.press_keys("u")
    assert "download again" in get_message(page)
    write_report(report, file)
    assert "download again" in get_message(page.open_report(report))
    assert download_actions(page) == ["keep", "undo"]


def test_relabel_key_uses_the_suggestion_after_a_typed_label_is_undone(page):
    page.press_keys("lc", Keys.ENTER, "ur")
    assert [line["new_label"] for line in page.download_corrections()[1].values()] == ["b"]


def test_file_of_another_dataset_is_rejected(page, tmp_path):
    other_ids = [f"other/{index}.png,a,drop,," for index in range(20)]
    other_pixels = [f"{page.ids[0]},a,drop,,px0123456789abcdef"]
    other_labels = [f"{page.ids[0]},7,drop,,"]
    for lines in other_ids, other_pixels, other_labels:
        file = tmp_path / "other.csv"
        file.write_text("\n".join(["id,label,action,new_label,hash", *lines]))
        assert "was not loaded" in page.load_file(file)
    assert page.query_values(".tabs button")[-1] == "Decided (0)"


def test_keyboard_undo_retains_focus_and_shortcut_downloads(page):
    page.press_keys("d")
    page.find_element(".items .undo").send_keys(Keys.ENTER)
    page.press_keys("k")
    assert page.actions[:2] == ["keep", None]
    _, lines = page.download_corrections(lambda: page.press_keys("s"))
    assert list(lines) == page.ids[:1]


def test_pending_decision_is_bound_to_image_content_not_row(page, report):
    page.press_keys(Keys.ARROW_DOWN * 5, "d")
    expected_id = page.ids[4]
    write_report(report, images=make_images(IMAGE_COUNT)[1:])
    assert page.open_report(report).ids[page.actions.index("drop")] == expected_id


def test_single_decisions_override_a_batch_decision(page, report):
    page.click(".tabs button", "Batch")
    page.click(".items .drop")
    page.click(".batch .accept")
    assert page.actions == ["drop"] + ["relabel"] * 17
    page.press_keys("u")
    assert page.actions == ["drop"] + [None] * 17
    page.click(".batch .keep")
    page.find_elements(".items .relabel")[1].click()
    page.find_elements(".items .undo")[2].click()
    assert page.actions == ["drop", "relabel", None] + ["keep"] * 15
    page.open_report(report).click(".tabs button", "Batch")  # the undecided item now comes first
    assert page.actions == [None, "drop", "relabel"] + ["keep"] * 15
    page.download_corrections()
    page.click(".batch .withdraw")
    assert page.actions == [None, "drop", "relabel"] + [None] * 15
    assert "download again" in get_message(page)


def test_decision_on_a_changed_batch_is_discarded_with_a_message(page, report):
    page.click(".tabs button", "Batch")
    page.click(".batch .accept")
    write_report(report, images=make_images(IMAGE_COUNT + 1))
    assert "“Batch” was discarded" in get_message(page.open_report(report))
    assert download_actions(page) == []


def test_batch_of_50_000_is_stored_downloaded_and_applied(chromium, tmp_path):
    report = tmp_path / "report.html"
    images = make_images(50_000 + BATCH_START + 2)
    write_report(report, images=images)
    assert report.stat().st_size < 5e6
    chromium.open_report(report).click(".tabs button", "Batch (50,000)")
    chromium.click(".batch .accept")
    assert get_message(chromium.open_report(report)) == "Not downloaded yet: 50,000."
    glyphs = write_report(report, chromium.download_corrections()[0], images=images)
    assert (glyphs.labels[BATCH_START:-1] == "b").all() and report.stat().st_size < 10e6


def test_full_storage_is_reported_and_the_download_is_complete(page):
    page.browser.execute_script("Storage.prototype.setItem = () => { throw new Error(); }")
    page.press_keys("dk")
    assert "storage is full" in get_message(page)
    assert download_actions(page) == ["drop", "keep"]


def test_version_1_of_the_storage_is_migrated(page, report, tmp_path):
    ids = page.ids
    applied_file = tmp_path / "applied.csv"
    applied_file.write_text(f"id,action\n{ids[0]},keep\n")
    write_report(report, applied_file)
    choices = {
        ids[0]: {"action": "keep", "downloadedAt": ""},
        ids[1]: {"action": "drop", "downloadedAt": ""},  # deleted from the applied file
        ids[2]: {"action": "new", "to": "z"},
        "no thumbnail.png": {"action": "drop"},
    }
    prefix = json.dumps(["glyphscope", str(report), "scans"], separators=(",", ":"))
    for image_id, choice in choices.items():
        value = json.dumps({"id": image_id, "label": "a", "to": "", "over": ""} | choice)
        page.browser.execute_script(
            "localStorage.setItem(...arguments)", f"{prefix} {image_id}", value
        )
    assert get_message(page.open_report(report)) == "Not downloaded yet: 2."
    _, lines = page.open_report(report).download_corrections()
    assert {name: (line["action"], line["hash"][:2]) for name, line in lines.items()} == {
        ids[0]: ("keep", "px"),
        ids[2]: ("new", "px"),
        "no thumbnail.png": ("drop", ""),
    }
