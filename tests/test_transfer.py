"""The default recipe: whole images, a solved head on every stage, and fine-tuning."""

import os
import signal

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import keras_convnets as kc
from keras_convnets.data.images.geometry import shape_for
from keras_convnets.data.images.image_set import PixelCache
from keras_convnets.data.images.survey import Checked
from keras_convnets.features.cache import EmbeddingCache
from keras_convnets.features.views import ViewPlan
from keras_convnets.heads import ridge
from keras_convnets.inference.protocols import PROTOCOLS
from keras_convnets.models.description import image_spec
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.training.framing import framing_for
from tests.support import (
    TINY,
    answers,
    history_of,
    pattern,
    probabilities,
    shape_image,
    small,
    textures,
    write_csv,
    write_shapes,
)


@given(st.floats(0.05, 20), st.sampled_from([64, 96, 224, 300]))
def test_the_input_keeps_its_pixels_and_follows_the_proportions(aspect, side):
    height, width = shape_for(aspect, side)
    assert 0.8 < height * width / side**2 < 1.25 and shape_for(1 / aspect, side) == (width, height)
    assert (width - height) * (aspect - 1) >= 0


def strips(folder, good, faulty, seed):
    """Wide images, whose only defect is near one end, where a centre crop does not look."""
    rng = np.random.default_rng(seed)
    for index in range(good + faulty):
        pixels = pattern(32, 128, rng.integers(2**30)) // 4 + 130
        if index >= good:
            top, left = rng.integers(2, 20), rng.choice([2, 110]) + rng.integers(6)
            pixels[top : top + 10, left : left + 10] = 0
        path = folder / ("ok", "defect")[index >= good] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return folder


@pytest.mark.slow
def test_a_rare_defect_at_the_edge_of_a_strip_is_found_also_through_each_export(transfer, tmp_path):
    data, unseen = strips(tmp_path / "parts", 95, 5, 0), strips(tmp_path / "unseen", 10, 10, 1)
    model = kc.train(data, tmp_path / "run", **{**transfer, "image_size": 64})
    assert (image_spec(model).crop, image_spec(model).protocol) == ((32, 128), "whole")
    expected = kc.predict(model, unseen)
    assert [result.label for result in expected] == ["defect"] * 10 + ["ok"] * 10
    for name in ("served", "m.tflite", "m.onnx"):
        found = kc.predict(kc.export(model, tmp_path / name).path, unseen)
        np.testing.assert_allclose(probabilities(found), probabilities(expected), atol=1e-4)
        assert answers(found) == answers(expected)
    (explained,) = kc.explain(model, unseen / "defect/10.png", tmp_path)
    dark = kc.read_image(unseen / "defect/10.png").sum((0, 2)).argmin() / 128
    assert abs(explained.heatmap.max(0).argmax() / explained.heatmap.shape[1] - dark) < 0.2


