"""Which images show the same thing, and so count once and stay on one side of every split."""

import re
from collections.abc import Sequence

import numpy as np

from keras_convnets.core.errors import UserError
from keras_convnets.data.classes import Targets, rarest_classes
from keras_convnets.data.examples import Example
from keras_convnets.data.images.survey import Checked, as_numbers
from keras_convnets.data.near_duplicates import connected, pairs_sharing, similar_thumbnails

# Images that look alike and make up this much of a class are what the class looks like.
_WHOLE_CLASS = 0.8
# What tools add to the name of a copy: Roboflow, Augmentor, file managers and people's scripts.
_COPY_MARKS = re.compile(
    r"^copy of |\.(?=\w+$)\w+$|_(jpe?g|png|bmp|tiff?|webp)\.rf\.[0-9a-f]{32}"
    r"|^.*_original_(?=.*\.\w+_[0-9a-f-]{36})|\.\w+_[0-9a-f-]{36}"
    r"|[ _-]+\(?(copy|aug(mented)?|[hv]?flip(ped)?(lr|tb|[ _-]?[hv])?|mirror(ed)?|rot(ated?)?"
    r"|crop(ped)?|turn(ed)?|tilt(ed)?|\d+deg)( \(\d+\)|[ _-]{0,2}\d{1,3})?\)?(?=[ _.-])"
)


def stated_groups(examples: Sequence[Example], pattern: str | None) -> list[str | None]:
    """Each example's group: from its path by the regular expression, or else from its table."""
    if pattern is None:
        return [example.group for example in examples]
    groups: list[str | None] = []
    for example in examples:
        if not (match := re.search(pattern, example.name.replace("\\", "/"))):
            raise UserError(f"The group pattern {pattern!r} does not match {example.name}.")
        groups.append("/".join(filter(None, match.groups())) or match[0])
    return groups


def certain_links(digests: np.ndarray, groups: Sequence[str | None]) -> np.ndarray:
    """(pairs, 2) indices that link identical files, and those of one stated group."""
    stated = np.flatnonzero([group is not None for group in groups])
    by_group = stated[pairs_sharing(np.array([groups[index] for index in stated.tolist()], str))]
    return np.concatenate([pairs_sharing(digests), by_group])


def named_copies(examples: Sequence[Example]) -> np.ndarray:
    """(pairs, 2) indices that link files of one folder and label whose names mark a copy."""
    paths = (example.name.replace("\\", "/").rpartition("/") for example in examples)
    originals: dict[tuple[object, ...], int] = {}
    numbers = [
        originals.setdefault((folder, _COPY_MARKS.sub("", name.lower()), example.labels), row)
        for row, (example, (folder, _, name)) in enumerate(zip(examples, paths, strict=True))
    ]
    return pairs_sharing(np.array(numbers, int))


def find_links(images: Sequence[Checked], pattern: str | None) -> list[np.ndarray]:
    """Sets of (pairs, 2) indices, the surest first: as stated, by file names and by pixels."""
    examples = [image.example for image in images]
    digests = as_numbers([image.digest for image in images])
    return [
        certain_links(digests, stated_groups(examples, pattern)),
        named_copies(examples),
        similar_thumbnails([image.thumbnail for image in images]),
    ]


def join_groups(links: Sequence[np.ndarray], targets: Targets) -> np.ndarray:
    """A group number for each image. Only the first set of links may swallow a class."""
    kept, strata = links[0], rarest_classes(targets)
    for likely in links[1:]:
        groups = connected(len(targets), kept, likely)
        pairs, sizes = np.unique(np.stack([groups, strata]), axis=1, return_counts=True)
        too_large = pairs[0, (sizes > 1) & (sizes > _WHOLE_CLASS * np.bincount(strata)[pairs[1]])]
        kept = np.concatenate([kept, likely[~np.isin(groups[likely[:, 0]], too_large)]])
    return connected(len(targets), kept)
