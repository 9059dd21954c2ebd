"""The options and the result table that the papers' experiments share."""

import argparse
from pathlib import Path

import keras_convnets as kc
from keras_convnets.recipes.loading import parse_settings


def parse(description: str | None, arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", help="ImageNet's folder, tfds:imagenet2012, or any other data")
    parser.add_argument("output", type=Path, help="a folder for the runs; the same one resumes")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="for every run"
    )
    options = parser.parse_args(arguments)
    options.settings = parse_settings(options.set)
    return options


def print_errors(runs: list[Path], data: str, protocols: list[str]) -> None:
    """Top-1 and top-5 error in percent, as the papers' tables give them."""
    for row in kc.evaluate(runs, data, protocol=protocols).rows():
        errors = (f"{100 * (1 - row[top]):6.2f}" for top in ("top1", "top5"))
        print(f"{Path(row['model']).name:24}{row['protocol']:16}", *errors)
