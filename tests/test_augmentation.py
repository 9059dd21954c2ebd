from collections import Counter
from random import Random

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

from keras_convnets.data.images import augmentation
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.training.sgd.batches import epoch_order
from keras_convnets.training.sgd.samples import random_view
from tests.support import pattern

PIXELS = pattern(40, 56)


@pytest.mark.parametrize(
    ("ours", "pillows"),
    [
        (augmentation.brightness, ImageEnhance.Brightness),
        (augmentation.contrast, ImageEnhance.Contrast),
        (augmentation.colour, ImageEnhance.Color),
    ],
)
@given(factor=st.floats(0.5, 1.5), seed=st.integers(0, 99))
def test_photometric_steps_equal_pillows(ours, pillows, factor, seed):
    image = Image.fromarray(pattern(20, 24, seed))
    expected = np.asarray(pillows(image).enhance(factor), int)
    assert abs(np.asarray(ours(image, factor)) - expected).max() <= 1


def test_photometric_order_and_factors_are_uniform(monkeypatch):
    calls = []
    for name in ("contrast", "brightness", "colour"):
        monkeypatch.setattr(
            augmentation, name, lambda _, factor, name=name: calls.append((name, factor))
        )
    for seed in range(1200):
        augmentation.photometric(PIXELS, 0.5, Random(seed))
    names, factors = zip(*calls, strict=True)
    orders = Counter(names[i : i + 3] for i in range(0, len(names), 3))
    assert len(orders) == 6 and min(orders.values()) > 160
    np.testing.assert_allclose(
        np.quantile(factors, [0, 0.25, 0.5, 1]), [0.5, 0.75, 1, 1.5], atol=0.03
    )


def test_inception_patches_have_the_papers_areas_and_aspects():
    top, left, height, width = np.array(
        [augmentation.inception_box(600, 600, 0.08, Random(n)) for n in range(4000)]
    ).T
    area, aspect = height * width / 600**2, np.log(width / height)
    assert 0.079 < area.min() < 0.085 and area.max() > 0.97
    # Up to three quarters of the area every aspect fits, so nothing is redrawn there.
    counts, _ = np.histogram(area, 5, (0.08, 0.75))
    assert counts.min() > 0.85 * counts.max()
    assert abs(aspect).max() == pytest.approx(np.log(4 / 3), abs=0.01) and abs(aspect.mean()) < 0.01
    assert np.mean([top + height / 2, left + width / 2]) == pytest.approx(300, abs=4)


@given(st.integers(1, 400), st.integers(1, 400), st.integers(0, 99))
def test_boxes_lie_inside_any_image(height, width, seed):
    for top, left, rows, columns in (
        augmentation.inception_box(height, width, 0.08, Random(seed)),
        augmentation.scale_box(height, width, (224, 224), (256, 512), Random(seed)),
    ):
        assert 0 <= top < top + rows <= height and 0 <= left < left + columns <= width


def test_vgg_scales_are_fixed_or_uniform():
    assert augmentation.scale_box(256, 400, (224, 224), (256, 256), Random(0))[2:] == (224, 224)
    sides = [
        augmentation.scale_box(2048, 3000, (224, 224), (256, 512), Random(n))[2]
        for n in range(3000)
    ]
    scales = 2048 * 224 / np.array(sides)
    np.testing.assert_allclose(np.quantile(scales, [0, 0.25, 0.5, 1]), [256, 320, 384, 512], atol=7)


def test_the_colour_shift_has_imagenets_covariance():
    grey = np.full((2, 2, 3), 128, np.uint8)
    shifted = np.array([augmentation.colour_shifted(grey, Random(n)) for n in range(4000)])
    assert (shifted == shifted[:, :1, :1]).all()
    variances, directions = np.linalg.eigh(np.cov(shifted[:, 0, 0].T) - np.eye(3) / 12)
    np.testing.assert_allclose(np.sqrt(variances[1:]), [25.5 * 0.0188, 25.5 * 0.2175], rtol=0.07)
    np.testing.assert_allclose(abs(directions[:, 2]), [0.5675, 0.5808, 0.5836], atol=0.01)


def draws(count, **settings):
    recipe = load_recipe(
        "small-images", {"crop": "center", "flip": False, "erasing": 0, **settings}
    )
    return [
        random_view(PIXELS, recipe, rng, rng.random() < 0.5) for rng in map(Random, range(count))
    ]


def test_flips_and_erasing_happen_at_their_rates():
    flipped = [np.array_equal(view, PIXELS[:, ::-1]) for view in draws(1000, flip=True)]
    assert np.mean(flipped) == pytest.approx(0.5, abs=0.05)
    erased = np.array([(view != PIXELS).any(-1).mean() for view in draws(1000, erasing=0.25)])
    assert np.mean(erased > 0) == pytest.approx(0.25, abs=0.05)
    assert erased[erased > 0].min() > 0.015 and erased.max() < 0.36


def test_flips_turns_and_shifts_equal_opencvs():
    square, rng = PIXELS[:, :40], Random(0)
    top, left = rng.randint(0, 8), rng.randint(0, 8)
    padded = cv2.copyMakeBorder(PIXELS, 4, 4, 4, 4, cv2.BORDER_CONSTANT, value=0)
    for ours, expected in (
        (augmentation.mirrored(PIXELS), cv2.flip(PIXELS, 1)),
        (augmentation.turned(PIXELS), cv2.rotate(PIXELS, cv2.ROTATE_180)),
        (augmentation.turned(square), cv2.rotate(square, cv2.ROTATE_90_COUNTERCLOCKWISE)),
        (augmentation.shifted(PIXELS, 4, Random(0)), padded[top : top + 40, left : left + 56]),
    ):
        np.testing.assert_array_equal(ours, expected, strict=True)


def test_all_four_interpolations_are_drawn_equally(monkeypatch):
    monkeypatch.setattr(augmentation, "resized_patch", lambda *arguments: arguments[-1])
    counts = Counter(draws(1000, crop="inception"))
    assert len(counts) == 4 and min(counts.values()) > 210


@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 9))
def test_an_epoch_has_every_image_in_full_batches(images, batch_size, epoch):
    order = epoch_order(np.zeros(images), load_recipe("scratch", {"batch_size": batch_size}), epoch)
    assert sorted(order[:images]) == list(range(images))
    assert len(order) % batch_size == 0 and len(order) < images + batch_size


def test_balancing_gives_each_class_an_equal_share():
    labels = np.array([0] * 90 + [2] * 6)
    order = epoch_order(
        labels, load_recipe("scratch", {"batch_size": 8, "balance_classes": True}), 0
    )
    assert np.bincount(labels[order]).tolist() == [48, 0, 48]
