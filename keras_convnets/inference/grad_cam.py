"""Grad-CAM (Selvaraju et al., arXiv 1610.02391): where the evidence for a class lies."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import keras
import matplotlib
import numpy as np
import tensorflow as tf
from PIL import Image

from keras_convnets.data.examples import match_classes
from keras_convnets.data.geometry import center_view, decode_for
from keras_convnets.description import classes_of, image_spec, main_path
from keras_convnets.errors import ImageError, UserError
from keras_convnets.files import replacing
from keras_convnets.inference.prediction import Guess, Images, file_name, list_images
from keras_convnets.inference.rewrites import for_training
from keras_convnets.layers import ClassScores

_MIN_OVERLAY_SIDE = 224
_OPACITY = 0.6
_CONVOLUTIONAL = keras.layers.Conv2D | keras.layers.Activation | keras.layers.Concatenate


@dataclass(frozen=True)
class Explanation:
    file: str | None
    guess: Guess | None = None
    heatmap: np.ndarray | None = field(default=None, repr=False)  # 0 to 1, over the centre crop
    overlay: Path | None = None
    error: str | None = None


def _heatmap_function(model: keras.Model) -> Callable[..., list[tf.Tensor]]:
    if not isinstance(main_path(model).layers[-1], ClassScores):
        raise UserError(
            "Grad-CAM needs a builder's own output layer, not a score map or another head."
        )
    logits = for_training(main_path(model), "float32")
    last = [layer for layer in logits.layers if isinstance(layer, _CONVOLUTIONAL)][-1]
    trunk, head = (
        keras.Model(logits.inputs[0], last.output),
        keras.Model(last.output, logits.outputs[0]),
    )

    @tf.function(autograph=False)
    def run(image: tf.Tensor, wanted: int | None) -> list[tf.Tensor]:
        maps = trunk(tf.cast(image[None], tf.float32))
        with tf.GradientTape() as tape:
            tape.watch(maps)
            scores = head(maps)[0]
            number = tf.argmax(scores) if wanted is None else tf.constant(wanted)
            score = scores[number]
        importance = tf.reduce_mean(tape.gradient(score, maps), (0, 1, 2))
        heat = tf.nn.relu(tf.reduce_sum(maps[0] * importance, -1))
        return [
            number,
            tf.nn.softmax(scores)[number],
            tf.math.divide_no_nan(heat, tf.reduce_max(heat)),
        ]

    return run


def _overlay(crop: np.ndarray, heat: np.ndarray) -> Image.Image:
    """The crop, and beside it the crop under its heat map."""
    zoom = max(1, _MIN_OVERLAY_SIDE // min(crop.shape[:2]))
    crop = crop.repeat(zoom, 0).repeat(zoom, 1)
    smooth = Image.fromarray(heat).resize(crop.shape[1::-1], Image.Resampling.BICUBIC)
    heat = np.asarray(smooth).clip(0, 1)
    colours = matplotlib.colormaps["turbo"](heat, bytes=True)[..., :3]
    blended = crop * (1 - _OPACITY) + colours * _OPACITY
    return Image.fromarray(np.hstack([crop, blended.astype(np.uint8)]))


def explanations(
    model: keras.Model, images: Images, output: Path, target: str | None
) -> Iterator[Explanation]:
    spec, classes, run = image_spec(model), classes_of(model), _heatmap_function(model)
    wanted = None if target is None else match_classes([target], classes, model.name)[target]
    taken: Counter[str] = Counter()
    for source in list_images(images):
        file = file_name(source)
        try:
            crop = center_view(decode_for(source, spec).image, spec)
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
