"""Calibration, "not sure" and thresholds, in the model and in each export."""

import json
import shutil

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import keras_convnets as kc
from keras_convnets.core.outputs import Kind, OutputSpec
from keras_convnets.core.specs import Classes
from keras_convnets.deployment.saved_model_writer import encoded
from keras_convnets.heads.calibration import fit_temperature
from keras_convnets.models.description import output_spec
from tests.support import (
    CLASSES,
    answers,
    interpreter_for,
    onnx_session,
    probabilities,
    shape_image,
)

RNG = np.random.default_rng(5)
FAMILIAR = np.stack([shape_image(kind % 3, RNG, (32, 32)) for kind in range(30)])
STRANGE = RNG.integers(0, 2, (6, 32, 32, 3), np.uint8) * 255


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_a_planted_temperature_is_found(temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 4)).astype("f")
    labels = np.array(
        [rng.choice(4, p=row / row.sum()) for row in softmax(logits.astype(float), 1)]
    )
    assert fit_temperature(logits * temperature, labels, Kind.ONE_CLASS) == pytest.approx(
        temperature, 0.06
    )


def test_a_few_right_answers_do_not_make_a_model_certain():
    logits = 2 * np.eye(3, dtype="f")
    assert softmax(logits[0] / fit_temperature(logits, np.arange(3), Kind.ONE_CLASS))[0] < 0.9


def test_every_recipe_fits_a_temperature_that_the_model_itself_applies(trained):
    scores = trained.get_layer("predictions")
    temperature = output_spec(trained).temperature
    logits = kc.extract_features(trained, FAMILIAR) @ scores.kernel.numpy() + scores.bias.numpy()
    assert temperature != 1
    np.testing.assert_allclose(trained(FAMILIAR), softmax(logits / temperature, 1), atol=1e-5)


@given(
    st.lists(st.integers(1, 100), min_size=4, max_size=4, unique=True),
    st.lists(st.none() | st.floats(0.02, 0.95), min_size=4, max_size=4),
    st.booleans(),
    st.booleans(),
)
def test_the_rule_for_answers_in_arrays_and_in_graphs(weights, thresholds, has_normal, strange):
    shares = np.float32(weights) / np.float32(sum(weights))
    normal = 0 if has_normal and thresholds[0] else None
    reached = [n for n, t in enumerate(thresholds) if t and shares[n] >= np.float32(t)]
    promoted = [n for n in reached if n != normal]
    allowed = [] if strange else [n for n in range(4) if n != normal or n in reached]
    expected = sorted(promoted or allowed, key=shares.__getitem__)[-1:]
    outputs = OutputSpec(Classes.named("abcd"), thresholds=tuple(thresholds), normal=normal)
    for ops in (np, keras.ops):
        (decision,) = np.asarray(outputs.decisions(shares[None], np.float32([[2 * strange]]), ops))
        assert decision.tolist() == [n in expected for n in range(4)]


def test_a_defect_that_misses_its_threshold_is_not_passed_as_good():
    outputs = OutputSpec(Classes.named(["Blowhole", "Crack", "Free"]), thresholds=(0.7, 0.5, None))
    assert outputs.decisions(np.float32([[0.6, 0.39, 0.01]]), None).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("protocol", [None, "10-crop", "dense"])
def test_strange_images_get_no_answer_but_keep_their_top_in_any_protocol(protocol, solved_run):
    strange, familiar = (kc.predict(solved_run, x, protocol=protocol) for x in (STRANGE, FAMILIAR))
    assert answers(strange) == [None] * 6 and all(len(result.top) == 3 for result in strange)
    assert (
        answers(familiar).count(None) == answers(kc.predict(solved_run, FAMILIAR)).count(None) <= 4
    )


def test_the_summary_is_no_list_of_embeddings(solved_run):
    assert output_spec(kc.load_model(solved_run)).novelty_detector.directions.shape[1] == 48 // 4


@pytest.fixture(scope="module")
def with_recall(solved_run, shapes, transfer, tmp_path_factory):
    folder = shutil.copytree(solved_run, tmp_path_factory.mktemp("recall") / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("keras_convnets.training.pipeline.embed")  # nothing may be trained again
        kc.train(shapes / "train", folder, recipe="linear-probe", **transfer, recall="top:0.9")
    return folder


def test_recall_can_be_set_and_unset_on_a_finished_run(
    with_recall, solved_run, shapes, transfer, tmp_path, cli
):
    assert json.loads(cli("inspect", with_recall, "--json")[1])["thresholds"].keys() == {"top"}
    assert "top from a probability of" in cli("evaluate", shapes, "-m", with_recall)[1]
    np.testing.assert_array_equal(
        *(probabilities(kc.predict(m, FAMILIAR)) for m in (with_recall, solved_run))
    )
    folder = shutil.copytree(with_recall, tmp_path / "run")
    assert (
        output_spec(
            kc.train(shapes / "train", folder, recipe="linear-probe", **transfer)
        ).thresholds
        == ()
    )
    with pytest.raises(kc.UserError, match="Did you mean 'top'"):
        kc.train(shapes / "train", folder, recipe="linear-probe", **transfer, recall="tops:0.9")


def own_decisions(path, images):
    """The export's `decision` output, as an app or a server's client gets it."""
    if path.suffix == ".onnx":
        return onnx_session(path).run(["decision"], {"image": images.astype("f")})[0]
    if path.suffix == ".tflite":
        interpreter = interpreter_for(path)
        pixels = images.astype(interpreter.get_input_details()[0]["dtype"])
        return interpreter.get_signature_runner()(image=pixels)["decision"]
    response = kc.open_predictor(path).call("serving_default", list(map(encoded, images)))
    assert [text.decode() for text in response["answer"]] == [
        "".join(np.compress(row, CLASSES)) for row in response["decision"]
    ]
    return response["decision"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("served", {}),
        pytest.param("served", {"protocol": "dense"}, marks=pytest.mark.slow),
        ("m.onnx", {}),
        ("m.tflite", {}),
        ("m.onnx", {"quantize": "int8"}),
        ("m.tflite", {"quantize": "int8"}),
    ],
)
def test_each_export_decides_as_predict_does(name, options, with_recall, tmp_path):
    images, path = (
        np.concatenate([FAMILIAR, STRANGE]),
        kc.export(with_recall, tmp_path / name, **options).path,
    )
    expected = answers(kc.predict(with_recall, images, protocol=options.get("protocol")))
    found = [CLASSES[row.argmax()] if row.any() else None for row in own_decisions(path, images)]
    assert None in expected and found == answers(kc.predict(path, images))
    differences = [pair for pair in zip(found, expected, strict=True) if pair[0] != pair[1]]
    # Rounding adds to the novelty of so narrow a random network. test_real_weights has a real one.
    assert not differences or ("quantize" in options and all(None in pair for pair in differences))
    assert len(differences) <= len(images) / 4
