import inspect
import math

import keras
import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_convnets as kc
from keras_convnets.core.architectures import ARCHITECTURES
from keras_convnets.demo import fashion_sample
from keras_convnets.models.layers.initializers import blank_kernels
from keras_convnets.models.layers.normalization import BatchNorm, LocalResponseNorm
from keras_convnets.models.layers.pooling import (
    CeilMaxPool,
    CovariancePool,
    GridAveragePool,
    MeanMaxPool,
)
from keras_convnets.models.registry import BUILDERS
from keras_convnets.models.rewrites import for_inference
from tests.support import CLASSES, patterns, run_python, small

WHOLE_NETWORKS = [name for name, record in ARCHITECTURES.items() if not record.cut_from]
VGG_PARAMETERS = {
    "A": 132_863_336,
    "A-LRN": 132_863_336,
    "B": 133_047_848,
    "C": 133_638_952,
    "D": 138_357_544,
    "E": 143_667_240,
}


@pytest.mark.parametrize(("config", "count"), VGG_PARAMETERS.items())
def test_vgg_parameter_counts(config, count):
    with blank_kernels():
        assert kc.VGG(config).count_params() == count


def test_googlenet_parameter_counts_and_shapes():
    model = kc.GoogLeNet()
    assert model.output_names == ["predictions", "aux_4a", "aux_4d"]
    assert model.count_params() == 13_378_280
    assert kc.strip_aux_heads(model).count_params() == 6_998_552
    shapes = [model.get_layer(f"inception_{b}").output.shape[1:] for b in ("3b", "4e", "5b")]
    assert shapes == [(28, 28, 480), (14, 14, 832), (7, 7, 1024)]
    weights = kc.GoogLeNet(variant="bn", aux_heads=False).trainable_weights
    assert sum(math.prod(weight.shape) for weight in weights) == 6_624_904


def test_total_loss_is_main_plus_three_tenths_of_each_head():
    model, images, labels = small(kc.GoogLeNet), patterns(6, 32), np.arange(6) % 3
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    outputs = [output.numpy() for output in model(images)]
    main, first, second = (-np.log(output[range(6), labels]).mean() for output in outputs)
    result = model.evaluate(images, labels, verbose=0, return_dict=True)
    assert result["loss"] == pytest.approx(main + 0.3 * first + 0.3 * second, rel=1e-5)
    assert result["accuracy"] == pytest.approx((outputs[0].argmax(1) == labels).mean())
    assert len(model.evaluate(images, labels, verbose=0)) == len(result)


@pytest.mark.slow
def test_fit_takes_plain_datasets_and_class_weights_and_survives_saving(tmp_path):
    model, images, labels = small(kc.GoogLeNet), patterns(6, 32), np.arange(6) % 3
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    data = tf.data.Dataset.from_tensor_slices((images, labels)).batch(3)
    history = model.fit(data, validation_data=data, class_weight={0: 1, 1: 2, 2: 1}, verbose=0)
    assert {"loss", "accuracy", "val_accuracy", "aux_4a_loss"} <= history.history.keys()
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    before, after = (m.evaluate(data, verbose=0, return_dict=True) for m in (model, loaded))
    assert after == pytest.approx(before)


def memorised_share(network, optimizer, width=0.125):
    keras.utils.set_random_seed(0)
    images, names = (array[:16] for array in fashion_sample("train"))
    images = np.pad(images, ((0, 0), (2, 2), (2, 2)))[..., None].repeat(3, -1)
    labels = np.unique(names, return_inverse=True)[1]
    model = BUILDERS[network](width=width, input_shape=(32, 32, 3), classes=10)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    for _ in range(30):
        for _ in range(20):
            model.train_on_batch(images, labels)
        share = np.mean(keras.tree.flatten(model(images))[0].numpy().argmax(1) == labels)
        if share == 1:
            break
    return share


@pytest.mark.slow
def test_the_deepest_plain_network_memorises_a_small_set():
    assert memorised_share("vgg19", "adam") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "optimizer"),
    [
        *zip(WHOLE_NETWORKS, ["rmsprop", "adam", "sgd"] * 5, strict=False),
        ("googlenet", "sgd"),
        ("googlenet", "adam"),
        ("vgg19", "sgd"),
        ("vgg19", "rmsprop"),
    ],
)
def test_every_fresh_network_memorises_a_small_set(network, optimizer):
    assert memorised_share(network, optimizer) == 1