def test_finetune_sees_whole_images_too(transfer, tmp_path):
    settings = {**transfer, "image_size": 64, "recipe": "finetune", "epochs": 1}
    model = kc.train(strips(tmp_path / "parts", 6, 6, 0), tmp_path / "run", **settings)
    assert (
        kc.open_predictor(model)
        .summary()["protocol"]
        .endswith("stretched to the input; input 32x128")
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_solved_model_is_flat_and_takes_every_protocol(protocol, solved_run, shapes):
    model = kc.load_model(solved_run)
    assert not any(isinstance(layer, keras.Model) for layer in model.layers)
    assert kc.predict(model, shapes / "val/upright/0.png", protocol=protocol)[0].label == "upright"


def test_the_reported_score_is_the_saved_models(shapes, transfer, tmp_path):
    model = kc.train(shapes, tmp_path, recipe="linear-probe", **transfer)
    found = probabilities(kc.predict(model, shapes / "val"))[range(21), np.arange(21) // 7]
    assert history_of(tmp_path)[0]["val_loss"] == pytest.approx(-np.log(found).mean(), abs=2e-3)
    assert kc.evaluate(model, shapes).top1 == 1


def test_mirroring_is_dropped_where_it_changes_the_class(transfer, tmp_path, capsys):
    rng = np.random.default_rng(0)
    left_or_right = np.stack([shape_image(n % 2, rng, (32, 32)).swapaxes(0, 1) for n in range(60)])
    data = left_or_right, np.arange(60) % 2
    kc.train(data, tmp_path, recipe="linear-probe", views=4, **transfer)
    (line,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("Solved"))
    assert "flip" not in line and "turn" in line


@pytest.mark.parametrize(
    ("settings", "side", "images", "expected"),
    [
        ({}, 240, 300, (352, 3)),
        ({}, 240, 3000, (352, 1)),
        ({}, 240, 3300, (224, 1)),
        ({}, 100, 300, (224, 4)),
        ({"image_size": 160}, 240, 300, (160, 4)),
        ({"model": "vgg16"}, 240, 300, (224, 2)),
        ({"base": "mobile"}, 240, 300, (224, 4)),
        ({"base": "linear-probe"}, 240, 300, (224, 2)),
        ({"base": "linear-probe"}, 240, 70, (224, 4)),
    ],
)
def test_googlenet_spends_its_arithmetic_on_pixels_first(settings, side, images, expected):
    settings = {"model": "googlenet", **settings}
    recipe = load_recipe(settings.pop("base", None), settings)
    pixels = PixelCache(framing_for(recipe, images), 0)
    pixels.settle([Checked(None, 0, b"", (side, side), None)], [])
    sized = recipe.sized_for(images, pixels.framing.spec.crop)
    assert (sized.image_size, sized.views) == ((expected[0],) * 2, expected[1])


@pytest.mark.slow
def test_a_run_from_before_texture_resumes_and_gives_its_weights(shapes, tmp_path):
    small(kc.GoogLeNet, aux_heads=False).save(tmp_path / "source.keras")
    old, settings = tmp_path / "old", {"recipe": "linear-probe", "image_size": 32, "views": 1}
    first = kc.train(shapes, old, weights=tmp_path / "source.keras", texture=False, **settings)
    stored = (old / "recipe.toml").read_text()
    (old / "recipe.toml").write_text(stored.replace("texture = false\n", ""))
    for recall in ("top:0.8", "top:0.9"):  # the first writes the stored recipe anew
        again = kc.train(shapes, old, weights=tmp_path / "source.keras", recall=recall, **settings)
    new = kc.train(shapes, tmp_path / "new", weights=old, **settings)
    assert new.get_layer("stages_pool2_covariance")
    images = textures(2, 0)
    np.testing.assert_array_equal(again(images), first(images))
    for run, model in ((old, first), (tmp_path / "new", new)):
        rebuilt = kc.GoogLeNet(weights=run, width=0.125)
        np.testing.assert_allclose(rebuilt(images), model(images), atol=1e-5)


def faint_shapes(count, seed):
    """Under colour casts, which swamp the difference between the classes' means."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    shapes = np.stack([shape_image(label, rng, (32, 32)) for label in labels])
    casts = rng.uniform(0, 170, (count, 1, 1, 3))
    return (0.2 * shapes + 0.1 * textures(count, seed) + casts).astype(np.uint8), labels


@pytest.mark.parametrize(
    "freeze", ["early", *(pytest.param(x, marks=pytest.mark.slow) for x in ("shallow", "none"))]
)
def test_fine_tuning_is_kept_where_it_beats_the_solved_head(freeze, transfer, tmp_path):
    # So high a penalty leaves little more than the classes' means.
    settings = {**transfer, "views": 1, "flip": False, "turn": False, "zoom": False, "penalty": 100}
    data, validation = faint_shapes(600, 0), faint_shapes(150, 1)
    steps = {"freeze": freeze, "learning_rate": 1e-3, "dropout": 0, "devices": 2}
    steps["epochs"] = 4 if freeze == "none" else 8
    model = kc.train(data, tmp_path, validation=validation, **settings, **steps)
    solved = kc.train(data, tmp_path / "solved", recipe="linear-probe", **settings)
    source = kc.load_model(transfer["weights"])
    changed = [
        layer.name
        for layer in source.layers
        if "conv" in layer.name
        and not np.array_equal(layer.kernel, model.get_layer(layer.name).kernel)
    ]
    assert (
        changed[0]
        == {"early": "block5_conv1", "shallow": "block4_conv1", "none": "block1_conv1"}[freeze]
    )
    after, before = (kc.evaluate(m, validation).top1 for m in (model, solved))
    assert after == history_of(tmp_path)[-1]["val_accuracy"] > before + 0.08


@pytest.mark.parametrize("rate", [0.05, pytest.param(1e30, marks=pytest.mark.slow)])
def test_fine_tuning_that_does_harm_leaves_exactly_the_solved_model(
    rate, shapes, transfer, tmp_path, monkeypatch
):
    # In a shared cache, the embeddings could come from other batches, which round differently.
    monkeypatch.setenv("KERAS_CONVNETS_CACHE", str(tmp_path / "cache"))
    data = shapes / "train"
    tuned = kc.train(data, tmp_path / "a", **transfer, views=2, epochs=1, learning_rate=rate)
    solved = kc.train(data, tmp_path / "b", **transfer, views=2, recipe="linear-probe")
    for ours, theirs in zip(tuned.get_weights(), solved.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.fixture
def embedded(tmp_path, monkeypatch):
    """With an empty cache, the list of the views that go through the network."""
    monkeypatch.setenv("KERAS_CONVNETS_CACHE", str(tmp_path / "cache"))
    views, pixels = [], ViewPlan.pixels
    monkeypatch.setattr(
        ViewPlan, "pixels", lambda *given: views.append(given[1:3]) or pixels(*given)
    )
    return views


def test_an_interrupted_run_resumes_exactly_and_without_repeating_the_pass(
    shapes, transfer, tmp_path, embedded
):
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        kc.train(shapes, tmp_path / "broken", **transfer, epochs=2, callbacks=[stop])
    assert len(set(embedded)) == 48 * 4 + 21
    embedded.clear()
    for name in ("broken", "unbroken"):
        kc.train(shapes, tmp_path / name, **transfer, epochs=2)
    assert not embedded
    assert history_of(tmp_path / "broken") == history_of(tmp_path / "unbroken")


@pytest.mark.slow
def test_only_new_images_are_embedded_unless_the_weights_or_the_geometry_change(
    copy, transfer, tmp_path, embedded
):
    def views_for(name, **changes):
        embedded.clear()
        kc.train(
            copy / "train",
            tmp_path / name,
            recipe="linear-probe",
            views=2,
            **{**transfer, **changes},
        )
        return len(set(embedded)) / 2

    assert views_for("first") == 48
    (copy / "train/top").rename(copy / "train/renamed")
    write_shapes(copy / "train", 5, 9, ["new"])
    assert views_for("more") == 5
    assert views_for("larger", image_size=40) == 53
    small(kc.VGG11, seed=3).save(tmp_path / "other.keras")
    assert views_for("other", weights=tmp_path / "other.keras") == 53


def test_the_cache_keeps_to_its_limit_evicts_the_oldest_and_ignores_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_CONVNETS_CACHE", str(tmp_path))
    shape, dtype = (96,), np.dtype(np.uint8)
    for keys in ("abcde", "f"):
        cache = EmbeddingCache(limit_gb=310e-9)
        for path in tmp_path.glob("embeddings/*/*"):
            os.utime(path, (0, 0))
        cache.get("a", shape, dtype)
        for key in keys:
            cache.put(key, np.full(shape, ord(key), dtype))
    kept = {key for key in "abcdef" if cache.get(key, shape, dtype) is not None}
    assert len(kept) == len(list(tmp_path.glob("embeddings/*/*"))) == 3 and kept >= {"a", "f"}
    for path in tmp_path.glob("embeddings/*/*"):
        path.write_bytes(b"x" + path.read_bytes()[1:])
    assert cache.get("a", shape, dtype) is None


def test_a_failed_write_to_the_cache_leaves_nothing(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setenv("KERAS_CONVNETS_CACHE", str(tmp_path))
    monkeypatch.setattr("pathlib.Path.replace", refuse)
    EmbeddingCache(limit_gb=1).put("a", np.zeros(3))
    assert not list(tmp_path.glob("embeddings/*/*"))


def test_many_classes_of_five_images_and_a_class_of_one(transfer, tmp_path, monkeypatch):
    rng, labels = np.random.default_rng(0), np.array([*np.arange(100).repeat(5), 100])
    images = np.stack([pattern(32, 32, n) * 0.8 + rng.uniform(0, 50, (32, 32, 3)) for n in labels])
    monkeypatch.setattr(ridge, "MAX_KERNEL_ROWS", 100)
    model = kc.train((images, labels), tmp_path, **transfer, views=1, steps=1)
    assert kc.evaluate(model, (images, labels)).images == 500
    assert (
        kc.evaluate(
            model, (np.stack([pattern(32, 32, n) * 0.8 + 25 for n in range(100)]), range(100))
        ).top1
        > 0.9
    )


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """A table whose images have any of three bars."""
    folder, rng, rows = (
        tmp_path_factory.mktemp("tagged"),
        np.random.default_rng(0),
        [("path", "labels", "split")],
    )
    for index in range(120):
        kinds = np.flatnonzero([(index % 7 + 1) >> bit & 1 for bit in range(3)])
        Image.fromarray(np.max([shape_image(kind, rng, (32, 32)) for kind in kinds], 0)).save(
            folder / f"{index}.png"
        )
        rows.append(
            (
                f"{index}.png",
                " ".join(["bottom", "top", "upright"][kind] for kind in kinds),
                "val" if index < 21 else "train",
            )
        )
    return write_csv(folder / "labels.csv", rows)


@pytest.mark.parametrize(
    "recipe", ["transfer", pytest.param("small-images", marks=pytest.mark.slow)]
)
def test_several_labels_train_predict_report_and_export(recipe, tagged, transfer, tmp_path):
    settings = {**transfer, "epochs": 1} if recipe == "transfer" else {**TINY, "epochs": 8}
    model = kc.train(tagged, tmp_path / "run", **settings)
    figures = kc.evaluate(model, tagged).to_dict()
    assert figures["map"] > 0.97 and figures["f1"] > 0.9
    assert "Mean average precision" in (tmp_path / "run/report.html").read_text()
    files = [tagged.with_name(f"{index}.png") for index in range(21, 28)]
    expected = kc.predict(model, files)
    assert set(expected[2].answer) == {"bottom", "top"} and expected[6].probabilities.sum() > 2
    assert answers(kc.predict(kc.export(model, tmp_path / "served").path, files)) == answers(
        expected
    )
    rebuilt = kc.VGG11(weights=tmp_path / "run", width=0.125)
    np.testing.assert_allclose(
        probabilities(kc.predict(rebuilt, files)), probabilities(expected), atol=1e-6
    )
