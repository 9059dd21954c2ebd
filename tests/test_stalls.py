"""With oneDNN on plain AVX2, no convolution of ours falls to the reference kernel."""

import platform

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file

import keras_convnets as kc
from keras_convnets.runtime import cpu, hardware, onednn, stalls
from tests.support import assert_same_state, patterns, probabilities, run_python, small

ON_AVX2 = {"TF_ENABLE_ONEDNN_OPTS": "1", "ONEDNN_MAX_CPU_ISA": "AVX2", "ONEDNN_VERBOSE": "1"}
JOBS = """
import sys, keras_convnets as kc
from tests.support import TINY, patterns
images, labels, folder = patterns(4, 32), [0, 1, 0, 1], sys.argv[1]
settings = {**TINY, "epochs": 1, "batch_size": 1}
model = kc.train((images, labels), folder, validation=(255 - images, labels), **settings)
kc.explain(model, images[0], folder)
kc.extract_features(model, images[0])
for opened in (
    model,
    kc.export(model, folder + "/plain").path,
    kc.export(model, folder + "/dense", protocol="dense").path,
):
    kc.predict(opened, images[0])
kc.predict("tests/released/2/served", images[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs oneDNN's x86 kernels")
def test_no_job_reaches_the_reference_kernel(tmp_path):
    log = run_python(JOBS, tmp_path, **ON_AVX2)
    assert ",convolution," in log
    assert not [line for line in log.splitlines() if ",convolution,ref" in line]


AFTER_THE_USERS_OWN_CALLS = """
import sys, keras_convnets as kc
from tests.support import patterns, small
model, image = small(kc.GoogLeNet, head="stages", aux_heads=False), patterns(1, 32)
model(image), model.predict(image, verbose=0)
print("\\nours", flush=True)
kc.predict(model, image)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs oneDNN's x86 kernels")
def test_one_image_runs_neither_slowly_nor_twice_whatever_ran_before():
    log = run_python(AFTER_THE_USERS_OWN_CALLS, **ON_AVX2).partition("\nours\n")[2]
    runs = [line for line in log.splitlines() if ",convolution," in line]
    assert runs and all(",mb1_" in line for line in runs)
    assert not [line for line in runs if ",convolution,ref" in line]


AS_A_SERVER = """
import sys, tensorflow as tf
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    graph = tf.compat.v1.saved_model.loader.load(session, ["serve"], sys.argv[1])
    signature = graph.signature_def["serving_default"]
    feed = {signature.inputs["image_bytes"].name: [open(sys.argv[2], "rb").read()]}
    session.run(signature.outputs["probabilities"].name, feed)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs oneDNN's x86 kernels")
def test_a_server_runs_one_image_neither_slowly_nor_twice(solved_run, shapes, tmp_path):
    path = kc.export(solved_run, tmp_path).path
    log = run_python(AS_A_SERVER, path, shapes / "val/top/0.png", **ON_AVX2)
    runs = [line for line in log.splitlines() if ",convolution," in line]
    assert runs and all(",mb1_" in line for line in runs)
    assert not [line for line in runs if ",convolution,ref" in line]


def test_the_second_copy_changes_no_result(monkeypatch, tmp_path):
    def results(guarded):
        monkeypatch.setattr(hardware, "vector_bits", lambda: 256)
        monkeypatch.setattr(onednn, "runs_our_graphs", lambda: guarded)
        model, images = small(kc.VGG11), patterns(3, 32)
        found = [probabilities(kc.predict(model, batch)) for batch in (images[:1], images)]
        return [*found, kc.explain(model, images[0], tmp_path)[0].heatmap]

    for found, expected in zip(results(True), results(False), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)


@pytest.mark.parametrize("size", [(3, 3), (5, 5), (2, 3)])
def test_padding_beforehand_equals_the_convolutions_own(size):
    rng = np.random.default_rng(0)
    maps, kernel = (rng.normal(size=s).astype("f") for s in ((2, 1, 4, 3), (*size, 3, 5)))
    expected = tf.nn.conv2d(maps, kernel, 1, "SAME")
    np.testing.assert_allclose(stalls.convolve_padded(maps, kernel), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("choice", "flags", "is_on"),
    [("", "avx2", False), ("", "avx_vnni", True), ("1", "avx2", True), ("0", "avx_vnni", False)],
)
def test_onednn_follows_the_variable_or_else_the_processor(choice, flags, is_on, monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", choice)
    monkeypatch.setattr(cpu, "flags", lambda: {flags})
    assert cpu.uses_onednn.__wrapped__() == is_on


def test_onednn_is_borrowed_only_for_those_who_have_not_chosen(monkeypatch):
    monkeypatch.setattr(cpu, "flags", lambda: {"avx2"})
    monkeypatch.setattr(cpu, "uses_onednn", lambda: False)
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    assert not cpu.overlooks_onednn()
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    assert cpu.overlooks_onednn()


BORROWING = """
import sys, numpy as np, keras_convnets as kc
from keras_convnets.runtime import cpu
cpu.overlooks_onednn = lambda: sys.argv[2] == "borrow"
from tests.support import EXACT, TINY, patterns, probabilities, small
images, folder = patterns(16, 32), sys.argv[1]
settings = {**TINY, **EXACT, "model": "googlenet-bn-4a", "accumulate": 1}
data = images, np.arange(16) % 2
kc.train(data, folder + "/replicas", devices=2, **{**settings, "model": "vgg11-bn", "epochs": 1})
trained = kc.train(data, folder, **settings)
stages = small(kc.GoogLeNet, head="stages", aux_heads=False)
found = [kc.predict(model, x) for model in (trained, stages) for x in (images[:1], images)]
np.save(folder + "/found.npy", np.concatenate([probabilities(x).ravel() for x in found]))
served = kc.export(trained, folder + "/served").path
assert b"_Mkl" not in (served / "saved_model.pb").read_bytes()
print("\\nthe user's own", flush=True)
stages.predict(images[:1], verbose=0)
"""


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in cpu.flags(), reason="needs AVX2")
def test_borrowed_kernels_give_the_plain_results_and_stay_in_our_graphs(tmp_path):
    off = ON_AVX2 | {"TF_ENABLE_ONEDNN_OPTS": "0"}
    log, plain = (run_python(BORROWING, tmp_path / x, x, **off) for x in ("borrow", "plain"))
    ours, users = log.split("the user's own")
    assert "backward_weights" in ours and "eltwise_relu" in ours and ",convolution,ref" not in ours
    assert ",convolution," not in users + plain
    np.testing.assert_allclose(
        *(np.load(tmp_path / x / "found.npy") for x in ("borrow", "plain")), atol=1e-4
    )
    assert_same_state(
        *(load_file(tmp_path / x / "checkpoint.safetensors") for x in ("plain", "borrow"))
    )


@pytest.mark.skipif("avx2" not in cpu.flags(), reason="needs AVX2")
def test_the_command_line_switches_onednn_on():
    code = """
import os
del os.environ["TF_ENABLE_ONEDNN_OPTS"]
from keras_convnets_cli.startup import library
library()
from tensorflow.python.util._pywrap_util_port import IsMklEnabled
print(IsMklEnabled())
"""
    assert run_python(code).strip() == "True"
