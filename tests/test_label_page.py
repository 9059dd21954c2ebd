"""`label` as a process, and its page in Chromium."""

import json
import shutil
import time
from contextlib import contextmanager

import pytest

import keras_convnets as kc
from tests.browser import browser, chromium  # noqa: F401
from tests.servers import running
from tests.support import CLASSES, read_csv

# ruff: noqa: F811  (the fixtures are imported)
pytestmark = pytest.mark.slow

MARKUP = dict(zip(CLASSES, ("<img src=x onerror=alert(1)>", "=</b>&amp;", "Größe, 2"), strict=True))
ENTER, RIGHT = "\ue007", "\ue014"


@contextmanager
def labelling(folder, table, transfer, *options):
    settings = [f"--set={key}={value}" for key, value in {**transfer, "teacher": "none"}.items()]
    with running("label", folder, "-o", table, *settings, *options) as server:
        yield server


@pytest.fixture
def photos(shapes, tmp_path):
    (folder := tmp_path / "<b>photos").mkdir()
    for file in shapes.glob("*/*/*"):
        shutil.copy(file, folder / f"{file.parent.name} <img src=x>{file.parts[-3]}{file.name}")
    return folder


class Page:
    def __init__(self, browser, url):
        self.browser = browser
        browser.open(url, width=1300)
        browser.wait_for(self.names)

    def press(self, keys):
        from selenium.webdriver import ActionChains

        ActionChains(self.browser.driver).send_keys(keys).perform()
        self.browser.wait_for(
            lambda: self.browser.find("main").get_attribute("aria-busy") == "false"
        )

    def names(self):
        return self.browser.texts(".tile .quiet")

    def current(self):
        return self.browser.texts(".tile[aria-current=true] .quiet")[0]


def labels_in(table):
    return {
        row["path"].rpartition("/")[2]: row["label"].removeprefix("'") for row in read_csv(table)
    }


def test_from_a_folder_to_a_model_by_keyboard(photos, transfer, browser, tmp_path):
    table, before = tmp_path / "labels.csv", {x: x.read_bytes() for x in photos.iterdir()}
    with labelling(photos, table, transfer) as server:
        browser.wait_for(lambda: server.request("/progress")[1]["ready"] == 69)
        page, named = Page(browser, server.url), []
        first = page.names()
        for _ in first:
            name = MARKUP[page.current().split()[0]]
            page.press(str(named.index(name) + 1) if name in named else f"n{name}{ENTER}")
            named += [name] * (name not in named)
        assert labels_in(table) == {file: MARKUP[file.split()[0]] for file in first}
        assert browser.texts("#classes bdi") == named and not set(page.names()) & set(first)
        assert set(browser.texts("main h2")) <= {f"Probably {name}" for name in named}
        assert "of the guesses are right" in browser.find("#accuracy").text

        page.press(" ")
        browser.wait_for(lambda: browser.find("#viewer img").get_property("naturalWidth"))
        page.press(f"{RIGHT} ")
        rejected, second = page.current(), page.names()
        page.press("x")
        assert labels_in(table)[rejected] == "_none_of_these" and rejected == second[1]
        page.press("z")
        assert rejected not in labels_in(table) and page.current() == rejected
        page.press(ENTER * len(browser.texts("main h2")))
        assert len(labels_in(table)) == 40 and browser.find("#count").text == "40 of 69 labelled"
        assert sum(label == MARKUP[x.split()[0]] for x, label in labels_in(table).items()) > 36
        page.press("z")
        assert page.names() == second and 20 <= len(labels_in(table)) < 40
        assert not browser.run("return document.querySelector('[src=x], h1 b')")
        browser.open(server.url, width=390)
        browser.wait_for(page.names)
        assert not browser.scrolls_sideways()
    assert {x: x.read_bytes() for x in photos.iterdir()} == before
    model = kc.train(table, tmp_path / "run", unlabelled=photos, teacher="none", **transfer)
    assert set(kc.class_names(model)) == set(named)


def test_a_wrong_label_is_offered_first_and_a_second_tab_changes_nothing_unseen(
    copy, transfer, browser, tmp_path
):
    (copy / "train/top/3.png").rename(copy / "train/upright/slip.png")
    table = tmp_path / "labels.csv"
    with labelling(copy / "train", table, transfer) as server:
        page = Page(browser, server.url)
        assert page.current() == "upright/slip.png" and "top?" in browser.texts(".remark")[0]
        (tile, *_) = server.request("/screen", json.dumps({"review": True}))[1]["tiles"]
        change = json.dumps({"changes": [[tile["id"], "upright", "bottom"]]})
        assert server.request("/labels", change)[1]["refused"] == []
        page.press("g")
        assert "labelled elsewhere" in browser.find("#message").text
        assert labels_in(table)["slip.png"] == "bottom" and len(read_csv(table)) == 48


def test_the_server_keeps_to_its_images_and_a_kill_loses_nothing(photos, transfer, tmp_path):
    table = tmp_path / "labels.csv"
    with pytest.raises(InterruptedError), labelling(photos, table, transfer) as server:
        while not (tiles := server.request("/screen", "{}")[1]["tiles"]):
            time.sleep(0.2)
        change = json.dumps({"changes": [[tiles[0]["id"], None, "a"]]})
        assert server.request("/labels", change, Origin="http://localhost:1")[0] == 403
        assert server.request("/", Host="other.test")[0] == 403
        for path in ("/labels.csv", "/images/..%2Flabels.csv/small", f"/images/{tiles[0]['id']}/0"):
            assert server.request(path)[0] == 404
        assert (
            server.request("/labels", json.dumps({"changes": [[str(table), None, "a"]]}))[0] == 404
        )
        assert server.request("/labels", "[")[0] == 400 and not table.exists()
        assert server.request("/labels", change)[0] == 200
        raise InterruptedError  # which kills the process
    with labelling(photos, table, transfer) as server:
        undo = json.dumps({"changes": [[tiles[0]["id"], "a", "b"]]})
        assert server.request("/labels", undo)[1] == {
            "labels": ["b"],
            "refused": [],
            "classes": [["b", 1]],
        }
