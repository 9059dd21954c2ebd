"""The quicker kernels against TensorFlow's own operations."""

import gc
import weakref

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_convnets as kc
from keras_convnets.models.graph import Call
from keras_convnets.models.layers.normalization import LocalResponseNorm
from keras_convnets.models.rewrites import for_inference
from keras_convnets.runtime import kernels, winograd
from tests.support import TINY, patterns, probabilities, small


@tf.function(input_signature=[tf.TensorSpec((None, None, None, 3)), tf.TensorSpec((3, 3, 3, 5))])
def both_ways(maps, kernel):
    """The output and both gradients, by Winograd's method and directly."""
    results = []
    for convolve in (winograd.trainable_convolution, lambda x, k: tf.nn.conv2d(x, k, 1, "SAME")):
        with tf.GradientTape() as tape:
            tape.watch([maps, kernel])
            y = convolve(maps, kernel)
            loss = tf.reduce_sum(tf.sin(y))
        results.append([y, *tape.gradient(loss, [maps, kernel])])
    return results


@settings(max_examples=25)
@given(st.integers(1, 5), st.integers(1, 40), st.integers(1, 40))
def test_the_convolution_and_its_gradients_at_any_size(batch, height, width):
    rng = np.random.default_rng(0)
    maps, kernel = (
        rng.normal(size=s).astype("f") for s in ((batch, height, width, 3), (3, 3, 3, 5))
    )
    for ours, expected in zip(*both_ways(maps, kernel / 5), strict=True):
        np.testing.assert_allclose(ours, expected, atol=3e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("shape", "filters", "dtype", "bits", "suits"),
    [
        ((16, 28, 28, 512), 512, "float32", 512, True),
        ((16, 28, 28, 512), 512, "mixed_bfloat16", 512, False),
        ((16, 28, 28, 512), 512, "float32", None, False),  # a GPU
        ((16, 2, 2, 512), 512, "float32", 256, False),
        ((16, 224, 224, 3), 64, "float32", 256, False),
        ((16, 112, 112, 64), 128, "float32", 256, True),
        ((16, 112, 112, 64), 128, "float32", 512, False),
    ],
)
def test_the_choice_follows_shape_precision_and_hardware(
    shape, filters, dtype, bits, suits, monkeypatch
):
    monkeypatch.setattr(kernels, "vector_bits", lambda: bits)
    layer, x = (
        keras.layers.Conv2D(filters, 3, padding="same", dtype=dtype),
        keras.KerasTensor(shape),
    )
    layer.build(shape)
    assert kernels.suits_winograd(Call(layer, (x,), {}), frozen=False) == suits


@pytest.fixture
def everywhere(monkeypatch):
    """Use the quick kernels even in tiny networks. Gives the list of Winograd layers traced."""
    traced, convolve = [], winograd.convolve
    monkeypatch.setattr(kernels, "vector_bits", lambda: 256)
    monkeypatch.setattr(kernels, "_COST_OF_A_LAYER", {256: -np.inf})
    monkeypatch.setattr(kernels, "_LEAST_WEIGHTS_FOR_A_PRODUCT", 1)
    monkeypatch.setattr(winograd, "convolve", lambda *a: traced.append(a) or convolve(*a))
    return traced


@pytest.mark.parametrize("batch_norm", [False, True])
def test_prediction_equals_the_models_own_call_even_after_training(batch_norm, everywhere):
    model, images = small(kc.VGG11, side=70, batch_norm=batch_norm), patterns(3, 70)
    predictor = kc.open_predictor(model)
    for name in ("block3_conv2", "fc1", "block2_conv1_bn" if batch_norm else "block2_conv1"):
        weight = model.get_layer(name).weights[0]
        weight.assign(weight * 1.5)
        found = probabilities(kc.predict(predictor, images, protocol="whole"))
        np.testing.assert_allclose(found, model(images), atol=1e-5)
    assert len(everywhere) == 2 * 8  # a change to a dense layer needs no new graph
    own_output = keras.Model(model.inputs, model.get_layer("block3_conv1").output)([images])
    found = kc.extract_features(model, images, "block3_conv1", protocol="whole")
    np.testing.assert_allclose(found, own_output, atol=1e-4)


