"""What is done about GPUs, with stand-ins for them."""

import pytest
import tensorflow as tf

import keras_convnets as kc
from keras_convnets.core import parallel
from keras_convnets.deployment import verification
from keras_convnets.runtime import hardware
from tests.support import ROOT, TINY, run_python


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="has a usable GPU")
def test_training_says_when_a_gpu_is_there_but_unusable(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "_NVIDIA_DRIVER_FILES", [tmp_path / "driver"])
    assert not hardware.has_unusable_gpu()
    (tmp_path / "driver").touch()
    kc.train(shapes, tmp_path / "run", **{**TINY, "epochs": 1})
    assert 'pip install ".[cuda]"' in capsys.readouterr().err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not hardware.has_unusable_gpu()


def test_an_export_is_checked_without_tensor_float(trained, tmp_path, monkeypatch):
    is_on, compare = tf.config.experimental.tensor_float_32_execution_enabled, verification.compare
    seen = []
    monkeypatch.setattr(verification, "compare", lambda *a: seen.append(is_on()) or compare(*a))
    kc.export(trained, tmp_path)
    assert seen == [False] and is_on()


def test_input_threads_grow_with_the_devices_up_to_the_cores(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 48)
    assert [parallel.thread_count(devices) for devices in (1, 2, 4)] == [16, 32, 48]


def test_the_command_line_lets_gpu_memory_grow_if_any_model_needs_tensorflow():
    code = """
import sys
from keras_convnets.runtime import hardware
from keras_convnets_cli.startup import library
hardware.take_gpu_memory_as_needed = lambda: print("grows")
library(sys.argv[1])
print("then")
library(sys.argv[1], "vgg16")
"""
    assert run_python(code, ROOT / "tests/released/2/model.onnx").split() == ["then", "grows"]
