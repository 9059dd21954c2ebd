import zipfile
from random import Random

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_convnets as kc
from keras_convnets.core.outputs import Kind, OutputSpec
from keras_convnets.core.specs import Classes, ImageSpec
from keras_convnets.data.sources.opening import open_data
from keras_convnets.heads.calibration import class_weights
from keras_convnets.models.description import image_spec
from keras_convnets.models.layers.dropout import ReplicaDropout
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.runtime.replicas import Replicas, choose_strategy
from keras_convnets.training.framing import frame
from keras_convnets.training.network import Network, outputs_for
from keras_convnets.training.sgd.batches import epoch_batches
from keras_convnets.training.sgd.objective import Batch, Objective
from keras_convnets.training.sgd.samples import FeatureSamples, ImageSamples
from keras_convnets.training.sgd.step import Stepper
from tests.support import (
    CLASSES,
    EXACT,
    TINY,
    assert_same_state,
    history_of,
    patterns,
    probabilities,
    small,
)

IMAGES, LABELS = patterns(8, 32), np.arange(8, dtype=np.int32) % 3


def stepper_for(devices=1, **settings):
    settings = {**TINY, "dropout": 0, **settings}
    recipe, replicas = (
        load_recipe(settings.pop("recipe"), settings),
        Replicas(choose_strategy(devices)),
    )
    outputs, spec = OutputSpec(Classes.named(CLASSES)), ImageSpec().for_input(32, 32)
    model = Network(recipe, outputs, spec, replicas).train_model
    objective = Objective(outputs.kind, recipe.label_smoothing)
    return Stepper(model, objective, recipe, replicas), model, recipe, replicas


def whole_batch(mixup_weight=1.0):
    targets = np.eye(3, dtype=np.float32)[LABELS]
    return [[Batch(IMAGES, targets, np.arange(8), np.full(8, mixup_weight, np.float32))]]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_steps_equal_stock_keras(optimizer):
    """SGD's decay is a true L2 penalty, and is clipped together with the loss's gradient."""
    stepper, model, *_ = stepper_for(
        optimizer=optimizer, learning_rate=1e-3, weight_decay=0.1, clip_norm=0.5
    )
    stock = keras.models.clone_model(model)
    stock.set_weights(model.get_weights())
    if optimizer == "sgd":
        theirs = keras.optimizers.SGD(1e-3, momentum=0.9, global_clipnorm=0.5)
        for layer in (layer for layer in stock.layers if layer.weights):
            layer.kernel.regularizer = keras.regularizers.L2(0.1 / 2)
    else:
        theirs = keras.optimizers.AdamW(1e-3, weight_decay=0.1, epsilon=1e-8, global_clipnorm=0.5)
        theirs.exclude_from_weight_decay(var_names=["bias"])
    stock.compile(
        theirs, keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    )
    for number in (1, 2, 3):
        stepper.step(whole_batch(), 1.0, number, 1.0)
        stock.train_on_batch(IMAGES, np.eye(3)[LABELS])
    for ours, expected in zip(model.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-6 if optimizer == "sgd" else 2e-5)


def test_the_loss_with_heads_smoothing_and_mixup_by_hand():
    stepper, model, *_ = stepper_for(model="googlenet", mixup=0.2)
    mixed = 0.7 * IMAGES + 0.3 * np.roll(IMAGES, 1, 0)
    targets = 0.9 * (0.7 * np.eye(3)[LABELS] + 0.3 * np.eye(3)[np.roll(LABELS, 1)]) + 0.1 / 3
    losses = [-(targets * tf.nn.log_softmax(head).numpy()).sum(1).mean() for head in model(mixed)]
    assert stepper.step(whole_batch(0.7), 1.0, 1, 1.0).loss == pytest.approx(
        np.dot(losses, [1, 0.3, 0.3]), 1e-5
    )


