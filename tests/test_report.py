from html.parser import HTMLParser

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import keras_convnets as kc
from keras_convnets.evaluation.metrics import Answers, Calibration, per_class, wilson_interval
from tests.support import TINY, patterns, small, write_shapes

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
    assert "script" not in page.tags and all(
        source.startswith("data:image/") for source in page.sources
    )
    assert all(name in page.text for name in [*HOSTILE, "<script>.png", "Training", "Calibration"])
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


@given(st.integers(1, 5000), st.floats(0, 1))
def test_the_interval_equals_scipys(count, share):
    hits = round(count * share)
    expected = scipy.stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert wilson_interval(hits / count, count) == pytest.approx(tuple(expected), abs=1e-6)


def test_metrics_by_hand():
    labels = np.array([0, 0, 1, 3])
    answers = Answers.top_of(
        np.array([[0.95, 0.05, 0, 0], [0.05, 0.95, 0, 0], [0.35, 0.65, 0, 0], [0, 0, 0.65, 0.35]])
    )
    assert (answers.accuracy(labels), answers.accuracy(labels, 2)) == (0.5, 1)
    assert per_class(labels, answers.classes[:, 0], 5) == [
        (0, 2, 1, 0.5),
        (1, 1, 0.5, 1),
        (2, 0, 0, None),
        (3, 1, None, 0),
    ]
    assert Calibration.of(answers, labels).expected_error == pytest.approx((0.45 + 0.15) / 2)
