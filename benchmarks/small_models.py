"""The recipe `mobile` beside the whole GoogLeNet, as trained and in int8."""

import argparse
from pathlib import Path

import numpy as np

import keras_convnets as kc
from benchmarks.harness import report, time_warm
from benchmarks.warm import litert
from keras_convnets.runs.record import read_record


def scores(data: Path, run: Path, recipe: str, weights: str) -> list[float]:
    """Top-1 on val/: of the Keras model, and of its int8 files in LiteRT and ONNX Runtime."""
    kc.train(data, run, recipe=recipe, weights=weights)
    exports = [kc.export(run, run / name, quantize="int8") for name in ("m.tflite", "m.onnx")]
    record = read_record(run)
    found = [record["result"]["top1"], *(kc.evaluate(e.path, data).top1 for e in exports)]
    print(
        f"{data.name:10}{recipe:10}{record['network']}, {exports[0].bytes / 1e6:.2f} MB:",
        *(f"{top1:.2%}" for top1 in found),
        flush=True,
    )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.small_models", description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="folders with train/ and val/")
    parser.add_argument("--output", type=Path, default=Path("runs/small-models"))
    parser.add_argument("--googlenet", default="bvlc", help="GoogLeNet's weights")
    options = parser.parse_args()
    rows: dict[str, list[list[float]]] = {"mobile": [], "transfer": []}
    for data in options.data:
        runs = {recipe: options.output.resolve() / data.name / recipe for recipe in rows}
        for recipe, run in runs.items():
            rows[recipe].append(scores(data, run, recipe, options.googlenet))
        contenders = [litert(recipe, run / "m.tflite") for recipe, run in runs.items()]
        time_warm(contenders, 5)
        report(f"One image in int8, {data.name}", contenders)
    for recipe, own in rows.items():
        print(f"{'mean':10}{recipe:10}", *(f"{top1:.2%}" for top1 in np.mean(own, 0)))


if __name__ == "__main__":
    main()