def state_after_steps(devices, **settings):
    stepper, _, recipe, replicas = stepper_for(devices, **{**EXACT, **settings})
    images = patterns(48, 32)
    samples = FeatureSamples(np.arange(48) % 3, 3, 1, lambda index, _view: images[index])
    for number, batch in enumerate(epoch_batches(samples, recipe, replicas, 0), 1):
        stepper.step(batch, 1.0, number, 1.0)
    for variable in stepper.variables().values():
        first, *others = replicas.strategy.experimental_local_results(variable.value)
        assert all(np.array_equal(first, other) for other in others)
    return {name: variable.numpy() for name, variable in stepper.variables().items()}


@pytest.mark.parametrize(
    "model", ["vgg11-bn", pytest.param("googlenet-bn", marks=pytest.mark.slow)]
)
def test_two_replicas_equal_one_device(model):
    assert_same_state(*(state_after_steps(devices, model=model) for devices in (1, 2)))


def test_accumulation_equals_one_large_batch():
    assert_same_state(*(state_after_steps(1, batch_size=12, accumulate=n) for n in (1, 3)))


def test_replicas_draw_different_dropout_masks():
    strategy = choose_strategy(2)
    with strategy.scope():
        dropout = ReplicaDropout(0.5)
    draw = tf.function(lambda: strategy.run(lambda: dropout(tf.ones((1, 64)), training=True)))
    masks = [mask.numpy().tobytes() for _ in range(2) for mask in draw().values]
    assert len(set(masks)) == 4


@pytest.mark.parametrize(("batch_size", "devices"), [(4, 2), (20, 2), (64, 1)])
def test_validation_counts_each_image_once(batch_size, devices, shapes, tmp_path):
    model = kc.train(
        shapes,
        tmp_path,
        **{**TINY, "epochs": 1, "batch_size": batch_size},
        devices=devices,
        calibrate=False,
    )
    found = probabilities(kc.predict(model, shapes / "val"))
    labels = np.arange(21) // 7
    (row,) = history_of(tmp_path)
    assert row["val_loss"] == pytest.approx(-np.log(found[range(21), labels]).mean(), abs=1e-5)
    assert row["val_accuracy"] == np.mean(found.argmax(1) == labels)


def test_the_polyak_average_by_hand_with_statistics_that_fit_it():
    stepper, model, *_ = stepper_for(model="vgg11-bn", averaging=0.15)
    first, norm = model.get_layer("block1_conv1"), model.get_layer("block1_conv1_bn")
    average = 0
    for number, kept in enumerate((0, 0.1, 0.15), 1):
        stepper.step(whole_batch(), 1.0, number, 1.0)
        average = kept * average + (1 - kept) * first.kernel.numpy()
    before = model.get_weights()
    with stepper.averaged([whole_batch()]):
        np.testing.assert_allclose(first.kernel, average, atol=1e-6)
        activations = keras.Model(model.input, first.output)(IMAGES).numpy()
        np.testing.assert_allclose(norm.moving_mean, activations.mean((0, 1, 2)), atol=1e-4)
        np.testing.assert_allclose(norm.moving_variance, activations.var((0, 1, 2)), rtol=1e-3)
    assert all(map(np.array_equal, model.get_weights(), before, strict=True))


