"""The folder of one run or search: its lock, what it was started with, and how far it came."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import keras
import numpy as np

from keras_convnets.core.errors import UserError, some_of
from keras_convnets.core.files import (
    read_json,
    remove_drafts,
    run_folder_at,
    write_json,
    write_text,
)
from keras_convnets.core.specs import FORMAT_VERSION
from keras_convnets.data.examples import DataSet
from keras_convnets.data.sources.opening import absolute_location
from keras_convnets.data.splits import Role, Split
from keras_convnets.data.training_set import TrainingSet, identity_of
from keras_convnets.models.description import output_spec
from keras_convnets.models.model_files import read_keras_model
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.recipes.schema import DATA, FROZEN, LEARNING, Recipe
from keras_convnets.runs import format_1
from keras_convnets.runs.provenance import register_run
from keras_convnets.runs.record import (
    CHECKPOINT_FILE,
    HISTORY_FILE,
    JOURNAL_FILE,
    RECIPE_FILE,
    RECORD_FILE,
    RESULT_FILES,
    SCORES_FILE,
    SPLIT_FILE,
    read_record,
)
from keras_convnets.runs.scores import RunScores, TrainingResult


def require_outside(output: Path, dataset: DataSet) -> None:
    for folder in dataset.folders:
        if output.resolve().is_relative_to(folder):
            raise UserError(f"{output} is inside the data folder {folder}. Choose another place.")


class RunFolder:
    def __init__(self, path: Path, is_search: bool = False) -> None:
        self.path, self._is_search = path, is_search
        runs, searches = [CHECKPOINT_FILE, SCORES_FILE], [JOURNAL_FILE]
        self._own_progress, others = (searches, runs) if is_search else (runs, searches)
        if any((path / name).exists() for name in others):
            raise UserError(
                f"{path} holds a {'run' if is_search else 'search'}. Choose another folder."
            )

    @property
    def record(self) -> dict[str, Any]:
        return read_record(self.path)

    @property
    def progress(self) -> dict[str, Any]:
        """The record of the work that can be resumed here, or an empty one."""
        if not any((self.path / name).exists() for name in self._own_progress):
            return {}
        return self.record or read_json(self.path / RECORD_FILE, ["identity"])  # says what is wrong

    @property
    def stored_recipe(self) -> Path | None:
        return self.path / RECIPE_FILE if self.progress else None

    @property
    def format(self) -> int:
        """The format that the work here was started in."""
        record = self.progress
        return record.get("started_in_format", record.get("format_version", FORMAT_VERSION))

    def run_id(self) -> str:
        """That of the work here, or a new one."""
        return self.progress.get("run_id") or secrets.token_hex(8)

    @property
    def class_order(self) -> list[str] | None:
        return self.progress.get("identity", {}).get("classes")

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another run is using {self.path}. Choose another folder.") from None
        try:
            remove_drafts(self.path)
            yield
        finally:
            lock.release()

    def accept_recipe(self, recipe: Recipe) -> Recipe:
        """Resolve the recipe, and refuse one that would not continue the work already here."""
        if not (record := self.progress):
            self._require_unused(recipe)
            return recipe.for_this_machine()
        before = load_recipe(self.path / RECIPE_FILE)
        if recipe.precision == "auto":
            recipe = recipe.model_copy(update={"precision": before.precision})
        if before.texture is None:  # the built-in recipes had no such key then
            recipe = recipe.model_copy(update={"texture": None})
        old, new = (each.values_for(DATA, FROZEN, LEARNING) for each in (before, recipe))
        images = record["identity"]["training images"]
        if recipe.sized_for(images).epochs >= before.sized_for(images).epochs:
            new |= {key: old[key] for key in ("epochs", "steps")}
        self.require_same("recipe", old, new)
        return recipe

    def _require_unused(self, recipe: Recipe) -> None:
        """Without resume state, only a run's own unfinished start may be replaced."""
        if self.record:  # a history row is written after its checkpoint, so that was deleted
            protected = [HISTORY_FILE]
        else:
            protected = [*RESULT_FILES]
            if (self.path / RECIPE_FILE).exists() and load_recipe(
                self.path / RECIPE_FILE
            ) != recipe:
                protected.append(RECIPE_FILE)
        if taken := [name for name in protected if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} holds {some_of(taken)} but no run to resume. Choose another folder."
            )

    def resume(
        self, data: TrainingSet, recipe: Recipe, weights: str | None, frozen: Sequence[keras.Layer]
    ) -> Split | None:
        """Refuse other data or starting weights than the work here had. Return its split, if any.

        `weights` is the starting weights' fingerprint. Format 1 recorded none, but its model holds
        the `frozen` layers.
        """
        if not (record := self.progress):
            return None
        if record["format_version"] > 1:
            identity, is_same = data.identity(), record["weights"] == weights
            split = None if self._is_search else Split.load(self.path / SPLIT_FILE)
        else:
            split = format_1.split_of(data, recipe.validation_fraction, recipe.seed)
            train, _, held_out = (data.train.subset(split.rows(role)) for role in Role)
            identity = identity_of(data.classes, train, data.validation or held_out)
            saved = read_keras_model(self.path) if frozen and run_folder_at(self.path) else None
            is_same = not saved or all(
                all(map(np.array_equal, x.weights, saved.get_layer(x.name).weights, strict=True))
                for x in frozen
            )
        self.require_same("data set", record["identity"], identity)
        if not is_same:
            raise UserError(
                f"The weights in {recipe.weights} have changed since {self.path} was started. "
                "Restore them to resume, or choose a new folder."
            )
        return split

    def outcome(self, model: keras.Model, data: TrainingSet) -> TrainingResult:
        """Of the finished run, whose model this is."""
        scores = replace(RunScores.load(self.path / SCORES_FILE), targets=data.train.targets)
        split, result = Split.load(self.path / SPLIT_FILE), self.record["result"]
        return TrainingResult(result["title"], output_spec(model), split, scores, result["notes"])

    def require_same(self, what: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        changes = [
            _change(key, before.get(key), now.get(key))
            for key in {**before, **now}
            if before.get(key) != now.get(key)
        ]
        if changes:
            raise UserError(
                f"{self.path} was started with another {what}: {'; '.join(changes[:4])}. "
                "To resume, repeat the original or leave out --recipe. Or choose a new folder."
            )

    def new_record(
        self, data: TrainingSet, recipe: Recipe, weights: str | None, run_id: str | None = None
    ) -> dict[str, Any]:
        dataset = data.dataset
        return {
            "format_version": FORMAT_VERSION,
            "started_in_format": self.format,
            "data": absolute_location(dataset),
            "images": dataset.images_folder and str(Path(dataset.images_folder).resolve()),
            "columns": dataset.columns,
            "identity": data.identity(),
            "weights": weights,
            "group": recipe.group,
            "run_id": run_id,
            "network": {"model": recipe.model, "image_size": recipe.image_size},
        }

    def write(
        self, record: dict[str, Any], recipe: Recipe | None = None, split: Split | None = None
    ) -> None:
        """`recipe` is as the user stated it, before the data sized it."""
        if split:  # first, since a record of today's format promises that it is there
            split.save(self.path / SPLIT_FILE)
            register_run(record["run_id"], self.path, split)
        write_json(self.path / RECORD_FILE, record)
        if recipe:
            write_text(self.path / RECIPE_FILE, recipe.to_toml())


def _change(key: str, before: Any, now: Any) -> str:
    if key == "classes":
        return f"the classes differ in {some_of(sorted(set(before) ^ set(now))) or 'order'}"
    return f"{key} was {before!r}, now {now!r}"
