import json
import signal
import subprocess
import sys

import keras
import pytest

import keras_convnets as kc
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.training.sgd.loop import Loop
from keras_convnets.training.tuning import trials
from tests.support import TINY, history_of, run_python, small

pytest.importorskip("keras_tuner")


@pytest.fixture
def probe(tmp_path):
    small(kc.VGG11, classes=5).save(tmp_path / "source.keras")
    return {
        **TINY,
        "recipe": "finetune",
        "image_size": 32,
        "epochs": 3,
        "weights": tmp_path / "source.keras",
    }


@pytest.mark.slow
def test_a_search_reuses_features_resumes_and_writes_a_recipe_that_repeats_its_score(
    shapes, probe, tmp_path, monkeypatch
):
    computed, features = [], trials.stepped_parts
    monkeypatch.setattr(trials, "stepped_parts", lambda *a: computed.append(1) or features(*a))
    whole = kc.tune(shapes, tmp_path / "whole", **probe)
    assert len(computed) == 1
    assert [trial.epochs for trial in whole.trials] == [1, 1, 1, 3, 3, 3]
    assert not list((tmp_path / "whole").glob("*.safetensors"))

    trained, train = [], trials.TrialRunner._train

    def dying(*arguments):
        trained.append(1)
        if len(trained) == 4:
            raise KeyboardInterrupt
        return train(*arguments)

    monkeypatch.setattr(trials.TrialRunner, "_train", dying)
    with pytest.raises(KeyboardInterrupt):
        kc.tune(shapes, tmp_path / "broken", **probe)
    assert kc.tune(shapes, tmp_path / "broken", **probe).trials == whole.trials
    assert len(trained) == 7

    kc.train(shapes, tmp_path / "best", recipe=whole.recipe)
    assert (
        history_of(tmp_path / "best")[whole.best.epochs - 1]["tuning_loss"] == whole.best.val_loss
    )


def test_a_users_space_from_the_command_line(shapes, tmp_path, cli):
    (tmp_path / "space.toml").write_text("learning_rate = [1e30, 1e-3]\n")
    arguments = [
        "tune",
        shapes,
        "-o",
        tmp_path / "s",
        "--recipe",
        "small-images",
        "--model",
        "vgg11",
    ]
    arguments += ["--set", "width=0.125", "--set", "epochs=1", "--set", "batch_size=8"]
    status, output, _ = cli(
        *arguments, "--space", tmp_path / "space.toml", "--tuner", "random", "--trials", 2
    )
    assert status == 0 and "best.toml" in output
    assert "learning_rate = 0.001" in (tmp_path / "s/best.toml").read_text()
    assert "another search space" in cli(*arguments)[2]


def test_a_bad_space_is_refused(shapes, tmp_path):
    with pytest.raises(kc.UserError, match="Did you mean 'dropout'"):
        kc.tune(shapes, tmp_path, space={"dropuot": [0.1]}, **TINY)


@pytest.mark.parametrize("recipe", ["linear-probe", "transfer"])
def test_a_solved_head_can_be_searched_too(recipe, shapes, transfer, tmp_path):
    search = kc.tune(shapes, tmp_path / "search", recipe=recipe, trials=2, epochs=2, **transfer)
    assert len(search.trials) == 2 and search.best.val_accuracy > 0.8
    assert load_recipe(search.recipe).model_dump().items() >= search.best.settings.items()


def test_a_run_and_a_search_never_share_a_folder(shapes, run, tmp_path):
    kc.tune(shapes, tmp_path, trials=1, tuner="random", **{**TINY, "epochs": 1})
    recipe = (tmp_path / "recipe.toml").read_text()
    with pytest.raises(kc.UserError, match="holds a search"):
        kc.train(shapes, tmp_path, **TINY)
    assert (tmp_path / "recipe.toml").read_text() == recipe
    with pytest.raises(kc.UserError, match="holds a run"):
        kc.tune(shapes, run, **TINY)
    (tmp_path / "trials.json").write_text((tmp_path / "trials.json").read_text()[:50])
    with pytest.raises(kc.UserError, match=r"trials\.json is missing, damaged or cut short"):
        kc.tune(shapes, tmp_path, trials=1, tuner="random", **{**TINY, "epochs": 1})


def test_a_signal_during_a_trials_last_validation_stops_the_search(shapes, tmp_path, monkeypatch):
    end_epoch = Loop._end_epoch
    monkeypatch.setattr(
        Loop, "_end_epoch", lambda self: signal.raise_signal(signal.SIGINT) or end_epoch(self)
    )
    with pytest.raises(KeyboardInterrupt):
        kc.tune(shapes, tmp_path, trials=2, tuner="random", **{**TINY, "epochs": 1})
    assert json.loads((tmp_path / "trials.json").read_text())["trials"] == []


def test_a_trial_that_diverges_after_its_first_epoch_cannot_win(shapes, tmp_path, monkeypatch):
    run = Loop.run
    explode = keras.callbacks.LearningRateScheduler(
        lambda epoch, rate: 1e30 if epoch == 5 else rate
    )

    def good_settings_explode(self, **options):
        run(self, [explode] if self._recipe.learning_rate > 1e-6 else [], **options)

    monkeypatch.setattr(Loop, "run", good_settings_explode)
    space = {"learning_rate": [2e-3, 1e-9]}
    search = kc.tune(
        shapes, tmp_path, space=space, trials=2, tuner="random", **{**TINY, "epochs": 6}
    )
    assert search.best.settings == {"learning_rate": 1e-9}


SEARCH = """
import json, resource, signal, sys, keras_convnets as kc
from keras_convnets.training.tuning import trials
def note(message):
    if message.startswith("Trial 2:"):
        signal.raise_signal(signal.SIGKILL)
    print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize(), flush=True)
trials.note = note
kc.tune(sys.argv[1], sys.argv[2], trials=22, tuner="random", **json.loads(sys.argv[3]))
"""


@pytest.mark.slow
def test_a_killed_search_resumes_and_memory_levels_off_over_20_trials(shapes, tmp_path):
    settings = json.dumps({**TINY, "epochs": 1, "width": 0.5, "batch_size": 48})
    killed = subprocess.run([sys.executable, "-c", SEARCH, shapes, tmp_path, settings])
    assert killed.returncode == -signal.SIGKILL
    resident = list(map(int, run_python(SEARCH, shapes, tmp_path, settings).split()))
    assert len(resident) == 20
    # One trial's weights and optimiser state come to 28 MB.
    assert max(resident[15:]) - max(resident[:10]) < 100e6
