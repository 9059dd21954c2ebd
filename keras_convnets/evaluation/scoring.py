"""Scoring ensembles on a data set."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from keras_convnets.console import note
from keras_convnets.data import holdout
from keras_convnets.data.examples import (
    SPLIT_NAMES,
    TRAIN,
    DataSet,
    Example,
    Problem,
    class_names_in,
    match_classes,
)
from keras_convnets.data.folders import is_sidecar
from keras_convnets.data.survey import announce, survey
from keras_convnets.errors import ImageError, UserError, require_choice
from keras_convnets.evaluation.metrics import Answers
from keras_convnets.evaluation.results import Evaluation, Score
from keras_convnets.inference.ensemble import Ensemble
from keras_convnets.inference.predictors import Predictor


class _Selection(NamedTuple):
    examples: list[Example]
    title: str
    unusable: Sequence[Problem] = ()  # as far as is known yet


def _select(dataset: DataSet, split: str | None, members: Sequence[Predictor]) -> _Selection:
    if name := SPLIT_NAMES.get(split, split) if split else dataset.validation_split:
        require_choice("split", name, dataset.splits)
        return _Selection(dataset.splits[name], dataset.split_title(name))
    examples = dataset.splits[TRAIN]
    plans = [member.spec.holdout for member in members if member.spec.holdout]
    images, unusable = survey(examples if plans else [])
    plans = [plan for plan in plans if holdout.was_trained_on(images, plan)]
    if not plans:
        return _Selection(examples, dataset.title)
    held = set.intersection(
        *({image.position for image in holdout.divide(images, plan)[1]} for plan in plans)
    )
    if not held:
        raise UserError(
            f"Every image in {dataset.title} may have been used in training. Score other data, "
            "or ask for the split train."
        )
    note(f"This is the training data: scoring only the {len(held)} images that were held out.")
    chosen = [examples[position] for position in sorted(held)]
    return _Selection(chosen, dataset.held_out_title, unusable)


def _run(ensemble: Ensemble, examples: Sequence[Example]) -> tuple[list[Score], dict[int, Problem]]:
    """A score for each member and then their mean, with a row for every example."""
    members, problems = ensemble.members, {}
    rows = len(members) + (len(members) > 1)
    blank = Answers.top_of(np.zeros((1, len(ensemble.classes)), np.float32))
    classes, probabilities = (np.tile(part, (rows, len(examples), 1)) for part in blank)
    for index, result in enumerate(ensemble.run(examples, Example.source)):
        if isinstance(result, ImageError):
            problems[index] = Problem(examples[index].name, str(result))
        else:
            classes[:, index], probabilities[:, index] = Answers.top_of(
                np.vstack([result, result.mean(0)])[:rows]
            )
    count = max(1, len(examples) - len(problems))
    answers = list(map(Answers, classes, probabilities))
    scores = [
        Score(
            member.name,
            protocol.name,
            f"{protocol.describe(member.spec)}; {member.precision or ensemble.precision}",
            own,
            cost.views / count,
            cost.seconds / count,
        )
        for member, protocol, cost, own in zip(
            members, ensemble.protocols, ensemble.costs, answers, strict=False
        )
    ]
    if len(members) > 1:
        scores.append(
            Score(
                "ensemble",
                "/".join(dict.fromkeys(score.protocol for score in scores)),
                f"the mean of {len(members)} models' probabilities",
                answers[-1],
                sum(cost.views for cost in ensemble.costs) / count,
                sum(cost.seconds for cost in ensemble.costs) / count,
            )
        )
    return scores, problems


def score(ensembles: Sequence[Ensemble], dataset: DataSet, split: str | None) -> Evaluation:
    """The ensembles are the same members under different protocols."""
    first = ensembles[0].members[0]
    examples, title, unusable = _select(dataset, split, ensembles[0].members)
    sidecars = [
        Problem(example.name, "not an image") for example in examples if is_sidecar(example.name)
    ]
    examples = [example for example in examples if not is_sidecar(example.name)]
    index = match_classes(class_names_in(examples), first.classes, first.name)
    scores: list[Score] = []
    problems: dict[int, Problem] = {}
    for ensemble in ensembles:
        new_scores, new_problems = _run(ensemble, examples)
        scores += new_scores
        problems |= new_problems
    skipped = [*dataset.strays, *unusable, *sidecars, *problems.values()]
    announce(skipped)
    usable = [position for position in range(len(examples)) if position not in problems]
    if not usable:
        raise UserError(f"There is no usable image in {title}.")
    return Evaluation(
        data=title,
        classes=first.classes,
        examples=[examples[position] for position in usable],
        labels=np.array([index[examples[position].label] for position in usable]),
        scores=[replace(s, answers=Answers(*(part[usable] for part in s.answers))) for s in scores],
        skipped=skipped,
        white_level=first.spec.white_level,
    )
