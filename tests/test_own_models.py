"""Users' own heads on our networks, always checked against the model called directly."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import expit, softmax

import keras_convnets as kc
from tests.support import CLASSES, patterns, probabilities, randomise

IMAGES = patterns(3, 32)


def two_sided(p):
    return np.hstack([1 - p, p])


# Each ending's layers, and how its raw output becomes probabilities.
ENDINGS = {
    "one logit": (lambda: [layers.Dense(1)], lambda y: two_sided(expit(y))),
    "one sigmoid": (lambda: [layers.Dense(1, "sigmoid")], two_sided),
    "sigmoids": (lambda: [layers.Dense(3, "sigmoid")], lambda y: y),
    "sigmoid layer": (lambda: [layers.Dense(3), layers.Activation("sigmoid")], lambda y: y),
    "logits": (lambda: [layers.Dense(3)], lambda y: softmax(y, 1)),
    "log softmax": (lambda: [layers.Dense(3, "log_softmax")], np.exp),
    "softmax and a cast": (
        lambda: [layers.Dense(3, "softmax"), layers.Activation("linear")],
        lambda y: y,
    ),
    "softmax layer": (
        lambda: [layers.Dense(3), layers.BatchNormalization(), layers.Softmax()],
        lambda y: y,
    ),
}


def own_model(ending, form="nested", builder=kc.VGG11):
    keras.utils.set_random_seed(0)
    front = [layers.RandomFlip(), layers.RandomRotation(0.2)]
    head = [
        layers.GlobalAveragePooling2D(),
        layers.Dense(8, "tanh", name="hidden"),
        layers.Dropout(0.5),
    ]
    head += ENDINGS[ending][0]() if isinstance(ending, str) else ending
    images = keras.Input((32, 32, 3))
    options = {"include_top": False, "width": 0.0625, "input_shape": (32, 32, 3)}
    if form == "sequential":
        return randomise(
            keras.Sequential([images, keras.Sequential(front), builder(**options), *head])
        )
    x = front[1](front[0](images))
    x = (
        builder(**options, input_tensor=x).outputs[0]
        if form == "flat"
        else builder(**options)(x, training=False)
    )
    for layer in head:
        x = layer(x)
    return randomise(keras.Model(images, x))


def directly(model, ending, images=IMAGES):
    return ENDINGS[ending][1](model(images, training=False).numpy())


@pytest.mark.parametrize("form", ["flat", "nested", "sequential"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_every_ending_is_read_rightly_in_every_protocol(ending, form):
    model = own_model(ending, form)
    expected = directly(model, ending)
    np.testing.assert_allclose(probabilities(kc.predict(model, IMAGES)), expected, atol=1e-5)
    both_sides = (expected + directly(model, ending, IMAGES[:, :, ::-1])) / 2
    dense = kc.predict(model, IMAGES, protocol="dense", scales=[32])
    np.testing.assert_allclose(probabilities(dense), both_sides, atol=1e-5)


@pytest.mark.parametrize(
    ("ending", "form"),
    [
        ("one logit", "sequential"),
        ("one sigmoid", "flat"),
        ("sigmoids", "nested"),
        ("softmax layer", "nested"),
    ],
)
def test_features_and_grad_cam_follow_the_ending(ending, form, tmp_path):
    model = own_model(ending, form, kc.GoogLeNet)
    hidden = kc.extract_features(model, IMAGES, "hidden")
    assert hidden.shape == (3, 8)
    np.testing.assert_array_equal(kc.extract_features(model, IMAGES), hidden)
    (explained,), expected = kc.explain(model, IMAGES[0], tmp_path), directly(model, ending)[0]
    assert explained.guess.name == str(expected.argmax()) and explained.heatmap.ndim == 2
    assert explained.guess.probability == pytest.approx(expected.max(), abs=1e-5)


@pytest.mark.parametrize(
    ("ending", "form", "suffix"),
    [
        ("one logit", "sequential", ".onnx"),
        ("one sigmoid", "nested", ".tflite"),
        ("sigmoids", "flat", ""),
        ("sigmoid layer", "sequential", ".tflite"),
    ],
)
def test_exports_equal_the_model_called_directly(ending, form, suffix, tmp_path):
    model = own_model(ending, form)
    results = kc.predict(kc.export(model, tmp_path / f"m{suffix}").path, IMAGES)
    np.testing.assert_allclose(probabilities(results), directly(model, ending), atol=1e-4)
    assert [r.answer for r in results] == [r.answer for r in kc.predict(model, IMAGES)]


def test_an_export_that_shares_a_misreading_with_predict_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "keras_convnets.runtime.runner._probabilities_of", lambda x, _: keras.ops.softmax(x)
    )
    with pytest.raises(kc.UserError, match="not kept"):
        kc.export(own_model("sigmoids"), tmp_path / "m.onnx")


def test_a_confident_sigmoid_is_the_second_class():
    model = own_model("one sigmoid")
    model.layers[-1].set_weights([np.zeros((8, 1)), np.array([5.11])])
    (result,) = kc.predict(model, IMAGES[0])
    assert (result.answer, round(result.top[0].probability, 3)) == ("1", 0.994)


def test_names_survive_saving_and_then_every_command_works(shapes, tmp_path, cli):
    model = own_model("logits", "sequential")
    with pytest.raises(kc.UserError, match="with_classes"):
        kc.evaluate(model, shapes)
    named, file = kc.with_classes(model, CLASSES), tmp_path / "m.keras"
    np.testing.assert_array_equal(named(IMAGES, training=False), model(IMAGES, training=False))
    named.save(file)
    assert kc.class_names(keras.saving.load_model(file)) == CLASSES
    assert kc.class_names(model) == ["0", "1", "2"]
    image = shapes / "val/top/0.png"
    for command in (
        ["evaluate", shapes],
        ["explain", image, "-o", tmp_path],
        ["export", "-o", tmp_path / "m.onnx"],
    ):
        assert cli(*command, "-m", file)[0] == 0
    assert kc.predict(tmp_path / "m.onnx", image)[0].label == kc.predict(named, image)[0].label


def test_a_binary_loss_tells_that_logits_are_several_labels_even_after_saving(tmp_path):
    model = own_model("logits")
    kc.predict(model, IMAGES)
    model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True))
    model.save(tmp_path / "m.keras")
    expected = expit(model(IMAGES, training=False))
    for source in (model, tmp_path / "m.keras"):
        results = kc.predict(source, IMAGES)
        np.testing.assert_allclose(probabilities(results), expected, atol=1e-5)
        assert set(results[0].answer) == set(map(str, np.flatnonzero(expected[0] >= 0.5)))


@pytest.mark.parametrize(
    ("ending", "loss", "message"),
    [
        (lambda: [layers.Dense(3, "relu")], None, "Cannot tell.*with_classes"),
        (lambda: [layers.Dense(3), layers.LayerNormalization()], None, "Cannot tell"),
        (lambda: [layers.Dense(1, "softmax")], None, "always 1"),
        (lambda: [layers.Dense(1)], "mse", "regression loss"),
    ],
)
def test_an_ending_whose_meaning_cannot_be_told_is_asked_about(ending, loss, message):
    model = own_model(ending())
    model.compile("sgd", loss)
    with pytest.raises(kc.UserError, match=message):
        kc.predict(model, IMAGES)


def test_a_stated_meaning_is_taken():
    model = own_model([layers.Dense(3, "hard_sigmoid")])
    named = kc.with_classes(model, CLASSES, from_logits=False, multi_label=True)
    expected = model(IMAGES, training=False)
    np.testing.assert_allclose(probabilities(kc.predict(named, IMAGES)), expected, atol=1e-5)
    assert kc.class_names(kc.with_classes(own_model("one logit"), ["no", "yes"])) == ["no", "yes"]
    with pytest.raises(kc.UserError, match="needs 3 different names"):
        kc.with_classes(model, ["a", "b"], from_logits=True)


def test_two_nested_networks_with_the_same_layer_names_export(tmp_path):
    images = keras.Input((32, 32, 3))
    bases = [
        kc.VGG11(include_top=False, width=0.0625, pooling="avg", input_shape=(32, 32, 3), name=name)
        for name in "ab"
    ]
    scores = keras.ops.softmax(
        layers.Dense(3)(layers.Concatenate()([base(images) for base in bases]))
    )
    model = keras.Model(images, scores)
    results = kc.predict(kc.export(model, tmp_path / "m.onnx").path, IMAGES)
    np.testing.assert_allclose(probabilities(results), model(IMAGES), atol=1e-4)
