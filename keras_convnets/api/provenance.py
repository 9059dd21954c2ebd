"""From a MODEL to the run that trained it."""

from pathlib import Path

from keras_convnets.api.opening import Model, open_predictor, run_folder_of
from keras_convnets.evaluation.selection import Candidate
from keras_convnets.runs.folder import find_run, read_record
from keras_convnets.runs.provenance import RunMemory


def run_behind(model: Model, run_id: str | None) -> Path | None:
    """The run folder that a model came from, even if it has since been copied or exported."""
    folder = run_folder_of(model)
    if run_id is None or (folder and read_record(folder).get("run_id") == run_id):
        return folder
    return find_run(run_id)


def open_candidate(model: Model) -> Candidate:
    predictor = open_predictor(model)
    folder = run_behind(model, predictor.outputs.run_id)
    return Candidate(predictor, RunMemory.load(folder) if folder else None)
