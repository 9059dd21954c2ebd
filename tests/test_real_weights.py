"""BVLC's trained GoogLeNet on real photos, whose activations are far larger than random ones'."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import keras_convnets as kc
from keras_convnets.data.sources.opening import open_data
from keras_convnets.data.splits import Split
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.runs.record import read_record
from keras_convnets.runtime.replicas import Replicas, choose_strategy
from keras_convnets.training import mobile
from keras_convnets.training.framing import frame
from keras_convnets.training.network import Network, outputs_for
from tests.support import answers, onnx_session, probabilities

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def googlenet(googlenet_weights):
    return kc.GoogLeNet(weights=googlenet_weights)


@pytest.fixture(scope="module")
def caffe(googlenet_weights):
    """From RGB crops to their mean probabilities, by ONNX Runtime with its own LRN."""
    session = onnx_session(googlenet_weights)

    def run(crops):
        inputs = (np.stack(crops)[..., ::-1] - np.float32([104, 117, 123])).transpose(0, 3, 1, 2)
        return np.mean([session.run(None, {"data_0": x[None]})[0][0] for x in inputs], 0)

    return run


def resized(photo, height, width):
    image = Image.open(photo).convert("RGB")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def test_lrn_and_all_the_rest_equal_onnx_runtime(googlenet, caffe, photos):
    crops = np.stack([resized(photo, 224, 224) for photo in photos[:16]])
    expected = [caffe([crop]) for crop in crops]
    np.testing.assert_allclose(googlenet(crops), expected, atol=2e-5)
    found = kc.predict(googlenet, crops, protocol="whole", precision="float32")
    np.testing.assert_allclose(probabilities(found), expected, atol=2e-5)


def test_lrn_survives_float16_though_its_inputs_squares_do_not(googlenet, photos):
    for name, before in (("lrn1", "pool1"), ("lrn2", "conv2")):
        found = kc.extract_features(googlenet, photos[:8], [before, name])
        layer = googlenet.get_layer(name)
        half = type(layer).from_config({**layer.get_config(), "dtype": "float16"})
        assert found[before].max() ** 2 > 65_504
        np.testing.assert_allclose(half(found[before]), found[name], rtol=0.01, atol=0.01)


def test_served_probabilities_equal_predicts_on_real_photos(googlenet, photos, tmp_path):
    server = kc.open_predictor(kc.export(googlenet, tmp_path).path)
    found = server.call("serving_default", [photo.read_bytes() for photo in photos[:40]])
    expected = probabilities(kc.predict(googlenet, photos[:40], precision="float32"))
    np.testing.assert_allclose(found["probabilities"], expected, atol=0.003)


def five_crops_mirrored(pixels):
    slack = np.subtract(pixels.shape[:2], 224)
    places = [(0, 0), (0, 1), (1, 0), (1, 1), (0.5, 0.5)]
    corners = (np.multiply(place, slack).astype(int) for place in places)
    crops = [pixels[top : top + 224, left : left + 224] for top, left in corners]
    return crops + [crop[:, ::-1] for crop in crops]


def test_the_crop_protocols_equal_views_cut_by_hand(googlenet, caffe, photos):
    image = resized(photos[3], 256, 384)
    (found,) = kc.predict(googlenet, image, protocol="10-crop")
    np.testing.assert_allclose(found.probabilities, caffe(five_crops_mirrored(image)), atol=2e-5)

    views = []
    for square in (image[:, left : left + 256] for left in (0, 64, 128)):
        whole = np.asarray(Image.fromarray(square).resize((224, 224), Image.Resampling.BILINEAR))
        views += [*five_crops_mirrored(square), whole, whole[:, ::-1]]
    (found,) = kc.predict(googlenet, image, protocol="144-crop", scales=[256])
    np.testing.assert_allclose(found.probabilities, caffe(views), atol=2e-5)


def test_dense_at_the_training_size_is_the_image_and_its_mirror(googlenet, caffe, photos):
    image = resized(photos[5], 224, 224)
    (found,) = kc.predict(googlenet, image, protocol="dense", scales=[224])
    np.testing.assert_allclose(found.probabilities, caffe([image, image[:, ::-1]]), atol=2e-5)


@pytest.fixture(scope="module")
def blood(shared, googlenet_weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("blood")
    settings = {"weights": googlenet_weights, "views": 1, "image_size": 160}
    kc.train(shared / "data/blood", folder, recipe="linear-probe", **settings)
    return folder


def test_a_solved_head_is_accurate_calibrated_and_unsure_of_photos(blood, shared, photos):
    result = kc.evaluate(blood, shared / "data/blood").to_dict()
    assert result["answers"] == read_record(blood)["result"]["answers"]
    assert result["top1"] > 0.92 and result["calibration_error"] < 0.05 and result["unsure"] < 0.08
    assert answers(kc.predict(blood, photos[:40])).count(None) >= 38


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_int8_keeps_the_accuracy_and_what_is_familiar(suffix, blood, shared, tmp_path):
    path = kc.export(blood, tmp_path / f"m{suffix}", quantize="int8").path
    ours = kc.evaluate(path, shared / "data/blood").to_dict()
    original = read_record(blood)["result"]
    assert ours["top1"] > original["top1"] - 0.02 and ours["unsure"] < 0.08


def test_three_flowers_a_class_do_not_score_above_new_ones(shared, googlenet_weights, tmp_path):
    by_class = [sorted(folder.iterdir()) for folder in sorted(shared.glob("data/flowers/train/*"))]
    settings = {"recipe": "linear-probe", "weights": googlenet_weights, "image_size": (128, 128)}
    gaps = []
    for draw in range(3):
        known, new = (
            (files := [f for own in by_class for f in own[part]], [f.parent.name for f in files])
            for part in (slice(3 * draw, 3 * draw + 3), slice(-20, None))
        )
        model = kc.train(known, tmp_path / str(draw), **settings)
        printed = read_record(tmp_path / str(draw))["result"]["top1"]
        gaps.append(printed - kc.evaluate(model, new).top1)
    assert np.mean(gaps) < 0.1


def test_fruit_in_bursts_scores_near_its_validation_split(
    shared, googlenet_weights, tmp_path, capsys
):
    data = shared / "data/fruit"
    kc.train(data / "train", tmp_path, recipe="linear-probe", weights=googlenet_weights)
    assert "comes in bursts" in capsys.readouterr().err
    assert abs(read_record(tmp_path)["result"]["top1"] - kc.evaluate(tmp_path, data).top1) < 0.09


def test_rare_defects_at_the_ends_of_wide_strips_are_found(shared, googlenet_weights, tmp_path):
    tool = [sys.executable, shared / "tools/wide_defects.py", shared / "data/flowers", tmp_path]
    subprocess.run(tool, check=True)
    run = tmp_path / "run"
    kc.train(tmp_path / "parts", run, recipe="linear-probe", weights=googlenet_weights, views=1)
    assert len(set(Split.load(run / "split.npz").groups)) <= 240
    found, false_alarms = (
        answers(kc.predict(run, tmp_path / "unseen" / name)).count("defect")
        for name in ("defect", "ok")
    )
    assert found >= 57 and false_alarms <= 3


def test_the_mobile_model_is_as_small_as_it_says(shared, googlenet_weights, tmp_path):
    data = shared / "data/trash"
    settings = {"weights": googlenet_weights, "model": "googlenet-4c", "image_size": 96, "views": 1}
    kc.train(data, tmp_path, recipe="linear-probe", **settings)
    recipe = load_recipe("linear-probe", settings).for_this_machine()
    framed, recipe = frame(open_data(data), recipe)
    network = Network(recipe, outputs_for(framed), framed.spec, Replicas(choose_strategy()))
    size = kc.export(tmp_path, tmp_path / "m.tflite", quantize="int8").bytes / 1e6
    assert size < mobile.int8_megabytes(network) < min(3, size + 0.15)
