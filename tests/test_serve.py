"""`serve`, through real connections to a process of its own."""

import asyncio
import base64
import json
import shutil
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest
import tensorflow as tf

import keras_convnets as kc
from keras_convnets.deployment.saved_model_writer import encoded
from tests.servers import response_on, running
from tests.support import ROOT, load_script, pattern

pytest.importorskip("starlette")
pytest.importorskip("onnxruntime")

from keras_convnets.web import guards, server as listening  # noqa: I001
from keras_convnets.web.batching import Batcher
from keras_convnets.web.classifier import MAX_QUEUED_IMAGES
from keras_convnets.web.guards import MAX_BODY_BYTES, AllowedHosts

RELEASED = ROOT / "tests/released/2"
MODEL, REST = RELEASED / "model.onnx", "/v1/models/model:predict"
FILES = [
    encoded(pattern(40 + 9 * seed, 200 - 7 * seed, seed), ("JPEG", "PNG", "WEBP")[seed % 3])
    for seed in range(20)
]


@pytest.fixture(scope="module")
def server():
    with running("serve", "-m", MODEL, "--allow-host", "Proxy.test") as started:
        yield started


@pytest.fixture(scope="module")
def expected():
    return [prediction.to_dict() for prediction in kc.predict(MODEL, FILES)]


def assert_same(answer, expected):
    top = [{**x, "probability": pytest.approx(x["probability"], abs=1e-5)} for x in expected["top"]]
    assert answer == {**expected, "top": top}


def b64(file):
    return {"b64": base64.b64encode(file).decode()}


def test_predict_gives_what_the_command_prints(server, cli, tmp_path):
    (tmp_path / "a.jpg").write_bytes(FILES[0])
    printed = json.loads(cli("predict", tmp_path / "a.jpg", "-m", MODEL, "--json")[1])
    assert server.request("/predict", FILES[0]) == (200, {**printed, "file": None})


@pytest.mark.parametrize(
    ("body", "reason"),
    [(b"", "empty"), (FILES[0][:700], "truncated"), (bytes(ROOT / "docs/report.png"), "not an")],
    ids=["empty", "cut", "path"],
)
def test_an_unusable_file_gets_its_reason(server, body, reason):
    status, answer = server.request("/predict", body)
    assert status == 400 and reason in answer["error"]


def test_a_form_is_told_how_to_send_the_file(server):
    status, answer = server.request("/predict", b"--", **{"Content-Type": "multipart/form-data"})
    assert status == 415 and "--data-binary" in answer["error"]