@pytest.mark.parametrize("nested", [False, True])
def test_a_convolution_that_a_head_reads_before_its_batch_norm_is_not_folded(nested, tmp_path):
    base, images = small(kc.VGG11, batch_norm=True), patterns(2, 32)
    x, maps = base.input, [base.get_layer(f"block2_conv1{end}").output for end in ("", "_relu")]
    if nested:
        x, body = keras.Input((32, 32, 3)), keras.Model(x, maps)
        maps = body(x)
    pooled = keras.layers.GlobalMaxPooling2D()(keras.layers.Concatenate()(maps))
    model = keras.Model(x, keras.layers.Dense(3, "softmax")(pooled))
    found = probabilities(kc.predict(model, images, protocol="whole"))
    np.testing.assert_allclose(found, model(images), atol=1e-5)
    np.testing.assert_allclose(for_inference(model)(images), model(images), atol=1e-5)


def test_constant_kernels_follow_a_change_of_the_weights(monkeypatch):
    monkeypatch.setattr(kernels, "vector_bits", lambda: 256)
    monkeypatch.setattr(kernels.onednn, "runs_our_graphs", lambda: True)
    model, images = small(kc.VGG11), patterns(3, 32)
    for _ in range(2):
        found = probabilities(kc.predict(model, images, protocol="whole"))
        np.testing.assert_allclose(found, model(images), atol=1e-5)
        kernel = model.get_layer("block2_conv1").kernel
        kernel.assign(-kernel)


def test_lrn_in_blocks_equals_tensorflows_own():
    maps = np.random.default_rng(0).uniform(0, 300, (2, 3, 5, 48)).astype("f")
    found = LocalResponseNorm(2.0, 1e-4).in_blocks(tf.constant(maps), 16)
    np.testing.assert_allclose(found, tf.nn.lrn(maps, 2, 2.0, 1e-4, 0.75), rtol=1e-5)


def test_dense_scores_equal_the_fully_convolutional_model(everywhere):
    model, images = small(kc.VGG11, side=64), patterns(2, 130)[:, :101]
    expected = kc.to_fully_convolutional(model)(images)
    np.testing.assert_allclose(kc.open_predictor(model).score_map(images), expected, atol=1e-4)
    assert everywhere


@pytest.mark.slow
def test_training_on_two_replicas_is_repeatable_and_as_by_direct_convolution(
    shapes, tmp_path, request
):
    def trained(name):
        recipe = {**TINY, "epochs": 1, "optimizer": "sgd", "learning_rate": 1e-3, "batch_size": 16}
        model = kc.train(shapes, tmp_path / name, **recipe, devices=2)
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    direct, traced = trained("direct"), request.getfixturevalue("everywhere")
    first, second = trained("first"), trained("second")
    assert traced and np.array_equal(first, second)
    np.testing.assert_allclose(first, direct, atol=2e-6)


def test_the_gradient_does_not_keep_a_finished_runs_weights_alive():
    def weights_after_a_step():
        kernel = tf.Variable(tf.ones((3, 3, 2, 2)))

        @tf.function
        def gradient():
            with tf.GradientTape() as tape:
                y = winograd.trainable_convolution(tf.ones((1, 4, 4, 2)), kernel.read_value())
            return tape.gradient(y, kernel)

        assert gradient().numpy()[1, 1, 0, 0] == pytest.approx(16, abs=1e-3)
        return weakref.ref(kernel.handle)

    weights = weights_after_a_step()
    gc.collect()
    assert weights() is None


def test_exports_keep_plain_convolutions(everywhere, tmp_path):
    graph = onnx.load(kc.export(small(kc.VGG11), tmp_path / "m.onnx").path).graph
    assert [node.op_type for node in graph.node].count("Conv") == 8 and not everywhere
