"""`tune`: a keras-tuner search over recipes, on the same loop as `train`.

The search is seeded and every score is journalled, so a restart replays it from the
beginning and trains only what is missing.
"""

import contextlib
import gc
import hashlib
import json
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_convnets.console import note
from keras_convnets.data.examples import DataSet
from keras_convnets.data.sources import Data, open_data
from keras_convnets.errors import UserError, import_extra, require_choice
from keras_convnets.files import PathLike, write_text
from keras_convnets.specs import FORMAT_VERSION
from keras_convnets.training import schedule
from keras_convnets.training.batches import require_even_batches
from keras_convnets.training.loop import Diverged, Loop
from keras_convnets.training.network import Network
from keras_convnets.training.preparation import DATA_KEYS, TrainingData
from keras_convnets.training.recipe import DEFAULT_RECIPE, Recipe, load_recipe
from keras_convnets.training.replicas import Replicas, choose_strategy
from keras_convnets.training.run_folder import RunFolder, require_outside
from keras_convnets.training.search_space import Space, read_space
from keras_convnets.training.trainer import network_inputs

BEST_FILE = "best.toml"
JOURNAL_FILE = "trials.json"

_OBJECTIVE = "val_accuracy"
_KEPT_CHECKPOINTS = 3
_RANDOM_TRIALS = 20
# The keys that cannot change the frozen layers' output.
_AFTER_FROZEN_LAYERS = {
    *("accumulate", "averaging", "balance_classes", "batch_size", "clip_norm", "decay_epochs"),
    *("decay_factor", "dropout", "early_stopping", "label_smoothing", "learning_rate"),
    *("mixup", "momentum", "optimizer", "schedule", "warmup_epochs", "weight_decay"),
}


@dataclass(frozen=True)
class Trial:
    settings: dict[str, Any]
    epochs: int
    val_accuracy: float
    val_loss: float | None  # None if it diverged

    @property
    def rank(self) -> tuple[float, float]:
        return self.val_accuracy, -math.inf if self.val_loss is None else -self.val_loss

    @property
    def summary(self) -> str:
        shown = {k: f"{v:.3g}" if isinstance(v, float) else v for k, v in self.settings.items()}
        return " ".join(f"{key}={value}" for key, value in shown.items())


@dataclass(frozen=True)
class Search:
    trials: list[Trial]
    recipe: Path  # the best one's, for `train`

    @property
    def best(self) -> Trial:
        return max(self.trials, key=lambda trial: trial.rank)


