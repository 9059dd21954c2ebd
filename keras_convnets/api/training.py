"""`train`: from data and a recipe to a run folder."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_convnets.core.errors import UserError
from keras_convnets.core.files import PathLike
from keras_convnets.data.examples import LabelHint
from keras_convnets.data.sources.opening import Data, announced, open_data, unlabelled_in
from keras_convnets.data.sources.tables.columns import ColumnsLike
from keras_convnets.models.model_files import read_keras_model
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.runs.folder import RunFolder, require_outside
from keras_convnets.runtime.replicas import Replicas, choose_strategy
from keras_convnets.training.pipeline import run_recipe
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
    unlabelled: PathLike | None = None,
    images: PathLike | None = None,
    columns: ColumnsLike | None = None,
    devices: int | None = None,
    strategy: tf.distribute.Strategy | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    **settings: Any,
) -> keras.Model:
    """Train, or resume, the run in `output`, and return its model.

    Args:
        data: A folder, a CSV or Excel file, a DataFrame, "tfds:NAME", (images, labels) or a
            `tf.data.Dataset`.
        output: The run folder.
        recipe: A built-in recipe's name, or a TOML file. By default "transfer", or the
            recipe of the run that is being resumed.
        validation: Data of any of those kinds to report the score on. By default `data`'s own
            validation split, or else training images that the scoring model did not learn from.
        unlabelled: A folder of further images to learn from. Those that `data` labels are skipped.
        images: The folder of a table's images.
        columns: The roles of a table's columns, such as "label:dx,group:lesion_id".
        devices: How many GPUs to use, or without any, how many CPU replicas.
        strategy: A `tf.distribute` strategy of your own.
        callbacks: Keras callbacks.
        **settings: Recipe keys, such as `model`, `weights` or `epochs`.
    """
    # First, since TensorFlow cannot set up its devices once a weights file has been opened.
    replicas = Replicas(choose_strategy(devices, strategy))
    folder = RunFolder(Path(output))
    chosen = load_recipe(recipe, settings, folder.stored_recipe)
    require_even_batches(chosen, replicas.count)
    hint, remembered = LabelHint(chosen.multi_label), folder.progress.get("columns")
    dataset = announced(open_data(data, validation, images, hint, columns, remembered))
    if unlabelled is not None:
        if not chosen.solves_head:
            raise UserError(
                "Unlabelled images need pretrained weights, and the recipe transfer, linear-probe "
                "or mobile."
            )
        dataset.pool = unlabelled_in(unlabelled, dataset)
        dataset.folders.append(Path(unlabelled).expanduser().resolve())
    require_outside(folder.path, dataset)
    with _explained_failures(replicas), ExitStack() as stack:
        replicas.on_chief(lambda: stack.enter_context(folder.locked()))
        run_recipe(dataset, folder.accept_recipe(chosen), folder, replicas, callbacks)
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