def test_the_tf_serving_client_works_unchanged(server, expected, tmp_path, capsys):
    files = {"good": FILES[0], "bad": b"junk", "huge": bytes(MAX_BODY_BYTES)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    arguments = ["model", *(str(tmp_path / x) for x in files), f"--server=localhost:{server.port}"]
    assert load_script(ROOT / "saved_models/client.py").main(arguments) == 1
    good, bad, huge = map(json.loads, capsys.readouterr().out.splitlines())
    assert good["labels"] == [guess["label"] for guess in expected[0]["top"]] and not good["error"]
    assert "not an image" in bad["error"] and "limit of 32 MB" in huge["error"]


def test_every_form_gives_the_outputs_of_the_exported_signature(server):
    files = [*FILES[:2], b"junk"]
    signature = tf.saved_model.load(RELEASED / "served/1").signatures["serving_default"]
    reference = {name: x.numpy() for name, x in signature(image_bytes=tf.constant(files)).items()}
    values = list(map(b64, files))
    for request in (
        {"instances": values},
        {"instances": [{"image_bytes": x} for x in values], "signature_name": "serving_default"},
        {"inputs": values},
        {"inputs": {"image_bytes": values}},
    ):
        status, answer = server.request(REST, json.dumps(request))
        if "instances" in request:
            rows = answer["predictions"]
            answer = {"outputs": {name: [row[name] for row in rows] for name in rows[0]}}
        assert status == 200 and answer["outputs"].keys() == reference.keys()
        assert list(map(bool, answer["outputs"].pop("error"))) == [False, False, True]
        for name, column in answer["outputs"].items():
            if reference[name].dtype == object:
                assert column == reference[name].astype(str).tolist()
            else:
                np.testing.assert_allclose(column, reference[name], atol=1e-3)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("", 400, "The document is empty"),
        ("[" * 1000, 400, "JSON Parse error"),
        ([], 400, "Is not object"),
        ({}, 400, "Missing 'inputs' or 'instances' key"),
        ({"inputs": [], "instances": []}, 400, "only one of"),
        ({"instances": 3}, 400, "list/array"),
        ({"instances": []}, 400, "No values"),
        ({"instances": [{"image": "x"}]}, 400, "keys must be equal to: image_bytes"),
        ({"instances": [{"b64": "é*"}]}, 400, "Unable to base64 decode"),
        ({"instances": [[1.5]]}, 400, "base64 data"),
        ({"inputs": {"image": []}}, 400, "Missing named input: image_bytes"),
        ({"inputs": {"b64": ""}}, 400, "must be a list"),
        ({"inputs": [""], "signature_name": "x"}, 400, '"x" not found in signature def'),
        ({"instances": [b64(b"")] * (MAX_QUEUED_IMAGES + 1)}, 413, "at most 128 images"),
        ({"instances": [[0] * 5000]}, 413, "at most 128 images"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_rest_request_is_explained(server, body, status, message):
    code, answer = server.request(REST, body if isinstance(body, str) else json.dumps(body))
    assert code == status and message in answer["error"]


def test_only_the_served_name_and_version_are_found(server):
    for path in ("/v1/models/model", "/v1/models/model/versions/1"):
        (entry,) = server.request(path)[1]["model_version_status"]
        assert (entry["version"], entry["state"]) == ("1", "AVAILABLE")
        assert server.request(f"{path}:predict", json.dumps({"inputs": [b64(FILES[0])]}))[0] == 200
    for path, body, message in (
        ("x", None, "Could not find any versions of model x"),
        ("model/versions/2", None, "Could not find version 2 of model model"),
        ("x:predict", "{}", "Servable not found for request: Latest(x)"),
        ("model/versions/2:predict", "{}", "Servable not found for request: Specific(model, 2)"),
    ):
        assert server.request(f"/v1/models/{path}", body) == (404, {"error": message})


@pytest.mark.parametrize(
    "path", ["/setup.cfg", "/../guards.py", "/%2e%2e/guards.py", "/index.html"]
)
def test_no_file_is_served_by_its_path(server, path):
    assert server.request(path)[0] == 404 and b"<h1>" in server.request("/")[1]


def test_a_foreign_host_is_refused(server):
    for host in ("localhost:1", "[::1]:8501", "127.0.0.1", "proxy.TEST"):
        assert server.request("/", Host=host)[0] == 200
    for host in (
        "other.test",
        "127.0.0.1.other.test",
        "localhost.other.test",
        "192.0.2.1",
        "[",
        "",
    ):
        assert server.request("/", Host=host)[0] == 403


def test_a_write_from_another_origin_is_refused(server):
    assert server.request("/predict", FILES[0], Origin=server.url)[0] == 200
    for origin in ("http://other.test", "http://127.0.0.1:1", "null"):
        assert server.request("/predict", FILES[0], Origin=origin)[0] == 403


def test_a_body_past_the_limit_is_refused_whether_declared_or_not(server):
    with server.begin("/predict", MAX_BODY_BYTES + 1) as connection:
        assert response_on(connection)[0] == 413  # before any of it was sent
    assert server.request("/predict", iter([bytes(MAX_BODY_BYTES // 2)] * 3))[0] == 413
    assert server.request("/predict", FILES[0].ljust(MAX_BODY_BYTES, b"\0"))[0] == 200


def test_stalled_uploads_are_bounded_in_memory_and_in_time(monkeypatch):
    monkeypatch.setattr(guards, "UPLOAD_SECONDS", 0.2)
    monkeypatch.setattr(guards, "_LINGER_SECONDS", 0)
    app = guards.guarded_app([], AllowedHosts(), max_body=10)
    scope = {"type": "http", "method": "POST", "headers": [(b"host", b"localhost")]}

    async def stalled():
        incoming, sent = asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": bytes(10), "more_body": True})
        await app(scope, incoming.get, sent.put)
        return sent.get_nowait()["status"]

    async def ten():
        return Counter(await asyncio.gather(*(stalled() for _ in range(10))))

    assert asyncio.run(ten()) == asyncio.run(ten()) == {408: 8, 503: 2}


def test_a_server_for_other_machines_says_so(monkeypatch, capsys):
    class EveryAddress:
        def getsockname(self):
            return "0.0.0.0", 8501

    monkeypatch.setattr(listening, "_listen", lambda *_: EveryAddress())
    monkeypatch.setattr(listening.uvicorn.Server, "run", lambda *_: None)
    monkeypatch.setattr(listening.signal, "signal", lambda *_: None)
    public = listening.Server("0.0.0.0", 8501)
    public.run([], "ready")
    assert "other machines can reach" in capsys.readouterr().err
    assert "192.0.2.1:8501" in public._hosts and socket.gethostname() in public._hosts
    assert "other.test" not in public._hosts


def test_it_listens_on_loopback_alone_and_starts_without_a_framework(server):
    process = pytest.importorskip("psutil").Process(server.process.pid)
    assert {x.laddr.ip for x in process.net_connections() if x.status == "LISTEN"} == {"127.0.0.1"}
    assert "Warning" not in server.greeting
    libraries = " ".join(region.path for region in process.memory_maps())
    assert "onnxruntime" in libraries and "tensorflow" not in libraries


def test_mistakes_in_the_command(server, cli):
    for options, message in (
        (["--port", server.port], "already in use"),
        (["--port", 70000], "from 0 to 65535"),
        (["--host", ""], "Give a host"),
        (["--name", "a/b"], "--name"),
    ):
        status, _, errors = cli("serve", "-m", MODEL, *options)
        assert status == 1 and message in errors and errors.count("\n") == 1


def test_items_that_arrive_together_share_a_batch_and_fail_alone():
    batches = []

    def run(batch):
        time.sleep(0 if batches else 0.5)  # the others become ready meanwhile
        batches.append(batch)
        return [1 / (x - 3) for x in batch]

    async def six_requests():
        batcher = Batcher(lambda item: 12 // item, run, batch_size=4, capacity=6)
        return await asyncio.gather(*(batcher.submit([x]) for x in (1, 2, 0, 3, 4, 6)))

    results = [x if isinstance(x, float) else type(x) for (x,) in asyncio.run(six_requests())]
    assert results == [1 / 9, 1 / 3, ZeroDivisionError, 1.0, ZeroDivisionError, -1.0]
    assert 1 < max(map(len, batches)) <= 4


# The model answers only once a file exists, so that requests stay in the queue.
HELD_MODEL = """
import os, sys, time
from keras_convnets.inference.predictors.onnx_predictor import OnnxPredictor
from keras_convnets_cli.main import main
gate, run = sys.argv.pop(1), OnnxPredictor.run
def held(self, crops):
    while crops.any() and not os.path.exists(gate):
        time.sleep(0.01)
    return run(self, crops)
OnnxPredictor.run = held
main()
"""


def test_a_full_queue_gets_503_and_sigterm_finishes_what_has_begun(expected, tmp_path):
    gate, over_half = tmp_path / "gate", MAX_QUEUED_IMAGES // 2 + 1
    body = json.dumps({"instances": [b64(FILES[0])] * over_half})
    with (
        ThreadPoolExecutor() as pool,
        running(gate, "serve", "-m", MODEL, program=("-c", HELD_MODEL)) as held,
    ):
        requests = as_completed([pool.submit(held.request, REST, body) for _ in range(2)])
        assert next(requests).result()[0] == 503
        with held.begin("/predict", len(FILES[1]), extra="Expect: 100-continue\r\n") as upload:
            assert upload.recv(100).startswith(b"HTTP/1.1 100")
            held.process.terminate()
            with pytest.raises(ConnectionError):
                for _ in range(600):
                    held.request("/")
                    time.sleep(0.05)
            gate.touch()
            upload.sendall(FILES[1])
            assert_same(response_on(upload)[1], expected[1])
        assert len(next(requests).result()[1]["predictions"]) == over_half
        held.process.wait(60)


@pytest.mark.parametrize(
    ("models", "url"),
    [
        (["model.tflite", "model.onnx"], "model/versions/1"),
        pytest.param(["run/model.keras"], "run/versions/1", marks=pytest.mark.slow),
        pytest.param(["served"], "served/versions/7", marks=pytest.mark.slow),
    ],
)
def test_any_model_is_served(models, url, tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "models")
    (folder / "served/1").rename(folder / "served/7")
    paths = [folder / name for name in models]
    with running("serve", *(f"--model={path}" for path in paths)) as started:
        assert_same(
            started.request("/predict", FILES[0])[1], kc.predict(paths, FILES[0])[0].to_dict()
        )
        assert started.request(f"/v1/models/{url}")[0] == 200


@pytest.mark.slow
def test_5000_mixed_requests_get_their_own_answers_in_flat_memory(server, expected):
    process, oversized = pytest.importorskip("psutil").Process(server.process.pid), bytes(1 << 20)

    def send(number):
        index = number * 7 // 10 % len(FILES)
        file, fault = FILES[index], number // 10 % 3 if number % 10 == 0 else None
        if fault == 0:
            assert server.request("/predict", file[: len(file) // 2])[0] == 400
        elif fault == 1:
            with server.begin("/predict", MAX_BODY_BYTES + 1, oversized) as connection:
                assert response_on(connection)[0] == 413
        elif fault == 2:
            server.begin("/predict", 2 * len(oversized), oversized).close()
        elif number % 2:
            assert_same(server.request("/predict", file)[1], expected[index])
        else:
            (row,) = server.request(REST, json.dumps({"instances": [b64(file)]}))[1]["predictions"]
            top = expected[index]["top"]
            assert row["answer"] == (expected[index]["answer"] or "")
            assert row["scores"] == pytest.approx([x["probability"] for x in top], abs=1e-5)

    memory, descriptors = [], []
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, 5000, 1000):
            list(pool.map(send, range(start, start + 1000)))
            memory.append(process.memory_info().rss / 1e6)
            descriptors.append(process.num_fds())
    print(f"MB after each thousand: {np.round(memory, 1)}")
    # Keeping the dropped uploads alone would cost 130 MB.
    assert memory[-1] - memory[0] < 15 and descriptors[-1] <= descriptors[0] + 8
