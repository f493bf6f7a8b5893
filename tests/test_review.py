"""End-to-end tests of the review in a real browser, from the report to applied corrections."""

import shutil

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import Keys

import browsers
import files
import glyphscope
import studies
from glyphscope.tables import read_table

pytestmark = pytest.mark.slow

FLIPPED_LABELS = {"1/0.png": "0", "7/1.png": "0", "0/2.png": "7"}  # id -> true label
BLANK_IDS = ["0/blank.png", "1/empty.png"]
DUPLICATE_IDS = ["1/n80.png", "7/twin.png"]
SECTIONS = ["suspects", "duplicates", "recognisers"]


@pytest.fixture(scope="module")
def scans_directory(tmp_path_factory, mnist_arrays):
    directory = tmp_path_factory.mktemp("review") / "scans"
    zeros, ones, sevens = (mnist_arrays[0][mnist_arrays[1] == digit][:100] for digit in (0, 1, 7))
    files.write_images(directory, [zeros[0], zeros[1], sevens[99]], FLIPPED_LABELS)
    files.write_images(
        directory, [0 * ones[0], 0 * ones[0], ones[0]], [*BLANK_IDS, DUPLICATE_IDS[1]]
    )
    images = np.concatenate([zeros[20:], ones, sevens[:99]])
    labels = "0" * 80 + "1" * 100 + "7" * 99
    files.write_images(
        directory, images, [f"{label}/n{index}.png" for index, label in enumerate(labels)]
    )
    return directory


def run_audit(scans, corrections=None):
    glyphs = glyphscope.load(scans, corrections=corrections)
    return glyphscope.audit(glyphs, name="scans", analyses=SECTIONS, figures={"dpi": 50})


@pytest.fixture(scope="module")
def initial_report(scans_directory):
    run_audit(scans_directory).save_report(scans_directory.parent / "report.html")
    return scans_directory.parent / "report.html"


@pytest.fixture(scope="module")
def page_factory(tmp_path_factory):
    """A function that returns the page of a named browser, which it starts on first use."""
    pages_by_browser = {}

    def get_page(name):
        if name not in pages_by_browser:
            download_directory = tmp_path_factory.mktemp(name)
            start_browser = {
                "chromium": browsers.start_chromium,
                "firefox": browsers.start_firefox,
            }[name]
            pages_by_browser[name] = browsers.Page(
                start_browser(download_directory), download_directory
            )
        return pages_by_browser[name]

    yield get_page
    for page in pages_by_browser.values():
        page.browser.quit()


@pytest.fixture
def report(initial_report, tmp_path):
    """A copy of the report at a unique URL, which gives it separate storage keys."""
    return shutil.copy(initial_report, tmp_path / "report.html")


@pytest.fixture
def page(request, page_factory, report):
    name = getattr(request, "param", "chromium")
    yield page_factory(name).open_report(report)
    assert name != "chromium" or page_factory(name).browser.get_log("browser") == []


parametrize_browsers = pytest.mark.parametrize("page", ["chromium", "firefox"], indirect=True)


def focus_queue(page, queue):
    page.click(".tabs button", queue)
    page.click(".items .about")


def test_decisions_survive_reload_and_apply_through_the_command(
    tmp_path, scans_directory, page_factory
):
    arguments = ["run", scans_directory, "-o", "my study", "--config", "analyses=[suspects]"]
    assert (
        "$ glyphscope run -o 'my study' --corrections"
        in studies.run_glyphscope(tmp_path, *arguments).stdout
    )
    study = tmp_path / "my study"
    page = page_factory("chromium").open_report(study / "results/report.html")
    assert page.query_values(".saving code") == [
        f"glyphscope run -o '{study}' --corrections scans-corrections.csv"
        " --config 'analyses=[suspects]'"
    ]
    linked_paths = page.query_values("main a[href$='.csv']", "decodeURI(node.pathname)")
    assert linked_paths and all((study / path).is_file() for path in linked_paths)
    page.click("[data-queue='Wrong labels']")
    ids = page.ids[:3]
    assert set(ids) == set(FLIPPED_LABELS)
    page.press_keys("rdk")
    page.browser.refresh()
    page.click(".tabs button", "Decided")
    assert dict(zip(page.ids, page.actions, strict=True)) == dict(
        zip(ids, ["relabel", "drop", "keep"], strict=True)
    )

    ingest_time = (study / "logs/scans/ingest.log").stat().st_mtime_ns
    process = studies.run_glyphscope(
        tmp_path, *arguments[:4], "--corrections", page.download_corrections()[0], *arguments[4:]
    )
    assert "3 earlier suspects are settled" in process.stdout
    labels = read_table(study / "results/scans/tables/labels.csv").set_index("id")
    assert labels["label"][ids].tolist() == [FLIPPED_LABELS[ids[0]], "", ids[2][0]]
    assert labels["correction"].count() == 3
    assert (study / "logs/scans/ingest.log").stat().st_mtime_ns == ingest_time
    assert all((scans_directory / name).exists() for name in FLIPPED_LABELS)


