"""Comparing models on the same images, none of which any of them learned from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_convnets.core.errors import UserError
from keras_convnets.core.files import PathLike
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.data.classes import class_names_in, outputs_for
from keras_convnets.data.examples import DataSet, Example, Problem
from keras_convnets.evaluation import pages
from keras_convnets.evaluation.metrics import Answers, wilson_interval
from keras_convnets.evaluation.results import count_reasons
from keras_convnets.evaluation.scoring import (
    Problems,
    announce_selection,
    leave_out_unknown_classes,
    run_or_recall,
)
from keras_convnets.evaluation.selection import Candidate, select
from keras_convnets.inference.ensemble import Ensemble


@dataclass(frozen=True)
class Change:
    """An image that one of two models gets right."""

    example: Example
    before: str
    after: str


@dataclass(frozen=True)
class Standing:
    """One model's results. All but `top1_all_classes` are on the classes that every model has."""

    model: str
    top1: float
    top1_interval: tuple[float, float]
    balanced: float
    top1_all_classes: float  # an image of a class that the model lacks counts as a mistake
    missing_classes: list[str]
    # Against the first model:
    fixed: list[Change] = field(repr=False)
    broken: list[Change] = field(repr=False)
    p_value: float  # of McNemar's exact test

    @property
    def verdict(self) -> str:
        if self.p_value >= 0.05:
            return "no clear difference"
        return "better" if len(self.fixed) > len(self.broken) else "worse"


@dataclass(frozen=True)
class Comparison:
    data: str
    images: int
    shared_images: int  # of the classes that every model has
    models: list[Standing]
    skipped: list[Problem] = field(repr=False)
    left_out: dict[str, int]
    notes: list[str]
    white_level: int = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What `compare --json` prints."""

        def listed(changes: list[Change]) -> list[dict[str, str]]:
            return [
                {
                    "file": c.example.name,
                    "label": c.example.label,
                    "before": c.before,
                    "after": c.after,
                }
                for c in changes
            ]

        return {
            "data": self.data,
            "images": self.images,
            "shared_images": self.shared_images,
            "models": [
                {
                    **vars(m),
                    "verdict": m.verdict,
                    "fixed": listed(m.fixed),
                    "broken": listed(m.broken),
                }
                for m in self.models
            ],
            "skipped": [
                {"file": problem.file, "error": problem.reason} for problem in self.skipped
            ],
            "left_out": self.left_out,
            "notes": self.notes,
        }

    def save(self, path: PathLike) -> None:
        """Write the report: one self-contained HTML page."""
        pages.write_page(path, "comparison.html", self.white_level, comparison=self)


def compare_models(
    candidates: Sequence[Candidate], dataset: DataSet, split: str | None, precision: str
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
    answers, problems = [], Problems()
    for candidate in candidates:
        contender, own = run_or_recall(
            candidate, Ensemble([candidate.predictor], precision=precision), selection
        )
        answers.append(contender.answers)
        problems |= own
    scored = announce_selection(selection, problems)
    selection.keep(scored)

    examples, indices = selection.examples, outputs_of(selection.examples)
    shared = known_to(examples).all(0)
    said = [_said(own.rows(scored), spec) for own, spec in zip(answers, specs, strict=True)]
    right = np.array(
        [
            [
                set(own) == {index.get(label) for label in e.labels}
                for own, e in zip(rows, examples, strict=True)
            ]
            for rows, index in zip(said, indices, strict=True)
        ]
    )
    texts = [
        [", ".join(spec.classes.labels[n] for n in own) for own in rows]
        for rows, spec in zip(said, specs, strict=True)
    ]
    standings = [
        _standing(
            candidate.predictor.name,
            [Change(*each) for each in zip(examples, texts[0], texts[number], strict=True)],
            right[0],
            right[number],
            shared,
            [name for name in class_names_in(examples) if name not in indices[number]],
        )
        for number, candidate in enumerate(candidates)
    ]
    return Comparison(
        selection.title,
        len(examples),
        int(shared.sum()),
        standings,
        selection.skipped,
        count_reasons(selection.left_out),
        selection.notes,
        candidates[0].predictor.spec.white_level,
    )


def _said(answers: Answers, outputs: OutputSpec) -> list[list[int]]:
    """Each image's likeliest class, or all the labels that reach their thresholds."""
    if not outputs.several_labels:
        return answers.classes[:, :1].tolist()
    return [np.flatnonzero(row).tolist() for row in answers.predicted(outputs)]


def _standing(
    model: str,
    changes: list[Change],
    first_right: np.ndarray,
    right: np.ndarray,
    shared: np.ndarray,
    missing_classes: list[str],
) -> Standing:
    """The masks, like `changes`, have an entry for every image."""
    from scipy import stats

    fixed = [changes[row] for row in np.flatnonzero(shared & right & ~first_right)]
    broken = [changes[row] for row in np.flatnonzero(shared & first_right & ~right)]
    changed = len(fixed) + len(broken)
    labels = np.unique([change.example.label for change in changes], return_inverse=True)[1][shared]
    present = np.bincount(labels) > 0
    top1 = float(right[shared].mean())
    return Standing(
        model,
        top1,
        wilson_interval(top1, int(shared.sum())),
        float(np.mean(np.bincount(labels, right[shared])[present] / np.bincount(labels)[present])),
        float(right.mean()),
        missing_classes,
        fixed,
        broken,
        float(stats.binomtest(len(fixed), changed).pvalue) if changed else 1.0,
    )