@pytest.mark.slow
def test_the_averaged_weights_are_the_ones_validated_and_saved(shapes, tmp_path):
    model = kc.train(
        shapes,
        tmp_path,
        **{**TINY, "model": "vgg11-bn", "epochs": 1},
        averaging=0.9,
        devices=2,
        calibrate=False,
    )
    found = probabilities(kc.predict(model, shapes / "val"))[range(21), np.arange(21) // 7]
    assert history_of(tmp_path)[0]["val_loss"] == pytest.approx(-np.log(found).mean(), abs=1e-5)


def test_float16_skips_a_step_whose_gradients_overflow():
    stepper, model, *_ = stepper_for(precision="float16")
    before = model.get_weights()
    assert not stepper.step(whole_batch(), 1.0, 1, 2.0**40).applied
    assert all(map(np.array_equal, model.get_weights(), before, strict=True))
    assert stepper.step(whole_batch(), 1.0, 2, 2.0**8).applied
    assert not np.array_equal(model.get_weights()[0], before[0])


@pytest.mark.slow
def test_the_step_compiles_with_xla(monkeypatch):
    plain = stepper_for(model="vgg11-bn")[0].step(whole_batch(), 1.0, 1, 1.0)
    monkeypatch.setattr(Replicas, "is_one_gpu", True)
    compiled = stepper_for(model="vgg11-bn")[0].step(whole_batch(), 1.0, 1, 1.0)
    assert compiled.loss == pytest.approx(plain.loss, 1e-4)


def test_the_run_folder(run, trained, shapes):
    assert {"model.keras", "recipe.toml", "history.csv", "report.html"} <= {
        p.name for p in run.iterdir()
    }
    assert kc.evaluate(trained, shapes).top1 == 1
    assert b"ptimizer" not in zipfile.ZipFile(run / "model.keras").read("config.json")
    loader = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")
    events = [
        e
        for file in (run / "tensorboard").iterdir()
        for e in loader.EventFileLoader(str(file)).Load()
    ]
    logged = {
        e.step: tf.make_ndarray(v.tensor)
        for e in events
        for v in e.summary.value
        if v.tag == "loss"
    }
    assert logged == pytest.approx({row["epoch"]: row["loss"] for row in history_of(run)})


@pytest.mark.parametrize(
    ("network", "freeze", "first_changed"),
    [
        ("vgg11", "early", "block5_conv1"),
        ("vgg11", "backbone", "predictions"),
        ("vgg11", "shallow", "block4_conv1"),
        pytest.param("googlenet-bn", "early", "inception_5a", marks=pytest.mark.slow),
    ],
)
def test_frozen_layers_run_once_and_do_not_change(
    network, freeze, first_changed, shapes, tmp_path, monkeypatch
):
    source = (
        small(kc.VGG11, classes=5)
        if network == "vgg11"
        else small(kc.GoogLeNet, classes=5, variant="bn")
    )
    source.save(tmp_path / "source.keras")
    reads, get = [], ImageSamples.get
    monkeypatch.setattr(ImageSamples, "get", lambda *a, **k: reads.append(1) or get(*a, **k))
    settings = {
        **TINY,
        "model": network,
        "recipe": "finetune",
        "freeze": freeze,
        "image_size": 32,
        "epochs": 3,
        "feature_memory_gb": 1e-6,
    }
    model = kc.train(shapes, tmp_path / "run", weights=tmp_path / "source.keras", **settings)
    assert len(reads) == 48 + 8 + 24  # training, tuning and validation images, in whole batches
    changed = [
        layer.name
        for layer in model.layers
        if layer.weights
        and not np.array_equal(layer.weights[0], source.get_layer(layer.name).weights[0])
    ]
    assert changed[0].startswith(first_changed)
    assert kc.evaluate(model, shapes).top1 == history_of(tmp_path / "run")[-1]["val_accuracy"]


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_model(shapes, tmp_path):
    explode = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 1e30 if epoch else rate)
    with pytest.raises(kc.UserError, match="NaN or infinite in epoch 2"):
        kc.train(shapes, tmp_path, **TINY, callbacks=[explode])
    assert kc.evaluate(tmp_path, shapes).top1 == history_of(tmp_path)[0]["val_accuracy"]


def test_users_callbacks_datasets_and_strategies(tmp_path):
    data = tf.data.Dataset.from_tensor_slices((patterns(16, 32), np.arange(16) % 2)).batch(4)
    callbacks = [
        keras.callbacks.EarlyStopping("val_loss", min_delta=9, patience=1),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras"),
        keras.callbacks.TensorBoard(tmp_path / "board"),
        keras.callbacks.ReduceLROnPlateau(),
    ]
    strategy = tf.distribute.OneDeviceStrategy("/cpu:0")
    kc.train(
        data,
        tmp_path / "run",
        **{**TINY, "epochs": 9},
        validation=data,
        callbacks=callbacks,
        strategy=strategy,
    )
    assert len(history_of(tmp_path / "run")) == 2
    assert "val_accuracy" in (tmp_path / "log.csv").read_text()
    assert kc.class_names(kc.load_model(tmp_path / "last.keras")) == ["0", "1"]


def test_a_batch_that_does_not_divide_is_refused_before_anything_is_written(shapes, tmp_path):
    with pytest.raises(kc.UserError, match="Use 12"):
        kc.train(shapes, tmp_path / "run", **TINY, accumulate=3, devices=2)
    assert not (tmp_path / "run").exists()


