"""The model that a recipe describes, divided into its frozen and its learning part."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import keras

from keras_convnets.core.architectures import ARCHITECTURES, OUTPUT_LAYER
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.core.specs import Classes, ImageSpec
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.models import stage_head
from keras_convnets.models.description import preprocessing_of
from keras_convnets.models.graph import layers_before
from keras_convnets.models.model_files import read_keras_model
from keras_convnets.models.pretrained.catalog import imagenet_classes
from keras_convnets.models.registry import BUILDERS
from keras_convnets.models.rewrites import for_training, strip_aux_heads
from keras_convnets.models.vgg import preinitialize
from keras_convnets.recipes.schema import NO_WEIGHTS, Recipe
from keras_convnets.runtime.batching import Forward, frozen_forward
from keras_convnets.runtime.replicas import Replicas

_LEARNING_STAGES = {"early": 1, "shallow": 2}


def outputs_for(data: TrainingSet, run_id: str | None = None) -> OutputSpec:
    readable = dict(zip(imagenet_classes().names, imagenet_classes().labels, strict=True))
    labels = [readable.get(name, name) for name in data.classes.names]
    return OutputSpec(Classes.named(data.classes.names, labels), data.kind, run_id=run_id)


def build_model(recipe: Recipe, outputs: OutputSpec, geometry: ImageSpec) -> keras.Model:
    architecture = ARCHITECTURES[recipe.model]
    options: dict[str, Any] = {
        "head": recipe.head if recipe.head in architecture.heads else "pooled"
    }
    if architecture.family == "googlenet" and not architecture.cut_from:
        options["aux_heads"] = recipe.aux_heads and recipe.freeze == "none"
    if architecture.texture_covariance:
        options["texture"] = bool(recipe.texture)
    if recipe.dropout is not None:
        options["dropout"] = recipe.dropout
    model = BUILDERS[recipe.model](
        weights=None if recipe.weights == NO_WEIGHTS else recipe.weights,
        input_shape=(*geometry.crop, 3),
        classes=outputs.classes.names,
        classifier_activation="sigmoid" if outputs.several_labels else "softmax",
        width=recipe.width,
        **options,
    )
    if recipe.init_from:
        preinitialize(model, read_keras_model(Path(recipe.init_from)))
    # What an earlier run recorded about the same output layer will no longer hold.
    scores = model.get_layer(OUTPUT_LAYER)
    scores.classes, scores.spec = outputs.classes, outputs
    layer = preprocessing_of(model)
    layer.spec = replace(geometry, mean=layer.spec.mean, std=layer.spec.std, bgr=layer.spec.bgr)
    return model


class Network:
    """A recipe's model on its replicas. They train `train_model`; users get `inference_model`."""

    def __init__(
        self, recipe: Recipe, outputs: OutputSpec, geometry: ImageSpec, replicas: Replicas
    ) -> None:
        keras.utils.set_random_seed(recipe.seed)
        self._whole = build_model(recipe, outputs, geometry)
        self.inference_model, self.outputs = strip_aux_heads(self._whole), outputs
        self.architecture = ARCHITECTURES[recipe.model].with_texture(recipe.texture)
        self.recipe, self.replicas = recipe, replicas
        self.train_model_inputs = self._last_frozen_layers()
        self.fingerprint = self._fingerprint() if recipe.weights != NO_WEIGHTS else None

    def _last_frozen_layers(self) -> list[str]:
        """The layers whose output the train model takes; none if it takes images."""
        recipe = self.recipe
        if recipe.freeze == "none" or not recipe.takes_steps:
            return []
        if recipe.freeze == "backbone":
            below = list(layers_before(self.inference_model.outputs[0]))[1:]
            return [next(x.name for x in below if not isinstance(x, keras.layers.Dropout))]
        learning = self.architecture.stages[-_LEARNING_STAGES[recipe.freeze] :]
        cut = learning[0].input
        if not recipe.solves_head:
            return [cut]
        changing = {tap for stage in learning for tap in stage.taps} - {cut}
        pools = stage_head.pool_names(self.architecture)
        return [cut, *(name for name, tap in pools.items() if tap not in changing)]

    def pretrained_layers(self) -> list[keras.Layer]:
        layers = (x for x in self.inference_model.layers if x.weights and x.name != OUTPUT_LAYER)
        return [layer for layer in layers if not stage_head.is_part(layer.name)]

    def _fingerprint(self) -> str:
        """Of the weights that the run starts from, and the normalisation that goes with them."""
        spec = preprocessing_of(self.inference_model).spec
        digest = hashlib.sha256(repr((spec.mean, spec.std, spec.bgr)).encode())
        for layer in sorted(self.pretrained_layers(), key=lambda layer: layer.name):
            for weight in layer.weights:
                digest.update(weight.numpy().data)
        return digest.hexdigest()[:16]

    @cached_property
    def train_model(self) -> keras.Model:
        """A copy of the learning part, with `inference_model`'s weights as of the first call."""
        model, precision = self._whole, self.recipe.precision
        if self.train_model_inputs:
            inputs = [model.get_layer(name).output for name in self.train_model_inputs]
            model = keras.Model(inputs if len(inputs) > 1 else inputs[0], model.outputs[0])
        keras.utils.set_random_seed(self.recipe.seed)  # what ran before depends on the caches
        with self.replicas.strategy.scope():
            return for_training(
                model, "float32" if precision == "float32" else f"mixed_{precision}"
            )

    def frozen_layers(self) -> list[keras.Layer]:
        """Those below the train model."""
        cuts = (self.inference_model.get_layer(name) for name in self.train_model_inputs[:1])
        return [layer for cut in cuts for layer in layers_before(cut.output) if layer.weights]

    def frozen_forward(self, layers: Sequence[str]) -> Forward:
        return frozen_forward(self.inference_model, layers, self.recipe.precision, self.replicas)

    def publish(self) -> None:
        """Copy the train model's weights into the inference model."""
        _copy_weights(self.train_model, self.inference_model)

    def adopt(self, model: keras.Model) -> None:
        """Give both the train model and the inference model the weights of a saved one."""
        _copy_weights(model, self.train_model)
        _copy_weights(model, self.inference_model)


def _copy_weights(source: keras.Model, target: keras.Model) -> None:
    by_name = {layer.name: layer for layer in source.layers}
    for layer in target.layers:
        if layer.weights and layer.name in by_name:
            layer.set_weights(by_name[layer.name].get_weights())
