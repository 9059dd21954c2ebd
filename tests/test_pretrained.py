import csv
import dataclasses
import hashlib
import pickle
import shutil
from pathlib import Path

import h5py
import huggingface_hub.constants
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf

import keras_convnets as kc
from keras_convnets.core.specs import ImageSpec
from keras_convnets.data.images.geometry import decode_for, own_view
from keras_convnets.models.pretrained import catalog, download, loading
from keras_convnets.models.pretrained.legacy_pth import read_legacy_pth
from keras_convnets.models.registry import BUILDERS
from tests.support import CLASSES, QuietHandler, onnx_session, patterns, randomise, serving, small

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def crops(photos):
    return np.stack(
        [own_view(decode_for(photo, ImageSpec()).image, ImageSpec()) for photo in photos[:2]]
    )


class Hub(QuietHandler):
    """Any repository's files, with the headers that the Hugging Face client reads."""

    def translate_path(self, path):
        return str(Path(self.directory, path.rpartition("/")[2]))

    def end_headers(self):
        file = Path(self.translate_path(self.path))
        if file.exists():
            with file.open("rb") as content:
                self.send_header("ETag", hashlib.file_digest(content, "sha256").hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
        super().end_headers()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serve a stand-in for a weight set from loopback. `write` makes its file."""
    (tmp_path / "site").mkdir()
    monkeypatch.setenv("KERAS_CONVNETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)  # loopback is allowed
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 2**31)  # as some set it
    with serving(tmp_path / "site", Hub) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

        def serve(name, write, **changes):
            real = catalog.find_weight_set(name)
            file = tmp_path / "site" / real.filename
            write(file)
            digest = real.digest and f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"
            location = real.location if real.on_hub else url
            record = dataclasses.replace(
                real, **{"digest": digest, "location": location, "revision": None, **changes}
            )
            monkeypatch.setattr(loading, "WEIGHT_SETS", [record])
            return record

        yield serve
    shutil.rmtree(tmp_path)  # a VGG's file and its download come to a gigabyte


def assert_same_logits(model, images, expected):
    assert abs(model(images).numpy() - expected).max() < 1e-4 * abs(expected).max()


def torch_logits(model, images, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    import torch

    with torch.no_grad():
        return model.eval()(
            torch.tensor((images / 255 - mean) / std).float().permute(0, 3, 1, 2)
        ).numpy()


def with_random_statistics(model):
    import torch

    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            torch.nn.init.kaiming_uniform_(tensor)
        elif tensor.ndim == 1:
            tensor.uniform_(*((0.7, 1.3) if name.endswith(("weight", "var")) else (-0.2, 0.2)))
    return model


@slow
@pytest.mark.parametrize(
    "network", [r.network for r in catalog.WEIGHT_SETS if r.publisher == "timm"]
)
def test_timm_vggs(network, publish, crops):
    import safetensors.torch
    import timm
    import torch

    with torch.device("meta"):  # timm's own random weights would be thrown away
        empty = timm.create_model(network.replace("-", "_"))
    theirs = with_random_statistics(empty.to_empty(device="cpu"))
    publish(network, lambda file: safetensors.torch.save_file(theirs.state_dict(), file))
    ours = BUILDERS[network](weights="imagenet", classifier_activation=None)
    assert_same_logits(ours, crops, torch_logits(theirs, crops))


@slow
def test_torchvisions_vgg_from_a_local_file_at_another_size(crops, tmp_path):
    import torch
    import torchvision

    theirs = with_random_statistics(torchvision.models.vgg11_bn(init_weights=False))
    torch.save(theirs.state_dict(), tmp_path / "vgg.pth")
    options = {"weights": tmp_path / "vgg.pth", "batch_norm": True, "classifier_activation": None}
    for images in (crops, crops[:, :160, :100]):
        assert_same_logits(
            kc.VGG11(**options, input_shape=images.shape[1:]), images, torch_logits(theirs, images)
        )


@slow
def test_torchvisions_googlenet(publish, crops):
    import torch
    import torchvision

    theirs = with_random_statistics(
        torchvision.models.GoogLeNet(transform_input=True, init_weights=False)
    )
    publish(
        "googlenet-bn",
        lambda file: torch.save(theirs.state_dict(), file, _use_new_zipfile_serialization=False),
    )
    options = {"variant": "bn", "weights": "imagenet", "classifier_activation": None}
    for images in (crops, crops[:, :150, :101]):
        assert_same_logits(
            kc.GoogLeNet(**options, input_shape=images.shape[1:]),
            images,
            torch_logits(theirs, images),
        )
    assert len(kc.GoogLeNet(**options, aux_heads=True, classes=5).outputs) == 3


@slow
def test_an_early_torch_file_is_read_exactly_and_runs_no_code(tmp_path):
    import torch

    path, values = tmp_path / "early.pth", torch.rand(4, 6)
    state = {
        "whole": torch.nn.Parameter(values),
        "view": values[1:, ::2].T,
        "count": torch.tensor(3),
    }
    torch.save({"model": state, "epoch": 2}, path, _use_new_zipfile_serialization=False)
    for name, array in read_legacy_pth(path)["model"].items():
        np.testing.assert_array_equal(array, state[name].detach())
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(kc.UserError, match="cut short"):
        kc.VGG11(weights=path)
    torch.save(torch.nn.Linear(2, 2), path, _use_new_zipfile_serialization=False)
    with pytest.raises(kc.UserError, match="more than tensors"):
        kc.VGG11(weights=path)


@slow
def test_a_pickle_is_never_executed(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    (tmp_path / "trap.pth").write_bytes(pickle.dumps(Trap(), protocol=2))
    with pytest.raises(kc.UserError, match="read safely"):
        kc.VGG16(weights=tmp_path / "trap.pth")
    assert not (tmp_path / "sprung").exists()


@slow
@pytest.mark.parametrize("name", ["VGG16", "VGG19"])
def test_oxfords_vggs(name, publish, crops):
    theirs = randomise(getattr(keras.applications, name)(weights=None, classifier_activation=None))
    for layer in (layer for layer in theirs.layers if layer.weights):
        layer.kernel.assign(layer.kernel * 1.3)

    def write(path):  # as Keras 1 and 2 wrote it
        with h5py.File(path, "w") as file:
            file.attrs["layer_names"] = np.array([layer.name for layer in theirs.layers], "S")
            for layer in theirs.layers:
                group, keys = (
                    file.create_group(layer.name),
                    [f"{layer.name}_{k}_1:0" for k in "Wb"[: len(layer.weights)]],
                )
                group.attrs["weight_names"] = np.array(keys, "S")
                group.update(zip(keys, layer.get_weights(), strict=True))

    record = publish(f"{name.lower()}.oxford", write)
    expected = theirs(keras.applications.vgg16.preprocess_input(crops.astype("float32"))).numpy()
    assert_same_logits(
        getattr(kc, name)(weights="oxford", classifier_activation=None), crops, expected
    )
    theirs.load_weights(download.local_path(record))  # so Keras agrees that this is the format


def caffe_googlenet():
    """The zoo's graph from the onnx wheel, with random weights and Caffe's rounding."""
    model = onnx.load(
        Path(onnx.__file__).parent / "backend/test/data/light/light_inception_v1.onnx"
    )
    graph, rng = model.graph, np.random.default_rng(0)
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in list(graph.node):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "ConstantOfShape":
            shape = tensors.pop(node.input[0])
            fan_in = 1024 if "classifier" in node.output[0] else np.prod(shape[1:]) + 10
            tensors[node.output[0]] = rng.normal(0, np.sqrt(2 / fan_in), shape).astype("float32")
            graph.node.remove(node)
        elif node.op_type == "MaxPool" and attributes["strides"].ints == [2, 2]:
            attributes["pads"].ints[:] = [0, 0, 1, 1]
        elif node.op_type == "AveragePool":
            attributes["pads"].ints[:] = [0, 0, 0, 0]
    graph.node[-1].op_type = "Identity"
    (data,) = (value for value in graph.input if value.name == "data_0")
    values = [onnx.numpy_helper.from_array(array, name) for name, array in tensors.items()]
    graph = onnx.helper.make_graph(graph.node, "googlenet", [data], graph.output, values)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=7)


def test_bvlcs_googlenet_against_onnx_runtime(publish, crops):
    reference = caffe_googlenet()
    publish("googlenet", lambda file: onnx.save(reference, file))
    session = onnx_session(reference.SerializeToString())
    caffe_input = (crops[..., ::-1] - np.float32([104, 117, 123])).transpose(0, 3, 1, 2)
    expected = np.concatenate([session.run(None, {"data_0": x[None]})[0] for x in caffe_input])
    model = kc.GoogLeNet(weights="imagenet", classifier_activation=None)
    assert_same_logits(model, crops, expected)
    assert kc.class_names(model)[0] == "n01440764"


@pytest.mark.parametrize("name", ["googlenet", "googlenet-bn"])
def test_a_wrong_download_is_not_kept_and_the_message_says_where_to_put_the_file(
    name, publish, tmp_path
):
    record = publish(name, lambda file: file.write_bytes(b"weights"), digest="sha256:0123")
    for _ in range(2):
        with pytest.raises(kc.UserError, match="not 0123") as caught:
            download.fetch(record)
    assert f"Download {record.url} and save it as {download.local_path(record)}" in str(
        caught.value
    )
    assert not download.local_path(record).exists()


@pytest.mark.parametrize("name", ["vgg11", "googlenet-bn"])
def test_a_download_is_cached(name, publish, tmp_path):
    record = publish(name, lambda file: file.write_bytes(b"weights"))
    download.fetch(record)
    (tmp_path / "site" / record.filename).unlink()
    assert download.fetch(record).read_bytes() == b"weights"


@pytest.mark.parametrize(
    ("name", "method", "status"),
    [("vgg11", "do_HEAD", 429), ("vgg11", "do_GET", 503), ("googlenet-bn", "do_GET", 502)],
)
def test_a_busy_server_is_asked_again(name, method, status, publish, monkeypatch):
    record, refusals = publish(name, lambda file: file.write_bytes(b"weights")), [status]
    answer = getattr(Hub, method)
    monkeypatch.setattr(
        Hub, method, lambda self: self.send_error(refusals.pop()) if refusals else answer(self)
    )
    assert download.fetch(record).read_bytes() == b"weights" and not refusals


@pytest.mark.parametrize("name", ["vgg16", "googlenet"])
def test_a_pinned_download_outlasts_the_hub_clients_own_retries(name, publish, monkeypatch):
    record, our_waits = publish(name, lambda file: file.write_bytes(b"weights")), []
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(download._from_hub.retry, "sleep", our_waits.append)
    head = Hub.do_HEAD
    monkeypatch.setattr(Hub, "do_HEAD", lambda x: head(x) if our_waits else x.send_error(429))
    assert download.fetch(record).read_bytes() == b"weights" and len(our_waits) == 1


@pytest.fixture
def narrow_vgg16(publish):
    """Published as timm's file is: the convolutions first, and a far larger head after them."""
    import safetensors.numpy

    rng, state, inputs = np.random.default_rng(0), {"head.fc.weight": np.ones((9, 2**18), "f")}, 3
    widths = [4] * 4 + [8] * 3 + [16] * 6
    for index, width in zip((0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28), widths, strict=True):
        state[f"features.{index}.weight"] = rng.random((width, inputs, 3, 3), "f")
        state[f"features.{index}.bias"], inputs = np.zeros(width, "f"), width
    content = safetensors.numpy.save(state)
    size = len(content) - state["head.fc.weight"].nbytes
    body = catalog.Prefix(size, f"sha256:{hashlib.sha256(content[:size]).hexdigest()}")
    record = publish("vgg16", lambda file: file.write_bytes(content), body=body)
    return record, state["features.28.weight"].transpose(2, 3, 1, 0)


def last_kernel():
    model = kc.VGG16(weights="imagenet", width=1 / 32, head="stages", classes=2)
    return model.get_layer("block5_conv3").kernel.numpy()


def test_a_model_without_the_dense_head_fetches_only_the_convolutions(
    narrow_vgg16, tmp_path, monkeypatch
):
    (record, expected), asked, get = narrow_vgg16, [], Hub.do_GET
    monkeypatch.setattr(Hub, "do_GET", lambda x: asked.append(x.headers["Range"]) or get(x))
    for _ in range(2):
        np.testing.assert_array_equal(last_kernel(), expected)
    (kept,) = (tmp_path / "cache/weights").iterdir()
    assert asked == [f"bytes=0-{record.body.size - 1}"] and kept.stat().st_size == record.body.size
    kept.write_bytes(kept.read_bytes()[:-1] + b"?")
    np.testing.assert_array_equal(last_kernel(), expected)
    assert len(asked) == 2


def test_a_whole_copy_serves_for_its_first_part(narrow_vgg16, tmp_path):
    record, expected = narrow_vgg16
    download.fetch(record)
    (tmp_path / "site" / record.filename).unlink()
    np.testing.assert_array_equal(last_kernel(), expected)


def test_a_wrong_first_part_is_not_kept(narrow_vgg16, tmp_path):
    (tmp_path / "site/model.safetensors").write_bytes(b"a login page")
    with pytest.raises(kc.UserError, match="sha256"):
        last_kernel()
    assert not list(tmp_path.glob("cache/weights/*"))


@pytest.mark.parametrize("file", ["m.keras", "m.weights.h5"])
def test_own_files_load_by_name_with_or_without_heads(file, tmp_path):
    source, images = small(kc.GoogLeNet), patterns(2, 32)
    (source.save if file == "m.keras" else source.save_weights)(tmp_path / file)
    same = kc.GoogLeNet(weights=tmp_path / file, width=0.125, classes=CLASSES)
    np.testing.assert_allclose(same(images), source(images)[0], atol=1e-6)
    assert kc.GoogLeNet(weights=tmp_path / file, width=0.125, classes=7).output_shape == (None, 7)


@pytest.mark.parametrize(
    ("network", "options"),
    [
        ("vgg13", {}),
        ("vgg11-lrn", {}),
        ("vgg11-bn", {}),
        ("googlenet", {}),
        ("vgg11", {"width": 0.25}),
    ],
)
def test_weights_of_another_variant_say_what_they_fit(network, options, run):
    with pytest.raises(kc.UserError, match=r"They are for vgg11 at width 0\.125"):
        BUILDERS[network](weights=run, **{"width": 0.125, **options})


@slow
def test_the_real_vgg16_equals_timm(vgg16, crops):
    import timm

    expected = torch_logits(timm.create_model("vgg16.tv_in1k", pretrained=True), crops)
    assert_same_logits(kc.VGG16(weights="imagenet", classifier_activation=None), crops, expected)
    assert kc.predict(vgg16, crops[0])[0].label == "tench"
    base = kc.VGG16(weights="imagenet", include_top=False)
    np.testing.assert_allclose(
        base(crops), kc.extract_features(vgg16, tf.constant(crops), "block5_pool"), atol=1e-4
    )


@slow
@pytest.mark.parametrize(
    ("column", "options"), [("center", {}), ("dense256", {"protocol": "dense", "scales": [256]})]
)
def test_the_real_vgg16_gives_timms_classes(column, options, vgg16, shared):
    rows = list(
        csv.DictReader((shared / "data/imagenet-sample-timm-vgg16.csv").read_text().splitlines())
    )
    rows = rows[:: 1 if column == "center" else 4]  # dense takes four times as long
    results = kc.predict(
        vgg16, [shared / "data/imagenet-sample" / row["file"] for row in rows], **options
    )
    agreed = sum(
        result.top[0].name == row[f"{column}_class"]
        for result, row in zip(results, rows, strict=True)
    )
    print(f"{column}: {agreed} of {len(rows)}")
    assert agreed >= 0.98 * len(rows) and len(rows) - agreed <= 2
