"""`tune`: a keras-tuner search over recipes, on the same loop as `train`.

The search is seeded and every score is journalled, so a restart replays it from the
beginning and trains only what is missing.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_convnets.core.errors import UserError, import_extra, require_choice
from keras_convnets.core.files import PathLike
from keras_convnets.data.examples import LabelHint
from keras_convnets.data.sources.opening import Data, announced, open_data
from keras_convnets.data.sources.tables.columns import ColumnsLike
from keras_convnets.recipes.loading import STEPPED_RECIPE, load_recipe
from keras_convnets.runs.folder import RunFolder, require_outside
from keras_convnets.runtime.replicas import Replicas, choose_strategy
from keras_convnets.training.tuning.space import Space, read_space
from keras_convnets.training.tuning.trials import Search, TrialRunner

_OBJECTIVE = "val_accuracy"
_RANDOM_TRIALS = 20


def tune(
    data: Data,
    output: PathLike,
    *,
    recipe: PathLike | None = None,
    trials: int | None = None,
    space: Space | None = None,
    tuner: str = "hyperband",
    validation: Data | None = None,
    images: PathLike | None = None,
    columns: ColumnsLike | None = None,
    devices: int | None = None,
    strategy: tf.distribute.Strategy | None = None,
    **settings: Any,
) -> Search:
    """Search for the settings with the best score on the tuning images, and write `best.toml`.

    The other arguments are as for `train`, but the default recipe is "finetune". Its `epochs` is
    the longest trial.

    Args:
        trials: How many to run. By default one round of Hyperband, or 20 random ones.
        space: What to vary: a dict or TOML file of recipe keys, each a list of choices or a
            table of min, max and log; or a function from keras-tuner's `hp` to settings.
        tuner: "hyperband" or "random".
    """
    keras_tuner = import_extra("keras_tuner", "tune")
    require_choice("tuner", tuner, ("hyperband", "random"))
    if trials is not None and trials < 1:
        raise UserError(f"trials must be 1 or more; got {trials}.")
    replicas = Replicas(choose_strategy(devices, strategy))
    if replicas.has_remote:
        raise UserError("A search runs on one machine. Unset TF_CONFIG.")
    folder = RunFolder(Path(output), is_search=True)
    base = load_recipe(recipe, settings, folder.stored_recipe, STEPPED_RECIPE)
    sample = read_space(space, base, fixed=settings.keys())
    hint, remembered = LabelHint(base.multi_label), folder.progress.get("columns")
    dataset = announced(open_data(data, validation, images, hint, columns, remembered))
    require_outside(folder.path, dataset)
    choices = keras_tuner.HyperParameters()
    sample(choices)
    options = {
        "objective": keras_tuner.Objective(_OBJECTIVE, "max"),
        "hyperparameters": choices,
        "seed": base.seed + 1,
    }
    with folder.locked():
        searched = {"tuner": tuner, **{choice.name: repr(choice) for choice in choices.space}}
        runner = TrialRunner(folder, folder.accept_recipe(base), dataset, replicas, searched)
        if tuner == "random" or not base.takes_steps:  # a solved head has no epochs to cut short
            oracle = keras_tuner.oracles.RandomSearchOracle(
                max_trials=trials or _RANDOM_TRIALS, **options
            )
        else:
            oracle = keras_tuner.oracles.HyperbandOracle(
                max_epochs=runner.longest_trial, hyperband_iterations=trials or 1, **options
            )
            oracle.max_trials = trials
        _search(
            keras_tuner, oracle, lambda hp: runner.score(sample(hp), hp.values.get("tuner/epochs"))
        )
        return runner.finish()


def _search(keras_tuner: Any, oracle: Any, score: Callable[[Any], float]) -> None:
    class Tuner(keras_tuner.Tuner):
        def run_trial(self, trial: Any, **_options: Any) -> float:
            try:
                return score(trial.hyperparameters)
            except Exception as error:  # keras-tuner would print it and carry on
                raise keras_tuner.errors.FatalError from error

    with tempfile.TemporaryDirectory() as scratch:
        try:
            Tuner(oracle, directory=scratch).search(verbose=0)
        except keras_tuner.errors.FatalError as fatal:
            raise fatal.__cause__ or fatal from None
