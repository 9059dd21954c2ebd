from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import keras_convnets as kc
from keras_convnets.core.specs import ImageSpec
from keras_convnets.data.images import geometry
from keras_convnets.inference import ensemble, views
from keras_convnets.inference.predictors import keras_predictor
from keras_convnets.inference.protocols import Protocol
from tests.support import CLASSES, pattern, probabilities, small

SHAPES = {"portrait": (401, 300), "landscape": (300, 457), "square": (333, 333)}


def resized(pixels, short):
    height, width = pixels.shape[:2]
    size = (
        (short, int(short * height / width))
        if width < height
        else (int(short * width / height), short)
    )
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))


def grid(pixels, side, count):
    tops, lefts = (np.linspace(0, n - side, count).round().astype(int) for n in pixels.shape[:2])
    return [pixels[top : top + side, left : left + side] for top in tops for left in lefts]


def by_hand(pixels, name, side=224, scales=None):
    """The papers' crops, written without the package."""
    if name == "center":
        return [grid(resized(pixels, scales or 256), side, 3)[4]]
    if name == "10-crop":
        crops = grid(resized(pixels, scales or 256), side, 3)[::2]
    elif name == "150-crop":
        crops = [
            crop
            for scale in scales or (224, 256, 288)
            for crop in grid(resized(pixels, scale), side, 5)
        ]
    else:
        crops = []
        for scale in (256, 288, 320, 352):
            for square in grid(resized(pixels, scale), scale, 3)[::4]:
                crops += [*grid(square, side, 3)[::2], resized(square, side)]
    return crops + [crop[:, ::-1] for crop in crops]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("name", "count"), [("center", 1), ("10-crop", 10), ("144-crop", 144), ("150-crop", 150)]
)
def test_crops_equal_numpy_by_hand_and_none_is_computed_twice(name, count, shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*SHAPES[shape], 3), np.uint8)
    cut = views.cut_views(Image.fromarray(pixels), ImageSpec(), Protocol(name))
    expected = Counter(crop.tobytes() for crop in by_hand(pixels, name))
    assert {crop.tobytes(): n for crop, n in zip(cut.crops, cut.repeats, strict=True)} == expected
    assert (sum(cut.repeats), len(cut.crops)) == (count, len(expected))


@given(
    st.integers(1, 3000), st.integers(1, 3000), st.sampled_from(["10-crop", "144-crop", "150-crop"])
)
def test_windows_lie_inside_any_image_for_an_oblong_input(height, width, name):
    spec, protocol = ImageSpec().for_input(96, 160), Protocol(name)
    for scale in protocol.scales_for(spec):
        size = geometry.scaled_size(height, width, geometry.cover_box(spec.crop, scale))
        windows = protocol.windows(spec, scale, *size)
        assert windows.min() >= 0 and (windows[:, :2] + windows[:, 2:] <= size).all()


def test_default_scales_follow_the_training_and_the_input_size():
    dense = Protocol("dense")
    assert dense.scales_for(ImageSpec(train_scales=(384, 384))) == (352, 384, 416)
    assert dense.scales_for(ImageSpec(train_scales=(256, 512))) == (256, 384, 512)
    assert dense.scales_for(ImageSpec().for_input(112, 112)) == (112, 128, 144)
    assert Protocol("144-crop").scales_for(ImageSpec().for_input(112, 112)) == (128, 144, 160, 176)


@pytest.fixture(scope="module")
def model():
    return small(kc.VGG11, side=64)


def test_dense_and_crops_average_as_the_paper_says(model):
    pixels, scales = pattern(90, 150), [64, 100]
    score_map = kc.to_fully_convolutional(model)
    wholes = [resized(pixels, scale)[:, ::way] for scale in scales for way in (1, -1)]
    dense = np.mean([tf.nn.softmax(score_map(x[None]).numpy().mean((0, 1, 2))) for x in wholes], 0)
    crops = model(np.stack(by_hand(pixels, "150-crop", 64, scales))).numpy().mean(0)
    for name, expected in (
        ("dense", dense),
        ("150-crop", crops),
        ("dense+150-crop", (dense + crops) / 2),
    ):
        (result,) = kc.predict(model, pixels, protocol=name, scales=scales)
        np.testing.assert_allclose(result.probabilities, expected, atol=1e-5)


def test_many_shapes_share_one_trace(monkeypatch):
    model, calls, call = small(kc.VGG11), [], keras.layers.MaxPooling2D.call
    monkeypatch.setattr(
        keras.layers.MaxPooling2D,
        "call",
        lambda self, inputs: calls.append(1) or call(self, inputs),
    )
    for width in range(40, 200, 20):
        kc.predict(model, pattern(40, width), protocol="dense")
    assert len(calls) == 5


def test_predictions_follow_weights_that_changed():
    model, pixels = small(kc.VGG11), pattern(40, 60)
    kc.predict(model, pixels, protocol="dense")
    model.get_layer("predictions").bias.assign([0, 0, 99])
    for protocol in ("center", "dense"):
        assert kc.predict(model, pixels, protocol=protocol)[0].probabilities[2] == 1


