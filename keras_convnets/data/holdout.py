"""A stratified validation split that depends only on the files' contents and a seed."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from keras_convnets.data.examples import class_key
from keras_convnets.data.survey import Checked
from keras_convnets.specs import Holdout

_WITNESSES = 64


def _rank(image: Checked, seed: int) -> str:
    return hashlib.sha256(b"%d:%b" % (seed, image.digest)).hexdigest()[:16]


def _candidates(images: Sequence[Checked]) -> list[tuple[str, Checked]]:
    """Files that stand in two classes stay in training, so that they cannot be on both sides."""
    keyed = [(class_key(image.example.label), image) for image in images]
    first = {image.digest: key for key, image in keyed}
    disputed = {image.digest for key, image in keyed if first[image.digest] != key}
    return [(key, image) for key, image in keyed if image.digest not in disputed]


def plan_holdout(images: Sequence[Checked], fraction: float, seed: int) -> Holdout:
    ranks = defaultdict(set)
    for key, image in _candidates(images):
        ranks[key].add(_rank(image, seed))
    thresholds = {}
    for key, distinct in sorted(ranks.items()):
        if count := min(max(1, round(fraction * len(distinct))), len(distinct) - 1):
            thresholds[key] = sorted(distinct)[count - 1]
    trained, _ = divide(images, Holdout(seed, thresholds, []))
    witnesses = sorted({image.digest for image in trained})[:_WITNESSES]
    return Holdout(seed, thresholds, [digest.hex() for digest in witnesses])


def divide(images: Sequence[Checked], holdout: Holdout) -> tuple[list[Checked], list[Checked]]:
    """The training images and the held-out ones."""
    held = [
        image
        for key, image in _candidates(images)
        if _rank(image, holdout.seed) <= holdout.thresholds.get(key, "")
    ]
    digests = {image.digest for image in held}
    return [image for image in images if image.digest not in digests], held


def was_trained_on(images: Sequence[Checked], holdout: Holdout) -> bool:
    """Whether this is the training folder, allowing for files added, removed or renamed."""
    witnesses = set(map(bytes.fromhex, holdout.witnesses))
    found = witnesses.intersection(image.digest for image in images)
    return len(found) >= len(witnesses) / 4
