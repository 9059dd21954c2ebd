"""Grad-CAM (Selvaraju et al., arXiv 1610.02391): where the evidence for a class lies."""

import io
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import keras
import matplotlib
import numpy as np
import tensorflow as tf
from keras import layers
from PIL import Image

from keras_convnets.core.errors import ImageError, UserError
from keras_convnets.core.files import replacing
from keras_convnets.core.outputs import Kind
from keras_convnets.core.specs import ImageSpec
from keras_convnets.data.classes import match_classes
from keras_convnets.data.images.decoding import Decoded, ImageLike, decode
from keras_convnets.data.images.geometry import cover_box, decode_for, own_view, scaled_size, share
from keras_convnets.inference.prediction import Guess, Images, file_name, list_images
from keras_convnets.models.description import image_spec, output_spec
from keras_convnets.models.graph import Call, main_path
from keras_convnets.models.layers.pooling import GridAveragePool, StagePool
from keras_convnets.models.rewrites import in_float32
from keras_convnets.runtime.kernels import run_plainly
from keras_convnets.runtime.runner import Output, Runner
from keras_convnets.runtime.stalls import with_min_batch

_MIN_OVERLAY_SIDE = 224
_OPACITY = 0.6
_STACKED_FROM_ASPECT = 1.5
_NOT_FEATURE_MAPS = layers.MaxPooling2D | layers.AveragePooling2D | GridAveragePool | layers.Dropout


@dataclass(frozen=True)
class Explanation:
    """One image's result. An unusable file has only `file` and `error`."""

    file: str | None
    guess: Guess | None = None
    overlay: Path | None = None  # if a folder was given
    error: str | None = None
    size: tuple[int, int] = (0, 0)  # the upright image's width and height
    box: tuple[int, int, int, int] = (0, 0, 0, 0)  # what the model saw: left, top, right, bottom
    cells: np.ndarray | None = field(default=None, repr=False)  # the heat over `box`, unsmoothed
    view: np.ndarray | None = field(default=None, repr=False)  # kept if no overlay was written

    @property
    def heatmap(self) -> np.ndarray | None:
        """From 0 to 1 for each pixel of `read_image(file)`, and 0 outside `box`.

        It is made on each use, since a folder's worth at full size would fill the memory.
        """
        if self.cells is None:
            return None
        left, top, right, bottom = self.box
        heat = np.zeros(self.size[::-1], np.float32)
        heat[top:bottom, left:right] = _smoothed(self.cells, (right - left, bottom - top))
        return heat

    def _repr_png_(self) -> bytes | None:
        if self.view is None or self.cells is None:
            return self.overlay.read_bytes() if self.overlay else None
        buffer = io.BytesIO()
        _overlay(self.view, self.cells).save(buffer, "PNG")
        return buffer.getvalue()


def _heatmap_function(model: keras.Model) -> Callable[..., list[tf.Tensor]]:
    """From an image and a class number, or None, to the class, its probability and its heat."""
    runner = Runner(in_float32(main_path(model)), [Output.LOGITS, Output.PROBABILITIES])
    if len(model.outputs[0].shape) != 2:
        raise UserError("Grad-CAM needs one row of class scores, not a score map.")
    is_yes_or_no = output_spec(model).kind is Kind.YES_OR_NO

    @tf.function(autograph=False)
    def run(image: tf.Tensor, wanted: int | None) -> list[tf.Tensor]:
        calls: list[Call] = []

        def recorded(call: Call) -> tf.Tensor:
            calls.append(call)
            return run_plainly(call)

        with tf.GradientTape() as tape:
            pixels = tf.cast(image[None], tf.float32)
            tape.watch(pixels)
            scores = with_min_batch(lambda x: runner.on_tensors(x, recorded), pixels)
            logits, probabilities = scores[Output.LOGITS][0], scores[Output.PROBABILITIES][0]
            number = tf.argmax(probabilities) if wanted is None else tf.constant(wanted)
            score = tf.concat([-logits, logits], 0)[number] if is_yes_or_no else logits[number]
        pooled = {id(call.input): call.input for call in calls if isinstance(call.layer, StagePool)}
        maps = list(pooled.values()) or _last_maps(calls)
        heat = _heat(maps, tape.gradient(score, maps), by_position=bool(pooled))
        return [number, probabilities[number], heat]

    return run


def _last_maps(calls: list[Call]) -> list[tf.Tensor]:
    """The last feature map, from before any pooling."""
    on_maps = [call for call in calls if tf.nest.flatten(call.input)[0].shape.rank == 4]
    index = len(on_maps) - 1
    while isinstance(on_maps[index - 1].layer, _NOT_FEATURE_MAPS):
        index -= 1
    return tf.nest.flatten(on_maps[index].input)


