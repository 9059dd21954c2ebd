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
from PIL import Image

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
FASHION = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["blue", "green", "red"]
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
    for name in (name for name in expected if not name.startswith("best/")):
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


def write_shapes(folder, per_class, seed, classes=CLASSES):
    rng = np.random.default_rng(seed)
    for number, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = pattern(*rng.integers(36, 60, 2), seed=rng.integers(2**30)) // 2
            pixels[..., 2 - number % 3] += 120
            Image.fromarray(pixels).save(folder / name / f"{index}.png")


def randomise(model, seed=0):
    """Give biases, batch-norm statistics and the output layer telling values."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance"):
            weight.assign(rng.uniform(0.7, 1.3, weight.shape))
        elif weight.name != "kernel":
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
    rows = csv.DictReader((folder / "history.csv").read_text().splitlines())
    return [{name: float(value) for name, value in row.items()} for row in rows]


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
