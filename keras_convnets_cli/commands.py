"""The commands and their options. Each one calls the library and prints what it returns."""

from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

from keras_convnets.core.errors import UserError
from keras_convnets_cli.startup import library

app = App(
    name="keras-convnets",
    help="GoogLeNet and VGG: train, test and export image classifiers.",
    default_parameter=Parameter(negative=()),
    help_format="plaintext",
    version=lambda: metadata.version("keras_convnets"),
)

Data = Annotated[
    str,
    Parameter(help="Class folders, the parent of train/ and val/, a label table, or tfds:NAME."),
]
ImageFolder = Annotated[Path | None, Parameter(help="The folder of a table's images.")]
Columns = Annotated[
    str | None,
    Parameter(
        help="A table's columns, as ROLE:NAME,... Roles: path, label, split, group and ignore."
    ),
]
RunFolder = Annotated[Path, Parameter(alias="-o", help="The run's folder.")]
Models = Annotated[
    list[str],
    Parameter(
        alias="-m",
        help="A pretrained name, .keras file, run folder or export. Several make an ensemble.",
    ),
]
_PROTOCOLS = "whole, center, 10-crop, 144-crop, 150-crop, dense or dense+150-crop"
Protocol = Annotated[str | None, Parameter(help=f"{_PROTOCOLS}. By default the model's own.")]
Scales = Annotated[str | None, Parameter(help="The short sides to test at, such as 256,384.")]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16"],
    Parameter(help="auto takes bfloat16 for long jobs, where it is quicker."),
]
Json = Annotated[bool, Parameter(help="Print JSON.")]


@Parameter(name="*")
@dataclass
class RecipeOptions:
    """
    Args:
        model: A network from `keras-convnets list`. By default that of --weights, or vgg16.
        recipe: A recipe from `keras-convnets list`, or a TOML file. train's default is transfer.
        weights: imagenet, none, a file or a run folder. By default the recipe's.
        validation: Other data to report the score on, in place of DATA's own validation split.
        set: KEY=VALUE, to change one key of the recipe. May be repeated.
        devices: How many GPUs to use, or without any, how many CPU replicas.
    """

    model: str | None = None
    recipe: str | None = None
    weights: str | None = None
    validation: str | None = None
    images: ImageFolder = None
    columns: Columns = None
    set: list[str] = field(default_factory=list)
    devices: int | None = None

    def settings(self) -> dict[str, Any]:
        from keras_convnets.recipes.loading import parse_settings

        named = {"model": self.model, "weights": self.weights}
        return parse_settings(self.set) | {key: value for key, value in named.items() if value}

    def arguments(self) -> dict[str, Any]:
        data = {"validation": self.validation, "images": self.images, "columns": self.columns}
        return {"recipe": self.recipe, "devices": self.devices, **data, **self.settings()}


def _start(*models: str) -> tuple[Any, Any]:
    """The library, and the module that prints its results."""
    kc = library(*models)
    from keras_convnets_cli import printing

    return kc, printing


