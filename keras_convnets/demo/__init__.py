"""The demo: the whole job, on a sample of Fashion-MNIST that ships with the package."""

from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image

from keras_convnets.api.evaluation import evaluate
from keras_convnets.api.export import export
from keras_convnets.api.prediction import predict
from keras_convnets.api.training import train
from keras_convnets.deployment.exporting import Export
from keras_convnets.evaluation.report import Evaluation
from keras_convnets.inference.prediction import Prediction
from keras_convnets.runs.record import REPORT_FILE

CLASS_NAMES = "t-shirt,trouser,pullover,dress,coat,sandal,shirt,sneaker,bag,ankle boot"
# So short a run gains nothing from augmentation or dropout.
_SETTINGS = {
    "model": "googlenet-bn-4a",
    "width": 0.25,
    "image_size": 28,
    "epochs": 5,
    "batch_size": 32,
    "learning_rate": 1e-2,
    "dropout": 0.0,
    "crop": "whole",
    "flip": False,
    "erasing": 0.0,
    "validation_fraction": 0.03,
    "tuning_fraction": 0.03,
}
_ASKED_IMAGES = 6


@dataclass(frozen=True)
class Demo:
    folder: Path
    images: Path
    report: Path
    export: Export
    predictions: list[Prediction]
    evaluation: Evaluation


def fashion_sample(split: str) -> tuple[np.ndarray, np.ndarray]:
    """The first 500 "train" or 100 "test" images of each class, and their class names."""
    with (
        (resources.files(__package__) / "fashion_mnist.npz").open("rb") as file,
        np.load(file) as arrays,
    ):
        return arrays[f"{split}_images"], np.array(CLASS_NAMES.split(","))[
            arrays[f"{split}_labels"]
        ]


def run_demo(folder: Path) -> Demo:
    train(fashion_sample("train"), folder, recipe="small-images", **_SETTINGS)  # type: ignore[arg-type]
    exported = export(folder, folder / "saved_model")
    pixels, labels = fashion_sample("test")
    images = folder / "images"
    images.mkdir(exist_ok=True)
    for index in range(_ASKED_IMAGES):
        Image.fromarray(pixels[index]).save(
            images / f"{index}-{labels[index].replace(' ', '-')}.png"
        )
    evaluation = replace(evaluate(folder, (pixels, labels)), data="Fashion-MNIST test images")
    evaluation.save(folder / REPORT_FILE)
    return Demo(
        folder, images, folder / REPORT_FILE, exported, predict(exported.path, images), evaluation
    )
