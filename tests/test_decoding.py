import io
import json

import cv2
import imagecodecs
import numpy as np
import pytest
import tensorflow as tf
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import keras_convnets as kc
from keras_convnets.data.images.decoding import decode
from keras_convnets.deployment.serving_graph.decoding import decode_in_graph
from tests.support import load_script, pattern, run_python

PIXELS = pattern(30, 44)


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def in_graph():
    traced = tf.function(
        lambda data: decode_in_graph(data, 512, 65535),
        input_signature=[tf.TensorSpec([], tf.string)],
        autograph=False,
    )
    return lambda data: tuple(value.numpy() for value in traced(data))


@pytest.fixture(
    scope="module", params=[0, *(pytest.param(n, marks=pytest.mark.slow) for n in (77, 150))]
)
def variants(request, shared, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    return folder, load_script(shared / "tools/image_variants.py").write_variants(
        photos[request.param], folder
    )


def test_all_ordinary_variants_are_right(variants):
    folder, expected = variants
    ordinary = {name: kind for name, kind in expected.items() if kind != "refused"}
    assert len(ordinary.keys() - {"plain.heic"}) == 36  # that one needs the extra
    for name, kind in ordinary.items():
        found = kc.read_image(folder / name)
        assert found.dtype == np.uint8 and found.shape[2] == 3
        if kind != "readable":
            reference = Image.open(folder / f"reference{'_grey' * (kind == 'grey')}.png").convert(
                "RGB"
            )
            resized = Image.fromarray(found).resize(reference.size)
            assert found.shape[1] / found.shape[0] == pytest.approx(
                reference.width / reference.height, 0.01
            )
            assert abs(np.asarray(resized, int) - np.asarray(reference)).mean() < 8, name


REFUSE_UNDER_CAP = """
import json, resource, sys, keras_convnets as kc
read = kc.read_image
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 200_000_000,) * 2)
for path in sys.argv[1:]:
    try:
        read(path)
    except kc.ImageError as error:
        print(json.dumps(str(error)))
"""


@pytest.mark.slow
def test_unusable_variants_are_refused_by_name_under_a_memory_cap(variants):
    folder, expected = variants
    paths = [str(folder / name) for name, kind in expected.items() if kind == "refused"]
    errors = map(json.loads, run_python(REFUSE_UNDER_CAP, *paths).splitlines())
    assert [error.split(": ")[0] for error in errors] == paths
    assert len(paths) == 5


def test_the_serving_graph_matches_or_refuses_every_variant(variants, in_graph):
    folder, expected = variants
    matched = 0
    for name, kind in expected.items():
        image, error = in_graph((folder / name).read_bytes())
        assert error or kind != "refused", name
        if not error:
            reference = np.asarray(decode(folder / name, 512).image, int)
            assert image.shape == reference.shape and abs(image - reference).max() <= 1, name
            matched += 1
    assert matched >= 32


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(9))
def test_orientation_equals_pillows(kind, orientation, in_graph):
    exif = Image.Exif()
    exif[0x010F], exif[0x0112], exif.endian = "maker", orientation, "<>"[orientation % 2]
    data = saved(Image.fromarray(PIXELS), kind, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    np.testing.assert_array_equal(kc.read_image(data), expected)
    np.testing.assert_array_equal(in_graph(data)[0], expected)


def unusual_files():
    image = Image.fromarray(PIXELS)
    alpha = Image.fromarray(np.dstack([PIXELS, pattern(30, 44, 1)[..., 0]]))
    deep = PIXELS.astype(np.uint16) * 257
    return {
        "1-bit png": saved(image.convert("1"), "PNG"),
        "1-bit png, colour key": saved(image.convert("1"), "PNG", transparency=0),
        "2-bit palette png": saved(image.quantize(4), "PNG", bits=2),
        "2-bit palette png, transparent": saved(image.quantize(4), "PNG", bits=2, transparency=1),
        "png, colour key": saved(image, "PNG", transparency=tuple(PIXELS[0, 0].tolist())),
        "grey alpha png": saved(alpha.convert("LA"), "PNG"),
        "soft alpha png": saved(alpha, "PNG"),
        "16-bit colour png": cv2.imencode(".png", deep)[1].tobytes(),
        "animated png": saved(image, "PNG", save_all=True, append_images=[ImageOps.invert(image)]),
        "alpha webp": saved(alpha, "WEBP"),
        "lossless webp": saved(alpha, "WEBP", lossless=True),
        "animated webp": saved(
            image, "WEBP", save_all=True, append_images=[ImageOps.invert(image)]
        ),
        "transparent gif": saved(image.quantize(8), "GIF", transparency=1),
        "palette bmp": saved(image.quantize(8), "BMP"),
        "alpha bmp": saved(alpha, "BMP"),
        "xmp orientation": saved(image, "JPEG", xmp=b'<x tiff:Orientation="6"/>'),
    }


@pytest.mark.parametrize("name", unusual_files())
def test_the_serving_graph_never_misreads(name, in_graph):
    data = unusual_files()[name]
    image, error = in_graph(data)
    assert bool(error) == (name in ("animated webp", "transparent gif", "palette bmp", "alpha bmp"))
    if not error:
        np.testing.assert_allclose(image.astype(int), kc.read_image(data), atol=1)


@given(
    kind=st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "BMP"]),
    share=st.floats(0, 0.95),
    junk=st.binary(),
)
def test_cut_files_and_junk_are_refused_without_failing_the_graph(kind, share, junk, in_graph):
    data = saved(Image.fromarray(PIXELS), kind)
    for bad in (data[: int(share * len(data))], junk):
        with pytest.raises(kc.ImageError):
            kc.read_image(bad)
        assert in_graph(bad)[1]


