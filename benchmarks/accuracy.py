"""The default recipe on several data sets, beside a linear probe on DINOv2-small.

Each contender is a whole process with an empty cache, in the machine's quickest precision.
"""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import keras_convnets as kc
from benchmarks.harness import command, time_once, worker
from keras_convnets.runs.record import read_record
from keras_convnets.runtime.hardware import fastest_precision


def ours(data: Path, run: Path, options: list[str], unfamiliar: Path | None) -> tuple[float, str]:
    """The top-1 on val/, and a line about the rest."""
    training = command("train", "train", data, "-o", run, *options)
    time_once(training)
    result = read_record(run)["result"]
    line = (
        f"{training.median:5.0f} s {training.peak_mb:6.0f} MB; {result['title']}; mean recall "
        f"{result['balanced']:.1%}, calibration error {result['calibration_error']:.1%}, "
        f"unsure of {result['unsure']:.1%}"
    )
    if unfamiliar:
        answers = [prediction.answer for prediction in kc.predict(run, unfamiliar)]
        line += f" and of {answers.count(None) / len(answers):.1%} of the unfamiliar images"
    return result["top1"], line


def peer(data: Path) -> tuple[float, str]:
    probe = worker("DINOv2", "torch_peers.dinov2_probe", folder=data, precision=fastest_precision())
    time_once(probe)
    return float(probe.output.split()[-1]), f"{probe.median:5.0f} s {probe.peak_mb:6.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="folders with train/ and val/")
    parser.add_argument("--googlenet", default="bvlc", help="GoogLeNet's weights")
    parser.add_argument("--unfamiliar", type=Path, help="images that belong to none of the classes")
    parser.add_argument("--only", action="append", choices=("vgg16", "googlenet", "dinov2"))
    options = parser.parse_args()
    networks = {"vgg16": [], "googlenet": ["--weights", options.googlenet]}
    scores = defaultdict(list)
    for data in (folder.resolve() for folder in options.data):
        for name in options.only or (*networks, "dinov2"):
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["KERAS_CONVNETS_CACHE"] = scratch
                if name in networks:
                    top1, line = ours(
                        data, Path(scratch, "run"), networks[name], options.unfamiliar
                    )
                else:
                    top1, line = peer(data)
            scores[name].append(top1)
            print(f"{data.name:12}{name:10}{top1:7.2%}{line}", flush=True)
    for name, own in scores.items():
        print(f"{'mean':12}{name:10}{statistics.mean(own):7.2%}")


if __name__ == "__main__":
    main()
