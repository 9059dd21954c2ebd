import base64
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensorflow as tf
import yaml
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    message_factory,
    text_format,
    wrappers_pb2,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2, prediction_service_pb2_grpc
from tensorflow_serving.config import model_server_config_pb2

import keras_convnets as kc
from keras_convnets.deployment.serving_graph.resizing import cut
from keras_convnets.runtime import kernels
from tests.support import (
    ROOT,
    QuietHandler,
    load_script,
    pattern,
    probabilities,
    run_python,
    serving,
    small,
)

client = load_script(ROOT / "saved_models/client.py")


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return kc.export(trained, tmp_path_factory.mktemp("served")).path


def session_of(folder):
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        signature = tf.compat.v1.saved_model.loader.load(
            session, ["serve"], str(folder)
        ).signature_def["serving_default"]
    for tensor in (*signature.inputs.values(), *signature.outputs.values()):
        assert tensor.tensor_shape.dim[0].size == -1
    fetches = {name: tensor.name for name, tensor in signature.outputs.items()}
    return lambda files: session.run(fetches, {signature.inputs["image_bytes"].name: files})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for seed, suffix in enumerate(("jpg", "png", "webp", "gif", "bmp")):
        Image.fromarray(pattern(50 + 90 * seed, 310 - 60 * seed, seed)).save(
            folder / f"{seed}.{suffix}"
        )
    return sorted(folder.iterdir())


WITHOUT_THE_PACKAGE = """
import json, sys, tensorflow as tf
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    graph = tf.compat.v1.saved_model.loader.load(session, ["serve"], sys.argv[1])
    signature = graph.signature_def["serving_default"]
    files = [open(path, "rb").read() for path in sys.argv[2:]]
    fetches = [signature.outputs[name].name for name in ("labels", "probabilities")]
    labels, found = session.run(fetches, {signature.inputs["image_bytes"].name: files})
assert "keras_convnets" not in sys.modules
print(json.dumps([[row[0].decode() for row in labels], found.tolist()]))
"""


@pytest.mark.parametrize("python", ["this", pytest.param("SERVING_PYTHON", marks=pytest.mark.slow)])
def test_the_session_loader_gives_predicts_answers_without_the_package(
    python, exported, trained, files
):
    interpreter = sys.executable if python == "this" else os.environ.get(python)
    if not interpreter:
        pytest.skip(f"needs {python}, a Python with TensorFlow 2.20")
    labels, found = json.loads(
        run_python(WITHOUT_THE_PACKAGE, exported, *files, python=interpreter)
    )
    expected = kc.predict(trained, files)
    assert labels == [prediction.label for prediction in expected]
    np.testing.assert_allclose(found, probabilities(expected), atol=0.01)


def test_image_variants_in_one_merged_batch(exported, trained, shared, photos, tmp_path):
    kinds = load_script(shared / "tools/image_variants.py").write_variants(photos[30], tmp_path)
    paths = [tmp_path / name for name in kinds]
    answer = session_of(exported)([path.read_bytes() for path in paths])
    served = answer["error"] == b""
    assert served.sum() >= 32
    assert not answer["probabilities"][~served].any() and set(answer["labels"][~served].flat) == {
        b""
    }
    expected = kc.predict(trained, [path for path, ok in zip(paths, served, strict=True) if ok])
    np.testing.assert_allclose(answer["probabilities"][served], probabilities(expected), atol=0.01)


