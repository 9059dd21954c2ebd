"""`train`: from data and a recipe to a run folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_convnets.core.errors import UserError
from keras_convnets.core.files import PathLike
from keras_convnets.data.examples import DataSet, LabelHint
from keras_convnets.data.sources.opening import Data, open_data
from keras_convnets.heads.thresholds import with_promises
from keras_convnets.models.description import model_digest, output_spec
from keras_convnets.models.model_files import read_keras_model
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runs.folder import RunFolder, require_outside
from keras_convnets.runs.record import SCORES_FILE, SPLIT_FILE
from keras_convnets.runs.scores import RunScores
from keras_convnets.runtime.replicas import Replicas, choose_strategy
from keras_convnets.training.announcing import announce_data, announce_network
from keras_convnets.training.fine_tuning import Fitting
from keras_convnets.training.finishing import finish
from keras_convnets.training.job import Job, Outcome, prepare
from keras_convnets.training.mobile import Shrinking
from keras_convnets.training.sgd.batches import require_even_batches

_CONNECTION_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)


def train(
    data: Data,
    output: PathLike,
    *,
    recipe: PathLike | None = None,
    validation: Data | None = None,
    images: PathLike | None = None,
    devices: int | None = None,
    strategy: tf.distribute.Strategy | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    **settings: Any,
) -> keras.Model:
    """Train, or resume, the run in `output`, and return its model.

    Args:
        data: A folder, a CSV file, a DataFrame, "tfds:NAME", (images, labels) or a
            `tf.data.Dataset`.
        output: The run folder.
        recipe: A built-in recipe's name, or a TOML file. By default "transfer".
        validation: Data of any of those kinds to report the score on. By default `data`'s own
            validation split, or else training images that the scoring model did not learn from.
        images: The folder of a table's images.
        devices: How many GPUs to use, or without any, how many CPU replicas.
        strategy: A `tf.distribute` strategy of your own.
        callbacks: Keras callbacks.
        **settings: Recipe keys, such as `model`, `weights` or `epochs`.
    """
    # First, since TensorFlow cannot set up its devices once a weights file has been opened.
    replicas = Replicas(choose_strategy(devices, strategy))
    folder = RunFolder(Path(output))
    chosen = load_recipe(recipe, settings, folder.format)
    require_even_batches(chosen, replicas.count)
    dataset = open_data(data, validation, images, LabelHint(chosen.multi_label))
    require_outside(folder.path, dataset)
    with _explained_failures(replicas), folder.locked() if replicas.is_chief else nullcontext():
        _run(dataset, folder.accept_recipe(chosen), folder, replicas, callbacks)
        replicas.all_values(0)  # the other workers must not read before the chief has written
    return read_keras_model(folder.path)


@contextmanager
def _explained_failures(replicas: Replicas) -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise UserError(
            f"Out of memory or disk space: {error.message.splitlines()[0]}\n"
            "For memory, lower batch_size or raise accumulate."
        ) from error
    except _CONNECTION_ERRORS as error:
        if not replicas.has_remote:
            raise
        cause = " ".join(error.message.split())[-300:]
        raise UserError(
            f"Lost contact with a worker. Start them all again to resume.\nTensorFlow said: {cause}"
        ) from error


def _run(
    dataset: DataSet,
    recipe: Recipe,
    folder: RunFolder,
    replicas: Replicas,
    callbacks: Sequence[keras.callbacks.Callback],
) -> None:
    job = Job.start(recipe, prepare(dataset, recipe, folder.class_order), replicas, folder.run_id())
    # A wrong name should not wait for the end.
    with_promises(job.network.outputs, recipe.recall, recipe.normal)
    record, shrinking = folder.record if folder.has_progress else {}, Shrinking(job, recipe)
    if not record:
        announce_data(job.data)
    if recipe.max_mb:
        job = shrinking.job_for(record.get("network") or shrinking.choose().settings)
    split = folder.accept_job(job)
    replicas.require_agreement(
        f"{job.recipe.to_toml()}{job.data.identity()}", "recipes, precisions or data"
    )

    is_complete = is_saved = split is not None and record.get("complete_at") == job.recipe.epochs
    if split is not None and is_saved:  # only the thresholds can have changed
        model, result = read_keras_model(folder.path), record["result"]
        scores = replace(RunScores.load(folder.path / SCORES_FILE), targets=job.data.train.targets)
        outcome = Outcome(result["title"], output_spec(model), scores, result["notes"])
    else:
        announce_network(job)
        if replicas.is_chief:
            if split is not None:  # format 1 stored none, and its record is about to be replaced
                split.save(folder.path / SPLIT_FILE)
            folder.describe(recipe, job)
        fitting = Fitting(job, folder, callbacks)
        split, outcome = fitting.run(split or (shrinking.split if recipe.max_mb else None))
        if recipe.max_mb and not len(job.data.validation):
            outcome = shrinking.with_honest_estimate(outcome)
        model, is_complete = job.network.inference_model, fitting.is_complete
    if replicas.is_chief:
        outcome.scores.save(folder.path / SCORES_FILE)
        result = finish(job, folder, split, outcome, model, is_saved)
        complete_at = job.recipe.epochs if is_complete else None
        earned_by = model_digest(model)
        folder.describe(recipe, job, complete_at=complete_at, model_digest=earned_by, result=result)
        folder.keep_split(split)  # the folder may have moved
