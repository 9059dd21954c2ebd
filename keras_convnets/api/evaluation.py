"""`evaluate` and `compare`."""

from collections.abc import Sequence
from dataclasses import replace

from keras_convnets.api.opening import Model, Models, as_list, open_predictor, run_folder_of
from keras_convnets.core.files import PathLike
from keras_convnets.data.examples import DataSet, LabelHint
from keras_convnets.data.sources.opening import Data, announced, open_data
from keras_convnets.data.sources.tables.columns import ColumnsLike
from keras_convnets.evaluation.comparison import Comparison, compare_models
from keras_convnets.evaluation.report import Evaluation
from keras_convnets.evaluation.scoring import score
from keras_convnets.inference.ensemble import Ensemble
from keras_convnets.runs.checkpoint import read_history
from keras_convnets.runs.provenance import Provenance


def provenance_of(model: Model) -> Provenance:
    return Provenance.find(open_predictor(model), run_folder_of(model))


def _data_for(
    data: Data, images: PathLike | None, columns: ColumnsLike | None, models: Sequence[Provenance]
) -> DataSet:
    """Open the data, and where it could be read in two ways, read it as the models' runs did."""
    outputs = [model.predictor.outputs for model in models]
    names = tuple(name for own in outputs for name in own.classes.names)
    hint = LabelHint(outputs[0].several_labels, names)
    remembered = next(filter(None, (model.record.get("columns") for model in models)), None)
    return announced(open_data(data, None, images, hint, columns, remembered))


def evaluate(
    model: Models,
    data: Data,
    *,
    protocol: str | Sequence[str] | None = None,
    scales: Sequence[int] | None = None,
    split: str | None = None,
    images: PathLike | None = None,
    columns: ColumnsLike | None = None,
    precision: str = "auto",
) -> Evaluation:
    """Score a model, or an ensemble and each of its members, on labelled images.

    Args:
        model: As for `predict`, like `scales` and `precision`.
        data: As for `train`, like `images` and `columns`. Its validation split is scored, or else
            all of it, but in either case no image that the model learned from.
        protocol: One protocol, or several to compare.
        split: "train", "val" or "test", to score all of that split instead.
    """
    models = as_list(model)
    candidates = [provenance_of(member) for member in models]
    members = [candidate.predictor for candidate in candidates]
    dataset = _data_for(data, images, columns, candidates)
    names: Sequence[str | None] = [protocol] if isinstance(protocol, str) else protocol or [None]
    result = score(
        candidates, [Ensemble(members, name, scales, precision) for name in names], dataset, split
    )
    run = run_folder_of(models[0]) if len(models) == 1 else None
    return replace(result, history=read_history(run), title=str(run)) if run else result


def compare(
    models: Sequence[Model],
    data: Data,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    columns: ColumnsLike | None = None,
    precision: str = "auto",
) -> Comparison:
    """Score models on the images that none of them learned from, and test each against the first.

    The models may have different classes. The other arguments are as for `evaluate`.
    """
    candidates = [provenance_of(member) for member in as_list(models)]
    dataset = _data_for(data, images, columns, candidates)
    return compare_models(candidates, dataset, split, precision)
