"""From a MODEL to the run that trained it."""

from keras_convnets.api.opening import Model, open_predictor, run_folder_of
from keras_convnets.runs.provenance import Provenance


def provenance_of(model: Model) -> Provenance:
    return Provenance.find(open_predictor(model), run_folder_of(model))
