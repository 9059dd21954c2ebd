"""Comparing models on the same images, none of which any of them learned from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keras_convnets.core.errors import UserError
from keras_convnets.core.files import PathLike
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.classes import class_names_in, outputs_for
from keras_convnets.data.examples import DataSet, Example, Problem
from keras_convnets.evaluation import pages
from keras_convnets.evaluation.galleries import Entry, Gallery, label_errors
from keras_convnets.evaluation.metrics import (
    NOT_SURE,
    Answers,
    Proportion,
    answer_shares,
    sign_test,
)
from keras_convnets.evaluation.results import count_reasons
from keras_convnets.evaluation.scoring import (
    Problems,
    announce_selection,
    leave_out_unknown_classes,
    run_or_recall,
)
from keras_convnets.evaluation.selection import select
from keras_convnets.inference.ensemble import Ensemble
from keras_convnets.runs.provenance import Provenance

_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Change:
    """An image that one of two models gets right."""

    example: Example
    before: str
    after: str
    # The labels that the wrong one of the two answers lacks, and those that it should not have.
    missing: list[str]
    extra: list[str]

    def to_dict(self) -> dict[str, str]:
        file, label = self.example.name, self.example.label
        return {"file": file, "label": label, "before": self.before, "after": self.after}


class ClassCounts(NamedTuple):
    """A model's answers for one class, over all the images."""

    images: int
    found: int
    false_alarms: int


@dataclass(frozen=True)
class PairedResult:
    """One model's results. All but two are on the classes that every model has.

    The two are `top1_all_classes` and `classes`.
    """

    model: str
    answers: dict[str, float]  # the fractions right, wrong and unsure, as `predict` answers
    top1: float  # of the likeliest class; with several labels, of the answers
    top1_interval: tuple[float, float]
    balanced: float  # the answers' mean recall
    top1_all_classes: float  # an image of a class that the model lacks counts as a mistake
    missing_classes: list[str]
    classes: dict[str, ClassCounts] = field(repr=False)
    # The answers, against the first model's:
    fixed: list[Change] = field(repr=False)
    broken: list[Change] = field(repr=False)
    p_value: float  # of McNemar's exact test, over groups
    verdict: str

    def to_dict(self) -> dict[str, Any]:
        changes = {"fixed": self.fixed, "broken": self.broken}
        lists = {key: [c.to_dict() for c in own] for key, own in changes.items()}
        classes = [{"class": name, **counts._asdict()} for name, counts in self.classes.items()]
        return {**vars(self), **lists, "classes": classes}

    def verdict_against(self, first: PairedResult) -> tuple[str, str]:
        """The verdict as a sentence, and the grounds for it."""
        verdict = f"There is no clear difference between {self.model} and {first.model}."
        chance = "Chance alone could well give that"
        if self.p_value < _SIGNIFICANCE:
            verdict = f"{self.model} is {self.verdict} than {first.model}."
            chance = "Chance alone would seldom give that"
        grounds = (
            f"It fixes {len(self.fixed):,} and breaks {len(self.broken):,} of the answers. "
            f"{chance} (p = {self.p_value:.2g})."
        )
        if not (self.fixed or self.broken):
            grounds = "Both get the very same images right."
        return verdict, grounds


