"""Running a search's trials, and keeping its journal."""

import gc
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from keras_convnets.core.console import note
from keras_convnets.core.errors import UserError
from keras_convnets.core.files import read_json, write_json, write_text
from keras_convnets.core.specs import FORMAT_VERSION
from keras_convnets.data.examples import DataSet
from keras_convnets.data.splits import Split
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.recipes.schema import DATA, FROZEN, Affects, Recipe
from keras_convnets.runs import format_1
from keras_convnets.runs.folder import RunFolder
from keras_convnets.runs.record import JOURNAL_FILE
from keras_convnets.runtime.replicas import Replicas
from keras_convnets.training.fine_tuning import start_fine_tuning
from keras_convnets.training.framing import frame
from keras_convnets.training.holdout import folded_split, held_out_split
from keras_convnets.training.mobile import search_sizes
from keras_convnets.training.network import Network, outputs_for
from keras_convnets.training.sgd import schedule
from keras_convnets.training.sgd.batches import require_even_batches
from keras_convnets.training.sgd.loop import Diverged, Loop
from keras_convnets.training.sgd.samples import stepped_parts
from keras_convnets.training.sgd.saver import LoopFiles
from keras_convnets.training.sgd.validation import measure
from keras_convnets.training.solving import embed, solve

BEST_FILE = "best.toml"

_KEPT_CHECKPOINTS = 3


@dataclass(frozen=True)
class Trial:
    settings: dict[str, Any]
    epochs: int
    val_accuracy: float  # the mean recall on the tuning images, unless `choose_on` says otherwise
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
    def ranking(self) -> list[Trial]:
        """Best first. Settings that diverged in any trial are last in all their trials."""
        diverged = [trial.settings for trial in self.trials if trial.val_loss is None]
        return sorted(self.trials, key=lambda t: (t.settings not in diverged, t.rank), reverse=True)

    @property
    def best(self) -> Trial:
        return self.ranking[0]


