"""The commands and their options. Each one calls the library and prints what it returns."""

from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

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
    Parameter(
        help="A folder of class folders, the parent of train/ and val/, a CSV file, or tfds:NAME."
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
_PROTOCOLS = "center (the default), 10-crop, 144-crop, 150-crop, dense or dense+150-crop"
Protocol = Annotated[str | None, Parameter(help=f"{_PROTOCOLS}.")]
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
        model: A network from `keras-convnets list`. By default vgg16.
        recipe: A recipe from `keras-convnets list`, or a TOML file.
        weights: imagenet, none, or a file. By default the recipe's.
        set: KEY=VALUE, to change one key of the recipe. May be repeated.
        devices: How many GPUs to use, or without any, how many CPU replicas.
    """

    model: str | None = None
    recipe: str = "finetune"
    weights: str | None = None
    set: list[str] = field(default_factory=list)
    devices: int | None = None

    def arguments(self) -> dict[str, Any]:
        from keras_convnets.training.recipe import parse_settings

        named = {"model": self.model, "weights": self.weights}
        settings = parse_settings(self.set) | {key: value for key, value in named.items() if value}
        return {"recipe": self.recipe, "devices": self.devices, **settings}


def _start() -> tuple[Any, Any]:
    """The library, and the module that prints its results."""
    kc = library()
    from keras_convnets_cli import printing

    return kc, printing


def _scales(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise library().UserError(
            f"--scales takes whole numbers, such as 256,384; got {text!r}."
        ) from None


@app.command(sort_key=0)
def demo(*, output: RunFolder = Path("runs/demo")) -> None:
    """Train a small GoogLeNet on Fashion-MNIST, export it and ask it about some images."""
    _, show = _start()
    from keras_convnets.demo import run_demo

    show.demo(run_demo(output))


@app.command(sort_key=1)
def train(data: Data, /, *, output: RunFolder, options: RecipeOptions | None = None) -> None:
    """Train a classifier. The same command again resumes."""
    kc, show = _start()
    kc.train(data, output, **(options or RecipeOptions()).arguments())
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
    show.search(kc.tune(data, output, trials=trials, space=space, tuner=tuner, **arguments), data)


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
    json: Json = False,
) -> int:
    """Classify images.

    Args:
        images: Files, or folders of them.
        top: How many classes to show.
    """
    kc, show = _start()
    from keras_convnets.inference.ensemble import Ensemble
    from keras_convnets.inference.prediction import predictions

    ensemble = Ensemble(list(map(kc.open_predictor, model)), protocol, _scales(scales), precision)
    return show.predictions(predictions(ensemble, images, top), json)


@app.command(sort_key=4)
def evaluate(
    data: Data,
    /,
    *,
    model: Models,
    protocol: list[str] | None = None,
    scales: Scales = None,
    split: str | None = None,
    report: Path | None = None,
    precision: Precision = "auto",
    json: Json = False,
) -> None:
    """Score models on labelled images.

    Args:
        protocol: As for predict. Give several to compare them.
        split: train, val or test. By default the validation images.
        report: Where to write an HTML report.
    """
    kc, show = _start()
    names = [name for given in protocol or () for name in given.split(",")]
    result = kc.evaluate(
        model, data, protocol=names, scales=_scales(scales), split=split, precision=precision
    )
    show.evaluation(result, json)
    if report:
        result.save(report)
        show.note(f"Wrote {report}")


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
        budget: The points of top-1 that --compress may cost. By default 1.25.
        min_agreement: The share of images on which a lossy export must agree. By default 0.9.
    """
    kc, show = _start()
    limits = {"budget": budget, "min_agreement": min_agreement}
    result = kc.export(
        model,
        output,
        quantize=quantize,
        calibration=calibration,
        protocol=protocol,
        scales=_scales(scales),
        compress=compress,
        **{name: value for name, value in limits.items() if value is not None},
    )
    show.export(result, json)


@app.command(sort_key=7)
def check(data: Data, /, *, json: Json = False) -> int:
    """Count a data set's images, and find unusable files, duplicates and leaks."""
    kc, show = _start()
    return show.data_check(kc.check(data), json)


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
    kc, show = _start()
    show.description(kc.open_predictor(model).summary(), json)
