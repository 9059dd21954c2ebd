"""`explain` without a folder, and its heat map's coordinates."""

import io

import keras
import numpy as np
import pytest
from PIL import ExifTags, Image

import keras_convnets as kc
from keras_convnets.core.specs import ImageSpec
from tests.support import small


def brightness_detector():
    """Its second class's evidence is a pixel's brightness."""
    inputs = keras.Input((32, 32, 3))
    maps = keras.layers.Conv2D(1, 1, kernel_initializer="ones")(inputs)
    pooled = keras.layers.GlobalAveragePooling2D()(maps)
    weights = keras.initializers.Constant([[0, 0.01]])
    return keras.Model(inputs, keras.layers.Dense(2, "softmax", kernel_initializer=weights)(pooled))


@pytest.mark.parametrize("protocol", ["whole", "center"])
@pytest.mark.parametrize("shape", [(600, 1000), (1000, 999)])
def test_the_heat_lies_where_the_evidence_is_in_a_turned_and_reduced_photo(
    protocol, shape, tmp_path, monkeypatch
):
    spec = ImageSpec(crop=(32, 32), resize=40, protocol=protocol)
    monkeypatch.setattr("keras_convnets.inference.grad_cam.image_spec", lambda _: spec)
    pixels, exif = np.zeros((*shape, 3), np.uint8), Image.Exif()
    pixels[200:280, 580:660], exif[ExifTags.Base.Orientation] = 255, 6
    Image.fromarray(pixels).save(tmp_path / "photo.jpg", exif=exif)
    monkeypatch.chdir(tmp_path)
    (result,), upright = kc.explain(brightness_detector(), "photo.jpg"), kc.read_image("photo.jpg")
    heat = result.heatmap
    assert heat.shape == upright.shape[:2] == shape[::-1] and heat.min() == 0 and heat.max() <= 1
    found, expected = (np.argwhere(mask).mean(0) for mask in (heat > 0.5, upright[..., 0] > 128))
    assert abs(found - expected).max() < 6
    left, _, right, _ = result.box
    assert right - left == pytest.approx(shape[0] * (1 if protocol == "whole" else 0.8), abs=2)
    assert result.overlay is None and [path.name for path in tmp_path.iterdir()] == ["photo.jpg"]
    assert Image.open(io.BytesIO(result._repr_png_())).size == (448, 224)


def test_an_unusable_file_has_no_heat_map(tmp_path):
    (tmp_path / "empty.png").touch()
    (result,) = kc.explain(small(kc.VGG11), tmp_path / "empty.png")
    assert (result.error, result.heatmap, result._repr_png_()) == ("the file is empty", None, None)
