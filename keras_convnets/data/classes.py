"""Class names: their order, matching them to a model's, and turning them into targets."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal

import numpy as np

from keras_convnets.core.errors import UserError, some_of, suggest
from keras_convnets.core.specs import Classes
from keras_convnets.data.examples import DataSet, Example

# (images,) class numbers; or with several labels, (images, classes) booleans.
Targets = np.ndarray

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_EXPONENT = re.compile(r"-?[0-9](\.[0-9]+)?[eE]\+[0-9]{2}")  # as a spreadsheet writes it
_WHOLE_FLOAT = re.compile(r"(-?[0-9]+)\.0+")


def plain_number(label: str) -> str:
    """A whole number in plain digits: 1 for 1.0, for 1E+00 and for a full-width 1."""
    if label.isdecimal():
        return unicodedata.normalize("NFKC", label)
    if _EXPONENT.fullmatch(label) and float(label).is_integer():
        return f"{Decimal(label):.0f}"
    match = _WHOLE_FLOAT.fullmatch(label)
    return match[1] if match else label


def class_key(name: str) -> str:
    """Equal for names that differ only in letter case, Unicode form, outer spaces or ".0"."""
    folded = unicodedata.normalize("NFD", name.strip()).casefold()
    return plain_number(unicodedata.normalize("NFC", folded))


def are_numbers(names: Iterable[str]) -> bool:
    return all(_NUMBER.fullmatch(name.strip()) for name in names)


def in_class_order(names: Collection[str]) -> list[str]:
    """Numbers by their value, and any other names alphabetically."""
    ordered = sorted(names, key=class_key)
    return sorted(ordered, key=float) if are_numbers(names) else ordered


def labels_in(examples: Iterable[Example]) -> set[str]:
    return {label for labels in {example.labels for example in examples} for label in labels}


def class_names_in(examples: Iterable[Example]) -> list[str]:
    """The distinct labels, in order. Two spellings of one name in a split are ambiguous."""
    spellings = defaultdict(set)
    for label in labels_in(examples):
        spellings[class_key(label)].add(label)
    for names in spellings.values():
        if len(names) > 1:
            raise UserError(
                f"The classes {' and '.join(map(ascii, sorted(names)))} differ only in letter "
                "case, spacing, Unicode form or decimals. Merge them, or rename one."
            )
    return in_class_order([names.pop() for names in spellings.values()])


def find_classes(labels: Iterable[str], classes: Classes) -> dict[str, int]:
    """The output of each label that has one: by exact name, else loosely, else by its label."""
    exact = {name: index for index, name in enumerate(classes.names)}
    by_name, by_label = defaultdict(list), defaultdict(list)
    for index, (name, readable) in enumerate(zip(classes.names, classes.labels, strict=True)):
        by_name[class_key(name)].append(index)
        by_label[class_key(readable)].append(index)
    matched = {}
    for label in sorted(set(labels)):
        key = class_key(label)
        outputs = [exact[label]] if label in exact else by_name.get(key) or by_label.get(key, [])
        if len(outputs) > 1:
            options = some_of([classes.names[index] for index in outputs])
            raise UserError(f"Class {label!r} could be any of {options}. Name it as one of them.")
        if outputs:
            matched[label] = outputs[0]
    return matched


def unknown_classes(unknown: Sequence[str], classes: Classes, owner: str) -> UserError:
    hint = suggest(unknown[0], classes.names) or f" It has {some_of(classes.names)}."
    if _are_positions(classes) and not are_numbers(unknown):
        hint += " To name a model's classes, use kc.with_classes(model, names)."
    return UserError(f"There is no class {some_of(unknown)} in {owner}.{hint}")


def match_classes(labels: Iterable[str], classes: Classes, owner: str) -> dict[str, int]:
    """Like `find_classes`, but every label must have an output."""
    wanted = set(labels)
    matched = find_classes(wanted, classes)
    if unknown := sorted(wanted - matched.keys()):
        raise unknown_classes(unknown, classes, owner)
    return matched


def _are_positions(classes: Classes) -> bool:
    return classes.names == tuple(map(str, range(len(classes))))


def outputs_for(labels: Collection[str], dataset: DataSet, classes: Classes) -> dict[str, int]:
    """`find_classes` for a data set that may number its classes, as a model may."""
    order = dataset.class_order or []
    if _are_positions(classes) and len(order) == len(classes) and not are_numbers(order):
        return {name: position for position, name in enumerate(order)}
    outputs = find_classes(labels, classes)
    if dataset.bare_numbers and all(int(label) < len(classes) for label in labels):
        for label, position in outputs.items():
            if position != int(label):
                raise UserError(
                    f"The label {label} could be the class named {label!r}, or the class at that "
                    f"position, {classes.names[int(label)]!r}. Pass the names as strings."
                )
    return outputs


def targets_of(
    examples: Sequence[Example], outputs: dict[str, int], classes: int, several_labels: bool
) -> Targets:
    if not several_labels:
        return np.array([outputs[example.labels[0]] for example in examples], np.int32)
    targets = np.zeros((len(examples), classes), bool)
    for row, example in zip(targets, examples, strict=True):
        row[[outputs[label] for label in example.labels]] = True
    return targets


def class_counts(targets: Targets, classes: int = 0) -> np.ndarray:
    return np.bincount(targets, minlength=classes) if targets.ndim == 1 else targets.sum(0)


def indicators(targets: Targets, classes: int) -> np.ndarray:
    """(images, classes) booleans, from either form of targets."""
    return targets[:, None] == np.arange(classes) if targets.ndim == 1 else targets


def rarest_classes(targets: Targets) -> np.ndarray:
    """Each image's rarest class, as its rank by rarity; past them all for an image with none."""
    ranks = np.argsort(np.argsort(class_counts(targets), kind="stable"))
    return ranks[targets] if targets.ndim == 1 else np.where(targets, ranks, len(ranks)).min(1)
