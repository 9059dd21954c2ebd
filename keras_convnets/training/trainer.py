"""`train`: from data and a recipe to a run folder."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_convnets.console import note
from keras_convnets.data.sources import Data, open_data
from keras_convnets.description import read_keras_model
from keras_convnets.errors import UserError
from keras_convnets.evaluation.results import Evaluation, Score
from keras_convnets.files import PathLike
from keras_convnets.inference.protocols import Protocol
from keras_convnets.training import schedule
from keras_convnets.training.batches import require_even_batches
from keras_convnets.training.checkpoint import CHECKPOINT_FILE
from keras_convnets.training.loop import Loop
from keras_convnets.training.network import Network
from keras_convnets.training.preparation import TrainingData
from keras_convnets.training.recipe import DEFAULT_RECIPE, Recipe, load_recipe
from keras_convnets.training.replicas import Replicas, choose_strategy
from keras_convnets.training.run_folder import REPORT_FILE, RunFolder, require_outside
from keras_convnets.training.samples import Samples, frozen_features


def train(
    data: Data,
    output: PathLike,
    *,
    recipe: PathLike = DEFAULT_RECIPE,
    validation: Data | None = None,
    devices: int | None = None,
    strategy: tf.distribute.Strategy | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    **settings: Any,
) -> keras.Model:
    """Train, or resume, the run in `output`, and return its best epoch's model.

    Args:
        data: A folder, a CSV file, "tfds:NAME", (images, labels) or a `tf.data.Dataset`.
        output: The run folder.
        recipe: A built-in recipe's name, or a TOML file.
        validation: Validation data of any of those kinds. By default `data`'s own validation
            split, or else a held-out part of it.
        devices: How many GPUs to use, or without any, how many CPU replicas.
        strategy: A `tf.distribute` strategy of your own.
        callbacks: Keras callbacks.
        **settings: Recipe keys, such as `model`, `weights` or `epochs`.
    """
    chosen = load_recipe(recipe, settings)
    replicas = Replicas(choose_strategy(devices, strategy))
    require_even_batches(chosen, replicas.count)
    dataset = open_data(data, validation)
    folder = RunFolder(Path(output), CHECKPOINT_FILE)
    require_outside(folder.path, dataset)
    try:
        with folder.locked() if replicas.is_chief else nullcontext():
            chosen = folder.accept_recipe(chosen)
            _run(TrainingData(dataset, chosen), chosen, folder, replicas, callbacks)
            replicas.all_values(0)  # the other workers must not read before the chief has written
    except tf.errors.ResourceExhaustedError as error:
        raise UserError(
            f"Out of memory or disk space: {error.message.splitlines()[0]}\n"
            "For memory, lower batch_size or raise accumulate."
        ) from error
    except tf.errors.OpError as error:
        if not replicas.has_remote:
            raise
        raise UserError(
            f"Lost contact with a worker ({type(error).__name__}). Start them all again to resume."
        ) from error
    return read_keras_model(folder.path)


def network_inputs(
    network: Network, data: TrainingData, recipe: Recipe, replicas: Replicas
) -> Sequence[Samples]:
    """The training and validation samples that the learning layers take."""
    images = data.samples(recipe)
    if not network.has_frozen_part:
        return images
    return frozen_features(network.frozen_part(), images, recipe, replicas)


def _run(
    data: TrainingData,
    recipe: Recipe,
    folder: RunFolder,
    replicas: Replicas,
    callbacks: Sequence[keras.callbacks.Callback],
) -> None:
    folder.accept_data(data)
    replicas.require_agreement(
        f"{recipe.to_toml()}{data.identity()}", "recipes, precisions or data"
    )
    network = Network(recipe, data.classes, data.spec, replicas)
    loop = Loop(network, recipe, replicas, folder.progress, folder.path)
    if replicas.is_chief:
        folder.describe(recipe, data)
    if not loop.is_finished():
        resuming = f", resuming in epoch {len(loop.history) + 1}" * folder.progress.exists()
        note(
            f"Training {recipe.model} on {len(data.train.labels):,} images in {len(data.classes)} "
            f"classes, validating on {len(data.validation.labels):,}; {recipe.precision}, "
            f"{replicas.count} replica{'s' * (replicas.count > 1)}{resuming}."
        )
        train_samples, validation_samples = network_inputs(network, data, recipe, replicas)
        loop.run(train_samples, validation_samples, callbacks)
    if loop.best_answers is None:
        raise UserError("A callback stopped the run before its first epoch.")
    if replicas.is_chief:
        epoch = schedule.best_epoch(loop.history) + 1
        method = f"{Protocol().describe(data.spec)}; {recipe.precision}"
        Evaluation(
            data=data.validation_title,
            classes=data.classes,
            examples=[image.example for image in data.validation.images],
            labels=data.validation.labels,
            scores=[Score(f"{recipe.model}, epoch {epoch}", "center", method, loop.best_answers)],
            skipped=data.skipped,
            white_level=data.spec.white_level,
            history=loop.history,
        ).save(folder.path / REPORT_FILE)
