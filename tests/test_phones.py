"""What a phone's GPU makes of a TFLite file. No phone is involved: see `phone_gpu`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_convnets as kc
from keras_convnets.core.outputs import NoveltyDetector
from keras_convnets.data.images.geometry import decode_for, own_view
from keras_convnets.models.layers.pooling import CovariancePool, MeanMaxPool
from tests.support import ROOT, small

pytest.importorskip("ai_edge_litert")

from tests.phone_gpu import OPERATIONS, SimulatedGpu, operations_of


def converted(function, shape, path):
    concrete = tf.function(function).get_concrete_function(tf.TensorSpec(shape))
    path.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([concrete]).convert())
    return path


def delegate_objections(path):
    """By LiteRT's `gpu_compatibility.cc` and `model_builder.cc`.

    `tf.lite.experimental.Analyzer` is of no use here: the wheels of TensorFlow 2.20 and 2.22 lack
    its checks, and call every model compatible.
    """
    found = []
    for name, options, ranks in operations_of(path):
        if name not in OPERATIONS:
            found.append(name)
        if name in ("ADD", "MUL") and len({rank for rank in ranks if rank > 1}) > 1:
            found.append("a broadcast between ranks")
        if name == "BATCH_MATMUL" and (options.adjX or options.adjY):
            found.append("a transposed product")
        if name in ("SLICE", "STRIDED_SLICE") and ranks[0] < 3:
            found.append("a 2-D slice")
    return found


def test_the_check_objects_to_what_the_delegate_cannot_run(tmp_path):
    def unsuitable(x):
        return tf.math.ceil(tf.reduce_sum(tf.matmul(x, x, transpose_a=True), 1)[:, 1:])

    found = delegate_objections(converted(unsuitable, (1, 5, 3), tmp_path / "m.tflite"))
    assert found == ["a transposed product", "a 2-D slice", "CEIL"]


def crops_of(files, spec):
    return np.stack([own_view(decode_for(file, spec).image, spec) for file in files])


def on_cpu_and_gpu(path, files):
    predictor, gpu = kc.open_predictor(path), SimulatedGpu(path)
    crops = crops_of(files, predictor.spec)
    expected, rows = predictor.raw_outputs(crops), list(map(gpu, crops))
    # Without its rounding, the simulation must be LiteRT.
    for name, values in SimulatedGpu(path, rounded=np.float32)(crops[0]).items():
        np.testing.assert_allclose(values, expected[name][:1], atol=1e-4)
    return expected, {name: np.concatenate([row[name] for row in rows]) for name in expected}


def test_a_model_saved_earlier_exports_for_the_delegate(shapes, tmp_path):
    path = kc.export(ROOT / "tests/released/2/run", tmp_path / "m.tflite").path
    assert {"BATCH_MATMUL", "STRIDED_SLICE"} <= {name for name, *_ in operations_of(path)}
    assert not delegate_objections(path)
    expected, found = on_cpu_and_gpu(path, sorted(shapes.glob("val/*/0.png")))
    np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=0.01)
    np.testing.assert_allclose(found["novelty"], expected["novelty"], rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8 with thresholds", "grid pool"])
def test_other_exports_suit_the_delegate(kind, shapes, transfer, tmp_path):
    if "int8" in kind:
        settings = {**transfer, "recipe": "linear-probe", "recall": "top:0.9"}
        model = kc.train(shapes, tmp_path / "run", **settings)
    else:
        small(kc.VGG11, side=64).save(tmp_path / "m.keras")
        model = kc.VGG11(weights=tmp_path / "m.keras", width=0.125, input_shape=(96, 128, 3))
    path = kc.export(model, tmp_path / "m.tflite", quantize="int8" if "int8" in kind else None).path
    assert not delegate_objections(path)


def test_the_head_holds_in_float16_from_a_dead_map_to_huge_activations(tmp_path):
    rng, means, covariance = np.random.default_rng(0), MeanMaxPool(), CovariancePool(16)
    covariance.build((1, 12, 12, 64))
    projection = np.linalg.qr(rng.normal(size=(64, 16)))[0].astype("f")
    centre, directions = np.full(64, 0.1, "f"), projection[:, :4]
    detector = NoveltyDetector(0, True, centre, directions, np.ones(1))

    def head(x):
        with keras.StatelessScope([(covariance.projection, projection)]):
            distance = detector.distances(tf.reduce_max(x, (1, 2)), keras.ops)
            return tf.concat([means(x), covariance(x), distance], 1)

    gpu = SimulatedGpu(converted(head, (1, 12, 12, 64), tmp_path / "m.tflite"))
    for scale in (0, 0.1, 1, 10_000):
        maps = scale * np.maximum(rng.normal(size=(12, 12, 64)), 0).astype("f")
        (found,) = gpu(maps).values()
        np.testing.assert_allclose(found, head(maps[None]), atol=2e-3, err_msg=str(scale))


@pytest.mark.slow
def test_float16_changes_no_answer_of_a_real_network(googlenet_weights, shared, photos, tmp_path):
    data = shared / "data/trash"
    classes = sorted((data / "train").iterdir())
    rows = [(kc.read_image(x), c.name) for c in classes for x in sorted(c.iterdir())[:15]]
    settings = {"model": "googlenet-4c", "weights": googlenet_weights, "image_size": 96, "views": 1}
    images, labels = zip(*rows, strict=True)
    model = kc.train((list(images), list(labels)), tmp_path, recipe="linear-probe", **settings)
    files = [*sorted(data.glob("val/*/*"))[::4], *photos[::8]]
    expected, found = on_cpu_and_gpu(kc.export(model, tmp_path / "m.tflite").path, files)
    assert 10 < (expected["novelty"] > 1).sum() < 50
    assert (found["decision"] == expected["decision"]).all(1).mean() >= 0.99
    np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=0.02)
    np.testing.assert_allclose(found["novelty"], expected["novelty"], rtol=0.01)
