"""The page in Chromium: behind `serve`, and on its own with onnxruntime-web."""

import base64
import io
import os
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import keras_convnets as kc
from keras_convnets.core.outputs import Kind
from keras_convnets.core.specs import Classes, ImageSpec
from keras_convnets.data.images.geometry import decode_for, own_view
from keras_convnets.deployment.saved_model_writer import encoded
from keras_convnets.inference.manifest import MANIFEST_NAME, Manifest
from tests.browser import browser, chromium  # noqa: F401
from tests.servers import running
from tests.support import ROOT, pattern, serving, shape_image

# ruff: noqa: F811  (the fixtures are imported)
pytestmark = pytest.mark.slow

STATIC = ROOT / "keras_convnets/web/static"
RUNTIME_FILES = ("ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm")
MARKUP = ["<img src=x onerror=alert(1)>", "</script><b>&amp;", "Größe" * 30]
FILE = "new File([Uint8Array.from(atob(args[0]), (x) => x.charCodeAt(0))], '<i>a</i>')"


def text_of(file):
    return base64.b64encode(file).decode()


def with_outputs(source, target, **changes):
    model = onnx.load(source)
    manifest = Manifest.from_json(model.metadata_props[-1].value)
    manifest = replace(manifest, outputs=replace(manifest.outputs, **changes))
    onnx.helper.set_model_props(model, {"other": "", MANIFEST_NAME: manifest.to_json()})
    onnx.save(model, target)
    return target


@pytest.fixture(scope="module")
def model(solved_run, tmp_path_factory):
    path = kc.export(solved_run, tmp_path_factory.mktemp("export") / "model.onnx").path
    return with_outputs(path, path, classes=Classes.named(MARKUP))


@contextmanager
def site(model, folder):
    if "ONNXRUNTIME_WEB" not in os.environ:
        pytest.skip("needs ONNXRUNTIME_WEB, the folder of that npm package")
    shutil.copytree(STATIC, folder)
    for name in RUNTIME_FILES:
        shutil.copy(Path(os.environ["ONNXRUNTIME_WEB"], "dist", name), folder)
    if model:
        shutil.copy(model, folder / "model.onnx")
    with serving(folder) as url:
        yield url


@pytest.fixture(scope="module", params=["serve", "on the device"])
def url(request, model, tmp_path_factory):
    if request.param == "serve":
        with running("serve", "-m", model) as server:
            yield server.url
    else:
        with site(model, tmp_path_factory.mktemp("page") / "site") as address:
            yield address


def drop(browser, file):
    """Return the answer and the error that the page then shows."""
    script = f"""
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add({FILE});
        document.body.dispatchEvent(new DragEvent("drop", {{ dataTransfer, bubbles: true }}));"""
    browser.run(script, text_of(file))
    return shown(browser)


def shown(browser):
    browser.wait_for(lambda: any(browser.texts("#answer, #error")))
    return browser.texts("#answer, #error")


def test_a_chosen_photo_gets_predicts_answer_as_text(browser, url, model, shapes):
    for kind, folder in enumerate(sorted((shapes / "train").iterdir())):
        browser.open(url, width=390)
        browser.find("#file").send_keys(str(folder / "0.png"))
        (expected,) = kc.predict(model, folder / "0.png")
        assert shown(browser) == [expected.answer, ""] == [MARKUP[kind], ""]
        assert browser.texts("#top bdi") == [guess.label for guess in expected.top]
        percentages = [float(text[:-1]) for text in browser.texts("#top span")]
        assert percentages == pytest.approx([100 * x.probability for x in expected.top], abs=0.2)
        assert not browser.texts("#result img, #result b") and not browser.scrolls_sideways()
    loaded = browser.run("return performance.getEntriesByType('resource').map((x) => x.name)")
    assert loaded and all(name.startswith(url) for name in loaded)


def test_a_bad_file_and_then_a_strange_one_are_dropped(browser, url, model):
    browser.open(url)
    answer, error = drop(browser, b"junk")
    assert not answer and "image" in error and browser.texts("#hint") == ["<i>a</i>"]
    stripes = encoded(np.uint8(np.indices((32, 32, 3)).sum(0) % 2 * 255))
    assert kc.predict(model, stripes)[0].answer is None
    assert drop(browser, stripes) == ["Not sure", ""]


def test_the_camera_is_classified_live_and_released(browser, url):
    browser.open(url)
    browser.find("#camera").click()
    answer, error = shown(browser)
    assert answer and not error
    browser.run("[window.track] = document.querySelector('video').srcObject.getTracks()")
    browser.find("#camera").click()
    browser.wait_for(browser.find("#photo").is_displayed)
    assert browser.run("return track.readyState") == "ended" and shown(browser)[0]


def test_the_page_reads_other_exports_and_says_what_is_missing(browser, model, tmp_path):
    file, first = encoded(shape_image(0, np.random.default_rng(0))), ROOT / "tests/released/1"
    several = with_outputs(model, tmp_path / "several.onnx", kind=Kind.SEVERAL_LABELS)
    (tmp_path / "foreign.onnx").write_bytes(b"<html>")
    for number, (export, answer, error) in enumerate(
        [
            (first / "model.onnx", kc.predict(first / "model.onnx", file)[0].label, ""),
            (several, MARKUP[0], ""),
            (None, "", "Error: There is no model.onnx beside this page."),
            (
                tmp_path / "foreign.onnx",
                "",
                "Error: model.onnx was not exported by keras_convnets.",
            ),
        ]
    ):
        with site(export, tmp_path / str(number)) as url:
            browser.open(url)
            assert drop(browser, file) == [answer, error]


@pytest.mark.parametrize("protocol", ["whole", "center"])
def test_the_page_decodes_and_resizes_as_predict_does(browser, protocol):
    spec, rng = ImageSpec(crop=(32, 48), resize=37, protocol=protocol), np.random.default_rng(0)
    script = f"""
        const {{ modelInput }} = await import("./pixels.js");
        return Array.from(await modelInput({FILE}, args[1]));"""

    def difference(file):
        found = np.reshape(browser.run(script, text_of(file), spec.to_config()), (32, 48, 3))
        return abs(found - own_view(decode_for(file, spec).image, spec))

    with serving(STATIC) as url:
        browser.open(url)
        for size in [(1, 1), (32, 48), (600, 50), (20, 300), *rng.integers(5, 200, (12, 2))]:
            assert difference(encoded(rng.integers(0, 256, (*size, 3), np.uint8))).max() == 0
        assert difference(encoded(rng.integers(0, 256, (40, 60, 4), np.uint8))).max() <= 1
        for orientation in range(1, 9):
            exif, file = Image.Exif(), io.BytesIO()
            exif[0x0112] = orientation
            Image.fromarray(pattern(280, 90)).save(file, "JPEG", exif=exif)
            assert difference(file.getvalue()).max() == 0
        large = difference(encoded(pattern(1001, 1403), "JPEG"))  # which Pillow decodes at 1/8
        assert large.mean() < 0.5 and large.max() <= 3
