"""The files of a run folder, and `run.json`, which says what the run was and how far it came."""

from pathlib import Path
from typing import Any

from keras_convnets.core.files import RUN_MODEL_FILE, read_json
from keras_convnets.core.specs import require_known_format

RECORD_FILE = "run.json"
RECIPE_FILE = "recipe.toml"
SPLIT_FILE = "split.npz"
SCORES_FILE = "scores.npz"
HISTORY_FILE = "history.csv"
REPORT_FILE = "report.html"
CHECKPOINT_FILE = "checkpoint.safetensors"
FINE_TUNED_FILE = "fine-tuned.keras"
JOURNAL_FILE = "trials.json"
RESULT_FILES = (RUN_MODEL_FILE, FINE_TUNED_FILE, HISTORY_FILE, REPORT_FILE, SPLIT_FILE)


def read_record(folder: Path) -> dict[str, Any]:
    """The run's record, or an empty one if it has none."""
    path = folder / RECORD_FILE
    if not path.is_file():
        return {}
    record = read_json(path, ("format_version", "data", "identity"))
    require_known_format(record["format_version"], str(path))
    return record
