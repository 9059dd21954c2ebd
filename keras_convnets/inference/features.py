"""Layers' activations, for embeddings and perceptual losses."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_convnets.data.geometry import decode_for
from keras_convnets.data.parallel import chunks, parallel_map
from keras_convnets.description import image_spec, main_path
from keras_convnets.errors import ImageError, UserError, require_choice, suggest
from keras_convnets.inference.prediction import Images, file_name, list_images
from keras_convnets.inference.predictors import batch_size, mean_over_map, traced
from keras_convnets.inference.protocols import Protocol
from keras_convnets.inference.rewrites import to_fully_convolutional
from keras_convnets.inference.views import Views, cut_views
from keras_convnets.layers import NamedOutput
from keras_convnets.specs import ImageSpec


def embedding_layer(model: keras.Model) -> str:
    """The last layer before the class scores."""
    skipped = NamedOutput | keras.layers.Dropout
    return next(x.name for x in reversed(main_path(model).layers) if not isinstance(x, skipped))


def _taps(model: keras.Model, names: Sequence[str]) -> keras.Model:
    known = [layer.name for layer in model.layers]
    for name in (name for name in names if name not in known):
        hint = suggest(name, known) or " model.summary() lists them."
        raise UserError(f"{model.name} has no layer {name!r}.{hint}")
    return keras.Model(model.inputs[0], {name: model.get_layer(name).output for name in names})


def _any_size(model: keras.Model) -> keras.Model:
    """The same layers on an input of any size, unless they include a dense head."""
    if any(isinstance(layer, keras.layers.Flatten) for layer in model.layers):
        return model
    return keras.models.clone_model(
        model, input_tensors=keras.Input((None, None, 3)), clone_function=lambda layer: layer
    )


def _all_views(images: Images, spec: ImageSpec, protocol: Protocol) -> Iterator[Views]:
    def views(source: Any) -> Views:
        try:
            return cut_views(
                decode_for(source, spec, max(protocol.scales_for(spec))).image, spec, protocol
            )
        except ImageError as error:  # skipping would shift every later row
            raise ImageError(f"{file_name(source) or 'An image'}: {error}") from error

    if not (sources := list_images(images)):
        raise UserError("There are no images.")
    return parallel_map(views, sources)


def layer_features(
    model: keras.Model, images: Images, names: Sequence[str], protocol: Protocol
) -> dict[str, Any]:
    require_choice("protocol for features", protocol.name, ("center", "dense"))
    spec = image_spec(model)
    if protocol.is_dense:
        run = traced(_taps(to_fully_convolutional(model), names))
        rows = [_descriptors(run, views) for views in _all_views(images, spec, protocol)]
        return {name: np.stack([row[name] for row in rows]) for name in names}
    if tf.is_tensor(images):
        return _any_size(_taps(model, names))(images, training=False)
    if len(protocol.scales_for(spec)) > 1:
        raise UserError("The centre crop's features take one scale.")
    run = traced(_taps(model, names))
    crops = (views.crops[0] for views in _all_views(images, spec, protocol))
    batches = [run(np.stack(batch)) for batch in chunks(crops, batch_size(spec))]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in names}


def _descriptors(run: Any, views: Views) -> dict[str, np.ndarray]:
    """The VGG paper's appendix B: averaged over positions, mirrors and scales; unit length."""
    means = [mean_over_map(run, strips) for strips in views.wholes]
    totals = tf.nest.map_structure(lambda *parts: sum(parts), *means)
    return {name: total / max(np.linalg.norm(total), 1e-12) for name, total in totals.items()}
