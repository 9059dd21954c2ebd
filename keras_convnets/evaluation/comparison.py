"""Comparing models on the same images, none of which any of them learned from."""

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
from keras_convnets.evaluation.metrics import Answers, Proportion, answer_shares, sign_test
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


@dataclass(frozen=True)
class Change:
    """An image that one of two models gets right."""

    example: Example
    before: str
    after: str

    def to_dict(self) -> dict[str, str]:
        file, label = self.example.name, self.example.label
        return {"file": file, "label": label, "before": self.before, "after": self.after}


@dataclass(frozen=True)
class PairedResult:
    """One model's results. All but `top1_all_classes` are on the classes that every model has."""

    model: str
    answers: dict[str, float]  # the fractions right, wrong and unsure, as `predict` answers
    top1: float  # of the likeliest class; with several labels, of the answers
    top1_interval: tuple[float, float]
    balanced: float  # the answers' mean recall
    top1_all_classes: float  # an image of a class that the model lacks counts as a mistake
    missing_classes: list[str]
    # The answers, against the first model's:
    fixed: list[Change] = field(repr=False)
    broken: list[Change] = field(repr=False)
    p_value: float  # of McNemar's exact test, over groups
    verdict: str

    def to_dict(self) -> dict[str, Any]:
        changes = {"fixed": self.fixed, "broken": self.broken}
        return vars(self) | {key: [c.to_dict() for c in own] for key, own in changes.items()}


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
        pages.write_page(path, "comparison.html", self.white_level, comparison=self)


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
    results = []
    for scored_model, own, index in zip(model_scores, marks, indices, strict=True):
        changes = np.where(shared, own.right.astype(int) - marks[0].right, 0)
        fixed, broken = (
            [Change(examples[row], marks[0].texts[row], own.texts[row]) for row in rows]
            for rows in (np.flatnonzero(changes > 0), np.flatnonzero(changes < 0))
        )
        p_value, is_better = sign_test(changes[shared], groups)
        top1, right = Proportion.of(own.top1[shared], groups, scored_model.folds), own.right[shared]
        recalls = [right[labels[shared] == label].mean() for label in np.unique(labels[shared])]
        results.append(
            PairedResult(
                scored_model.model,
                answer_shares(right, own.unsure[shared]),
                top1.value,
                top1.interval,
                float(np.mean(recalls)),
                float(own.top1.mean()),
                [name for name in class_names_in(examples) if name not in index],
                fixed,
                broken,
                p_value,
                "no clear difference" if p_value >= 0.05 else "better" if is_better else "worse",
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
    )


class _Marks(NamedTuple):
    """One model's results, with an entry for each image."""

    right: np.ndarray
    unsure: np.ndarray
    top1: np.ndarray
    texts: list[str]  # the answers, as people read them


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
    return _Marks(right, answers.unsure, right if outputs.several_labels else likeliest, texts)