def test_the_model_records_the_scales_it_was_trained_at(shapes):
    recipe = load_recipe("vgg-paper", {"image_size": 32, "scale": [36, 72]})
    recipe = recipe.with_settings({"width": 0.125, "precision": "float32"})
    data, recipe = frame(open_data(shapes), recipe)
    network = Network(recipe, outputs_for(data), data.spec, Replicas(choose_strategy()))
    spec = image_spec(network.inference_model)
    assert (spec.train_scales, spec.resize) == ((36, 72), 54)
    assert ImageSamples(data.train, 3, recipe).get(0, Random(0)).shape == (32, 32, 3)


@pytest.mark.parametrize("crop", ["whole", "center", "shift", "inception", "scale"])
def test_every_crop_gives_an_oblong_input_that_was_asked_for(crop, shapes):
    recipe = load_recipe(
        "scratch", {"image_size": [32, 64], "crop": crop, "turn": True, "zoom": True}
    )
    samples = ImageSamples(frame(open_data(shapes), recipe)[0].train, 3, recipe)
    assert {samples.get(0, rng).shape for rng in (None, *map(Random, range(8)))} == {(32, 64, 3)}


def test_the_objective_for_several_labels_equals_keras_own():
    rng = np.random.default_rng(0)
    logits, targets = rng.normal(size=(6, 4)).astype("f"), (rng.random((6, 4)) < 0.5).astype("f")
    expected = keras.losses.binary_crossentropy(targets, logits, True, label_smoothing=0.1)
    found = Objective(Kind.SEVERAL_LABELS, 0.1).losses(logits, targets)
    np.testing.assert_allclose(found, 4 * expected, rtol=1e-5)


def test_fully_weighted_rare_classes_make_equal_logits_the_best_blind_guess():
    targets = np.eye(2, dtype="f")[[0] * 9 + [1]]
    objective = Objective(Kind.ONE_CLASS, class_weights=class_weights(targets.sum(0), 1))
    logits = tf.Variable(tf.zeros((1, 2)))
    with tf.GradientTape() as tape:
        loss = objective.training_losses([tf.tile(logits, (10, 1))], [1.0], targets)
    np.testing.assert_allclose(tape.gradient(loss, logits), 0, atol=1e-6)


def test_early_stopping_returns_the_epoch_that_it_restored(shapes, tmp_path):
    kernels = []
    callbacks = [
        keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: kernels.append(stop.model.get_weights()[0])
        ),
        stop := keras.callbacks.EarlyStopping("val_loss", 9, patience=2, restore_best_weights=True),
    ]
    model = kc.train(shapes, tmp_path, **{**TINY, "epochs": 9}, callbacks=callbacks)
    assert (len(kernels), stop.best_epoch) == (3, 0)
    np.testing.assert_array_equal(model.get_weights()[0], kernels[0])


@pytest.mark.parametrize("settings", [{}, {"schedule": "plateau", "decay_epochs": 1}])
def test_the_labels_of_the_validation_split_change_nothing_in_the_model(
    settings, shapes, copy, tmp_path
):
    (copy / "val/top").rename(copy / "val/other")
    (copy / "val/bottom").rename(copy / "val/top")
    (copy / "val/other").rename(copy / "val/bottom")
    models = [
        kc.train(data, tmp_path / name, **{**TINY, "epochs": 4, **settings})
        for data, name in ((shapes, "right"), (copy, "swapped"))
    ]
    np.testing.assert_array_equal(*(probabilities(kc.predict(m, shapes / "val")) for m in models))


def test_train_starts_by_showing_what_it_understood(copy, tmp_path, capsys):
    (copy / "test").mkdir()
    (copy / "val/top/0.png").rename(copy / "test/0.png")
    kc.train(copy, tmp_path / "run", **{**TINY, "epochs": 1})
    said = capsys.readouterr().err.partition("Epoch 1")[0]
    for fact in (
        "bottom (16), top (16), upright (16)",
        "train 48; validation 20",
        "test/0.png",
        "CPU",
    ):
        assert fact in said
