"""The held-out split of format 1, which its models carry as a rule and not as a list.

An image was held out if the hash of the seed and its digest is at most its class's threshold.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_convnets.data.classes import class_key
from keras_convnets.data.examples import Example
from keras_convnets.data.images.survey import Checked
from keras_convnets.data.splits import Role, Split
from keras_convnets.data.training_set import TrainingSet


def _ranks(examples: Sequence[Example], digests: Sequence[bytes], seed: int) -> list[str | None]:
    """None for a file that stands in two classes, which stayed in training."""
    labels = defaultdict(set)
    for example, digest in zip(examples, digests, strict=True):
        labels[digest].add(class_key(example.label))
    return [
        hashlib.sha256(b"%d:%b" % (seed, d)).hexdigest()[:16] if len(labels[d]) == 1 else None
        for d in digests
    ]


def split_of(data: TrainingSet, fraction: float, seed: int) -> Split:
    """The split that a run of format 1 made, and did not store."""
    train, digests = data.train, [image.digest for image in data.train.images]
    roles = np.full(len(train), Role.TRAIN, np.uint8)
    if not len(data.validation):
        rule = _rule(train.examples, digests, fraction, seed)
        roles[held_out(train.examples, digests, rule)] = Role.HELD_OUT
    return Split(train.digests, np.arange(len(train)), roles, np.zeros(len(train), np.uint8))


def _rule(
    examples: Sequence[Example], digests: Sequence[bytes], fraction: float, seed: int
) -> dict[str, Any]:
    by_class = defaultdict(set)
    for example, rank in zip(examples, _ranks(examples, digests, seed), strict=True):
        if rank:
            by_class[class_key(example.label)].add(rank)
    thresholds = {}
    for key, ranks in by_class.items():
        if count := min(max(1, round(fraction * len(ranks))), len(ranks) - 1):
            thresholds[key] = sorted(ranks)[count - 1]
    return {"seed": seed, "thresholds": thresholds}


def held_out(
    examples: Sequence[Example], digests: Sequence[bytes], rule: dict[str, Any]
) -> np.ndarray:
    limits = (rule["thresholds"].get(class_key(example.label), "") for example in examples)
    ranks = _ranks(examples, digests, rule["seed"])
    return np.array(
        [rank is not None and rank <= top for rank, top in zip(ranks, limits, strict=True)]
    )


def learned(images: Sequence[Checked], rule: dict[str, Any] | None) -> np.ndarray:
    """A mask of the images that a model with this rule trained on, if they are its data."""
    digests = [image.digest for image in images]
    # The rule lists a few of the training images.
    witnesses = set(map(bytes.fromhex, rule["witnesses"] if rule else ()))
    if not rule or len(witnesses.intersection(digests)) < len(witnesses) / 4:
        return np.zeros(len(images), bool)
    return ~held_out([image.example for image in images], digests, rule)
