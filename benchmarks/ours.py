"""keras_convnets with its defaults."""

import itertools
from typing import Any

import keras
import numpy as np

import keras_convnets as kc
from benchmarks.work import Work, repeated
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.core.specs import ImageSpec
from keras_convnets.data.sources.opening import open_data
from keras_convnets.deployment.calibration_images import synthetic_images
from keras_convnets.models.pretrained.catalog import imagenet_classes
from keras_convnets.models.registry import BUILDERS
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.runtime.replicas import Replicas, choose_strategy
from keras_convnets.training.framing import frame
from keras_convnets.training.holdout import held_out_split
from keras_convnets.training.network import Network
from keras_convnets.training.sgd.batches import epoch_batches
from keras_convnets.training.sgd.objective import Batch, Objective
from keras_convnets.training.sgd.samples import ImageSamples
from keras_convnets.training.sgd.step import Stepper


def training_step(network: str, batch: int, precision: str) -> Work:
    settings = {"model": network, "batch_size": batch, "aux_heads": False, "precision": precision}
    recipe, replicas = load_recipe("vgg-paper", settings), Replicas(choose_strategy())
    outputs = OutputSpec(imagenet_classes())
    learner = Network(recipe, outputs, ImageSpec(), replicas).train_model
    stepper = Stepper(learner, Objective(outputs.kind), recipe, replicas)
    images = np.resize(synthetic_images(224, 224), (batch, 224, 224, 3))
    targets = np.eye(batch, len(outputs.classes), dtype=np.float32)
    passes = [[Batch(images, targets, np.arange(batch), np.ones(batch, np.float32))]]
    return repeated(lambda: stepper.step(passes, 0.01, 1, 1.0), 1, batch)


def _network(name: str) -> keras.Model:
    return kc.strip_aux_heads(BUILDERS[name]())


def predict_arrays(network: str, images: int, precision: str) -> Work:
    model, pixels = _network(network), np.resize(synthetic_images(224, 224), (images, 224, 224, 3))
    return repeated(
        lambda: kc.predict(model, pixels, protocol="whole", precision=precision), 1, images
    )


def predict_one(network: str, times: int) -> Work:
    model, image = _network(network), synthetic_images(224, 224)[0]
    return repeated(lambda: kc.predict(model, image, protocol="whole"), times)


def predict_named(model: str, source: str, times: int, precision: str = "auto") -> Work:
    """A file or a folder, by a model that is given by its name."""
    return lambda: sum(len(kc.predict(model, source, precision=precision)) for _ in range(times))


def default_googlenet(files: list[str], weights: str, run: str, export: str) -> None:
    kc.train((files, np.arange(len(files)) % 2), run, weights=weights)
    kc.export(run, export)


def dense(files: list[str], precision: str) -> Work:
    model = kc.load_model("vgg16")
    options: dict[str, Any] = {"protocol": "dense", "scales": [256], "precision": precision}
    return repeated(lambda: kc.predict(model, files, **options), 1, len(files))


def augmented_input(folder: str) -> Work:
    recipe, replicas = load_recipe("googlenet-paper"), Replicas(choose_strategy())
    (data, _), epochs = frame(open_data(folder), recipe), itertools.count()
    samples = ImageSamples(data.train, len(data.classes), recipe)

    def epoch() -> float:
        for _ in epoch_batches(samples, recipe, replicas, next(epochs)):
            pass
        return len(samples.targets)

    return epoch


def export(network: str, path: str, int8_on: str | None = None) -> None:
    quantize = "int8" if int8_on else None
    kc.export(
        _network(network), path, quantize=quantize, calibration=int8_on, budget=100, min_agreement=0
    )


def prepare_files(folder: str) -> None:
    recipe = load_recipe("small-images")
    held_out_split(*frame(open_data(folder), recipe))
