"""Telling several labels in one cell, such as `daisy roses`, from one name, such as `ankle boot`.

No single cell can tell, so all the column's distinct cells are weighed together.
"""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from keras_convnets.core.errors import UserError
from keras_convnets.data.classes import class_key
from keras_convnets.data.examples import LabelHint

Reading = dict[str, tuple[str, ...]]  # each distinct cell's labels

HOW_TO_STATE = "Set multi_label to true or false to say which (--set multi_label=true)."

_SEPARATORS = "|;, "  # the first one that occurs is the only one tried
_PYTHON_LIST = re.compile(r"\[.*\]|\(.*,.*\)|\{.*\}")


def read_cells(cells: Collection[str], hint: LabelHint, source: str) -> Reading:
    """The labels in each of a column's distinct cells."""
    whole: Reading = {cell: (cell,) if cell else () for cell in cells}
    filled = [cell for cell in cells if cell]
    known = set(map(class_key, hint.names))
    if known >= set(map(class_key, filled)):
        return whole
    if lists := _python_lists(filled):
        return whole | lists
    separator = next((s for s in _SEPARATORS if any(s in cell for cell in filled)), None)
    if separator is None or hint.several is False:
        return whole
    split = {cell: _parts(cell, separator) for cell in filled}
    if separator == " ":
        split = _with_phrases(split, hint.names)
    if hint.several or separator == "|" or _are_joined(split, separator, source):
        return whole | split
    return whole


def _python_lists(cells: list[str]) -> Reading | None:
    """What pandas writes for a column of lists."""
    if not all(_PYTHON_LIST.fullmatch(cell) for cell in cells):
        return None
    try:
        # NumPy prints an array without commas, and Python would join the strings.
        texts = {cell: re.sub(r"(?<=['\"\d])\s+(?=['\"])", ",", cell) for cell in cells}
        return {cell: tuple(map(str, ast.literal_eval(text))) for cell, text in texts.items()}
    except ValueError, SyntaxError, TypeError:
        return {cell: _parts(cell[1:-1], "," if "," in cell else " ") for cell in cells}


def _parts(cell: str, separator: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, cell.split(separator))))


def _with_phrases(split: Reading, known: Collection[str]) -> Reading:
    """Join again the words of a known class, or of a cell whose words never occur apart."""
    cells_with = defaultdict(list)
    for words in split.values():
        for word in set(words):
            cells_with[word].append(f" {' '.join(words)} ")
    phrases = {tuple(name.split(" ")) for name in known}
    for words in split.values() if not known else ():
        phrase = " ".join(words)
        if len(words) > 1 and all(f" {phrase} " in cell for w in words for cell in cells_with[w]):
            phrases.add(words)
    return {cell: tuple(_longest_phrases(words, phrases)) for cell, words in split.items()}


def _longest_phrases(words: tuple[str, ...], phrases: set[tuple[str, ...]]) -> Iterator[str]:
    while words:
        length = next((n for n in range(len(words), 1, -1) if words[:n] in phrases), 1)
        yield " ".join(words[:length])
        words = words[length:]


def _are_joined(split: Reading, separator: str, source: str) -> bool:
    """Labels recur in many combinations and on their own; the words of names seldom do."""
    joined = [parts for parts in split.values() if len(parts) > 1]
    alone = {parts[0] for parts in split.values() if len(parts) == 1}
    uses = Counter(part for parts in split.values() for part in set(parts))
    recurring = [parts for parts in joined if all(uses[part] > 1 for part in parts)]
    if not recurring or 2 * len(recurring) < len(joined):
        return False
    of_labels = [parts for parts in joined if alone.issuperset(parts)]
    reordered = len({frozenset(parts) for parts in joined}) < len(set(joined))
    lengths = set(map(len, split.values()))
    many_combinations = len(lengths) > 2 and len(split) >= 1.5 * len(uses)
    if separator == ";" or reordered or len(of_labels) > 1 or many_combinations:
        return True
    places = {(part, place) for parts in joined for place, part in enumerate(parts)}
    keep_their_places = len(places) == len({part for part, _ in places})
    if keep_their_places and not of_labels:  # red apple, green apple, red pepper...
        return False
    example = separator.join(recurring[0])
    raise UserError(
        f"In {source}, {example!r} could be one class or several labels. {HOW_TO_STATE}"
    )