def test_fully_convolutional_vgg_equals_the_original_and_slides():
    model = small(kc.VGG16, side=224, classifier_activation=None)
    dense, images = kc.to_fully_convolutional(model), patterns(2, 224)
    np.testing.assert_allclose(dense(images)[:, 0, 0], model(images), atol=1e-4)
    assert dense(np.zeros((1, 256, 320, 3))).shape == (1, 2, 4, 3)
    assert kc.class_names(dense) == CLASSES


@pytest.mark.parametrize("network", ["googlenet", "googlenet-bn", "vgg11-bn"])
def test_rewrites_keep_the_answer(network):
    model, images = small(BUILDERS[network], side=70), patterns(2, 70)
    expected = kc.strip_aux_heads(model)(images)
    folded = for_inference(kc.strip_aux_heads(model))
    assert not any(isinstance(x, BatchNorm | keras.layers.Dropout) for x in folded.layers)
    np.testing.assert_allclose(folded(images), expected, atol=1e-5)
    logits = kc.to_fully_convolutional(model)(images)[:, 0, 0]
    np.testing.assert_allclose(tf.nn.softmax(logits), expected, atol=1e-5)


def test_a_users_own_head_on_a_nested_base_predicts_densely():
    base = kc.VGG11(include_top=False, width=0.125, pooling="avg")
    model = keras.Sequential([keras.Input((64, 64, 3)), base, keras.layers.Dense(4)])
    image = patterns(1, 64)
    expected = tf.nn.softmax(model(np.concatenate([image, image[:, :, ::-1]]))).numpy().mean(0)
    (result,) = kc.predict(model, image, protocol="dense", scales=[64])
    np.testing.assert_allclose(result.probabilities, expected, atol=1e-5)


def test_keras_applications_arguments():
    images = keras.Input((40, 48, 3))
    assert kc.VGG11(include_top=False, input_tensor=images, width=0.125).inputs[0] is images
    assert kc.GoogLeNet(include_top=False, pooling="max", width=0.125).output_shape == (None, 128)
    assert kc.inception_block(images, (1, 2, 3, 4, 5, 6)).shape == (None, 40, 48, 15)


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (lambda: kc.VGG16(input_shape=(28, 28, 3)), "at least 32x32"),
        (lambda: kc.VGG16(input_shape=(64, 64, 1)), r"\(height, width, 3\)"),
        (lambda: kc.VGG16(input_shape=(None, None, 3)), "to_fully_convolutional"),
        (lambda: kc.VGG("F"), "'A-LRN'"),
        (lambda: kc.VGG("C", weights="imagenet"), "exist for vgg11"),
        (lambda: kc.VGG16(weights="imagnet"), "'imagenet'"),
        (lambda: kc.VGG16(classes=["a", "a"]), "named once"),
        (lambda: kc.VGG16(width=0), "multiplier"),
        (lambda: kc.VGG16(pooling="mean"), "'avg'"),
        (lambda: kc.GoogLeNet(variant="BN"), "'bn'"),
        (lambda: kc.GoogLeNet(input_shape=(4, 4, 3)), "at least 8x8"),
    ],
)
def test_errors_say_what_would_work(build, advice):
    with pytest.raises(kc.UserError, match=advice):
        build()