def _scales(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise UserError(f"--scales takes whole numbers, such as 256,384; got {text!r}.") from None


def _require_own_report(path: Path | None) -> None:
    """Saving would refuse the same, but only after the slow part."""
    from keras_convnets.evaluation.pages import require_own_page

    if path:
        require_own_page(path)


def _save_report(result: Any, path: Path | None) -> None:
    if path:
        result.save(path)
        _start()[1].note(f"Wrote {path}")


@app.command(sort_key=0)
def demo(*, output: RunFolder = Path("runs/demo")) -> None:
    """Train a small GoogLeNet on Fashion-MNIST, export it and ask it about some images."""
    _, show = _start()
    from keras_convnets.demo import run_demo

    show.demo(run_demo(output))


@app.command(sort_key=1)
def train(
    data: Data,
    /,
    *,
    output: RunFolder,
    unlabelled: Path | None = None,
    options: RecipeOptions | None = None,
) -> None:
    """Train a classifier. The same command again resumes.

    Args:
        unlabelled: A folder of further images to learn from. Those that DATA labels are skipped.
    """
    kc, show = _start()
    kc.train(data, output, unlabelled=unlabelled, **(options or RecipeOptions()).arguments())
    show.run(output)


@app.command(sort_key=2)
def tune(
    data: Data,
    /,
    *,
    output: RunFolder,
    options: RecipeOptions | None = None,
    trials: int | None = None,
    space: Path | None = None,
    tuner: Literal["hyperband", "random"] = "hyperband",
) -> None:
    """Search for the best recipe. The same command again resumes.

    Args:
        trials: How many trials to run. By default one round of Hyperband.
        space: A TOML file of the recipe keys to vary.
        tuner: The search method.
    """
    kc, show = _start()
    arguments = (options or RecipeOptions()).arguments()
    result = kc.tune(data, output, trials=trials, space=space, tuner=tuner, **arguments)
    stated = [f"--{key}={arguments[key]}" for key in ("images", "columns") if arguments[key]]
    show.search(result, [data, *stated])


@app.command(sort_key=3)
def predict(
    images: list[str],
    /,
    *,
    model: Models,
    protocol: Protocol = None,
    scales: Scales = None,
    top: int = 5,
    precision: Precision = "auto",
    csv: Path | None = None,
    sort_into: Path | None = None,
    json: Json = False,
) -> int:
    """Classify images.

    Args:
        images: Files, or folders of them.
        top: How many classes to show.
        csv: Where to write each image's answer and every class's probability.
        sort_into: A folder in which to copy each file into the folder of its answer.
    """
    _, show = _start(*model)
    from keras_convnets.api.prediction import stream_predictions

    results = stream_predictions(
        model, images, protocol, _scales(scales), top, precision, csv, sort_into
    )
    return show.predictions(results, json, csv)


@app.command(sort_key=4)
def evaluate(
    data: Data,
    /,
    *,
    model: Models,
    protocol: list[str] | None = None,
    scales: Scales = None,
    split: str | None = None,
    images: ImageFolder = None,
    columns: Columns = None,
    report: Path | None = None,
    precision: Precision = "auto",
    json: Json = False,
) -> None:
    """Score models on labelled images.

    Args:
        protocol: As for predict. Give several to compare them.
        split: train, val or test. By default the validation images that were not trained on.
        report: Where to write an HTML report.
    """
    kc, show = _start()
    _require_own_report(report)
    names = [name for given in protocol or () for name in given.split(",")]
    options = {"split": split, "images": images, "columns": columns, "precision": precision}
    result = kc.evaluate(model, data, protocol=names, scales=_scales(scales), **options)
    show.evaluation(result, json)
    _save_report(result, report)


@app.command(sort_key=4.5)
def compare(
    data: Data,
    /,
    *,
    model: Annotated[list[str], Parameter(alias="-m")],
    split: str | None = None,
    images: ImageFolder = None,
    columns: Columns = None,
    report: Path | None = None,
    precision: Precision = "auto",
    json: Json = False,
) -> None:
    """Compare models on images that none of them trained on.

    Args:
        model: A pretrained name, .keras file, run folder or export. Give the earlier one first.
        split: train, val or test, to score all of that split.
        report: Where to write an HTML report of the images that were fixed and broken.
    """
    kc, show = _start()
    _require_own_report(report)
    result = kc.compare(
        model, data, split=split, images=images, columns=columns, precision=precision
    )
    show.comparison(result, json)
    _save_report(result, report)


@app.command(sort_key=5)
def explain(
    images: list[str],
    /,
    *,
    model: Annotated[str, Parameter(alias="-m")],
    output: Annotated[Path, Parameter(alias="-o")],
    target: str | None = None,
) -> int:
    """Show where a model looks, as Grad-CAM overlays.

    Args:
        images: Files, or folders of them.
        model: A pretrained name, .keras file or run folder.
        output: The folder for the overlays.
        target: The class to explain. By default the likeliest.
    """
    kc, show = _start()
    return show.explanations(kc.explain(model, images, output, target=target))


@app.command(sort_key=6)
def export(
    *,
    model: Models,
    output: Annotated[Path, Parameter(alias="-o")],
    quantize: Literal["float16", "int8"] | None = None,
    calibration: str | None = None,
    images: ImageFolder = None,
    columns: Columns = None,
    protocol: Protocol = None,
    scales: Scales = None,
    compress: bool = False,
    budget: float | None = None,
    min_agreement: float | None = None,
    json: Json = False,
) -> None:
    """Write a checked export for TF Serving, TFLite or ONNX.

    Args:
        output: A .tflite or .onnx file, or else a TF Serving base folder.
        quantize: For TFLite and ONNX.
        calibration: Images for int8 and --compress. By default the run's training data.
        compress: Factorise VGG's dense layers.
        budget: The points of top-1 that int8 and --compress may cost. By default 1.25.
        min_agreement: The share of images on which a lossy export must agree. By default 0.9.
    """
    kc, show = _start()
    limits = {"budget": budget, "min_agreement": min_agreement}
    result = kc.export(
        model,
        output,
        quantize=quantize,
        calibration=calibration,
        images=images,
        columns=columns,
        protocol=protocol,
        scales=_scales(scales),
        compress=compress,
        **{name: value for name, value in limits.items() if value is not None},
    )
    show.export(result, json)


@app.command(sort_key=7)
def check(
    data: Data,
    /,
    *,
    images: ImageFolder = None,
    columns: Columns = None,
    multi_label: Annotated[bool | None, Parameter(negative="--single-label")] = None,
    labels: bool = False,
    model: str | None = None,
    weights: str | None = None,
    csv: Path | None = None,
    report: Path | None = None,
    json: Json = False,
) -> int:
    """Count a data set's images, and find unusable files, duplicates, leaks and wrong labels.

    Args:
        multi_label: Whether an image may have several labels, where a table does not show it.
        labels: Also rank the likely wrong labels, and list outliers.
        model: The pretrained network that judges the labels. By default vgg16.
        weights: Its weights. By default imagenet.
        csv: Where to write that ranking.
        report: Where to write an HTML report that shows the findings as pictures.
    """
    kc, show = _start()
    judge = {"labels": labels, "model": model, "weights": weights}
    result = kc.check(
        data,
        images=images,
        columns=columns,
        multi_label=multi_label,
        **judge,
        csv=csv,
        report=report,
    )
    return show.data_check(result, json)


@app.command(name="list", sort_key=8)
def list_all() -> None:
    """List the networks, pretrained weights, recipes and protocols."""
    _start()[1].catalogue()


@app.command(sort_key=9)
def inspect(model: str, /, *, json: Json = False) -> None:
    """Describe a model or an export.

    Args:
        model: A pretrained name, .keras file, run folder or export.
    """
    kc, show = _start(model)
    show.description(kc.open_predictor(model).summary(), json)