def tune(
    data: Data,
    output: PathLike,
    *,
    recipe: PathLike = DEFAULT_RECIPE,
    trials: int | None = None,
    space: Space | None = None,
    tuner: str = "hyperband",
    validation: Data | None = None,
    devices: int | None = None,
    strategy: tf.distribute.Strategy | None = None,
    **settings: Any,
) -> Search:
    """Search for the settings with the best validation accuracy, and write `best.toml`.

    The other arguments are as for `train`. The recipe's `epochs` is the longest trial.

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
    base = load_recipe(recipe, settings)
    sample = read_space(space, base, fixed=settings.keys())
    replicas = Replicas(choose_strategy(devices, strategy))
    if replicas.has_remote:
        raise UserError("A search runs on one machine. Unset TF_CONFIG.")
    dataset, folder = open_data(data, validation), RunFolder(Path(output), JOURNAL_FILE)
    require_outside(folder.path, dataset)
    choices = keras_tuner.HyperParameters()
    sample(choices)
    options = {
        "objective": keras_tuner.Objective(_OBJECTIVE, "max"),
        "hyperparameters": choices,
        "seed": base.seed + 1,
    }
    if tuner == "random":
        oracle = keras_tuner.oracles.RandomSearchOracle(
            max_trials=trials or _RANDOM_TRIALS, **options
        )
    else:
        oracle = keras_tuner.oracles.HyperbandOracle(
            max_epochs=base.epochs, hyperband_iterations=trials or 1, **options
        )
        oracle.max_trials = trials
    with folder.locked():
        searched = {"tuner": tuner, **{choice.name: repr(choice) for choice in choices.space}}
        runner = _TrialRunner(folder, folder.accept_recipe(base), dataset, replicas, searched)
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


class _TrialRunner:
    def __init__(
        self,
        folder: RunFolder,
        base: Recipe,
        dataset: DataSet,
        replicas: Replicas,
        searched: Mapping[str, str],
    ) -> None:
        self._folder, self._base, self._dataset, self._replicas = folder, base, dataset, replicas
        self._searched = searched
        self._latest: dict[str, tuple[Any, Any]] = {}
        self._trials: list[Trial] = []
        if folder.progress.exists():
            journal = json.loads(folder.progress.read_text("utf-8"))
            folder.require_same("search space", journal["space"], searched)
            self._trials = [Trial(**trial) for trial in journal["trials"]]
        data = self._data(base)
        folder.accept_data(data)
        folder.describe(base, data)
        self._write_journal()

    def _reused(self, what: str, key: Any, make: Callable[[], Any]) -> Any:
        """Keep only the latest of each kind, which bounds memory and disk."""
        if what not in self._latest or self._latest[what][0] != key:
            self._latest.pop(what, None)
            self._latest[what] = key, make()
        return self._latest[what][1]

    def _data(self, recipe: Recipe) -> TrainingData:
        return self._reused(
            "data",
            recipe.model_dump(include=DATA_KEYS),
            lambda: TrainingData(self._dataset, recipe),
        )

    def _checkpoint(self, settings: Mapping[str, Any]) -> Path:
        name = hashlib.sha256(
            json.dumps([settings, self._base.epochs], sort_keys=True).encode()
        ).hexdigest()
        return self._folder.path / f"trial-{name[:12]}.safetensors"

    def score(self, settings: dict[str, Any], epochs: int | None) -> float:
        epochs = epochs or self._base.epochs
        for trial in self._trials:
            if (trial.settings, trial.epochs) == (settings, epochs):
                return trial.val_accuracy
        trial = self._train(settings, epochs)
        gc.collect()  # graphs and models are cycles that hold their tensors
        self._trials.append(trial)
        self._write_journal()
        # A promoted trial whose checkpoint is gone starts again, and reaches the same weights.
        unfinished = [t for t in self._trials if t.epochs < self._base.epochs]
        self._keep_checkpoints(sorted(unfinished, key=lambda t: t.rank)[-_KEPT_CHECKPOINTS:])
        note(
            f"Trial {len(self._trials)}: {trial.val_accuracy:.2%} by epoch {epochs} "
            f"with {trial.summary}"
        )
        return trial.val_accuracy

    def _train(self, settings: dict[str, Any], epochs: int) -> Trial:
        recipe = self._base.with_settings(settings).for_this_machine()
        require_even_batches(recipe, self._replicas.count)
        data = self._data(recipe)
        network = Network(recipe, data.classes, data.spec, self._replicas)
        key = recipe.model_dump(exclude=_AFTER_FROZEN_LAYERS)
        train, validation = self._reused(
            "inputs", key, lambda: network_inputs(network, data, recipe, self._replicas)
        )
        loop = Loop(network, recipe, self._replicas, self._checkpoint(settings), None)
        with contextlib.suppress(Diverged):
            loop.run(train, validation, until_epoch=epochs)
        history = loop.history[:epochs]
        if not history:
            return Trial(settings, epochs, 0.0, None)
        best = history[schedule.best_epoch(history)]
        return Trial(settings, epochs, best[_OBJECTIVE], best["val_loss"])

    def _write_journal(self) -> None:
        trials = [asdict(trial) for trial in self._trials]
        journal = {"format_version": FORMAT_VERSION, "space": self._searched, "trials": trials}
        write_text(self._folder.progress, json.dumps(journal, indent=2) + "\n")

    def _keep_checkpoints(self, trials: Sequence[Trial]) -> None:
        kept = {self._checkpoint(trial.settings) for trial in trials}
        for path in set(self._folder.path.glob("trial-*.safetensors")) - kept:
            path.unlink()

    def finish(self) -> Search:
        self._keep_checkpoints([])
        search = Search(self._trials, self._folder.path / BEST_FILE)
        if search.best.val_loss is None:
            raise UserError("Every trial diverged. Search lower learning rates.")
        write_text(search.recipe, self._base.with_settings(search.best.settings).to_toml())
        return search
