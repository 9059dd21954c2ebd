"""Telling masks and other annotations from the images that they accompany."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from keras_convnets.data.sources.folders import has_image_suffix

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_A-Za-z\d]+")
_COMPANION_WORDS = {
    word + plural
    for word in (
        *("mask", "msk", "seg", "segm", "segmentation", "gt", "groundtruth", "truth", "label"),
        *("annotation", "anno", "trimap", "matte", "superpixel", "contour", "overlay", "depth"),
        *("roi", "thumb", "thumbnail"),
    )
    for plural in ("", "s")
}
# These do not tell one image from another, as in images/1.png or 1_rgb.png beside 1_mask.png.
_PLAIN_WORDS = {"image", "images", "img", "imgs", "rgb", "orig", "original", "ground", "binary"}


def _words(path: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(path)]


def companions(files: Sequence[str], class_name: str) -> set[str]:
    """The files that are named as another is, plus a word such as "mask".

    `files` are relative to their class's folder, so the word may be that of a sub-folder.
    """
    telling = _COMPANION_WORDS - set(_words(class_name))  # in `with_mask`, it is the subject
    originals, marked = set(), {}
    for file in filter(has_image_suffix, files):
        words = [word for word in _words(file.rpartition(".")[0]) if word not in _PLAIN_WORDS]
        rest = tuple(word for word in words if word not in telling)
        if len(rest) == len(words):
            originals.add(rest)
        else:  # one more word may tell masks apart, as in 1_mask_2.png and 1_lesion_mask.png
            is_numbered = words[-1].isdigit() and len(words) > 2 and words[-2] in telling
            is_qualified = words[-1] in telling and len(rest) > 1 and not rest[-1].isdigit()
            marked[file] = (rest, rest[:-1]) if is_numbered or is_qualified else (rest,)
    paired = {file for file, keys in marked.items() if not originals.isdisjoint(keys)}
    # Where that is the habit, a mask whose image is missing is still a mask.
    return set(marked) if 2 * len(paired) > len(marked) else paired


def is_named_as_companion(folder: str) -> bool:
    return not _COMPANION_WORDS.isdisjoint(_words(folder))


def are_images_and_masks(folders: Collection[str]) -> bool:
    """Whether folders are called such as `images` and `masks`, and so are no classes."""
    others = [folder for folder in folders if not is_named_as_companion(folder)]
    return len(others) == 1 < len(folders) and _PLAIN_WORDS.issuperset(_words(others[0]))


def endings_of_variants(files: Sequence[str]) -> Counter[str]:
    """How many images are named as another is, but for each ending, such as "_flip" or ".png"."""
    stems: dict[str, str] = {}
    endings: Counter[str] = Counter()
    for file in filter(has_image_suffix, files):
        stem, _, suffix = file.rpartition(".")
        if stems.setdefault(stem, suffix) != suffix:
            endings[f".{suffix}"] += 1
    matches = (re.fullmatch(r"(.+)([-_. ][A-Za-z]+)", stem) for stem in stems)
    return endings + Counter(match[2] for match in matches if match and match[1] in stems)
