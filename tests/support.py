import csv
import http.server
import importlib.util
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from keras_convnets.data.sources.opening import open_data
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.training.framing import frame

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
FASHION = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["bottom", "top", "upright"]
TINY = {
    "recipe": "small-images",
    "model": "vgg11",
    "width": 0.125,
    "epochs": 2,
    "batch_size": 8,
    "erasing": 0,
    "precision": "float32",
}
# For comparing replicas with one device. The rate is low because a deep batch-norm net amplifies
# rounding: at 1e-3, merely reversing a batch on one device moves it by 5e-5 in three steps.
EXACT = {
    "optimizer": "sgd",
    "learning_rate": 1e-4,
    "weight_decay": 0.01,
    "clip_norm": 1,
    "batch_size": 16,
    "accumulate": 2,
    "dropout": 0,
}


def assert_same_state(expected, found):
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, rtol=1e-5, err_msg=name)
    # Small steps would pass that whatever their direction, so compare the momentum too.
    names = [name for name in expected if name.startswith("sgd/")][2:]
    ours, theirs = (
        np.concatenate([state[n].ravel() for n in names]) for state in (found, expected)
    )
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)


def pattern(height, width, seed=0):
    """Smooth, colourful and asymmetric."""
    grid = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return np.array(Image.fromarray(grid).resize((width, height), Image.Resampling.BICUBIC))


def patterns(count, side):
    return np.stack([pattern(side, side, seed) for seed in range(count)])


def textures(count, seed):
    """Images that differ from each other, and have no classes."""
    grids = np.random.default_rng(seed).integers(0, 256, (count, 8, 8, 3), np.uint8)
    return np.stack([Image.fromarray(grid).resize((32, 32), Image.BICUBIC) for grid in grids])


def shape_image(kind, rng, size=None):
    """A bright bar at the bottom, at the top or upright, or a frame, on any colours.

    Every kind covers a quarter of the image, so only its place tells it: an image that is
    transposed, turned over or wrongly cropped gets another class.
    """
    height, width = size or rng.integers(36, 46, 2)
    y, x = (np.mgrid[:height, :width] + 0.5) / np.reshape([height, width], (2, 1, 1))
    y, x = y + rng.uniform(-0.03, 0.03), x + rng.uniform(-0.03, 0.03)
    edge = np.maximum(abs(y - 0.5), abs(x - 0.5))
    bright = [
        abs(y - 0.75) < 0.125,
        abs(y - 0.25) < 0.125,
        abs(x - 0.5) < 0.125,
        abs(edge - 0.31) < 0.05,
    ]
    grid = rng.integers(0, 130, (9, 9, 3), np.uint8)
    pixels = np.array(Image.fromarray(grid).resize((width, height), Image.Resampling.BILINEAR))
    pixels[bright[kind % 4]] += 120
    return pixels


def write_shapes(folder, per_class, seed, classes=CLASSES, size=None):
    rng = np.random.default_rng(seed)
    for number, name in enumerate(classes):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            # Splits follow from the files' bytes, and compressed bytes differ between machines.
            image = Image.fromarray(shape_image(number, rng, size))
            image.save(folder / name / f"{index}.png", compress_level=0)


def prepared(data, validation=None, **settings):
    return frame(open_data(data, validation), load_recipe("small-images", settings))[0]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def answers(predictions):
    return [prediction.answer for prediction in predictions]


def randomise(model, seed=0):
    """Give biases, batch-norm statistics and the output layer telling values."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance"):
            weight.assign(rng.uniform(0.7, 1.3, weight.shape))
        elif weight.name not in ("kernel", "projection", "factor"):
            weight.assign(rng.normal(0, 0.1, weight.shape))
    for layer in model.layers:
        if layer.name == "predictions":
            layer.kernel.assign(layer.kernel * 4)
    return model


def small(builder, *args, side=32, classes=CLASSES, seed=0, **options):
    keras.utils.set_random_seed(seed)
    options = {"width": 0.125, "input_shape": (side, side, 3), "classes": classes, **options}
    return randomise(builder(*args, **options), seed)


def probabilities(predictions):
    return np.stack([prediction.probabilities for prediction in predictions])


def history_of(folder):
    return [{k: float(v) for k, v in row.items()} for row in read_csv(folder / "history.csv")]


def train_command(data, folder, **settings):
    settings = {**TINY, **settings}
    command = [sys.executable, "-m", "keras_convnets_cli", "train", data, "-o", folder]
    command += ["--recipe", settings.pop("recipe")]
    return [*map(str, command), *(f"--set={key}={value}" for key, value in settings.items())]


def run_python(code, *arguments, python=sys.executable, **environment):
    done = subprocess.run(
        [python, "-c", code, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def onnx_session(model):
    return pytest.importorskip("onnxruntime").InferenceSession(model)


def interpreter_for(path):
    return pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(path))


def load_script(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@contextmanager
def serving(folder, handler=QuietHandler):
    """Serve a folder on loopback, and yield its URL."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()