def test_a_panorama_goes_through_in_strips(model, monkeypatch):
    pixels = pattern(64, 3000)
    whole = probabilities(kc.predict(model, pixels, protocol="dense"))
    monkeypatch.setattr(views, "MAX_DENSE_PIXELS", 64 * 1000)
    strips = views.cut_views(
        Image.fromarray(pixels), ImageSpec().for_input(64, 64), Protocol("dense", (64,))
    ).dense_views[0]
    assert max(strip.shape[1] for strip in strips) <= 1000
    assert sum(strip.shape[1] // 32 - 1 for strip in strips) == 3000 // 32 - 1
    np.testing.assert_allclose(
        probabilities(kc.predict(model, pixels, protocol="dense")), whole, atol=0.02
    )


def test_a_thin_strip_is_cropped_without_resizing_it_all(model):
    pixels = pattern(1, 60_000)
    assert kc.predict(model, pixels, protocol="144-crop")[0].probabilities.sum() == pytest.approx(1)
    with pytest.raises(kc.ImageError, match="crop protocol"):
        kc.predict(model, pixels, protocol="dense")


def test_an_ensemble_matches_classes_by_name_across_input_sizes(model, shapes):
    other, pixels = (
        small(kc.GoogLeNet, side=40, classes=["Upright", "bottom", "top"]),
        pattern(70, 90),
    )
    first, second, both = (
        kc.predict(m, pixels)[0].probabilities for m in (model, other, [model, other])
    )
    np.testing.assert_allclose(both, (first + second[[1, 2, 0]]) / 2, atol=1e-6)
    rows = kc.evaluate([model, other], shapes, protocol=["center", "10-crop"]).rows()
    assert [row["model"] for row in rows] == ["vgg11", "googlenet", "ensemble"] * 2
    assert rows[1]["top1"] == kc.evaluate(other, shapes).top1
    with pytest.raises(kc.UserError, match="no class 'pink'"):
        kc.predict([model, small(kc.VGG11, classes=[*CLASSES, "pink"])], pixels)


def test_bfloat16_is_for_long_jobs_and_keeps_the_answers(model, monkeypatch):
    images = [pattern(64, 64, seed) for seed in range(100)]
    exact = probabilities(kc.predict(model, images, precision="float32"))
    monkeypatch.setattr(keras_predictor, "fastest_precision", lambda: "bfloat16")
    np.testing.assert_array_equal(probabilities(kc.predict(model, images)), exact)
    monkeypatch.setattr(ensemble, "_BFLOAT16_FROM_MULTIPLICATIONS", 1e6)
    quick = probabilities(kc.predict(model, images))
    assert 0 < abs(quick - exact).max() < 0.03
    np.testing.assert_array_equal(quick.argmax(1), exact.argmax(1))


def test_features(model):
    pixels = pattern(64, 96)
    centre = kc.extract_features(model, [pixels, pixels], ["block3_pool", "fc2"])
    tap = keras.Model(model.input, model.get_layer("fc2").output)
    np.testing.assert_allclose(centre["fc2"][1], tap(pixels[None, :, 16:80])[0], atol=1e-4)
    assert centre["block3_pool"].shape == (2, 8, 8, 32)

    dense = kc.to_fully_convolutional(model)
    maps = keras.Model(dense.input, dense.get_layer("fc2").output)(
        np.stack([pixels, pixels[:, ::-1]])
    )
    mean = maps.numpy().mean((0, 1, 2))
    (descriptor,) = kc.extract_features(model, pixels, protocol="dense", scales=[64])
    np.testing.assert_allclose(descriptor, mean / np.linalg.norm(mean), atol=1e-5)
    with pytest.raises(kc.UserError, match="Did you mean 'fc2'"):
        kc.extract_features(model, pixels, "fc_2")


def test_an_unusable_file_keeps_its_row_of_features_and_rows_name_their_files(model, copy):
    (copy / "val/top/1.png").write_text("<html>")
    features = kc.extract_features(model, copy / "val/top")
    assert features.files == [result.file for result in kc.predict(model, copy / "val/top")]
    assert np.isnan(features).any(1).tolist() == [bool(error) for error in features.errors]
    assert features.errors[1] and sum(map(bool, features.errors)) == 1
    np.testing.assert_allclose(
        features[2], kc.extract_features(model, features.files[2])[0], atol=1e-5
    )
    assert type(features * 2) is np.ndarray and isinstance(features[0].sum(), np.float32)


def test_threads_that_all_start_with_dense_rebuild_the_network_once(monkeypatch):
    model, built, rebuild = small(kc.VGG11), [], keras_predictor.to_fully_convolutional
    monkeypatch.setattr(
        keras_predictor, "to_fully_convolutional", lambda m: built.append(1) or rebuild(m)
    )
    with ThreadPoolExecutor(16) as pool:
        results = pool.map(
            lambda _: kc.predict(model, pattern(40, 50), protocol="dense")[0], range(16)
        )
        assert len({result.top[0] for result in results}) == 1
    assert len(built) == 1


def test_whole_shows_the_network_all_of_the_image_as_pillow_stretches_it(model):
    pixels = pattern(50, 300)
    expected = model(
        np.asarray(Image.fromarray(pixels).resize((64, 64), Image.Resampling.BILINEAR))[None]
    )
    np.testing.assert_allclose(
        probabilities(kc.predict(model, pixels, protocol="whole")), expected, atol=1e-6
    )


def test_gradients_reach_a_tensor_of_any_size_for_perceptual_losses(model):
    image = tf.Variable(pattern(40, 100)[None], dtype=tf.float32)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(kc.extract_features(model, image, "block2_conv1"))
    assert abs(tape.gradient(loss, image)).numpy().max() > 0


def test_grad_cam_by_hand(tmp_path):
    model, pixels = small(kc.GoogLeNet, aux_heads=False), pattern(32, 32)
    first, second = kc.explain(model, [pixels, pixels], tmp_path, target="TOP")
    # After a global average, Grad-CAM's weights are the output layer's own.
    maps = kc.extract_features(model, pixels, "inception_5b")[0]
    heat = np.maximum(maps @ model.get_layer("predictions").kernel.numpy()[:, 1], 0)
    np.testing.assert_allclose(first.cells * heat.max(), heat, atol=1e-4)
    assert first.overlay != second.overlay and Image.open(first.overlay).size == (448, 224)
