"""The reports in Chromium, with class and file names that hold markup."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import keras_convnets as kc
from keras_convnets.core.outputs import Kind, OutputSpec
from keras_convnets.core.specs import Classes
from keras_convnets.core.spreadsheet import unescaped, writing_csv
from keras_convnets.data.checking import Suspect
from keras_convnets.data.examples import Example, LabelHint, Problem
from keras_convnets.data.sources.opening import open_data
from keras_convnets.evaluation import galleries
from keras_convnets.evaluation.check_report import write_check_report
from keras_convnets.evaluation.headlines import headlines
from keras_convnets.evaluation.metrics import Answers
from keras_convnets.evaluation.report import Evaluation
from keras_convnets.evaluation.results import ModelScores
from tests.browser import browser, chromium  # noqa: F401
from tests.support import pattern, read_csv, small, textures, write_csv, write_shapes

# ruff: noqa: F811  (the fixtures are imported)

NAMES = ["<img src=x onerror=alert(1)>", "=1+1", '"Größe" &amp; <!--<script>']
FILE = '</script><i>"{}".png'


def evaluation(labels, scores, names=NAMES, unsure=(), **outputs):
    """From hand-made arrays. Row `n` is the file `FILE.format(n)`."""
    labels, novelty = np.array(labels), np.zeros((len(labels), 1))
    novelty[list(unsure)] = 2
    spec = OutputSpec(Classes.named(names), **outputs)
    answers = Answers.of(scores, spec.decisions(scores, novelty), novelty[:, 0], labels.ndim == 2)
    rows = np.arange(len(labels))
    examples = [Example(FILE.format(n), (), lambda n=n: pattern(24, 32, n)) for n in rows]
    scored = [ModelScores("net", "whole", "", answers)]
    return Evaluation("<data>", spec, examples, labels, rows, scored, 255, [], title="runs/<b>")


def scores_for(answers, classes):
    """The later the row, the more confident its answer."""
    confidence = np.linspace(0.6, 0.99, len(answers))[:, None]
    return np.where(np.eye(classes)[answers], confidence, (1 - confidence) / (classes - 1))


def show(browser, result, tmp_path, **options):
    result.save(tmp_path / "page.html")
    browser.open((tmp_path / "page.html").as_uri(), **options)


def shown(browser, selector):
    """The files of the visible tiles, each of which must have its picture."""
    script = """const tiles = [...document.querySelectorAll(`${args[0]} .tile`)]
        .filter(x => x.checkVisibility());
        await Promise.all(tiles.map(x => x.querySelector("img").decode()));
        return tiles.map(x => x.title)"""
    return browser.run(script, selector)


def files(rows):
    return [FILE.format(row) for row in rows]


OPEN_CELL = ".gallery[id]:not([hidden])"


def test_each_cell_shows_the_images_that_predict_puts_in_it(browser, tmp_path):
    write_shapes(tmp_path / "data", 5, 0, NAMES)
    model = small(kc.VGG11, classes=NAMES)
    predictions = kc.predict(model, tmp_path / "data")
    show(browser, kc.evaluate(model, tmp_path / "data"), tmp_path)
    cells = {
        (row, column): {p.file for p in predictions if f"/{a}/" in p.file and p.answer == b}
        for row, a in enumerate(NAMES, 1)
        for column, b in enumerate(NAMES, 1)
    }
    assert browser.texts(".matrix tbody th") == NAMES
    assert browser.texts(".matrix td") == [str(len(own) or "") for own in cells.values()]
    for (row, column), expected in cells.items():
        if expected:
            browser.find(f".matrix tr:nth-child({row}) td:nth-of-type({column})").click()
            assert set(shown(browser, OPEN_CELL)) == expected
    right = sum(len(cells[n, n]) for n in (1, 2, 3))
    assert browser.texts(".lead p")[0].startswith(f"{right} of 15 images are answered right")


def test_cut_lists_give_their_totals_and_are_saved_whole(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(galleries, "MAX_PICTURES", 30)
    labels, said = [0] * 50 + [1] * 4 + [2] * 2, [1] * 47 + [0] * 3 + [1] * 4 + [2] * 2
    scores = scores_for(said, 3)
    show(browser, evaluation(labels, scores, unsure=[50, 51]), tmp_path)
    assert browser.driver.title == browser.find("h1").text == "runs/<b>"
    assert browser.texts(".lead p") == [
        "7 of 56 images are answered right; 47 wrong and 2 not sure.",
        f"The commonest mistake: 47 of 50 {NAMES[0]} images are taken for =1+1.",
    ]
    mistakes, ranked = "section:first-of-type", range(46, -1, -1)
    assert shown(browser, mistakes) == files(ranked[:10])
    assert "Showing 10 of 47." in browser.find(mistakes).text
    browser.find(".more").click()
    assert shown(browser, mistakes) == files(ranked[:21])  # the other cells have 9 pictures
    assert "Showing 21 of 47." in browser.find(mistakes).text
    assert (tmp_path / "page.html").read_text().count("data:image/jpeg") == 30

    saved = browser.download(browser.find(f"{mistakes} [data-csv]"), tmp_path / "saved")
    with writing_csv(
        tmp_path / "expected.csv", ["file", "label", "answer", "probability"]
    ) as write:
        for row in ranked:
            write([FILE.format(row), NAMES[0], NAMES[1], f"{scores[row, 1]:.6f}"])
    assert saved.read_bytes() == (tmp_path / "expected.csv").read_bytes()
    assert read_csv(saved)[0]["answer"] == "'=1+1"

    browser.find(".matrix tr:nth-child(2) td:last-child").send_keys("\n")
    assert shown(browser, OPEN_CELL) == files([50, 51])
    assert browser.find(f"{OPEN_CELL} h3").text == "Labelled =1+1, not sure: 2"


def test_a_picture_enlarges_and_the_arrows_walk_its_list(browser, tmp_path):
    from selenium.webdriver import ActionChains, Keys

    show(browser, evaluation([0, 0, 1], scores_for([2, 1, 1], 3)), tmp_path)
    first, second = browser.driver.find_elements("css selector", "section:first-of-type img")
    first.click()
    large, caption = browser.find(".viewer img"), browser.find(".viewer p")
    assert large.get_attribute("src") == first.get_attribute("src")
    assert large.size["width"] > 3 * first.size["width"] and FILE.format(1) in caption.text
    for _ in range(2):  # the second is past the end
        ActionChains(browser.driver).send_keys(Keys.RIGHT).perform()
        assert large.get_attribute("src") == second.get_attribute("src")
        assert caption.text == f"{NAMES[2]} 60.0%; labelled {NAMES[0]}\n{FILE.format(0)}"
    ActionChains(browser.driver).send_keys(Keys.ESCAPE).perform()
    assert not large.is_displayed()


def test_a_page_opens_with_the_defects_that_pass_by_the_answers():
    labels = [0] * 6 + [1] * 10
    good = np.array([0.95, 0.9, 0.7, 0.6, 0.2, 0.1] + [0.99] * 7 + [0.7, 0.6, 0.3])
    data = labels, np.stack([1 - good, good], 1), ["defect", "good"]
    assert headlines(evaluation(*data))[0] == "4 of 6 defect images are taken for good."
    assert headlines(evaluation(*data, unsure=[0], thresholds=(None, 0.8), normal=1)) == [
        "1 of 6 defect images pass as good.",
        "3 of 10 good images are held back.",
        "11 of 16 images are answered right; 4 wrong and 1 not sure.",
    ]
    promised = evaluation(*data, thresholds=(0.35, None), recalls=((0, 0.9),))
    assert headlines(promised)[0] == "3 of 6 defect images are missed. False alarms: 2."


def test_with_several_labels_a_picture_says_what_is_missing_and_extra(browser, tmp_path):
    labels = np.array([[1, 1, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0]], bool)
    scores = np.array([[0.9, 0.05, 0.8], [0.1, 0.1, 0.9], [0.3, 0.1, 0.1], [0.1, 0.1, 0.6]])
    show(browser, evaluation(labels, scores, kind=Kind.SEVERAL_LABELS), tmp_path)
    a, b, c = NAMES
    assert browser.texts("section:first-of-type figcaption b") == [
        f"missing: {b}\nextra: {c}",
        f"missing: {a}",
        f"extra: {c}",
    ]
    assert browser.texts(".lead p")[1] == "2 of 4 labels are missing, and 2 are extra."
    assert browser.rows("#classes")[-1] == [c, "1", "33.3%", "100.0%", "0", "2"]
    browser.find("#classes tbody tr:last-child td:last-child").click()
    assert shown(browser, OPEN_CELL) == files([0, 3])
    saved = read_csv(browser.download(browser.find(f"{OPEN_CELL} [data-csv]"), tmp_path / "saved"))
    assert [(unescaped(row["missing"]), row["extra"]) for row in saved] == [(b, c), ("", c)]


def test_a_page_is_dark_keeps_its_row_names_on_a_phone_and_prints_every_row(browser, tmp_path):
    names = [f"{n:02} {'long-name' * 6}" for n in range(40)]
    result = evaluation(np.arange(40), scores_for(np.arange(40)[::-1], 40), names)
    show(browser, result, tmp_path, width=390, theme="dark")
    colours = browser.run(
        "const x = getComputedStyle(document.body); return [x.color, x.background]"
    )
    text, page = (int(re.search(r"\d+", colour)[0]) for colour in colours)
    assert text > 200 and page < 50 and not browser.scrolls_sideways()
    assert "20 of 40 classes" in browser.find("body").text
    in_sight = """const table = document.querySelector(".matrix");
        table.parentElement.scrollLeft = 9999;
        const name = table.querySelector("tbody th");
        name.scrollIntoView({block: "center", inline: "nearest"});
        const box = name.getBoundingClientRect();
        return [table.parentElement.scrollLeft, box.left, box.right]"""
    scrolled, left, right = browser.run(in_sight)
    assert scrolled > 100 and 0 <= left < 20 and 80 < right < 195

    clipped = """return [...document.querySelectorAll(".scroll")].filter(
        x => x.scrollHeight > x.clientHeight + 1 || x.scrollWidth > x.clientWidth + 1).length"""
    browser.open((tmp_path / "page.html").as_uri(), width=710)  # A4, within its margins
    assert browser.run(clipped) == 2
    browser.as_printed()
    assert browser.run(clipped) == 0 and len(browser.rows("#classes")) == 40


def test_a_large_evaluation_makes_a_bounded_page(tmp_path):
    rng = np.random.default_rng(0)
    labels, said = np.arange(5000) % 1000, rng.integers(0, 1000, 5000)
    result = evaluation(labels, scores_for(said, 1000), [f"c{n}" for n in range(1000)])
    skipped = [Problem(f"{n}.png", "empty") for n in range(3000)]
    replace(result, skipped=skipped).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    pictures = re.findall(r'data:image/jpeg[^"]+', page)
    assert len(pictures) == len(set(pictures)) == galleries.MAX_PICTURES and len(page) < 2e6
    assert f"of {(labels != said).sum():,}." in page and "Showing 200 of 3,000." in page


@pytest.mark.parametrize("several", [False, True])
def test_compare_has_a_row_for_each_class_and_a_verdict(browser, tmp_path, several):
    """One model always answers the first class, and the other the second."""
    labels = [NAMES[:1]] * 2 + [NAMES[1:2]] * 12 + [NAMES[1:] if several else NAMES[2:]]
    for row, pixels in enumerate(textures(len(labels), 0)):
        Image.fromarray(pixels).save(tmp_path / f"<i>{row}.png")
    rows = [[f"<i>{n}.png", *(int(name in own) for name in NAMES)] for n, own in enumerate(labels)]
    table = write_csv(tmp_path / "labels.csv", [["path", *NAMES], *rows])
    models = []
    for number, name in enumerate(["<old>", "<new>"]):
        activation = "sigmoid" if several else "softmax"
        model = small(kc.VGG11, classes=NAMES, classifier_activation=activation)
        model.get_layer("predictions").bias.assign(np.eye(3)[number] * 200 - 100)
        model.name = name
        models.append(model)
    result = kc.compare(models, table)
    show(browser, result, tmp_path, width=390)
    assert browser.driver.title == "<new> against <old>" and not browser.scrolls_sideways()
    assert browser.texts(".lead p") == [
        "<new> is better than <old>.",
        "It fixes 12 and breaks 2 of the answers. Chance alone would seldom give that (p = 0.013).",
    ]
    count = 12 + several
    assert {name: cells for name, *cells in browser.rows("#classes")} == {
        NAMES[0]: ["2", "2", "0 (-2)", "13", "0 (-13)"],
        NAMES[1]: [f"{count}", "0", f"{count} (+{count})", "0", f"{15 - count} (+{15 - count})"],
        NAMES[2]: ["1", "0", "0", "0", "0"],
    }
    assert [model.balanced for model in result.models] == pytest.approx([1 / 3, 1 / 3])
    assert shown(browser, "section:first-of-type") == [f"{tmp_path}/<i>{n}.png" for n in (0, 1)]
    captions = [f"was {NAMES[0]}, now =1+1", f"now missing: {NAMES[0]}\nnow extra: =1+1"]
    assert browser.texts("figcaption b")[0] == captions[several]


def test_a_duplicate_group_shows_all_its_files_with_their_splits(browser, tmp_path):
    data = tmp_path / "<data>"
    write_shapes(data / "train", 3, 0, NAMES)
    write_shapes(data / "val", 1, 1, NAMES)
    original = data / "train/=1+1/0.png"
    copies = [shutil.copy(original, data / f"val/=1+1/<b>{n}.png") for n in range(8)]
    (data / "val/=1+1/<script>.png").touch()
    kc.check(data, report=tmp_path / "page.html")
    browser.open((tmp_path / "page.html").as_uri(), width=390)
    assert browser.texts(".lead p")[0] == "2 problems need fixing."
    assert browser.driver.title == f"Check of {data}" and not browser.scrolls_sideways()
    group = "section:first-of-type .group"
    expected = {str(original): "train", **dict.fromkeys(map(str, copies), "validation")}
    listed = shown(browser, group) + browser.texts(f"{group} li span")
    assert dict(zip(listed, browser.texts(f"{group} b"), strict=True)) == expected
    assert len(browser.driver.find_elements("css selector", f"{group} [src]")) == 6
    pictures = re.findall(r"data:image/jpeg[^\"]+", (tmp_path / "page.html").read_text())
    assert len(pictures) == len(set(pictures))
    saved = read_csv(browser.download(browser.find("[data-csv]"), tmp_path / "saved"))
    assert {row["file"]: row["split"] for row in saved} == expected
    assert ["=1+1", "3", "9"] in browser.rows("#classes")


def test_a_suspect_with_several_labels_says_which_one_is_doubted(browser, tmp_path):
    for row, pixels in enumerate(textures(2, 0)):
        Image.fromarray(pixels).save(tmp_path / f"{row}.png")
    table = write_csv(tmp_path / "t.csv", [["path", "labels"], ["0.png", "a;b"], ["1.png", "b"]])
    suspects = [
        Suspect(str(tmp_path / "0.png"), "a, b", "b", 0.9),
        Suspect(str(tmp_path / "1.png"), "b", "a, b", 0.8),
    ]
    check = replace(kc.check(table, multi_label=True), suspects=suspects, outliers=[])
    write_check_report(tmp_path / "page.html", check, open_data(table, hint=LabelHint(True)), 2)
    browser.open((tmp_path / "page.html").as_uri())
    assert browser.texts("figcaption b") == ["extra: a 90.0%", "missing: a 80.0%"]


def test_a_notebook_shows_an_evaluations_figures(browser, tmp_path):
    result = evaluation([0, 0, 1, 2], scores_for([0, 1, 1, 2], 3))
    (tmp_path / "cell.html").write_text(result._repr_html_(), "utf-8-sig")
    browser.open((tmp_path / "cell.html").as_uri())
    assert "3 of 4 images are answered right" in browser.find("body").text
    assert browser.rows("table:first-of-type")[0][:3] == ["net", "whole", "75.0%"]
    assert browser.rows("table:last-of-type") == [
        [NAMES[0], "2", "100.0%", "50.0%"],
        [NAMES[1], "1", "50.0%", "100.0%"],
        [NAMES[2], "1", "100.0%", "100.0%"],
    ]