@dataclass(frozen=True)
class Comparison:
    data: str
    images: int
    shared_images: int  # of the classes that every model has
    models: list[PairedResult]
    skipped: list[Problem] = field(repr=False)
    left_out: dict[str, int]
    notes: list[str]
    white_level: int = field(repr=False)
    several_labels: bool = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What `compare --json` prints."""
        return {
            "data": self.data,
            "images": self.images,
            "shared_images": self.shared_images,
            "models": [model.to_dict() for model in self.models],
            "skipped": [problem.to_dict() for problem in self.skipped],
            "left_out": self.left_out,
            "notes": self.notes,
        }

    def save(self, path: PathLike) -> None:
        """Write the report: one self-contained HTML page."""
        lists = [
            [self._gallery("Broken", model.broken), self._gallery("Fixed", model.fixed)]
            for model in self.models[1:]
        ]
        galleries = [gallery for pair in lists for gallery in pair]
        pages.write_page(
            path, "comparison.html", galleries, self.white_level, comparison=self, lists=lists
        )

    def _gallery(self, title: str, changes: Sequence[Change]) -> Gallery:
        headings, entries = ["label", "before", "after"], []
        for change in changes:
            example, main = change.example, f"was {change.before}, now {change.after}"
            cells = [example.label, change.before, change.after]
            if self.several_labels:
                errors = label_errors(change.missing, change.extra) or ["not sure"]
                tense = "was" if title == "Fixed" else "now"
                main = "\n".join(f"{tense} {line}" for line in errors)
                cells += map(", ".join, (change.missing, change.extra))
            entries.append(Entry(example, (main, f"labelled {example.label or 'nothing'}"), cells))
        headings += ["missing", "extra"] if self.several_labels else []
        return Gallery(title, headings, entries, visible=10, limit=150)


def compare_models(
    candidates: Sequence[Provenance], dataset: DataSet, split: str | None, precision: str
) -> Comparison:
    if len(candidates) < 2:
        raise UserError("Give two models or more to compare, the earlier one first.")
    specs = [candidate.predictor.outputs for candidate in candidates]
    if any(spec.several_labels != dataset.several_labels for spec in specs):
        raise UserError(
            "The data and the models must all have one label for an image, or all several."
        )

    def outputs_of(examples: Sequence[Example]) -> list[dict[str, int]]:
        return [outputs_for(class_names_in(examples), dataset, spec.classes) for spec in specs]

    def known_to(examples: Sequence[Example]) -> Any:
        """(models, images): whether the model has all of the image's labels."""
        indices = outputs_of(examples)
        return np.array(
            [[index.keys() >= set(e.labels) for e in examples] for index in indices], bool
        )

    selection = select(dataset, split, candidates, lambda examples: known_to(examples).all(0))
    if not known_to(selection.examples).all(0).any():
        raise UserError(f"No class in {selection.title} is one that all the models have.")
    leave_out_unknown_classes(selection, known_to(selection.examples).any(0))
    model_scores, problems = [], Problems()
    for candidate in candidates:
        scored_model, own_problems = run_or_recall(
            candidate, Ensemble([candidate.predictor], precision=precision), selection
        )
        model_scores.append(scored_model)
        problems |= own_problems
    scored = announce_selection(selection, problems)
    selection.keep(scored)

    examples, indices = selection.examples, outputs_of(selection.examples)
    shared = known_to(examples).all(0)
    labels = np.unique([example.label for example in examples], return_inverse=True)[1]
    groups = selection.groups(candidates, labels)[shared]
    marks = [
        _mark(scored_model.answers.rows(scored), spec, index, examples)
        for scored_model, spec, index in zip(model_scores, specs, indices, strict=True)
    ]
    results, common = [], set(indices[0]).intersection(*indices)
    for scored_model, own, index in zip(model_scores, marks, indices, strict=True):
        changes = np.where(shared, own.right.astype(int) - marks[0].right, 0)
        fixed, broken = (
            [
                Change(examples[row], marks[0].texts[row], own.texts[row], *wrong.errors[row])
                for row in np.flatnonzero(mask)
            ]
            for mask, wrong in ((changes > 0, marks[0]), (changes < 0, own))
        )
        p_value, is_better = sign_test(changes[shared], groups)
        verdict = "better" if is_better else "worse"
        top1, right = Proportion.of(own.top1[shared], groups, scored_model.folds), own.right[shared]
        recalls = [c.found / c.images for name, c in own.classes.items() if name in common]
        results.append(
            PairedResult(
                scored_model.model,
                answer_shares(right, own.unsure[shared]),
                top1.value,
                top1.interval,
                float(np.mean(recalls or [0])),
                float(own.top1.mean()),
                [name for name in class_names_in(examples) if name not in index],
                own.classes,
                fixed,
                broken,
                p_value,
                verdict if p_value < _SIGNIFICANCE else "no clear difference",
            )
        )
    return Comparison(
        selection.title,
        len(examples),
        int(shared.sum()),
        results,
        selection.skipped,
        count_reasons(selection.left_out),
        selection.notes,
        candidates[0].predictor.spec.white_level,
        dataset.several_labels,
    )


class _Marks(NamedTuple):
    """One model's results, with an entry for each image, and then for each class."""

    right: np.ndarray
    unsure: np.ndarray
    top1: np.ndarray
    texts: list[str]  # the answers, as people read them
    errors: list[tuple[list[str], list[str]]]  # the missing labels, and the extra ones
    classes: dict[str, ClassCounts]


def _mark(
    answers: Answers, outputs: OutputSpec, index: dict[str, int], examples: Sequence[Example]
) -> _Marks:
    """`index` has the model's output for each label that it knows."""
    truths = [{index.get(label) for label in example.labels} for example in examples]
    if outputs.several_labels:
        said = [np.flatnonzero(row).tolist() for row in answers.decided]
    else:
        said = answers.decided[:, None].tolist()
    right = np.array([set(a) == b for a, b in zip(said, truths, strict=True)]) & ~answers.unsure
    likeliest = np.array([a in b for a, b in zip(answers.classes[:, 0], truths, strict=True)])
    texts = [
        "not sure" if unsure else ", ".join(outputs.classes.labels[number] for number in numbers)
        for numbers, unsure in zip(said, answers.unsure, strict=True)
    ]
    # The data's spelling, where it has the class.
    names = dict(enumerate(outputs.classes.labels)) | {n: label for label, n in index.items()}
    errors = [
        (
            [label for label in example.labels if index.get(label) not in numbers],
            [names[number] for number in numbers if number not in (*truth, NOT_SURE)],
        )
        for example, numbers, truth in zip(examples, said, truths, strict=True)
    ]
    images = Counter(label for example in examples for label in example.labels)
    missed, extra = (Counter(name for own in errors for name in own[side]) for side in (0, 1))
    classes = {
        name: ClassCounts(images[name], images[name] - missed[name], extra[name])
        for name in class_names_in(examples)
    }
    top1 = right if outputs.several_labels else likeliest
    return _Marks(right, answers.unsure, top1, texts, errors, classes)