def test_the_pixel_limit_is_checked_from_the_header(in_graph):
    data = bytearray(saved(Image.fromarray(PIXELS), "JPEG"))
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4] = (30_000).to_bytes(2) * 2
    with pytest.raises(kc.ImageError, match="250 megapixels"):
        kc.read_image(bytes(data))
    assert b"too large" in in_graph(bytes(data))[1]


def test_a_200_megapixel_photo_is_decoded_at_reduced_size():
    data = saved(Image.new("L", (16384, 12288), 90), "JPEG")
    assert decode(data, 512).image.size == (2048, 1536)


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_12_bit_colour_takes_the_given_scale(suffix):
    data = cv2.imencode(suffix, np.round(PIXELS[..., ::-1] / 255 * 4095).astype(np.uint16))[1]
    np.testing.assert_array_equal(kc.read_image(data.tobytes(), white_level=4095), PIXELS)


def deep_tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels.astype(np.uint16) * 257, photometric="rgb", **options)
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_colour_tiff_is_turned_as_8_bit_is(orientation):
    expected = kc.read_image(saved(Image.fromarray(PIXELS), "TIFF", tiffinfo={274: orientation}))
    data = deep_tiff(PIXELS, extratags=[(274, "H", 1, orientation)])
    np.testing.assert_array_equal(kc.read_image(data), expected)


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("options", [{"byteorder": ">"}, {"tile": (16, 16)}, {"planarconfig": 2}])
def test_16_bit_colour_tiff_in_any_layout(options, compression):
    pixels = np.moveaxis(PIXELS, -1, 0) if "planarconfig" in options else PIXELS
    data = deep_tiff(pixels, compression=compression, **options)
    np.testing.assert_array_equal(kc.read_image(data), PIXELS)
    with pytest.raises(kc.ImageError, match="truncated"):
        kc.read_image(data[: len(data) // 2])


@pytest.mark.parametrize("channels", [2, 4])
def test_16_bit_png_with_alpha_equals_8_bit(channels):
    pixels = np.dstack([PIXELS[..., : channels - 1], pattern(30, 44, 1)[..., 0]])
    data = bytes(imagecodecs.png_encode(pixels.astype(np.uint16) * 257))
    expected = kc.read_image(saved(Image.fromarray(pixels), "PNG"))
    np.testing.assert_array_equal(kc.read_image(data), expected)
    with pytest.raises(kc.ImageError, match="truncated"):
        kc.read_image(data[: len(data) // 2])


def test_objects_give_the_files_answer_and_are_left_unchanged(trained):
    data = saved(Image.fromarray(pattern(300, 400)), "PNG")
    image = Image.open(io.BytesIO(data))
    array = np.array(image, np.float32)
    results = kc.predict(trained, [data, image, array, image.convert("RGBA")])
    for result in results:
        np.testing.assert_allclose(result.probabilities, results[0].probabilities, atol=1e-6)
    assert (image.size, image.mode) == ((400, 300), "RGB")
    np.testing.assert_array_equal(array, image)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (PIXELS / 255, "0-1"),
        (PIXELS / 127.5 - 1, "normalised"),
        (PIXELS - 120.0, "normalised"),
        (PIXELS * np.nan, "NaN"),
        (PIXELS.transpose(2, 0, 1), "shaped"),
    ],
)
def test_arrays_on_another_scale_are_refused(array, cause, trained):
    with pytest.raises(kc.ImageError, match=cause):
        kc.predict(trained, array)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("block", [bytes(28), b"II*\0\xff\xff\xff\x7f", b"MM"])
def test_a_malformed_exif_block_leaves_the_pixels_usable(kind, block, in_graph):
    clean, odd = (
        saved(Image.fromarray(PIXELS), kind, **o) for o in ({}, {"exif": b"Exif\0\0" + block})
    )
    np.testing.assert_array_equal(kc.read_image(odd), kc.read_image(clean))
    np.testing.assert_array_equal(in_graph(odd)[0], kc.read_image(clean))


def test_a_large_colour_profile_is_fine_up_to_the_stated_limit():
    large, huge = (
        saved(Image.fromarray(PIXELS), "PNG", icc_profile=bytes(n)) for n in (1_300_000, 17_000_000)
    )
    np.testing.assert_array_equal(kc.read_image(large), PIXELS)
    with pytest.raises(kc.ImageError, match="metadata is over the limit of 16 MB"):
        kc.read_image(huge)


def test_heic_is_read_with_its_extra_and_without_it_names_the_extra(monkeypatch):
    pytest.importorskip("pillow_heif")
    content = saved(Image.fromarray(PIXELS), "HEIF")
    assert abs(kc.read_image(content).astype(int) - PIXELS).mean() < 8
    monkeypatch.setattr("keras_convnets.data.images.decoding._READS_HEIF", False)
    with pytest.raises(kc.ImageError, match=r"HEIC needs .*\[heic\]"):
        kc.read_image(content)