def test_only_a_gifs_first_frame_reaches_the_decoder(exported):
    frames = [Image.fromarray(pattern(40, 50, seed)) for seed in range(2)]
    still, animated = io.BytesIO(), io.BytesIO()
    frames[0].save(still, "GIF")
    frames[0].save(animated, "GIF", save_all=True, append_images=frames[1:], comment="x" * 600)
    # Frames of 4 gigapixels each, which the decoder would fail on if it came to them.
    huge = b"," + bytes(4) + b"\xff" * 4 + b"\0\x08\x01\0\0"
    endless = still.getvalue()[:-2] + b"\1x" * 60_000 + b"\0;"  # blocks of one byte
    bodies = [still.getvalue(), animated.getvalue(), still.getvalue()[:-1] + huge * 1000 + b";"]
    answer = session_of(exported)([*bodies, endless])
    assert list(map(bool, answer["error"])) == [False, False, False, True]
    np.testing.assert_allclose(answer["probabilities"][1:3], answer["probabilities"][[0, 0]], 1e-4)


def test_every_optimiser_of_the_graph_succeeds(exported, files, capfd):
    assert session_of(exported)([files[0].read_bytes()])["error"] == [b""]
    assert "meta_optimizer" not in capfd.readouterr().err


@pytest.mark.slow
def test_large_kernels_stay_variables_that_no_convolution_reads(monkeypatch, tmp_path):
    monkeypatch.setattr(kernels, "_LEAST_WEIGHTS_FOR_A_PRODUCT", 100_000)
    path = kc.export(small(kc.VGG11, side=64), tmp_path, protocol="dense").path  # which checks it
    stored = tf.train.list_variables(str(path / "variables/variables"))
    assert sorted(shape for _, shape in stored if shape) == [[1, 1, 512, 512], [2, 2, 64, 512]]
    assert b"ExtractImagePatches" in (path / "saved_model.pb").read_bytes()


@pytest.mark.slow
def test_versions_count_up_and_each_weight_is_stored_once(tmp_path):
    model = small(kc.VGG11, width=0.5)
    (tmp_path / "9").mkdir()
    (tmp_path / "9/saved_model.pb").touch()
    result = kc.export(model, tmp_path, protocol="dense+150-crop")
    assert result.path == tmp_path / "10"
    assert result.bytes < 1.1 * 4 * model.count_params()


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["144-crop", "dense"])
def test_a_baked_ensemble_equals_predict(protocol, trained, files, tmp_path):
    members = [trained, small(kc.VGG11, side=64, classes=["upright", "bottom", "top"])]
    path = kc.export(members, tmp_path, protocol=protocol).path
    expected = probabilities(kc.predict(members, files, protocol=protocol))
    answer = session_of(path)([*(file.read_bytes() for file in files), b"junk"])
    np.testing.assert_allclose(answer["probabilities"][:-1], expected, atol=0.005)
    assert answer["error"][-1]
    np.testing.assert_allclose(probabilities(kc.predict(tmp_path, files)), expected, atol=0.005)
    with pytest.raises(kc.UserError, match="built in"):
        kc.predict(tmp_path, files, protocol="10-crop")


def test_the_warm_up_request_runs(exported):
    (record,) = tf.data.TFRecordDataset(exported / "assets.extra/tf_serving_warmup_requests")
    request = prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request
    assert request.model_spec.signature_name == "serving_default"
    assert session_of(exported)(tf.make_ndarray(request.inputs["image_bytes"]))["error"] == [b""]


def batching_parameters():
    """tensorflow-serving-api omits this message; the fields are session_bundle_config.proto's."""
    file = descriptor_pb2.FileDescriptorProto(
        name="batching.proto", dependency=[wrappers_pb2.DESCRIPTOR.name]
    )
    message = file.message_type.add(name="BatchingParameters")
    fields = {
        "max_batch_size": "Int64Value",
        "batch_timeout_micros": "Int64Value",
        "max_enqueued_batches": "Int64Value",
        "num_batch_threads": "Int64Value",
        "enable_large_batch_splitting": "BoolValue",
        "max_execution_batch_size": "Int64Value",
    }
    for number, (name, kind) in enumerate(fields.items(), 1):
        message.field.add(name=name, number=number, type_name=f".google.protobuf.{kind}")
    descriptor = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(descriptor.message_types_by_name["BatchingParameters"])()


