import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import keras_convnets as kc
from keras_convnets.evaluation import metrics
from keras_convnets.evaluation.metrics import Answers, Calibration, per_class
from tests.support import TINY, pattern, patterns, small, write_shapes

HOSTILE = ["<script>alert(1)<", "=1+1", '"><img src=x onerror=y>[bold]\x1b[31m']


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_pages_tables_and_the_terminal(tmp_path, cli):
    write_shapes(tmp_path / "data", 6, 0, HOSTILE)
    (tmp_path / "data/=1+1/<script>.png").touch()
    kc.train(tmp_path / "data", tmp_path / "run", **{**TINY, "epochs": 1}, learning_rate=1e-9)
    page = Page(tmp_path / "run/report.html")
    assert page.tags.count("script") == 1 and all(  # the page's own
        source.startswith("data:image/") for source in page.sources
    )
    assert all(name in page.text for name in [*HOSTILE, "<script>.png", "Training", "Calibration"])
    assert page.text.split()[0] == str(tmp_path / "run")  # its title
    assert "=" not in (tmp_path / "run/history.csv").read_text()
    for command in (
        ["predict", tmp_path / "data", "-m", tmp_path / "run"],
        ["check", tmp_path / "data"],
    ):
        output = cli(*command)[1]
        assert "\x1b" not in output and "[bold]\\x1b[31m" in output


def test_the_matrix_stays_small_with_1000_classes(tmp_path):
    result = kc.evaluate(small(kc.VGG11, classes=1000), (patterns(200, 32), np.arange(0, 1000, 5)))
    result.save(tmp_path / "report.html")
    assert Page(tmp_path / "report.html").tags.count("td") < 21 * 20 + 4 * 300
    assert (tmp_path / "report.html").stat().st_size < 500_000


def test_metrics_by_hand():
    labels = np.array([0, 0, 1, 3])
    scores = np.array(
        [[0.95, 0.05, 0, 0], [0.05, 0.95, 0, 0], [0.35, 0.65, 0, 0], [0, 0, 0.65, 0.35]]
    )
    answers = Answers.of(scores, scores > 0.5, np.zeros(4), several=False)
    assert (answers.in_top(labels).mean(), answers.in_top(labels, 2).mean()) == (0.5, 1)
    assert per_class(labels, answers.classes[:, 0], 5) == [
        (0, 2, 1, 0.5),
        (1, 1, 0.5, 1),
        (2, 0, 0, None),
        (3, 1, None, 0),
    ]
    assert Calibration.of(answers, labels).expected_error == pytest.approx((0.45 + 0.15) / 2)


@given(st.integers(0, 999), st.integers(6, 60))
def test_ranking_metrics_equal_scikit_learns_even_with_ties(seed, count):
    rng = np.random.default_rng(seed)
    truth, scores = rng.random((count, 3)) < 0.4, rng.random((count, 3)).round(1)
    truth[:2] = [[True] * 3, [False] * 3]
    expected = sklearn.metrics.average_precision_score(truth, scores)
    assert metrics.mean_average_precision(truth, scores) == pytest.approx(expected)
    expected = sklearn.metrics.roc_auc_score(truth[:, 0], scores[:, 0])
    assert metrics.area_under_roc(truth[:, 0], scores[:, 0]) == pytest.approx(expected)
    labels, predicted = np.arange(count) % 3, scores.argmax(1)
    expected = sklearn.metrics.balanced_accuracy_score(labels, predicted)
    assert metrics.mean_recall(labels, predicted) == pytest.approx(expected)


def page_for(tmp_path, classes, labels, images=None):
    images = patterns(len(labels), 32) if images is None else images
    result = kc.evaluate(small(kc.VGG11, classes=classes), (images, labels))
    result.save(tmp_path / "report.html")
    return result.to_dict(), Page(tmp_path / "report.html")


def test_the_report_leads_with_what_matters_for_the_data(tmp_path):
    figures, page = page_for(tmp_path, 2, np.array([0] * 18 + [1] * 2))
    assert figures["baseline"] == 0.9 and 0 <= figures["auc"] <= 1
    assert page.text.index("Mean recall") < page.text.index("Top-1") < page.text.index("Baseline")
    assert "Precision and recall for 1" in page.text
    figures, page = page_for(tmp_path, 5, np.arange(20) % 5)
    assert "auc" not in figures and "Top-5" not in page.text and "Baseline" not in page.text
    assert "Top-5" in page_for(tmp_path, 10, np.arange(20) % 10)[1].text


def test_thumbnails_show_the_whole_of_a_wide_image(tmp_path):
    _, page = page_for(tmp_path, 2, np.arange(2), np.stack([pattern(100, 600)] * 2))
    (source,) = (source for source in page.sources if source.startswith("data:image/jpeg"))
    assert Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).size == (600, 100)


def test_a_report_replaces_only_a_report(run, shapes, tmp_path, cli):
    model = tmp_path / "model.keras"
    model.write_bytes((run / "model.keras").read_bytes())
    status, _, errors = cli("evaluate", shapes, "-m", model, "--report", model)
    assert status == 1 and "not an earlier report" in errors
    assert model.read_bytes() == (run / "model.keras").read_bytes()
    for _ in range(2):
        assert cli("evaluate", shapes, "-m", model, "--report", tmp_path / "r.html")[0] == 0