class TrialRunner:
    def __init__(
        self,
        folder: RunFolder,
        base: Recipe,
        dataset: DataSet,
        replicas: Replicas,
        searched: Mapping[str, str],
    ) -> None:
        self._folder, self._base, self._dataset, self._replicas = folder, base, dataset, replicas
        self._searched, self._journal = searched, folder.path / JOURNAL_FILE
        self._latest: dict[str, tuple[Any, Any]] = {}
        self._trials: list[Trial] = []
        if folder.progress:
            journal = read_json(self._journal, ("space", "trials"))
            folder.require_same("search space", journal["space"], searched)
            self._trials = [Trial(**trial) for trial in journal["trials"]]
        data, recipe, network = self._start(base)
        folder.resume(data, recipe, network.fingerprint, network.frozen_layers())
        folder.write(folder.new_record(data, recipe, network.fingerprint), base)
        self._write_journal()
        self.longest_trial = recipe.epochs

    def _reused(
        self, what: str, recipe: Recipe, depends_on: Sequence[Affects], make: Callable[[], Any]
    ) -> Any:
        """Keep only the latest of each kind, which bounds memory and disk."""
        key = recipe.values_for(*depends_on)
        if what not in self._latest or self._latest[what][0] != key:
            self._latest.pop(what, None)
            self._latest[what] = key, make()
        return self._latest[what][1]

    def _start(self, stated: Recipe) -> tuple[TrainingSet, Recipe, Network]:
        """As `train` starts: frame the data, choose the size if asked to, and build the network."""

        def framed(recipe: Recipe, what: str) -> TrainingSet:
            order = self._folder.class_order
            return self._reused(
                what, recipe, [DATA], lambda: frame(self._dataset, recipe, order)[0]
            )

        data = framed(stated, "data")
        if stated.max_mb:
            search = partial(search_sizes, data, stated, self._replicas)
            sizes = self._reused("sizes", stated, [DATA, FROZEN], search)
            stated = stated.with_settings(sizes.choose().settings)
            data = framed(stated, "smaller data")
        recipe = stated.sized_for(len(data.train), data.spec.crop)
        return data, recipe, Network(recipe, outputs_for(data), data.spec, self._replicas)

    def _checkpoint(self, settings: Mapping[str, Any]) -> Path:
        name = hashlib.sha256(
            json.dumps([settings, self._base.epochs], sort_keys=True).encode()
        ).hexdigest()
        return self._folder.path / f"trial-{name[:12]}.safetensors"

    def score(self, settings: dict[str, Any], epochs: int | None) -> float:
        epochs = epochs or self.longest_trial
        for trial in self._trials:
            if (trial.settings, trial.epochs) == (settings, epochs):
                return trial.val_accuracy
        trial = self._train(settings, epochs)
        gc.collect()  # graphs and models are cycles that hold their tensors
        self._trials.append(trial)
        self._write_journal()
        # A promoted trial whose checkpoint is gone starts again, and reaches the same weights.
        unfinished = [t for t in self._trials if t.epochs < self.longest_trial]
        self._keep_checkpoints(sorted(unfinished, key=lambda t: t.rank)[-_KEPT_CHECKPOINTS:])
        note(
            f"Trial {len(self._trials)}: {trial.val_accuracy:.2%} by epoch {epochs} "
            f"with {trial.summary}"
        )
        return trial.val_accuracy

    def _train(self, settings: dict[str, Any], epochs: int) -> Trial:
        stated = self._base.with_settings(settings).for_this_machine()
        require_even_batches(stated, self._replicas.count)
        data, recipe, network = self._start(stated)

        def reused(what: str, make: Callable[[], Any]) -> Any:
            return self._reused(what, recipe, [DATA, FROZEN], make)

        if recipe.solves_head:
            features = reused("features", lambda: embed(data, network))
            split = reused("split", lambda: folded_split(data, features, recipe))
            solution = solve(features, data, recipe, split, nested=False)
            if not (rows := solution.fit.scored).any():
                raise UserError("No image can be held out, so trials cannot be compared.")
            if not recipe.takes_steps:
                scores = measure(
                    solution.fit.out_of_fold[rows], data.train.targets[rows], data.kind
                )
                return Trial(settings, epochs, scores.balanced, scores.loss)
            parts = start_fine_tuning(solution, data, network)
        else:
            split = reused("split", lambda: self._held_out_split(data, recipe))
            parts = reused("parts", lambda: stepped_parts(data, split, network))
        if recipe.choose_on == "tuning" and not len(parts.tuning.targets):
            raise UserError(
                "There are too few images to set some aside for tuning. Raise tuning_fraction."
            )
        loop = Loop(network, parts, LoopFiles(self._checkpoint(settings)))
        try:
            loop.run(until_epoch=epochs)
        except Diverged:
            return Trial(settings, epochs, 0.0, None)
        history = loop.state.history[:epochs]
        score, negated_loss = schedule.merit(history[schedule.kept_epoch(recipe, history)])
        return Trial(settings, epochs, score, -negated_loss)

    def _held_out_split(self, data: TrainingSet, recipe: Recipe) -> Split:
        if self._folder.format == 1:
            return format_1.split_of(data, recipe.validation_fraction, recipe.seed)
        return held_out_split(data, recipe)

    def _write_journal(self) -> None:
        trials = [asdict(trial) for trial in self._trials]
        write_json(
            self._journal,
            {"format_version": FORMAT_VERSION, "space": self._searched, "trials": trials},
        )

    def _keep_checkpoints(self, trials: Sequence[Trial]) -> None:
        kept = {self._checkpoint(trial.settings) for trial in trials}
        for path in set(self._folder.path.glob("trial-*.safetensors")) - kept:
            path.unlink()

    def finish(self) -> Search:
        self._keep_checkpoints([])
        search = Search(self._trials, self._folder.path / BEST_FILE)
        if any(t.val_loss is None and t.settings == search.best.settings for t in self._trials):
            raise UserError("Every trial diverged. Search lower learning rates.")
        write_text(search.recipe, self._base.with_settings(search.best.settings).to_toml())
        return search
