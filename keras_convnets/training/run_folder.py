"""The folder of one run or search: its lock, and what it was started with."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from keras_convnets.data.examples import DataSet
from keras_convnets.description import RUN_MODEL_FILE
from keras_convnets.errors import UserError, some_of
from keras_convnets.files import remove_drafts, write_text
from keras_convnets.specs import FORMAT_VERSION, require_known_format
from keras_convnets.training.preparation import TrainingData
from keras_convnets.training.recipe import OPERATIONAL_KEYS, Recipe, load_recipe

RECIPE_FILE = "recipe.toml"
RECORD_FILE = "run.json"
HISTORY_FILE = "history.csv"
REPORT_FILE = "report.html"


def read_record(folder: Path) -> dict[str, Any] | None:
    path = folder / RECORD_FILE
    if not path.is_file():
        return None
    record = json.loads(path.read_text("utf-8"))
    require_known_format(record["format_version"], str(path))
    return record


def training_data_of(folder: Path | None) -> str | None:
    record = read_record(folder) if folder else None
    return record["data"] if record else None


def require_outside(output: Path, dataset: DataSet) -> None:
    for folder in dataset.folders:
        if output.resolve().is_relative_to(folder):
            raise UserError(f"{output} is inside the data folder {folder}. Choose another place.")


class RunFolder:
    """`progress_file` is the file whose presence means that there is work to resume."""

    def __init__(self, path: Path, progress_file: str) -> None:
        self.path, self.progress = path, path / progress_file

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
        if not self.progress.exists():
            self._require_unused(recipe)
            return recipe.for_this_machine()
        before = load_recipe(self.path / RECIPE_FILE)
        if recipe.precision == "auto":
            recipe = recipe.with_settings({"precision": before.precision})
        free = OPERATIONAL_KEYS | ({"epochs"} if recipe.epochs > before.epochs else set())
        self.require_same(
            "recipe", before.model_dump(exclude=free), recipe.model_dump(exclude=free)
        )
        return recipe

    def _require_unused(self, recipe: Recipe) -> None:
        """Without resume state, only this same recipe's own unfinished start may be replaced."""
        ours = read_record(self.path) is not None
        # A history row is written after its checkpoint, so here the checkpoint was deleted.
        precious = [HISTORY_FILE] if ours else [RUN_MODEL_FILE, HISTORY_FILE, REPORT_FILE]
        if not ours and (self.path / RECIPE_FILE).exists():
            precious += [RECIPE_FILE] * (load_recipe(self.path / RECIPE_FILE) != recipe)
        if found := [name for name in precious if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} holds {some_of(found)} but no run to resume. Choose another folder."
            )

    def accept_data(self, data: TrainingData) -> None:
        if self.progress.exists() and (record := read_record(self.path)):
            self.require_same("data set", record["identity"], data.identity())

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

    def describe(self, recipe: Recipe, data: TrainingData) -> None:
        is_path = data.location and Path(data.location).exists()
        record = {
            "format_version": FORMAT_VERSION,
            "data": str(Path(str(data.location)).resolve()) if is_path else data.location,
            "identity": data.identity(),
        }
        write_text(self.path / RECORD_FILE, json.dumps(record, indent=2) + "\n")
        write_text(self.path / RECIPE_FILE, recipe.to_toml())


def _change(key: str, before: Any, now: Any) -> str:
    if key == "classes":
        return f"the classes differ in {some_of(sorted(set(before) ^ set(now))) or 'order'}"
    return f"{key} was {before!r}, now {now!r}"
