"""Open a report over file:// in a real browser, and interact with it."""

import csv
import os
import shutil
import time
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait


def _require_executables(*names):
    paths = [shutil.which(name) for name in names]
    if not all(paths):
        assert not os.environ.get("CI"), f"CI must have {names}"
        pytest.skip(f"needs {' and '.join(names)}")
    return paths


def start_chromium(download_directory):
    executable, driver = _require_executables("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = executable
    flags = ["--headless", "--disable-background-networking", "--disable-dev-shm-usage"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium's sandbox does not run as root
    for flag in flags:
        options.add_argument(flag)
    options.add_argument("--window-size=1200,1000")
    options.add_experimental_option(
        "prefs", {"download.default_directory": str(download_directory)}
    )
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def start_firefox(download_directory):
    executable, driver = _require_executables("firefox-esr", "geckodriver")
    options = webdriver.FirefoxOptions()
    options.binary_location = executable
    options.add_argument("--headless")
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(download_directory))
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))


class Page:
    def __init__(self, browser, download_directory):
        self.browser = browser
        self.download_directory = download_directory

    def open_report(self, report):
        self.browser.get(report.as_uri())
        return self

    def find_elements(self, selector):
        return self.browser.find_elements("css selector", selector)

    def find_element(self, selector):
        return self.browser.find_element("css selector", selector)

    def query_values(self, selector, expression="node.textContent"):
        """Return the JavaScript `expression` of each `node` that matches `selector`."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})"
        return self.browser.execute_script(script, selector)

    def click(self, selector, text=""):
        """Click the first match of `selector` whose text starts with `text`."""
        index = next(
            position
            for position, node_text in enumerate(self.query_values(selector))
            if node_text.startswith(text)
        )
        node = self.find_elements(selector)[index]
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", node)
        node.click()

    def press_keys(self, *keys):
        webdriver.ActionChains(self.browser).send_keys(*keys).perform()

    @property
    def ids(self):
        return self.query_values(".items .about code")

    @property
    def actions(self):
        return self.query_values(".items > li", "node.dataset.action")

    def load_file(self, path):
        """Load the file into the review, and return the page's message."""
        self.browser.execute_script("document.querySelector('.message').textContent = ''")
        self.find_element("[type=file]").send_keys(str(path))
        return WebDriverWait(self.browser, 30, 0.02).until(
            lambda _: self.find_element(".message").text
        )

    def download_corrections(self, trigger=None):
        """Return the downloaded file and its rows by id. `trigger` replaces the button click."""
        for old_file in self.download_directory.glob("*.csv"):
            old_file.unlink()
        if trigger:
            trigger()
        else:
            self.click(".download")
        deadline = time.monotonic() + 60
        while not (
            files := [file for file in self.download_directory.glob("*.csv") if file.stat().st_size]
        ):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        rows = csv.DictReader(files[0].read_text("utf-8-sig").splitlines())
        return files[0], {row["id"]: row for row in rows}

    @contextmanager
    def emulate_device(self, width=1200, **media):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        yield
        self.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {})
