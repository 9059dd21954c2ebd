"""Top-1 on val/ from few labels, with the rest of train/ as the unlabelled pool."""

import argparse
import csv
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import keras_convnets as kc
from keras_convnets.core.specs import FULL_16_BIT
from keras_convnets.data.examples import Example
from keras_convnets.data.images.survey import survey
from keras_convnets.features.embedding import ImageView
from keras_convnets.features.teacher import teacher_embedder
from keras_convnets.recipes.loading import load_recipe
from keras_convnets.runs.record import read_record
from keras_convnets.runtime.replicas import Replicas, choose_strategy

SIZES, ASKED_AT_ONCE, PER_CLASS = (40, 80, 160), 10, 5

Row = tuple[str, float]  # a title, and a top-1


def labels_of(files: Sequence[Path]) -> list[str]:
    return [file.parent.name for file in files]


class Experiment:
    def __init__(self, data: Path, weights: str, scratch: Path) -> None:
        self._data, self._weights, self._scratch = data, weights, scratch
        self._train, self._val = (sorted(data.glob(f"{x}/*/*")) for x in ("train", "val"))
        files = self._train + self._val
        images, _ = survey([Example(str(file), ()) for file in files])
        recipe = load_recipe().for_this_machine()
        dinov2 = teacher_embedder(recipe, FULL_16_BIT, Replicas(choose_strategy()))
        assert dinov2
        dinov2.add([ImageView(image, 0) for image in images])
        self._dinov2 = dict(zip(files, dinov2.store.rows([recipe.teacher], 0, images), strict=True))

    def _table(self, files: Sequence[Path], name: str = "labels.csv") -> Path:
        with (self._scratch / name).open("w", newline="", encoding="utf-8") as table:
            csv.writer(table).writerows(
                [("path", "label"), *zip(files, labels_of(files), strict=True)]
            )
        return self._scratch / name

    def _ours(self, files: Sequence[Path], scored: Sequence[Path] = (), **options: Any) -> float:
        run, scored, known = self._scratch / "run", scored or self._val, set(labels_of(files))
        # An image of a class that has no label yet counts as wrong.
        possible = [file for file in scored if file.parent.name in known]
        shutil.rmtree(run, ignore_errors=True)
        val = self._table(possible, "scored.csv")
        kc.train(self._table(files), run, validation=val, weights=self._weights, **options)
        return read_record(run)["result"]["top1"] * len(possible) / len(scored)

    def _probe(self, files: Sequence[Path]) -> float:
        probe = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 5, 11)))
        probe.fit([self._dinov2[file] for file in files], labels_of(files))
        return probe.score([self._dinov2[file] for file in self._val], labels_of(self._val))

    def asked(self, teacher: str) -> Iterator[Row]:
        pool, files = self._data / "train", list[Path]()
        for size in SIZES:
            while len(files) < size:
                labels, count = self._table(files), min(ASKED_AT_ONCE, size - len(files))
                asked = kc.suggest(pool, labels, count, weights=self._weights, teacher=teacher)
                files += [Path(suggestion.file) for suggestion in asked]
            yield (
                f"{size:3} asked for, teacher {teacher}",
                self._ours(files, unlabelled=pool, teacher=teacher),
            )

    def at_random(self, seed: int) -> Iterator[Row]:
        files = [self._train[x] for x in np.random.default_rng(seed).permutation(len(self._train))]
        for size in SIZES:
            yield f"{size:3} at random, no pool", self._ours(files[:size])
            yield f"{size:3} at random, the DINOv2 probe", self._probe(files[:size])
        few = [
            x
            for name in sorted(set(labels_of(files)))
            for x in [y for y in files if y.parent.name == name][:PER_CLASS]
        ]
        yield f"{PER_CLASS} a class, and the pool", self._ours(few, unlabelled=self._data / "train")
        yield f"{PER_CLASS} a class, the DINOv2 probe", self._probe(few)

    def all_labelled(self, foreign: Path) -> Iterator[Row]:
        """Each half of val/ is scored while the other, with as many foreign images, is the pool."""
        yield "all labelled, no pool", self._ours(self._train)
        pool, strangers = self._scratch / "pool", sorted(foreign.glob("*/*"))
        for own, scored in ((self._val[::2], self._val[1::2]), (self._val[1::2], self._val[::2])):
            shutil.rmtree(pool, ignore_errors=True)
            pool.mkdir()
            for number, file in enumerate(own + strangers[: len(own)]):
                shutil.copy(file, pool / f"{number}{file.suffix}")
            yield (
                "all labelled, a half-foreign pool",
                self._ours(self._train, scored, unlabelled=pool),
            )

    def rows(self, draws: int, foreign: Path | None) -> Iterator[Row]:
        for teacher in ("dinov2-small", "none"):
            yield from self.asked(teacher)
        for seed in range(draws):
            yield from self.at_random(seed)
        yield from self.all_labelled(foreign) if foreign else ()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.few_labels", description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="folders with train/ and val/")
    parser.add_argument("--weights", default="bvlc")
    parser.add_argument("--draws", type=int, default=3, help="of random labels")
    parser.add_argument("--foreign", type=Path, help="class folders of images that do not belong")
    options = parser.parse_args()
    kc.set_quiet()
    scores: dict[str, dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
    for data in (folder.resolve() for folder in options.data):
        with tempfile.TemporaryDirectory() as scratch:
            experiment = Experiment(data, options.weights, Path(scratch))
            for title, top1 in experiment.rows(options.draws, options.foreign):
                print(f"{data.name:10}{title:40}{top1:7.1%}", flush=True)
                scores[title][data].append(top1)
    for title, by_set in scores.items():
        means = list(map(statistics.mean, by_set.values()))
        print(f"{title:40}", *(f"{x:7.1%}" for x in means), f"mean {statistics.mean(means):.1%}")


if __name__ == "__main__":
    main()
