"""The report on a check of the data."""

from collections import defaultdict
from typing import NamedTuple

from keras_convnets.core.files import PathLike
from keras_convnets.core.specs import FULL_16_BIT
from keras_convnets.data.checking import DataCheck
from keras_convnets.data.examples import DataSet, Example
from keras_convnets.evaluation import pages
from keras_convnets.evaluation.galleries import Entry, Gallery, label_errors

_GROUPS = 24  # of each kind of duplicate
_PICTURES_IN_A_GROUP = 6

Places = dict[str, list[tuple[str, Example]]]  # a table may list one file in several splits


class Duplicates(NamedTuple):
    files: Gallery  # of all the groups, for the CSV file
    total: int
    groups: list[Gallery]  # the first ones


def write_check_report(path: PathLike, check: DataCheck, dataset: DataSet, usable: int) -> None:
    places: Places = defaultdict(list)
    for split, examples in dataset.splits.items():
        for example in examples:
            places[example.name].append((split, example))
    sections = [
        _duplicates(title, groups, places)
        for title, groups in check.duplicate_sections().items()
        if groups
    ]
    lists = [] if check.suspects is None else _doubts(check, places, dataset.several_labels)
    pages.write_page(
        path,
        "check.html",
        [*lists, *(group for section in sections for group in section.groups)],
        check.white_level or FULL_16_BIT,
        check=check,
        title=dataset.title,
        usable=usable,
        splits=list(dataset.splits),
        lists=lists,
        sections=sections,
    )


def _duplicates(title: str, groups: list[list[str]], places: Places) -> Duplicates:
    headings = "group", "split", "label"
    by_group = [
        [
            Entry(example, (split, f"labelled {example.label}"), (number, split, example.label))
            for file in dict.fromkeys(group)
            for split, example in places[file]
        ]
        for number, group in enumerate(groups, 1)
    ]
    return Duplicates(
        Gallery(title, headings, [entry for group in by_group for entry in group]),
        len(groups),
        [Gallery(title, headings, own, limit=_PICTURES_IN_A_GROUP) for own in by_group[:_GROUPS]],
    )


def _doubts(check: DataCheck, places: Places, several_labels: bool) -> list[Gallery]:
    """The likely wrong labels, and the outliers."""
    suspects, outliers = [], []
    for suspect in check.likely_mistakes:
        split, example = places[suspect.file][0]
        doubt = f"looks like {suspect.suggested}"
        if several_labels:  # the suggestion adds one label, or drops one
            longer, shorter = sorted((suspect.label, suspect.suggested), key=len, reverse=True)
            changed = [name for name in longer.split(", ") if name not in shorter.split(", ")]
            sides = (changed, []) if longer == suspect.suggested else ([], changed)
            doubt = "".join(label_errors(*sides))
        caption = f"{doubt} {suspect.confidence:.1%}", f"labelled {suspect.label}", split
        cells = split, suspect.label, suspect.suggested, round(suspect.confidence, 6)
        suspects.append(Entry(example, caption, cells))
    for split, example in (places[file][0] for file in check.outliers or ()):
        outliers.append(Entry(example, (example.label, split), (split, example.label)))
    headings = "split", "label", "suggested", "confidence"
    return [
        Gallery("Likely wrong labels", headings, suspects, visible=10, limit=150),
        Gallery("Outliers", headings[:2], outliers, visible=10, limit=50),
    ]
