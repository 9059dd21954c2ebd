"""The folder of one run or search: its lock, what it was started with, and how far it came."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from keras_convnets.core.errors import UserError, some_of
from keras_convnets.core.files import read_json, remove_drafts, write_json, write_text
from keras_convnets.core.specs import FORMAT_VERSION
from keras_convnets.data.examples import DataSet
from keras_convnets.data.sources.opening import absolute_location
from keras_convnets.data.splits import Role, Split
from keras_convnets.data.training_set import identity_of
from keras_convnets.models.model_files import RUN_MODEL_FILE, read_keras_model
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.recipes.schema import DATA, FROZEN, LEARNING, Recipe
from keras_convnets.runs.provenance import register_run
from keras_convnets.runs.record import (
    CHECKPOINT_FILE,
    FINE_TUNED_FILE,
    HISTORY_FILE,
    JOURNAL_FILE,
    RECIPE_FILE,
    RECORD_FILE,
    REPORT_FILE,
    SCORES_FILE,
    SPLIT_FILE,
    read_record,
)
from keras_convnets.training.holdout import format_1_split
from keras_convnets.training.job import Job


def require_outside(output: Path, dataset: DataSet) -> None:
    for folder in dataset.folders:
        if output.resolve().is_relative_to(folder):
            raise UserError(f"{output} is inside the data folder {folder}. Choose another place.")


class RunFolder:
    def __init__(self, path: Path, is_search: bool = False) -> None:
        self.path = path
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
    def has_progress(self) -> bool:
        return any((self.path / name).exists() for name in self._own_progress)

    @property
    def format(self) -> int:
        """The format that the work here was started in, which says what recipes' names meant."""
        record = self.record if self.has_progress else {}
        return record.get("started_in_format", record.get("format_version", FORMAT_VERSION))

    def run_id(self) -> str:
        """That of the work here, or a new one."""
        return (self.record.get("run_id") if self.has_progress else None) or secrets.token_hex(8)

    @property
    def class_order(self) -> list[str] | None:
        return self.record["identity"]["classes"] if self.has_progress and self.record else None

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
        if not self.has_progress:
            self._require_unused(recipe)
            return recipe.for_this_machine()
        record = read_json(self.path / RECORD_FILE, ["identity"])
        before = load_recipe(self.path / RECIPE_FILE)
        if recipe.precision == "auto":
            recipe = recipe.model_copy(update={"precision": before.precision})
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
            protected = [RUN_MODEL_FILE, FINE_TUNED_FILE, HISTORY_FILE, REPORT_FILE, SPLIT_FILE]
            if (self.path / RECIPE_FILE).exists() and load_recipe(
                self.path / RECIPE_FILE
            ) != recipe:
                protected.append(RECIPE_FILE)
        if found := [name for name in protected if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} holds {some_of(found)} but no run to resume. Choose another folder."
            )

    def accept_job(self, job: Job) -> Split | None:
        """Refuse other data or starting weights than the work here had. Return its split."""
        if not self.has_progress:
            return None
        record, data = self.record, job.data
        if record["format_version"] > 1:
            self.require_same("data set", record["identity"], data.identity())
            self._require_same_weights(record["weights"] == job.network.fingerprint, job)
            return (
                Split.load(self.path / SPLIT_FILE)
                if JOURNAL_FILE not in self._own_progress
                else None
            )
        split = format_1_split(data, job.recipe)
        train, held_out = (
            data.train.subset(split.rows(role)) for role in (Role.TRAIN, Role.HELD_OUT)
        )
        validation = data.validation if len(data.validation) else held_out
        self.require_same(
            "data set", record["identity"], identity_of(data.classes, train, validation)
        )
        self._require_same_weights(self._has_same_frozen_layers(job), job)
        return split

    def _has_same_frozen_layers(self, job: Job) -> bool:
        """Format 1 recorded no fingerprint, but its model holds the layers that were frozen."""
        if not (job.network.train_model_inputs and (self.path / RUN_MODEL_FILE).is_file()):
            return True
        saved, learning = (
            read_keras_model(self.path),
            {x.name for x in job.network.train_model.layers},
        )
        return all(
            all(map(np.array_equal, layer.weights, saved.get_layer(layer.name).weights))
            for layer in job.network.pretrained_layers()
            if layer.name not in learning
        )

    def _require_same_weights(self, are_same: bool, job: Job) -> None:
        if not are_same:
            raise UserError(
                f"The weights in {job.recipe.weights} have changed since {self.path} was started. "
                "Restore them to resume, or choose a new folder."
            )

    def require_same(self, what: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        changes = [
            _change(key, before.get(key), now.get(key))
            for key in {**before, **now}
            if before.get(key) != now.get(key)
        ]
        if changes:
            raise UserError(
                f"{self.path} was started with another {what}: {'; '.join(changes[:4])}. "
                "Repeat the original to resume, or choose a new folder."
            )

    def describe(self, recipe: Recipe, job: Job, **more: Any) -> None:
        """Write the recipe and the record. `recipe` is as the user gave it, before sizing."""
        dataset = job.data.dataset
        record = {
            "format_version": FORMAT_VERSION,
            "started_in_format": self.format,
            "data": absolute_location(dataset),
            "images": dataset.images_folder and str(Path(dataset.images_folder).resolve()),
            "identity": job.data.identity(),
            "weights": job.network.fingerprint,
            "group": recipe.group,
            "run_id": job.network.outputs.run_id,
            "network": {"model": job.recipe.model, "image_size": job.recipe.image_size},
            **more,
        }
        write_json(self.path / RECORD_FILE, record)
        write_text(self.path / RECIPE_FILE, recipe.to_toml())

    def keep_split(self, split: Split) -> None:
        split.save(self.path / SPLIT_FILE)
        register_run(self.record["run_id"], self.path, split)


def _change(key: str, before: Any, now: Any) -> str:
    if key == "classes":
        return f"the classes differ in {some_of(sorted(set(before) ^ set(now))) or 'order'}"
    return f"{key} was {before!r}, now {now!r}"
