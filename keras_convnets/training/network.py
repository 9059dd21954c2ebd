"""The model that a recipe describes, divided into its frozen and its learning part."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from keras_convnets.description import output_layer, preprocessing_of, read_keras_model
from keras_convnets.inference.rewrites import for_inference, for_training, strip_aux_heads
from keras_convnets.models.registry import BUILDERS, is_vgg, last_stage_input
from keras_convnets.models.vgg import preinitialize
from keras_convnets.specs import Classes, ImageSpec
from keras_convnets.training.recipe import NO_WEIGHTS, Recipe
from keras_convnets.training.replicas import Replicas


def build_model(recipe: Recipe, classes: Classes, geometry: ImageSpec) -> keras.Model:
    options: dict[str, Any] = {"aux_heads": recipe.aux_heads and recipe.freeze == "none"}
    if is_vgg(recipe.model):
        options = {"head": recipe.head}
    if recipe.dropout is not None:
        options["dropout"] = recipe.dropout
    model = BUILDERS[recipe.model](
        weights=None if recipe.weights == NO_WEIGHTS else recipe.weights,
        input_shape=(recipe.image_size, recipe.image_size, 3),
        classes=classes.names,
        width=recipe.width,
        **options,
    )
    if recipe.init_from:
        preinitialize(model, read_keras_model(Path(recipe.init_from)))
    output_layer(model).classes = classes
    layer = preprocessing_of(model)
    layer.spec = replace(geometry, mean=layer.spec.mean, std=layer.spec.std, bgr=layer.spec.bgr)
    return model


class Network:
    """`learner` is what the replicas train; `release` is the plain model that users get."""

    def __init__(
        self, recipe: Recipe, classes: Classes, geometry: ImageSpec, replicas: Replicas
    ) -> None:
        keras.utils.set_random_seed(recipe.seed)
        model = build_model(recipe, classes, geometry)
        self.release = strip_aux_heads(model)
        self._recipe, self._replicas = recipe, replicas
        self._cut = None
        if recipe.freeze == "early":
            self._cut = model.get_layer(last_stage_input(recipe.model)).output
        elif recipe.freeze == "backbone":
            self._cut = model.layers[-2].input  # before the last dropout
        if self._cut is not None:
            model = keras.Model(self._cut, model.outputs[0])
        policy = "float32" if recipe.precision == "float32" else f"mixed_{recipe.precision}"
        with replicas.strategy.scope():
            self.learner = for_training(model, policy)

    @property
    def has_frozen_part(self) -> bool:
        return self._cut is not None

    def frozen_part(self) -> keras.Model:
        trunk = keras.Model(self.release.inputs[0], self._cut)
        with self._replicas.strategy.scope():
            return for_inference(trunk, self._recipe.precision)

    def publish(self) -> None:
        """Copy the learner's weights into the released model."""
        learned = {layer.name: layer for layer in self.learner.layers}
        for layer in self.release.layers:
            if layer.weights and layer.name in learned:
                layer.set_weights(learned[layer.name].get_weights())
