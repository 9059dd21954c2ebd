"""`check`: what is wrong with a data set, its labels included."""

from dataclasses import astuple, fields, replace
from pathlib import Path

from keras_convnets.core.errors import UserError
from keras_convnets.core.files import PathLike
from keras_convnets.core.spreadsheet import require_own_csv, writing_csv
from keras_convnets.data.checking import DataCheck, Suspect, check_data
from keras_convnets.data.examples import LabelHint
from keras_convnets.data.sources.opening import Data, open_data
from keras_convnets.data.sources.tables.columns import ColumnsLike
from keras_convnets.evaluation import pages
from keras_convnets.evaluation.check_report import write_check_report
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.runs.folder import require_outside
from keras_convnets.training.label_check import check_labels

_HEADINGS = [field.name for field in fields(Suspect)]


def check(
    data: Data,
    *,
    images: PathLike | None = None,
    columns: ColumnsLike | None = None,
    multi_label: bool | None = None,
    labels: bool = False,
    model: str | None = None,
    weights: PathLike | None = None,
    csv: PathLike | None = None,
    report: PathLike | None = None,
) -> DataCheck:
    """Read every image, and report counts, sizes, unusable files, duplicates and leaks.

    Args:
        data: As for `train`, like `images`, `columns` and `multi_label`. Nothing in it is changed.
        labels: Whether also to rank the likely wrong labels, and to list outliers.
        model: The pretrained network that judges the labels. By default "vgg16".
        weights: Its weights. By default "imagenet".
        csv: A file for that ranking.
        report: An HTML file that shows the findings as pictures.
    """
    if not labels and (model or weights or csv):
        raise UserError(
            "A model, weights and a CSV file are for the check of the labels: --labels."
        )
    settings = {key: value for key, value in (("model", model), ("weights", weights)) if value}
    recipe = load_recipe("linear-probe", settings) if labels else None
    if recipe and not recipe.solves_head:
        raise UserError("Checking labels needs pretrained weights.")
    dataset = open_data(data, images=images, hint=LabelHint(multi_label), columns=columns)
    for output in filter(None, (csv, report)):
        require_outside(Path(output), dataset)
    if csv:
        require_own_csv(csv, _HEADINGS)
    if report:
        pages.require_own_page(report)

    result, usable = check_data(dataset)
    if recipe:
        suspects, outliers = check_labels(dataset, usable, recipe)
        result = replace(result, suspects=suspects, outliers=outliers)
    if csv:
        with writing_csv(csv, _HEADINGS) as write:
            for suspect in result.suspects or ():
                write(astuple(replace(suspect, confidence=round(suspect.confidence, 6))))
    if report:
        write_check_report(report, result, dataset, len(usable))
    return result