RELOAD = """
import sys, numpy as np, keras, keras_convnets as kc
assert keras.backend.backend() == sys.argv[2]
assert sys.argv[2] == "tensorflow" or "keras_convnets.runtime.hardware" not in sys.modules
folder = sys.argv[1]
for name, build in (("g", kc.GoogLeNet), ("b", lambda **k: kc.GoogLeNet(variant="bn", **k)),
                    ("v", lambda **k: kc.VGG("A-LRN", batch_norm=True, **k)), ("s", kc.GoogLeNet)):
    file, data = f"{folder}/{name}.keras", np.load(f"{folder}/{name}.npz")
    if sys.argv[2] == "tensorflow":
        model = keras.saving.load_model(file)
    else:
        model = build(weights=file, width=0.125)
    assert kc.class_names(model) == ["bottom", "top", "upright"]
    found = keras.tree.flatten(model.predict_on_batch(data["x"]))[0]
    np.testing.assert_allclose(found, data["y"], atol=1e-5)
print("same")
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_saved_models_and_builders_agree_in_a_new_process(backend, tmp_path):
    models = {
        "g": small(kc.GoogLeNet, side=70),
        "b": small(kc.GoogLeNet, side=70, variant="bn"),
        "v": small(kc.VGG, "A-LRN", side=70, batch_norm=True),
        "s": small(kc.GoogLeNet, side=70, head="stages", aux_heads=False),
    }
    images = patterns(1, 70).astype("float32")
    for name, model in models.items():
        model.save(tmp_path / f"{name}.keras")
        np.savez(tmp_path / f"{name}.npz", x=images, y=keras.tree.flatten(model(images))[0])
    assert "same" in run_python(RELOAD, tmp_path, backend, KERAS_BACKEND=backend)


@given(st.integers(1, 12), st.floats(1, 2), st.floats(1e-5, 1e-3))
def test_lrn_equals_tensorflows_own(channels, k, alpha):
    x = np.random.default_rng(0).uniform(0, 300, (1, 2, 2, channels)).astype("float32")
    expected = tf.nn.local_response_normalization(x, 2, k, alpha, 0.75)
    np.testing.assert_allclose(LocalResponseNorm(k, alpha)(x), expected, rtol=1e-4)


@given(st.integers(3, 15), st.integers(3, 15))
def test_pools_equal_numpy_by_hand(height, width):
    x = np.random.default_rng(0).random((height, width)).astype("float32")
    rows, columns = (range(math.ceil((side - 3) / 2) + 1) for side in x.shape)
    expected = [[x[2 * i : 2 * i + 3, 2 * j : 2 * j + 3].max() for j in columns] for i in rows]
    np.testing.assert_array_equal(CeilMaxPool()(x[None, ..., None])[0, ..., 0], expected)
    rows, columns = (
        [slice(i * n // 4, math.ceil((i + 1) * n / 4)) for i in range(4)] for n in x.shape
    )
    expected = [[x[i, j].mean() for j in columns] for i in rows]
    np.testing.assert_allclose(
        GridAveragePool(4)(x[None, ..., None])[0, ..., 0], expected, rtol=1e-5
    )


def test_fused_batch_norm_equals_keras_own():
    x = np.random.default_rng(0).normal(3, 2, (2, 3, 3, 4)).astype("float32")
    ours, stock = BatchNorm(momentum=0.5), keras.layers.BatchNormalization(momentum=0.5)
    for training in (True, False):
        np.testing.assert_allclose(
            ours(x, training=training), stock(x, training=training), atol=1e-5
        )


def test_preinitialisation_matches_by_block_and_index():
    net_a, net_d = small(kc.VGG11, seed=1), small(kc.VGG16, seed=2)
    kc.preinitialize(net_d, net_a)
    copied = {
        layer.name
        for layer in net_a.layers
        if layer.weights and np.array_equal(layer.kernel, net_d.get_layer(layer.name).kernel)
    }
    convolutions = {"block1_conv1", "block2_conv1", "block3_conv1", "block3_conv2"}
    assert copied == convolutions | {"fc1", "fc2", "predictions"}


def test_the_named_builders_show_their_arguments():
    assert {"include_top", "weights", "head"} <= inspect.signature(kc.VGG16).parameters.keys()
    assert "config" not in inspect.signature(kc.VGG16).parameters and "net D" in kc.VGG16.__doc__


@pytest.mark.parametrize("network", ARCHITECTURES)
def test_each_record_describes_the_network_that_is_built(network):
    record = ARCHITECTURES[network]
    with blank_kernels():
        model = BUILDERS[network](include_top=False, input_shape=(96, 96, 3), width=0.125)
    defining = {x.name for x in model.layers if x.weights or isinstance(x, LocalResponseNorm)}
    assert defining == record.body.keys()
    sides = [model.get_layer(stage.input).output.shape[1] for stage in record.stages]
    assert sides == sorted(set(sides), reverse=True)
    for tap, readers in (record.covariances | record.with_texture(True).covariances).items():
        assert tap in record.taps
        channels = model.get_layer(tap).output.shape[-1]
        assert {model.get_layer(name).kernel.shape[2] for name in readers} == {channels}


@given(st.integers(3, 9), st.integers(3, 9), st.integers(0, 99))
def test_stage_pools_equal_numpy_and_scipy(height, width, seed):
    x = np.random.default_rng(seed).random((1, height, width, 3)).astype("float32")
    halves = [np.sqrt(values) for values in (x.mean((0, 1, 2)), x.max((0, 1, 2)))]
    expected = np.concatenate([half / np.linalg.norm(half) for half in halves])
    np.testing.assert_allclose(MeanMaxPool()(x)[0], expected, atol=1e-4)
    covariance = np.cov(np.sqrt(x).reshape(-1, 3).T)
    root = scipy.linalg.sqrtm(covariance / covariance.trace())
    np.testing.assert_allclose(CovariancePool(3)(x)[0], root[np.triu_indices(3)], atol=0.02)