def test_undo_reverts_the_last_decision_and_key_repeat_is_ignored(page):
    focus_queue(page, "Least typical")
    page.press_keys(Keys.ARROW_DOWN, "k", Keys.ARROW_UP, Keys.ARROW_UP, "du")
    assert page.actions[:3] == [None, "keep", None]
    page.click(".controls .undo")
    assert page.actions[:3] == [None] * 3 and not page.find_element(".controls .undo").is_enabled()
    for is_repeat in False, True, True:
        key_event = {"type": "keyDown", "key": "d", "autoRepeat": is_repeat}
        page.browser.execute_cdp_cmd("Input.dispatchKeyEvent", key_event)
    assert page.actions.count("drop") == 1


def test_confirmed_labels_leave_the_queue_and_can_be_reverted(page, scans_directory, report):
    for queue in "Wrong labels", "Least typical":
        page.click(".tabs button", queue)
        page.click(".select-all")
        page.click(".selection .keep")
    file, kept_rows = page.download_corrections()
    assert len(kept_rows) > 80 and {line["action"] for line in kept_rows.values()} == {"keep"}
    result = run_audit(scans_directory, file)
    result.save_report(report)
    assert "probably wrong" not in repr(result)
    page.open_report(report).click(".tabs button", "Least typical")
    assert len(page.ids) == 50 and not set(page.ids) & set(kept_rows)
    page.click(".tabs button", f"Decided ({len(kept_rows)})")
    page.find_element(".review [type=search]").send_keys("1/0.png")
    page.click(".items .undo")
    suspects = run_audit(scans_directory, page.download_corrections()[0]).tables["suspects"]
    assert set(suspects.query("kind != 'fine'")["id"]) & set(kept_rows) == {"1/0.png"}


@parametrize_browsers
def test_applied_edited_file_overrides_stored_decisions(page, scans_directory, report):
    focus_queue(page, "Wrong labels")
    edited_id, deleted_id, _ = page.ids[:3]
    page.press_keys("ddd")
    file, lines = page.download_corrections()
    focus_queue(page, "Junk")
    later_id = page.ids[0]
    page.press_keys("d")
    remaining_lines = [f"{name},,drop,\n" for name in lines if name not in (edited_id, deleted_id)]
    file.write_text(f"id,label,action,new_label\n{edited_id},,keep,\n{remaining_lines[0]}")
    run_audit(scans_directory, file).save_report(report)
    _, lines = page.open_report(report).download_corrections()
    assert [lines[name]["action"] for name in (edited_id, later_id)] == ["keep", "drop"]
    assert len(lines) == 3 and deleted_id not in lines


def test_load_accepts_spreadsheet_csv_and_rejects_invalid_files(page, tmp_path):
    def load_text(text, encoding="utf-8-sig"):
        (tmp_path / "typed.csv").write_bytes(text.encode(encoding))
        return page.load_file(tmp_path / "typed.csv")

    assert "must be keep" in load_text("id,action\n1/0.png,delete\n")
    assert "not UTF-8" in load_text("id,action\né.png,drop\n", "cp1252")
    assert "Loaded 2" in load_text(
        'ID;Label;Action;new_label\r\n1/0.png;1;Relabel;0\r\n"\'=a;""b";;drop;\r\n'
    )
    assert dict(zip(page.ids, page.actions, strict=True)) == {"1/0.png": "relabel", '=a;"b': "drop"}
    assert set(page.download_corrections()[1]) == {"1/0.png", "'=a;\"b"}


@parametrize_browsers
def test_decisions_of_two_tabs_are_merged(page, report):
    first_tab = page.browser.current_window_handle
    page.browser.switch_to.new_window("tab")
    focus_queue(page.open_report(report), "Least typical")
    page.press_keys(Keys.ARROW_DOWN * 7, "k" * 10)
    page.browser.close()
    page.browser.switch_to.window(first_tab)
    focus_queue(page, "Least typical")
    page.press_keys("d" * 7)
    actions = [line["action"] for line in page.download_corrections()[1].values()]
    assert (actions.count("keep"), actions.count("drop")) == (10, 7)


def test_typing_replaces_the_label_and_a_new_class_is_confirmed(page):
    page.click(".tabs button", "Wrong labels")
    name = page.ids[0]
    page.click(".items .relabelling input")
    page.press_keys("9", Keys.ENTER)
    assert "“9”" in page.browser.switch_to.alert.text
    page.browser.switch_to.alert.dismiss()
    assert page.actions[0] is None
    page.click(".items .relabel")
    page.browser.switch_to.alert.accept()
    assert [page.download_corrections()[1][name][key] for key in ("action", "new_label")] == [
        "new",
        "9",
    ]


