"""What a release saved must keep opening. See CONTRIBUTING.md before touching tests/released."""

import json
import shutil

import numpy as np
import pytest

import keras_convnets as kc
from keras_convnets.demo import fashion_sample
from keras_convnets.specs import ImageSpec
from tests.support import ROOT, history_of, probabilities

RELEASED = ROOT / "tests/released/1"
DATA = tuple(array[:60] for array in fashion_sample("train"))


@pytest.mark.parametrize("name", ["run", "googlenet.keras"])
def test_models_give_the_answers_they_gave(name):
    expected = json.loads((RELEASED / "answers.json").read_text())[name]
    np.testing.assert_allclose(
        probabilities(kc.predict(RELEASED / name, DATA[0][0])), expected, atol=1e-4
    )


def test_a_run_resumes_from_its_own_recipe(tmp_path):
    folder = shutil.copytree(RELEASED / "run", tmp_path / "run")
    kc.train(DATA, folder, recipe=folder / "recipe.toml", epochs=2)
    assert history_of(folder)[:-1] == history_of(RELEASED / "run")


def test_a_newer_format_is_refused():
    with pytest.raises(kc.UserError, match="Upgrade"):
        ImageSpec.from_config({**ImageSpec().to_config(), "format_version": 99})