def test_the_configuration_files_parse():
    folder = ROOT / "saved_models"
    config = text_format.Parse(
        (folder / "models.config").read_text(), model_server_config_pb2.ModelServerConfig()
    )
    assert config.model_config_list.config[0].base_path == "/models/flowers"
    batching = text_format.Parse((folder / "batching.config").read_text(), batching_parameters())
    assert batching.enable_large_batch_splitting.value and batching.max_batch_size.value > 17


@pytest.mark.parametrize(("name", "merges"), [("compose", False), ("compose.batching", True)])
def test_requests_are_merged_only_by_choice_and_the_server_waits_as_the_client_does(name, merges):
    folder = ROOT / "saved_models"
    flags = yaml.safe_load((folder / f"{name}.yaml").read_text())["services"]["serving"]["command"]
    assert ("--enable_batching" in flags) == merges
    assert f"--rest_api_timeout_in_ms={1000 * client.TIMEOUT_SECONDS}" in flags
    assert all((folder / flag.split("/models/")[1]).is_file() for flag in flags if "/" in flag)


def test_the_clients_against_mock_endpoints(exported, trained, files):
    ask = session_of(exported)

    class Rest(QuietHandler):
        def do_POST(self):
            assert self.path == "/v1/models/m:predict"
            (instance,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))[
                "instances"
            ]
            row = {k: v.tolist()[0] for k, v in ask([base64.b64decode(instance["b64"])]).items()}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"predictions": [row]}, default=bytes.decode).encode())

    class Rpc(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            outputs = ask(tf.make_ndarray(request.inputs["image_bytes"]))
            return predict_pb2.PredictResponse(
                outputs={k: tf.make_tensor_proto(v) for k, v in outputs.items()}
            )

    server = grpc.server(ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Rpc(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with serving(".", Rest) as url:
        check_clients(url.removeprefix("http://"), f"127.0.0.1:{port}", trained, files[1])
    server.stop(0)


def check_clients(rest_address, grpc_address, model, file):
    for ask, address in ((client.ask_rest, rest_address), (client.ask_grpc, grpc_address)):
        assert ask(address, "m", file.read_bytes())["labels"][0] == kc.predict(model, file)[0].label
        assert "unsupported format" in ask(address, "m", b"junk")["error"]


@pytest.mark.skipif(
    not shutil.which("tensorflow_model_server"), reason="needs TF Serving on the PATH"
)
def test_a_real_server(exported, trained, files):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        rest, rpc = a.getsockname()[1], b.getsockname()[1]
    command = [
        "tensorflow_model_server",
        f"--port={rpc}",
        f"--rest_api_port={rest}",
        "--model_name=m",
    ]
    command += [f"--model_base_path={exported.parent}", "--enable_batching"]
    with subprocess.Popen(
        [*command, f"--batching_parameters_file={ROOT}/saved_models/batching.config"]
    ) as server:
        try:
            for _ in range(120):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", rest)) == 0:
                        break
                time.sleep(0.5)
            check_clients(f"127.0.0.1:{rest}", f"127.0.0.1:{rpc}", trained, files[1])
        finally:
            server.kill()


SIDES = st.integers(1, 90)
resized_in_graph = tf.function(
    lambda image, size: cut(image, (size[0], size[1]), tf.concat([[0, 0], size], 0)),
    input_signature=[tf.TensorSpec((None, None, 3), tf.uint8), tf.TensorSpec([2], tf.int32)],
    autograph=False,
)


@settings(max_examples=200)
@given(SIDES, SIDES, SIDES, SIDES)
def test_the_graph_resizes_exactly_as_pillow_does(height, width, new_height, new_width):
    pixels = np.random.default_rng(0).integers(0, 256, (3 * height, 2 * width, 3), np.uint8)
    expected = Image.fromarray(pixels).resize((new_width, new_height), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(resized_in_graph(pixels, [new_height, new_width]), expected)
