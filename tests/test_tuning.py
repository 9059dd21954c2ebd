import json
import signal
import subprocess
import sys

import pytest

import keras_convnets as kc
from keras_convnets.training import trainer, tuning
from tests.support import TINY, history_of, run_python, small


@pytest.fixture
def probe(tmp_path):
    small(kc.VGG11, classes=5).save(tmp_path / "source.keras")
    return {
        **TINY,
        "recipe": "linear-probe",
        "image_size": 32,
        "epochs": 3,
        "weights": tmp_path / "source.keras",
    }


def test_a_search_reuses_features_resumes_and_writes_a_recipe_that_repeats_its_score(
    shapes, probe, tmp_path, monkeypatch
):
    computed, features = [], trainer.frozen_features
    monkeypatch.setattr(trainer, "frozen_features", lambda *a: computed.append(1) or features(*a))
    whole = kc.tune(shapes, tmp_path / "whole", **probe)
    assert len(computed) == 1
    assert [trial.epochs for trial in whole.trials] == [1, 1, 1, 3, 3, 3]
    assert not list((tmp_path / "whole").glob("*.safetensors"))

    trained, train = [], tuning._TrialRunner._train

    def dying(*arguments):
        trained.append(1)
        if len(trained) == 4:
            raise KeyboardInterrupt
        return train(*arguments)

    monkeypatch.setattr(tuning._TrialRunner, "_train", dying)
    with pytest.raises(KeyboardInterrupt):
        kc.tune(shapes, tmp_path / "broken", **probe)
    assert kc.tune(shapes, tmp_path / "broken", **probe).trials == whole.trials
    assert len(trained) == 7

    kc.train(shapes, tmp_path / "best", recipe=whole.recipe)
    assert history_of(tmp_path / "best")[-1]["val_accuracy"] <= whole.best.val_accuracy
    assert whole.best.val_loss in [row["val_loss"] for row in history_of(tmp_path / "best")]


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


SEARCH = """
import json, resource, signal, sys, keras_convnets as kc
from keras_convnets.training import tuning
def note(message):
    if message.startswith("Trial 2:"):
        signal.raise_signal(signal.SIGKILL)
    print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize(), flush=True)
tuning.note = note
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