def _heat(maps: list[tf.Tensor], gradients: list[tf.Tensor], by_position: bool) -> tf.Tensor:
    """Activations weighted by gradients; several maps are summed on the grid of their middle one.

    Grad-CAM averages each channel's gradient over the map. Below a head on every stage that
    would smear what a maximum noticed in one place, so there each position keeps its own, as in
    HiResCAM (arXiv 2011.08891). After a global average the two are the same.
    """
    grid = sorted(tuple(values.shape[1:3]) for values in maps)[len(maps) // 2]
    heat = 0.0
    for values, gradient in zip(maps, gradients, strict=True):
        weights = gradient if by_position else tf.reduce_mean(gradient, (1, 2), keepdims=True)
        evidence = tf.reduce_sum(values * weights, -1, keepdims=True)
        cells = values.shape[1] * values.shape[2]
        heat += cells * tf.image.resize(evidence, grid, antialias=True)[0, ..., 0]
    heat = tf.nn.relu(heat)
    return tf.math.divide_no_nan(heat, tf.reduce_max(heat))


def _smoothed(heat: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(heat).resize(size, Image.Resampling.BICUBIC)).clip(0, 1)


def _upright_size(source: ImageLike, decoded: Decoded) -> tuple[int, int]:
    """The whole image's (width, height), though it may have been reduced and turned."""
    (width, height), (short, long) = decoded.image.size, sorted(decoded.full_size)
    if width == height and short != long:  # reduced to a square, which hides which way is up
        return decode(source).image.size
    return (long, short) if width > height else (short, long)


def _seen_box(size: tuple[int, int], spec: ImageSpec) -> tuple[int, int, int, int]:
    """Where `own_view` lies in an image of this (width, height): left, top, right, bottom."""
    if spec.protocol == "whole":
        return 0, 0, *size
    scaled = scaled_size(size[1], size[0], cover_box(spec.crop, spec.resize))
    spans = []
    for side, scaled_side, crop in zip(size[::-1], scaled, spec.crop, strict=True):
        start = share(scaled_side - crop, 1, 2)
        spans.append((start * side // scaled_side, math.ceil((start + crop) * side / scaled_side)))
    (top, bottom), (left, right) = spans
    return left, top, right, bottom


def _overlay(view: np.ndarray, heat: np.ndarray) -> Image.Image:
    """The view, and beside it, or below a wide one, the view under its heat map."""
    zoom = math.ceil(_MIN_OVERLAY_SIDE / min(view.shape[:2]))
    view = view.repeat(zoom, 0).repeat(zoom, 1)
    smooth = _smoothed(heat, (view.shape[1], view.shape[0]))
    colours = matplotlib.colormaps["turbo"](smooth, bytes=True)[..., :3]
    blended = view * (1 - _OPACITY) + colours * _OPACITY
    is_wide = view.shape[1] >= _STACKED_FROM_ASPECT * view.shape[0]
    return Image.fromarray(np.concatenate([view, blended.astype(np.uint8)], 0 if is_wide else 1))


def explanations(
    model: keras.Model, images: Images, output: Path | None, target: str | None
) -> Iterator[Explanation]:
    spec, classes, run = image_spec(model), output_spec(model).classes, _heatmap_function(model)
    wanted = None if target is None else match_classes([target], classes, model.name)[target]
    taken: Counter[str] = Counter()
    for source in list_images(images):
        file = file_name(source)
        try:
            decoded = decode_for(source, spec)
            crop, size = own_view(decoded.image, spec), _upright_size(source, decoded)
        except ImageError as error:
            yield Explanation(file, error=str(error))
            continue
        number, probability, heat = (value.numpy() for value in run(tf.constant(crop), wanted))
        guess = Guess(classes.names[number], classes.labels[number], float(probability))
        result = Explanation(file, guess, size=size, box=_seen_box(size, spec), cells=heat)
        if output is None:
            yield replace(result, view=crop.copy())  # a slice would keep the whole scaled image
            continue
        stem = Path(file).stem if file else "image"
        taken[stem.casefold()] += 1  # images in different folders may share a name
        count = taken[stem.casefold()]
        path = output / f"{stem}.gradcam{'' if count == 1 else f'-{count}'}.png"
        with replacing(path) as draft:
            _overlay(crop, heat).save(draft)
        yield replace(result, overlay=path)
