"""Images a second from `serve`, beside the export in a bare loop and a plain FastAPI app.

python -m benchmarks.serving RUN EXPORT.onnx PHOTOS
"""

import argparse
import http.client
import io
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import ROOT, processor
from keras_convnets.core.parallel import WORKERS

CLIENTS = 8

Job = Callable[[list[bytes]], object]


def pixels(file: bytes, height: int, width: int) -> np.ndarray:
    image = Image.open(io.BytesIO(file)).convert("RGB")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.float32)[None]


def bare_loops(export: Path, photo: bytes) -> dict[str, Job]:
    """The export in its own runtime, one image at a time: from files, and from ready pixels."""
    run: Callable[[np.ndarray], object]
    if export.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = WORKERS  # its default may count cores that are not ours
        session = onnxruntime.InferenceSession(export, options)
        size = session.get_inputs()[0].shape[1:3]
        run = lambda image: session.run(None, {"image": image})  # noqa: E731
    else:
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(str(export), num_threads=WORKERS)
        (source,), signature = interpreter.get_input_details(), interpreter.get_signature_runner()
        size = source["shape"][1:3]
        run = lambda image: signature(image=image.astype(source["dtype"], copy=False))  # noqa: E731
    ready = pixels(photo, *size)
    return {
        "bare loop": lambda files: [run(pixels(file, *size)) for file in files],
        "bare loop, without decoding": lambda files: [run(ready) for _ in files],
    }


def plain_fastapi(model_file: str, port: str) -> None:
    """What a tutorial would write. FastAPI runs such a function in a pool of threads."""
    import fastapi
    import keras
    import uvicorn

    model, app = keras.saving.load_model(model_file), fastapi.FastAPI()

    @app.post("/predict")
    def predict(file: bytes = fastapi.Body(media_type="image/jpeg")) -> dict[str, Any]:
        probabilities = model.predict(pixels(file, *model.input_shape[1:3]), verbose=0)[0]
        return {"answer": int(probabilities.argmax()), "probabilities": probabilities.tolist()}

    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="error")


@contextmanager
def clients_of(*arguments: object) -> Iterator[Job]:
    """Start Python with these arguments and a port. Yield what sends it files, from 8 clients."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def client(files: Iterator[bytes]) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for file in files:
                connection.request("POST", "/predict", file, {"Content-Type": "image/jpeg"})
                assert "answer" in json.load(connection.getresponse())

    command = [sys.executable, *map(str, arguments), str(port)]
    with (
        subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        try:
            while not _is_listening(port):
                if server.poll() is not None:
                    raise SystemExit(f"This failed: {command}")
                time.sleep(0.1)
            yield lambda files: list(pool.map(client, [iter(files)] * CLIENTS))
        finally:
            server.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("export", type=Path, help="its .onnx or .tflite file")
    parser.add_argument("photos", type=Path, help="a folder with .jpg files at any depth")
    parser.add_argument("--images", type=int, default=200, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    paths = islice(cycle(sorted(options.photos.rglob("*.jpg"))), options.images)
    files, export = [path.read_bytes() for path in paths], options.export.resolve()
    serve = "-m", "keras_convnets_cli", "serve", "-m", export, "--port"
    plain = "import sys, benchmarks.serving as s; s.plain_fastapi(*sys.argv[1:])"
    with ExitStack() as servers:
        jobs = {
            "serve": servers.enter_context(clients_of(*serve)),
            **bare_loops(export, files[0]),
            "FastAPI and Model.predict": servers.enter_context(
                clients_of("-c", plain, options.run.resolve() / "model.keras")
            ),
        }
        rates: dict[str, list[float]] = {name: [] for name in jobs}
        for job in jobs.values():
            job(files[: 2 * CLIENTS])
        for name, job in list(jobs.items()) * options.rounds:
            time.sleep(0.3)  # idle thread pools spin for a moment
            started = time.perf_counter()
            job(files)
            rates[name].append(len(files) / (time.perf_counter() - started))
    print(f"{processor()}; {export.name}; {CLIENTS} clients. Images a second, and serve's ratio:")
    for name, own in rates.items():
        ratios = np.divide(rates["serve"], own)
        spread = f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"  {name:30}{statistics.median(own):8.1f}  {'' if name == 'serve' else spread}")


if __name__ == "__main__":
    main()
