"""Headless Chromium for a module's tests: `from tests.browser import browser, chromium`."""

import os
import shutil

import pytest

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
)


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url, width=1000, theme="light"):
        size = {"width": width, "height": 760, "deviceScaleFactor": 1, "mobile": width < 600}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        features = [{"name": "prefers-color-scheme", "value": theme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.driver.get(url)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        return self.run(
            "return [...document.querySelectorAll(args[0])].map(x => x.textContent)", selector
        )

    def run(self, script, *args):
        """Run the body of an async JavaScript function of `args`, and return its result."""
        wrapped = f"return (async (...args) => {{ {script} }})(...arguments)"
        return self.driver.execute_script(wrapped, *args)

    def wait_for(self, condition):
        from selenium.webdriver.support.wait import WebDriverWait

        return WebDriverWait(self.driver, 60, 0.05).until(lambda _: condition())

    def rows(self, table):
        """The texts of the cells of each row in a table's body."""
        script = """return [...document.querySelectorAll(`${args[0]} tbody tr`)]
            .map(row => [...row.cells].map(x => x.textContent))"""
        return self.run(script, table)

    def download(self, element, folder):
        """Click an element, and return the file that it saves into a new folder."""
        folder.mkdir()
        behaviour = {"behavior": "allow", "downloadPath": str(folder)}
        self.driver.execute_cdp_cmd("Browser.setDownloadBehavior", behaviour)
        element.click()
        return self.wait_for(lambda: [x for x in folder.glob("*.csv") if x.stat().st_size])[0]

    def as_printed(self):
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})

    def scrolls_sideways(self):
        return self.run("const x = document.documentElement; return x.scrollWidth > x.clientWidth")

    def errors(self):
        """Uncaught exceptions and policy violations since the last call."""
        entries = self.driver.get_log("browser")
        return [
            x["message"] for x in entries if x["level"] == "SEVERE" and x["source"] != "network"
        ]


@pytest.fixture(scope="module")
def chromium():
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver_program = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver_program):
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # for whom its sandbox does not start
    for flag in (*_FLAGS, *(["--no-sandbox"] if is_root else [])):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_program)) as driver:
        driver.set_script_timeout(120)
        yield driver


@pytest.fixture
def browser(chromium):
    """A test fails if its page raised an error."""
    opened = Browser(chromium)
    yield opened
    chromium.get("about:blank")
    assert not opened.errors()
