"""Weight files as people save them: each loads whole, or is refused with the true reason."""

import json
import zipfile

import keras
import numpy as np
import pytest
import safetensors.numpy

import keras_convnets as kc
from tests.support import patterns, probabilities, randomise

IMAGES = patterns(2, 32)
OPTIONS = {"width": 0.125, "input_shape": (32, 32, 3)}
CONVOLUTIONS = {
    0: (8, 3),
    3: (16, 8),
    6: (32, 16),
    8: (32, 32),
    11: (64, 32),
    13: (64, 64),
    16: (64, 64),
    18: (64, 64),
}


def state_dict(head=("classifier.0", "classifier.3", "classifier.6"), rename=lambda key: key):
    """torchvision's VGG11 at an eighth of its width, with the same values for any key names."""
    rng, widths = np.random.default_rng(0), [64, *[512] * (len(head) - 1), 3]
    shapes = {f"features.{n}": (*shape, 3, 3) for n, shape in CONVOLUTIONS.items()}
    shapes |= {name: (widths[i + 1], widths[i]) for i, name in enumerate(head)}
    state = {}
    for name, shape in shapes.items():
        state[f"{name}.weight"] = rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        state[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    return {rename(key): value.astype("float32") for key, value in state.items()}


def load(state, folder, **options):
    safetensors.numpy.save_file(state, folder / "w.safetensors")
    return kc.VGG11(weights=folder / "w.safetensors", **OPTIONS, **options)


@pytest.mark.parametrize(
    "form",
    [
        {"head": ("classifier.1", "classifier.4", "classifier.6")},
        {"rename": lambda key: f"module.{key}"},
        {"rename": lambda key: f"_orig_mod.model.{key}"},
        {"rename": lambda key: key.replace("features.", "features.module.")},
    ],
)
def test_other_names_for_the_same_tensors_give_the_same_model(form, tmp_path):
    expected = load(state_dict(), tmp_path)(IMAGES)
    np.testing.assert_array_equal(load(state_dict(**form), tmp_path)(IMAGES), expected)


@pytest.mark.parametrize(
    "head",
    [
        ("classifier.0", "classifier.3", "classifier.6.0", "classifier.6.3"),
        ("classifier.0", "classifier.1", "classifier.2"),
        ("my_head",),
    ],
)
def test_a_head_that_we_cannot_build_goes_unused_only_when_asked(head, tmp_path):
    with pytest.raises(kc.UserError, match="would go unused"):
        load(state_dict(head), tmp_path)
    assert load(state_dict(head), tmp_path, include_top=False).output_shape[-1] == 64


def test_refusals_give_the_true_reason(tmp_path):
    state = state_dict()
    with pytest.raises(kc.UserError, match=r"features\.1\.alpha"):
        load({**state, "features.1.alpha": np.ones(8, "f")}, tmp_path, include_top=False)
    del state["features.3.bias"]
    with pytest.raises(kc.UserError, match=r"lacks the tensor 'features\.3\.bias'"):
        load(state, tmp_path)
    with pytest.raises(kc.UserError, match=r"not timm's or torchvision's.*layer1"):
        load({"layer1.0.weight": np.ones(3, "f")}, tmp_path)


@pytest.mark.slow
def test_a_training_checkpoint_around_a_state_dictionary(tmp_path):
    import torch

    state = {f"module.{key}": torch.tensor(value) for key, value in state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state, "optimizer": {"state": {}}}, tmp_path / "c.pth")
    found = kc.VGG11(weights=tmp_path / "c.pth", **OPTIONS)(IMAGES)
    np.testing.assert_array_equal(found, load(state_dict(), tmp_path)(IMAGES))


@pytest.mark.parametrize("name", ["whole.h5", "whole.keras"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_whole_keras_applications_model(name, nested, tmp_path):
    theirs = randomise(keras.applications.VGG16(False, None, input_shape=(32, 32, 3)))
    saved = (
        keras.Sequential([keras.Input((32, 32, 3)), theirs, keras.layers.Dense(2)])
        if nested
        else theirs
    )
    saved.save(tmp_path / name)
    expected = theirs(keras.applications.vgg16.preprocess_input(IMAGES.astype("float32")))
    ours = kc.VGG16(weights=tmp_path / name, include_top=False)
    np.testing.assert_allclose(ours(IMAGES), expected, atol=1e-4)


@pytest.mark.parametrize("source", ["run", "solved_run"])
def test_a_runs_weights_give_its_probabilities_by_every_route(source, request, tmp_path):
    run = request.getfixturevalue(source)
    model = kc.load_model(run)
    model.save_weights(tmp_path / "m.weights.h5")
    blank = kc.VGG11(**OPTIONS, classes=3, head="stages" if source == "solved_run" else "pooled")
    blank.load_weights(tmp_path / "m.weights.h5")
    copies = [kc.VGG11(weights=w, **OPTIONS) for w in (run, tmp_path / "m.weights.h5")]
    for copy in (*copies, blank):
        np.testing.assert_allclose(
            probabilities(kc.predict(copy, IMAGES)), model(IMAGES), atol=1e-5
        )


def test_our_layers_write_no_key_that_only_new_keras_knows(run):
    config = json.loads(zipfile.ZipFile(run / "model.keras").read("config.json"))
    assert config["config"]["layers"][-1]["config"]["kernel_initializer"]["config"] == {
        "scale": 0.01
    }