def test_conflicting_duplicates_share_a_row(page):
    page.click(".tabs button", "Conflicting copies")
    assert sorted(page.query_values(".items > li:first-child img", "node.alt")) == DUPLICATE_IDS


def test_dropped_images_are_excluded_from_counts(page, scans_directory):
    page.click("[data-queue='Junk']")
    assert sorted(page.ids) == BLANK_IDS
    page.press_keys("dd")
    result = run_audit(scans_directory, page.download_corrections()[0])
    assert "283 images" in repr(result) and "; 2 dropped in review." in repr(result)
    assert "Junk: 0" in repr(result) and "Blank: 0." in " ".join(result.findings["overview"])
    assert "skipped" not in repr(result)


def test_thumbnails_preserve_relative_size_and_aspect_ratio(page_factory, mnist_arrays, tmp_path):
    zeros = mnist_arrays[0][mnist_arrays[1] == 0][:40]
    sizes = [(14, 20), (40, 60)] * 20
    images = [Image.fromarray(image).resize(size) for image, size in zip(zeros, sizes, strict=True)]
    result = glyphscope.audit(glyphscope.load(images, ["o", "O"] * 20), analyses=["suspects"])
    result.save_report(tmp_path / "sizes.html")
    page = page_factory("chromium").open_report(tmp_path / "sizes.html")
    page.click(".tabs button", "Least typical")
    get_label_and_box = (
        "[node.querySelector('b').textContent, node.querySelector('img').getBoundingClientRect()]"
    )
    boxes = dict(page.query_values(".items > li > .card:not(.duplicate)", get_label_and_box))
    assert boxes["O"]["height"] == pytest.approx(3 * boxes["o"]["height"], rel=0.02)
    assert boxes["o"]["width"] / boxes["o"]["height"] == pytest.approx(0.7, rel=0.02)


def test_galleries_list_the_expected_image_ids(page):
    def get_gallery_ids():
        return page.query_values("dialog .cards img", "node.alt")

    page.click("li:has([data-queue='Wrong labels']) [data-gallery]")
    assert (
        set(get_gallery_ids()) == set(FLIPPED_LABELS)
        and "1/0.png" in page.find_element("dialog .cards").text
    )
    page.press_keys(Keys.ESCAPE)
    page.click(".matrix [aria-label^='1 read as 0']")
    assert "1/0.png" in get_gallery_ids() and all(
        name.startswith("1/") for name in get_gallery_ids()
    )
    page.click("dialog .close")
    page.click(".listing .link", "1/n80.png")
    assert sorted(get_gallery_ids()) == DUPLICATE_IDS
    page.click("dialog .close")
    page.click(".listing .link", "7")
    assert "60 of 101" in page.find_element("dialog .note").text
    page.click("dialog .close")
    page.click(".search-all")
    page.press_keys("EMPTY")
    assert get_gallery_ids() == ["1/empty.png"]


def test_long_labels_stay_distinct_in_page_and_figure(page_factory, mnist_arrays, tmp_path):
    labels = [f"a rather long name, {index} of them, for a class" for index in range(89)] + ["こ"]
    glyphs = glyphscope.load(mnist_arrays[0][:450], labels * 5)
    result = glyphscope.audit(glyphs, analyses=[])
    result.save_report(tmp_path / "labels.html")
    assert set(
        page_factory("chromium")
        .open_report(tmp_path / "labels.html")
        .query_values(".listing .link")
    ) == set(labels)
    ticks = [
        tick.get_text() for axes in result.figure("classes").axes for tick in axes.get_xticklabels()
    ]
    assert len(set(ticks)) == 90 and {"こ", "hiragana ko"} & set(ticks)


def test_narrow_and_print_layouts_do_not_clip_and_dark_theme_applies(page):
    with page.emulate_device(width=360):
        assert page.query_values("html", "node.scrollWidth <= innerWidth") == [True]
        sizes = page.query_values(
            "main :is(p, b, td, span, code)", "getComputedStyle(node).fontSize"
        )
        assert min(float(size.removesuffix("px")) for size in sizes) >= 11
        page.click(".menu summary")
        assert page.find_element("nav a").is_displayed()
    page.click(".tabs button", "Least typical")
    with page.emulate_device(width=700, media="print"):
        page.browser.execute_script("dispatchEvent(new Event('beforeprint'))")
        is_clipped = (
            "node.scrollWidth > node.clientWidth + 1 || node.scrollHeight > node.clientHeight + 1"
        )
        assert len(page.ids) > 50 and not any(page.query_values(".scrollable, .items", is_clipped))
    with page.emulate_device(features=[{"name": "prefers-color-scheme", "value": "dark"}]):
        assert page.query_values("body", "getComputedStyle(node).backgroundColor") == [
            "rgb(20, 24, 28)"
        ]
