"""GoogLeNet cut short, and the recipe that chooses where."""

import json

import numpy as np
import pytest

import keras_convnets as kc
from keras_convnets.runs.record import read_record
from keras_convnets.training import mobile
from tests.support import patterns, probabilities, small


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "whole.keras"
    small(kc.GoogLeNet, side=48, aux_heads=False).save(path)
    return path


def test_a_cut_network_takes_the_whole_ones_weights_as_far_as_it_reaches(whole):
    cut = kc.GoogLeNet(weights=whole, width=0.125, last_block="4c", include_top=False)
    images = patterns(2, 48)
    expected = kc.extract_features(whole, images, "inception_4c", protocol="whole")
    np.testing.assert_allclose(cut(images), expected, atol=1e-5)
    with pytest.raises(kc.UserError, match="aux_heads=True needs"):
        kc.GoogLeNet(last_block="4a", aux_heads=True)


@pytest.mark.slow
def test_mobile_shows_its_choices_keeps_its_limit_and_resumes(
    whole, shapes, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(mobile, "_SCALES", (1, 0.5))
    run, data = tmp_path / "run", shapes / "train"
    command = ["train", data, "-o", run, "--recipe", "mobile", "--weights", whole]
    command += ["--set=image_size=48", "--set=max_mb=0.3", "--set=precision=float32"]
    status, _, shown = cli(*command)
    assert status == 0, shown
    assert "googlenet at 48x48" in shown and "googlenet-4a at 32x32" in shown
    assert shown.count("MB in int8") == shown.count(" ms ") == shown.count("; score") >= 3
    network, before = read_record(run)["network"], probabilities(kc.predict(run, shapes / "val"))
    assert network["model"] in ("googlenet-4a", "googlenet-4c") and network["image_size"] == [
        32,
        32,
    ]
    assert json.loads(cli("evaluate", data, "-m", run, "--json")[1])["top1"] > 0.8

    status, _, shown = cli(*command)
    assert status == 0 and "MB in int8" not in shown
    np.testing.assert_array_equal(probabilities(kc.predict(run, shapes / "val")), before)
    with pytest.raises(kc.UserError, match="They are for googlenet-4"):
        kc.GoogLeNet(weights=run, width=0.125)


def test_a_search_under_mobile_keeps_to_its_limit(whole, shapes, tmp_path):
    with pytest.raises(kc.UserError, match="Raise max_mb"):
        kc.tune(shapes, tmp_path, recipe="mobile", weights=whole, image_size=48, max_mb=0.01)


@pytest.mark.parametrize(
    ("settings", "message"), [({"max_mb": 0.01}, "Raise max_mb"), ({"model": "vgg11"}, "GoogLeNet")]
)
def test_an_impossible_mobile_model_is_refused(settings, message, whole, shapes, tmp_path):
    with pytest.raises(kc.UserError, match=message):
        kc.train(shapes, tmp_path, recipe="mobile", weights=whole, image_size=48, **settings)
