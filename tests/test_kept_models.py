"""`predict` keeps a model that is named by its path open, until the file changes."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import keras_convnets as kc
from tests.support import patterns, probabilities, small

IMAGE = patterns(1, 32)


def test_threads_and_later_calls_share_one_opening(run, tmp_path, monkeypatch):
    folder, opened, load = shutil.copytree(run, tmp_path / "run"), [], keras.saving.load_model
    monkeypatch.setattr(
        keras.saving, "load_model", lambda *a, **k: opened.append(a) or load(*a, **k)
    )
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda _: kc.predict(str(folder), IMAGE), range(12)))
    assert len(opened) == 1 and all(answer == answers[0] for answer in answers)


@pytest.mark.parametrize(
    "name", ["m.keras", "m.onnx", pytest.param("served", marks=pytest.mark.slow)]
)
def test_a_file_that_was_written_again_is_opened_again(name, tmp_path):
    path = tmp_path / name
    for seed in range(2):
        keras.utils.set_random_seed(seed)
        model = small(kc.VGG11)
        scores = model.get_layer("predictions")
        scores.bias.assign(np.roll(np.arange(scores.units), seed).astype("f"))
        model.save(path) if name == "m.keras" else kc.export(model, path)
        os.utime(path, ns=(0, 0))  # as a copy that keeps its dates may
        expected = probabilities(kc.predict(model, IMAGE))
        np.testing.assert_allclose(probabilities(kc.predict(path, IMAGE)), expected, atol=1e-4)
