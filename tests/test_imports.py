"""What a fresh process imports, and that Keras knows our layers all the same."""

from importlib.util import find_spec

import pytest

import keras_convnets as kc
from tests.support import ROOT, run_python

RELEASED = ROOT / "tests/released"
WITHOUT_A_FRAMEWORK = """
import contextlib, sys
import keras_convnets as kc
from keras_convnets_cli.main import main
model, folder = sys.argv[1:]
assert len(kc.predict([model, model], folder, protocol="10-crop")) == 7
for arguments in (["predict", folder, "-m", model], ["inspect", model]):
    with contextlib.suppress(SystemExit):
        main(arguments)
assert not {"tensorflow", "keras", "cv2"} & sys.modules.keys()
"""


@pytest.mark.parametrize(
    ("file", "runtime"), [("model.onnx", "onnxruntime"), ("model.tflite", "ai_edge_litert")]
)
def test_an_export_predicts_and_is_inspected_without_a_framework(file, runtime, shapes):
    pytest.importorskip(runtime)
    output = run_python(WITHOUT_A_FRAMEWORK, RELEASED / "2" / file, shapes / "val/top")
    assert "6.png" in output and "Classes: 10" in output


@pytest.mark.parametrize(
    ("imports", "backend"),
    [
        ("keras_convnets, keras", "tensorflow"),
        ("keras, keras_convnets", "tensorflow"),
        pytest.param("keras_convnets, tensorflow, keras", "tensorflow", marks=pytest.mark.slow),
        pytest.param(
            "keras_convnets.models.layers.pooling, keras", "tensorflow", marks=pytest.mark.slow
        ),
        pytest.param("keras_convnets, keras", "jax", marks=pytest.mark.slow),
        pytest.param("keras, keras_convnets", "jax", marks=pytest.mark.slow),
    ],
)
def test_keras_loads_our_models_in_any_order_of_imports(imports, backend):
    if not find_spec(backend):
        pytest.skip(f"needs {backend}")
    code = f"import sys, {imports}; [keras.saving.load_model(file) for file in sys.argv[1:]]"
    files = RELEASED / "1/googlenet.keras", RELEASED / "2/run/model.keras"
    run_python(code, *files, KERAS_BACKEND=backend)


def test_threads_may_be_the_first_to_need_keras():
    code = """
import sys, numpy as np, keras_convnets as kc
from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor(6).map(lambda _: kc.predict(sys.argv[1], np.zeros((32, 32))), range(6)))
"""
    run_python(code, RELEASED / "2/run")


def test_every_public_name_resolves():
    assert all(callable(getattr(kc, name)) for name in kc.__all__) and "train" in dir(kc)
