"""What a release saved must keep opening. See CONTRIBUTING.md before touching tests/released."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import keras_convnets as kc
from keras_convnets.core.specs import ImageSpec
from keras_convnets.demo import fashion_sample
from tests.support import ROOT, history_of, probabilities, small

RELEASED = ROOT / "tests/released/1"
DATA = tuple(array[:60] for array in fashion_sample("train"))
# For the interrupted runs and the search, these are what the release gave when left to finish.
LATER = json.loads((RELEASED / "later-answers.json").read_text())
ANSWERS = json.loads((RELEASED / "answers.json").read_text()) | LATER["probabilities"]
INTERRUPTED = {
    "model": "vgg11-lrn-bn",
    "weights": "run",
    "width": 0.02,
    "image_size": 32,
    "epochs": 3,
    "batch_size": 10,
    "precision": "float32",
}


@pytest.fixture
def released(tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED, tmp_path / "released")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("name", ["run", "googlenet.keras", "served", "model.tflite", "model.onnx"])
def test_models_and_exports_give_the_answers_they_gave(name):
    (result,) = kc.predict(RELEASED / name, DATA[0][0])
    np.testing.assert_allclose(probabilities([result]), ANSWERS[name], atol=1e-4)
    assert result.answer == result.top[0].name


@pytest.mark.parametrize("name", ["run", "model.onnx"])
def test_they_still_know_which_images_they_held_out(name):
    result = kc.evaluate(RELEASED / name, DATA)
    assert (result.images, result.top1) == (11, history_of(RELEASED / "run")[0]["val_accuracy"])


def test_a_run_resumes_from_its_own_recipe(released):
    kc.train(DATA, "run", recipe="run/recipe.toml", epochs=2)
    assert history_of(released / "run")[:-1] == history_of(RELEASED / "run")
    assert kc.evaluate("run", DATA).images == 11


@pytest.mark.parametrize("name", ["interrupted", "interrupted-probe"])
def test_an_interrupted_run_ends_as_it_would_have_under_its_stored_recipe(name, released):
    for _ in range(2):  # the second time, the folder is in today's format
        model = kc.train(DATA, name, **INTERRUPTED)
        for row, expected in zip(
            history_of(released / name), LATER["histories"][name], strict=True
        ):
            assert row == pytest.approx(expected, abs=1e-3)
        np.testing.assert_allclose(
            probabilities(kc.predict(model, DATA[0][0])), ANSWERS[name], atol=1e-3
        )


def test_an_interrupted_run_refuses_other_frozen_layers(released):
    small(kc.VGG, "A-LRN", batch_norm=True, width=0.02).save("run/model.keras")
    with pytest.raises(kc.UserError, match="have changed since"):
        kc.train(DATA, "interrupted", **INTERRUPTED)


def test_an_interrupted_search_ends_as_it_would_have_under_its_stored_recipe(released):
    settings = {key: INTERRUPTED[key] for key in ("width", "epochs", "batch_size", "precision")}
    search = kc.tune(DATA, "search", model="vgg11", **settings)
    for trial, expected in zip(search.trials, LATER["trials"], strict=True):
        assert (trial.settings, trial.epochs) == (expected["settings"], expected["epochs"])
        if trial.epochs == 1 or not trial.settings["dropout"]:  # a new trial draws other masks
            assert trial.val_loss == pytest.approx(expected["val_loss"], abs=1e-3)


FORMAT_2 = ROOT / "tests/released/2"
GAVE = json.loads((FORMAT_2 / "answers.json").read_text())
SOURCE = {"weights": "source.keras", "image_size": 32, "precision": "float32"}


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path / "released"))


@pytest.mark.parametrize("name", ["run", "served", "model.tflite", "model.onnx"])
def test_format_2_gives_the_probabilities_it_gave(name):
    found = probabilities(kc.predict(FORMAT_2 / name, DATA[0][0]))
    np.testing.assert_allclose(found, GAVE["probabilities"][name], atol=1e-4)
    assert kc.open_predictor(FORMAT_2 / name).summary()["thresholds"].keys() == {"bag"}


def test_a_finished_run_of_format_2_keeps_its_scores_and_takes_another_recall(format_2):
    assert kc.evaluate("run", DATA).to_dict().items() >= GAVE["estimate"].items()
    model = kc.train(DATA, "run", recipe="linear-probe", recall="coat:0.8", **SOURCE)
    assert kc.open_predictor(model).summary()["thresholds"].keys() == {"coat"}
    found = probabilities(kc.predict(model, DATA[0][0]))
    np.testing.assert_allclose(found, GAVE["probabilities"]["run"], atol=1e-4)
    assert kc.evaluate(model, DATA).top1 == GAVE["estimate"]["top1"]


def test_an_interrupted_run_of_format_2_ends_as_it_would_have(format_2):
    kc.train(DATA, "interrupted", recipe="finetune", epochs=3, batch_size=10, **SOURCE)
    history = history_of(Path("interrupted"))
    for row, expected in zip(history, GAVE["histories"]["interrupted"], strict=True):
        assert row == pytest.approx(expected, abs=1e-3)


def test_interrupted_fine_tuning_of_format_2_keeps_its_split_and_its_epochs(format_2):
    run = Path("interrupted-transfer")
    kc.train(DATA, run, epochs=3, batch_size=10, **SOURCE)
    assert history_of(run)[:-2] == history_of(FORMAT_2 / run)
    before, after = (np.load(folder / "split.npz") for folder in (FORMAT_2 / run, run))
    assert all(np.array_equal(before[name], after[name]) for name in before)


def test_an_interrupted_search_of_format_2_keeps_its_trials_and_finishes(format_2):
    settings = {key: INTERRUPTED[key] for key in ("width", "epochs", "batch_size", "precision")}
    search = kc.tune(DATA, "search", recipe="small-images", model="vgg11", **settings)
    journal = json.loads((FORMAT_2 / "search/trials.json").read_text())["trials"]
    assert [vars(trial) for trial in search.trials[: len(journal)]] == journal
    assert len(search.trials) == len(GAVE["trials"]) > len(journal)


def test_a_newer_format_is_refused():
    with pytest.raises(kc.UserError, match="Upgrade"):
        ImageSpec.from_config({**ImageSpec().to_config(), "format_version": 99})
