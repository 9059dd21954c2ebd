"""The score that `train` prints from a few images a class, beside the same model's on val/."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

import keras_convnets as kc
from keras_convnets.core.outputs import to_probabilities
from keras_convnets.data.sources.opening import open_data
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.evaluation.metrics import Proportion
from keras_convnets.features.scaled import ScaledFeatures
from keras_convnets.heads.thresholds import fit_thresholds
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.runtime.replicas import Replicas, choose_strategy
from keras_convnets.training.framing import frame
from keras_convnets.training.network import Network, outputs_for
from keras_convnets.training.solving import embed, solve, solved_outcome

RECALL, EXAMPLES_FOR_RECALL = 0.9, 30


class Draw(NamedTuple):
    counted: float  # the top-1 out of fold
    printed: float  # the expected top-1
    on_validation: float
    is_in_interval: bool
    unsure: float  # of val/
    recall: float  # on val/, of the promise for one class; NaN with too few examples


def write_copies(photos: Sequence[Path], folder: Path) -> dict[Path, list[Path]]:
    """For each photo, one mirrored and turned, and one tilted and cropped. No name tells."""
    rng, copies = np.random.default_rng(0), {}
    for number, photo in enumerate(photos):
        image = Image.open(photo).convert("RGB")
        turned = ImageOps.mirror(image).rotate(90 * int(rng.integers(4)), expand=True)
        tilted = image.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
        copies[photo] = [folder / f"{2 * number + own}.jpg" for own in range(2)]
        turned.save(copies[photo][0], quality=90)
        ImageOps.crop(tilted, min(image.size) // 10).save(copies[photo][1], quality=90)
    return copies


class Pool:
    """A data set whose val/ is embedded once, for any number of runs on parts of its train/."""

    def __init__(self, data: Path, weights: str, scratch: Path) -> None:
        recipe = load_recipe("linear-probe", {"weights": weights}).for_this_machine()
        self._whole, sized = frame(open_data(data), recipe)
        self._recipe = recipe.with_settings({"image_size": sized.image_size})
        replicas, whole = Replicas(choose_strategy()), self._whole
        self._network = Network(sized, outputs_for(whole), whole.spec, replicas)
        features = embed(whole, self._network)
        rows = np.arange(len(whole.validation))
        self._validation = features.of(whole.validation.images).unscaled(0, rows)
        self._photos = [Path(example.name) for example in whole.train.examples]
        self._copies = write_copies(self._photos, scratch)
        copies = [copy for own in self._copies.values() for copy in own]
        self._embedded(copies, [number % 2 for number in range(len(copies))])  # into the cache

    def _embedded(
        self, files: list[Path], targets: list[int]
    ) -> tuple[TrainingSet, ScaledFeatures]:
        labels = [self._whole.classes.names[target] for target in targets]
        # The views follow the number of images.
        data, self._network.recipe = frame(open_data((files, labels)), self._recipe)
        return data, embed(data, self._network)

    def draw(self, per_class: int, kind: str, seed: int) -> Draw:
        rng, whole = np.random.default_rng([per_class, seed]), self._whole
        classes, truth = len(whole.classes), whole.validation.targets
        rows = np.concatenate(
            [
                rng.permutation(np.flatnonzero(whole.train.targets == number))[:per_class]
                for number in range(classes)
            ]
        )
        targets, promised = whole.train.targets[rows], seed % classes
        if "random" in kind:
            targets, truth = rng.permutation(targets), rng.integers(classes, size=len(truth))
        files, labels = [], []
        for row, target in zip(rows, targets, strict=True):
            photo = self._photos[row]
            shots = [photo, *(self._copies[photo] if "copies" in kind else ())]
            files += shots
            labels += [target] * len(shots)

        data, features = self._embedded(files, labels)
        solution = solve(features, data, self._network.recipe)
        outcome = solved_outcome(solution, data, self._network)
        outputs, split, scores = outcome.outputs, outcome.split, outcome.scores

        embeddings = features.scaler(self._validation)
        probabilities = to_probabilities(solution.fit.head.logits(embeddings), outputs.kind)
        on_validation = float(np.mean(probabilities.argmax(1) == truth))
        known, groups = data.train.targets[scores.estimate.rows], split.groups[scores.estimate.rows]
        printed = Proportion.of(
            scores.estimate.probabilities.argmax(1) == known, groups, split.fold_count, scores.gain
        )
        detector = outputs.novelty_detector
        novelty = detector.novelty(embeddings, probabilities) if detector else np.zeros((1, 1))
        recall = np.nan
        if (targets == promised).sum() >= EXAMPLES_FOR_RECALL:
            outputs = replace(outputs, recalls=((promised, RECALL),))
            outputs = fit_thresholds(outputs, scores.tuning.probabilities, known, groups)
            recall = outputs.decisions(probabilities, novelty)[truth == promised, promised].mean()
        low, high = printed.interval
        unsure = float(np.mean(novelty > 1))
        expected = float(np.clip(printed.value + scores.gain, 0, 1))
        return Draw(
            printed.value, expected, on_validation, low <= on_validation <= high, unsure, recall
        )


def rows(sizes: Sequence[int]) -> Iterator[tuple[int, str]]:
    yield from ((size, kind) for kind in ("plain", "copies") for size in sizes)
    yield from ((size, kind) for kind in ("random", "random copies") for size in sizes[:1])


def summary(draws: Sequence[Draw]) -> str:
    counted, printed, on_validation, is_in_interval, unsure, recalls = np.transpose(draws)
    recalls = recalls[~np.isnan(recalls)]
    return (
        f"printed {printed.mean():.1%}, val {on_validation.mean():.1%}, "
        f"gap {100 * (printed - on_validation).mean():+.1f} "
        f"(as counted {100 * (counted - on_validation).mean():+.1f}), "
        f"in the interval {is_in_interval.mean():.0%}, not sure {unsure.mean():.1%}"
    ) + (f", recall {recalls.mean():.1%} in {len(recalls)} draws" if len(recalls) else "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.honesty", description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="folders with train/ and val/")
    parser.add_argument("--weights", default="bvlc")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--sizes", type=int, nargs="+", default=[3, 5, 10, 50])
    options = parser.parse_args()
    kc.set_quiet()
    pooled: dict[tuple[int, str], list[Draw]] = {row: [] for row in rows(options.sizes)}
    for data in options.data:
        with tempfile.TemporaryDirectory() as scratch:
            pool = Pool(data, options.weights, Path(scratch))
            for (size, kind), every in pooled.items():
                draws = [pool.draw(size, kind, seed) for seed in range(options.draws)]
                print(f"{data.name:10}{size:3} {kind:14}{summary(draws)}", flush=True)
                every += draws
    for (size, kind), every in pooled.items():
        print(f"{'all':10}{size:3} {kind:14}{summary(every)}")


if __name__ == "__main__":
    main()
