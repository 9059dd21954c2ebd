"""Layers' activations, for embeddings and perceptual losses."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_convnets.core.console import progress
from keras_convnets.core.errors import ImageError, UserError, require_choice
from keras_convnets.core.parallel import chunks, parallel_map
from keras_convnets.data.examples import Problem
from keras_convnets.data.images.geometry import decode_for
from keras_convnets.data.images.survey import announce
from keras_convnets.inference.prediction import Images, file_name, list_images
from keras_convnets.inference.predictors.base import batch_size, dense_maps, mean_over_map
from keras_convnets.inference.protocols import Protocol
from keras_convnets.inference.views import Views, cut_views
from keras_convnets.models.description import image_spec
from keras_convnets.models.rewrites import to_fully_convolutional
from keras_convnets.runtime.runner import Runner


class Features(np.ndarray):
    """An array with a row for each image, in the order that `predict` answers them.

    Attributes:
        files: Each row's file, or None for an image that was given in memory.
        errors: For each row None, or why its file is unusable. Such a row is all NaN.
    """

    files: list[str | None]
    errors: list[str | None]

    def __array_wrap__(self, array: Any, _context: Any = None, scalar: bool = False) -> Any:
        """Arithmetic gives plain arrays, whose rows may no longer be the files."""
        return array[()] if scalar else np.asarray(array)


def layer_features(
    model: keras.Model, images: Images, wanted: Sequence[str], protocol: Protocol
) -> dict[str, Any]:
    """Each wanted output's `Features`; or for a tensor of images, a tensor."""
    require_choice("protocol for features", protocol.name, ("whole", "center", "dense"))
    if tf.is_tensor(images) and not protocol.is_dense:
        return Runner(model, wanted).on_tensors(tf.convert_to_tensor(images))
    spec, sources = image_spec(model), list_images(images)
    scales = protocol.scales_for(spec)
    if len(scales) > 1 and not protocol.is_dense:
        raise UserError("The centre crop's features take one scale.")
    files = [file_name(source) for source in sources]
    errors: list[str | None] = [None] * len(sources)

    def cut(row: int) -> tuple[int, Views | None]:
        try:
            return row, cut_views(decode_for(sources[row], spec, max(scales)).image, spec, protocol)
        except ImageError as error:
            if files[row] is None and not isinstance(sources[row], bytes):
                # A bad array is a fault in the calling program.
                raise ImageError(f"Image {row}: {error}") from error
            errors[row] = str(error)
            return row, None

    usable = ((row, views) for row, views in parallel_map(cut, range(len(sources))) if views)
    runner = Runner(
        to_fully_convolutional(model) if protocol.is_dense else model, wanted, frozen=True
    )
    arrays: dict[str, Features] = {}
    with progress("Extracting features", len(sources)) as advance:
        for batch in chunks(usable, 1 if protocol.is_dense else batch_size(spec)):
            rows, views = zip(*batch, strict=True)
            for name, values in _outputs(runner, views):
                if name not in arrays:
                    shape = len(sources), *values.shape[1:]
                    arrays[name] = np.full(shape, np.nan, np.float32).view(Features)
                    arrays[name].files, arrays[name].errors = files, errors
                arrays[name][list(rows)] = values
            advance(len(rows))
    problems = [Problem(str(f), e) for f, e in zip(files, errors, strict=True) if e]
    if not arrays:
        raise ImageError(str(problems[0])) if problems else UserError("There are no images.")
    announce(problems)
    return arrays


def _outputs(runner: Runner, images: Sequence[Views]) -> Iterator[tuple[str, np.ndarray]]:
    """Dense views give the VGG paper's descriptor: their mean everywhere, at unit length."""
    if not images[0].dense_views:
        yield from runner(np.stack([views.crops[0] for views in images])).items()
        return

    def by_view(batch: np.ndarray) -> list[dict[str, np.ndarray]]:
        outputs = runner(batch)
        return [
            {name: values[row] for name, values in outputs.items()} for row in range(len(batch))
        ]

    maps = list(dense_maps(by_view, images[0].dense_views))
    for name in maps[0][0]:
        total = np.sum([mean_over_map([strip[name] for strip in whole]) for whole in maps], 0)
        yield name, total[None] / max(np.linalg.norm(total), 1e-12)
