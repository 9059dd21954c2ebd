"""The VGG paper's nets A to E, each through its three stages, tested densely.

Net A trains first, and pre-initialises the deeper ones.
"""

import argparse
from pathlib import Path
from typing import Any

from experiment import parse, print_errors

import keras_convnets as kc
from keras_convnets.core.architectures import VGG_NAMES as NETS

STAGES = {"256": (256, 256), "384": (384, 384), "jittered": (256, 512)}
LATER_STAGES_RATE = 1e-3


def train_stages(net: str, options: argparse.Namespace, stages: int = len(STAGES)) -> list[Path]:
    """Train one net, and return each stage's run folder."""
    ratio = int(options.settings.get("image_size", 224)) / 224
    start: dict[str, Any] = {}
    if not net.startswith("A"):
        start = {"init_from": train_stages("A", options, stages=1)[0]}
    runs = []
    for stage, scales in list(STAGES.items())[:stages]:
        run = options.output / f"{net}-{stage}"
        own = {"model": NETS[net], "scale": [round(scale * ratio) for scale in scales], **start}
        kc.train(options.data, run, recipe="vgg-paper", **{**options.settings, **own})
        runs.append(run)
        start = {"weights": run, "learning_rate": LATER_STAGES_RATE}
    return runs


def main(arguments: list[str] | None = None) -> None:
    options = parse(__doc__, arguments)
    for net in NETS:
        for run in train_stages(net, options):
            print_errors([run], options.data, ["dense"])


if __name__ == "__main__":
    main()
