"""Grad-CAM (Selvaraju et al., arXiv 1610.02391): where the evidence for a class lies."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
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
from keras_convnets.data.classes import match_classes
from keras_convnets.data.images.geometry import decode_for, own_view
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
    file: str | None
    guess: Guess | None = None
    heatmap: np.ndarray | None = field(default=None, repr=False)  # 0 to 1, over the model's view
    overlay: Path | None = None
    error: str | None = None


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


def _overlay(view: np.ndarray, heat: np.ndarray) -> Image.Image:
    """The view, and beside it, or below a wide one, the view under its heat map."""
    zoom = math.ceil(_MIN_OVERLAY_SIDE / min(view.shape[:2]))
    view = view.repeat(zoom, 0).repeat(zoom, 1)
    smooth = Image.fromarray(heat).resize(view.shape[1::-1], Image.Resampling.BICUBIC)
    colours = matplotlib.colormaps["turbo"](np.asarray(smooth).clip(0, 1), bytes=True)[..., :3]
    blended = view * (1 - _OPACITY) + colours * _OPACITY
    is_wide = view.shape[1] >= _STACKED_FROM_ASPECT * view.shape[0]
    return Image.fromarray(np.concatenate([view, blended.astype(np.uint8)], 0 if is_wide else 1))


def explanations(
    model: keras.Model, images: Images, output: Path, target: str | None
) -> Iterator[Explanation]:
    spec, classes, run = image_spec(model), output_spec(model).classes, _heatmap_function(model)
    wanted = None if target is None else match_classes([target], classes, model.name)[target]
    taken: Counter[str] = Counter()
    for source in list_images(images):
        file = file_name(source)
        try:
            crop = own_view(decode_for(source, spec).image, spec)
        except ImageError as error:
            yield Explanation(file, error=str(error))
            continue
        number, probability, heat = (value.numpy() for value in run(tf.constant(crop), wanted))
        stem = Path(file).stem if file else "image"
        taken[stem.casefold()] += 1  # images in different folders may share a name
        count = taken[stem.casefold()]
        path = output / f"{stem}.gradcam{'' if count == 1 else f'-{count}'}.png"
        with replacing(path) as draft:
            _overlay(crop, heat).save(draft)
        guess = Guess(classes.names[number], classes.labels[number], float(probability))
        yield Explanation(file, guess, heat, path)
