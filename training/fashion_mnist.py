"""Train from scratch on Fashion-MNIST, validating on a held-out part of its training set.

The test set is read only with --test, so that settings can be chosen without seeing it.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

import keras_convnets as kc

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # package dataset-fashion-mnist


def read_split(folder: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    def values(name: str, header_bytes: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    return values("images-idx3", 16).reshape(-1, 28, 28), values("labels-idx1", 8)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("output", type=Path)
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="the four .gz files")
    parser.add_argument("--test", action="store_true", help="then score the test set")
    options = parser.parse_args(arguments)
    model = kc.train(read_split(options.data, "train"), options.output, recipe=options.recipe)
    if options.test:
        result = kc.evaluate(model, read_split(options.data, "t10k"), precision="float32")
        print(f"Test top-1: {result.top1:.2%} of {result.images} images")


if __name__ == "__main__":
    main()
