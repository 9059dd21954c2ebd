"""The report on an evaluation."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_convnets.core.files import PathLike
from keras_convnets.data.classes import class_counts
from keras_convnets.evaluation import pages
from keras_convnets.evaluation.galleries import Entry, Gallery, label_errors
from keras_convnets.evaluation.headlines import headlines
from keras_convnets.evaluation.metrics import NOT_SURE, Calibration
from keras_convnets.evaluation.results import Results

_MATRIX_CLASSES = 20
_OTHERS = -2  # the matrix's column for the classes that it leaves out
_LABELS_WITH_LISTS = 40
_LABEL_PICTURES = 60  # in each of those lists
_VISIBLE = 10  # of each list, when the page opens
_RIGHT_PICTURES = 10  # in a cell of the diagonal
_UNEQUAL_FROM = 2  # times as many images in one class as in another


class Evaluation(Results):
    """What `evaluate` returns: the results, and the way to a report on them."""

    def _repr_html_(self) -> str:
        return pages.render("notebook.html", **self._figures_to_show())

    def _figures_to_show(self) -> dict[str, Any]:
        by_class = sorted(self.per_class(), key=lambda own: (own.recall is None, own.recall))
        return {
            "evaluation": self,
            "headlines": headlines(self),
            "names": self.classes.labels,
            "rows": self.rows(),
            "by_class": by_class,
        }

    def save(self, path: PathLike) -> None:
        """Write the report: one self-contained HTML page."""
        from sklearn.metrics import precision_recall_curve

        from keras_convnets.evaluation import charts  # matplotlib is slow to import

        figures, counts = self._figures_to_show(), class_counts(self.labels)
        one_class = not self.outputs.several_labels
        curve = None
        if one_class and len(self.classes) == 2 and len(counts) == 2 and counts.all():
            rarer = 1 - int(counts.argmax())
            points = precision_recall_curve(
                self.labels == rarer, self.by_image.by_class()[:, rarer]
            )
            curve = {
                "number": rarer,
                "chart": charts.precision_recall_chart(*(x[-2::-1] for x in points[:2])),
            }
        everything, order = _all_answers(self)
        lists = _lists_of_errors(self, everything, order)
        matrix, errors, said = None, {}, self.by_image.decided
        if one_class:
            matrix, cells = _confusion_matrix(self, everything, order)
        else:
            errors = {"Missing": self.labels & ~said, "Extra": said & ~self.labels}
            first = [own.number for own in figures["by_class"][:_LABELS_WITH_LISTS]]
            cells = {
                (number, kind): _part(
                    everything, f"{kind} {self.classes.labels[number]}", rows, limit=_LABEL_PICTURES
                )
                for number in first
                for kind, mask in errors.items()
                if len(rows := order[mask[order, number]])
            }
        pages.write_page(
            path,
            "report.html",
            [*lists, *cells.values()],
            self.white_level,
            **figures,
            title=self.title or Path(path).parent,  # training saves it in the run's folder
            is_unequal=counts.max() >= _UNEQUAL_FROM * counts[counts > 0].min(initial=counts.max()),
            everything=everything,
            lists=lists,
            matrix=matrix,
            cells=cells,
            errors_by_label={kind: mask.sum(0) for kind, mask in errors.items()},
            curve=curve,
            calibration_charts=charts.calibration_charts(
                Calibration.of(self.by_image, self.labels)
            ),
            training_charts=charts.training_charts(self.history) if self.history else [],
        )


def _all_answers(results: Results) -> tuple[Gallery, np.ndarray]:
    """An entry for each image; and their order, from the most confident mistake on."""
    answers, labels = results.by_image, results.labels
    if labels.ndim == 2:
        headings = ["label", "answer", "missing", "extra"]
        entries = [_several_labels_entry(results, row) for row in range(results.images)]
        errors = np.where(answers.decided != labels, abs(answers.by_class() - labels), 0).max(1)
    else:
        headings = ["label", "answer", "probability"]
        entries = [_one_class_entry(results, row) for row in range(results.images)]
        confidence = (answers.probabilities * answers.hits(answers.decided)).sum(1)
        errors = np.where(answers.are_right(labels), -confidence, confidence)
    return Gallery("Answers", headings, entries), np.argsort(-errors, kind="stable")


def _one_class_entry(results: Results, row: int) -> Entry:
    answers, names, readable = results.by_image, results.classes.names, results.classes.labels
    true, said = results.labels[row], answers.decided[row]
    kept = dict(
        zip(answers.classes[row].tolist(), answers.probabilities[row].tolist(), strict=True)
    )
    if said == NOT_SURE:
        answer, cells = f"not sure ({readable[answers.classes[row, 0]]}?)", ["", ""]
    elif said in kept:
        answer, cells = f"{readable[said]} {kept[said]:.1%}", [names[said], f"{kept[said]:.6f}"]
    else:  # a low threshold chose a class whose probability was not kept
        answer, cells = readable[said], [names[said], ""]
    caption = answer, f"labelled {readable[true]}"
    return Entry(results.examples[row], caption, (names[true], *cells))


def _several_labels_entry(results: Results, row: int) -> Entry:
    true, said = results.labels[row], results.by_image.decided[row]
    numbers = [np.flatnonzero(mask) for mask in (true, said, true & ~said, said & ~true)]
    labelled, _, missing, extra = ([results.classes.labels[n] for n in own] for own in numbers)
    errors = ["not sure"] if results.by_image.unsure[row] else []
    errors += label_errors(missing, extra)
    caption = "\n".join(errors), f"labelled {', '.join(labelled) or 'nothing'}"
    cells = [", ".join(results.classes.names[number] for number in own) for own in numbers]
    return Entry(results.examples[row], caption, cells)


def _part(whole: Gallery, title: str, rows: Sequence[int] | np.ndarray, **options: int) -> Gallery:
    return Gallery(title, whole.headings, [whole.entries[row] for row in rows], **options)


def _lists_of_errors(results: Results, everything: Gallery, order: np.ndarray) -> list[Gallery]:
    answers, normal = results.by_image, results.outputs.normal
    wrong = ~answers.are_right(results.labels) & ~answers.unsure
    masks = [("Mistakes, most confident first", wrong), ("Not sure", answers.unsure)]
    if normal is not None:
        title = f"Wrongly passed as {results.classes.labels[normal]}"
        masks.insert(0, (title, wrong & (answers.decided == normal)))
    return [
        _part(everything, title, order[mask[order]], visible=_VISIBLE)
        for title, mask in masks
        if mask.any()
    ]


def _confusion_matrix(
    results: Results, everything: Gallery, order: np.ndarray
) -> tuple[dict[str, Any], dict[Any, Gallery]]:
    """Every class if they are few; else those in the most frequent confusions, pairs adjacent.

    Return the matrix's layout, and the images of each (label, answer) cell that has any.
    """
    names, classes = results.classes.labels, [own.number for own in results.per_class()]
    pairs = list(zip(results.labels.tolist(), results.by_image.decided.tolist(), strict=True))
    shown = classes
    if len(classes) > _MATRIX_CLASSES:
        errors = Counter(pair for pair in pairs if pair[1] not in (pair[0], NOT_SURE))
        confused = [number for pair, _ in errors.most_common() for number in pair]
        shown = list(dict.fromkeys(confused + classes))[:_MATRIX_CLASSES]
    columns = {number: names[number] for number in shown}
    columns |= {NOT_SURE: "(not sure)"} if results.by_image.unsure.any() else {}
    columns |= {_OTHERS: "(all others)"} if len(shown) < len(classes) else {}
    rows_by_cell = defaultdict(list)
    for row in order.tolist():
        true, said = pairs[row]
        if true in columns:
            rows_by_cell[true, said if said in columns else _OTHERS].append(row)
    cells = {}
    for (true, said), rows in rows_by_cell.items():
        answer = {NOT_SURE: "not sure", _OTHERS: "answered otherwise"}.get(said)
        title = f"Labelled {names[true]}, {answer or 'answered ' + names[said]}"
        cell = _part(everything, title, rows)
        cells[true, said] = replace(cell, limit=_RIGHT_PICTURES) if said == true else cell
    totals = Counter(results.labels.tolist())
    return {"rows": {true: totals[true] for true in shown}, "columns": columns}, cells
