"""Running one or more models over a stream of images."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from keras_convnets.core.console import progress
from keras_convnets.core.errors import ImageError, UserError, require_choice
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.core.parallel import chunks, parallel_map
from keras_convnets.data.classes import match_classes
from keras_convnets.data.images.decoding import decode
from keras_convnets.data.images.geometry import decoding_side
from keras_convnets.inference.predictors.base import Predictor, Scores, batch_size
from keras_convnets.inference.protocols import Protocol
from keras_convnets.inference.views import Views

# About 650 crops through VGG16. Below that, float32 takes seconds and is exact.
_BFLOAT16_FROM_MULTIPLICATIONS = 1e13
# A narrow network takes longer than its multiplications say, so these crops count as long too.
_MANY_CROPS, _MULTIPLICATIONS_OF_MANY_CROPS = 1000, 1e12
# bfloat16 moves logits by hundredths, so a call this close is settled in float32.
_CLOSE_LOGITS = 0.1
_CLOSE_NOVELTY = 0.01


def class_orders(members: Sequence[tuple[str, OutputSpec]]) -> list[np.ndarray]:
    """For each named member, the indices that put its outputs in the first member's order."""
    first_name, first = members[0][0], members[0][1].classes
    orders = []
    for name, outputs in members:
        classes = outputs.classes
        if outputs.several_labels != members[0][1].several_labels:
            raise UserError(f"Of {name} and {first_name}, only one gives several labels.")
        if classes == first:
            orders.append(np.arange(len(first)))
            continue
        match_classes(classes.names, first, f"{first_name}, so it cannot join {name}")
        index = match_classes(first.names, classes, f"{name}, so it cannot join {first_name}")
        if not len(set(index.values())) == len(first) == len(classes):
            raise UserError(f"The classes of {name} and {first_name} do not match one to one.")
        orders.append(np.array([index[label] for label in first.names]))
    return orders


def joint_outputs(members: Sequence[OutputSpec], orders: Sequence[np.ndarray]) -> OutputSpec:
    """What the mean of the members' probabilities means. Their thresholds are averaged too."""
    if len(members) == 1:
        return members[0]
    pairs = list(zip(members, (order.tolist() for order in orders), strict=True))
    normals = {order.index(m.normal) for m, order in pairs if m.normal is not None}
    if len(normals) > 1:
        raise UserError("The models have different `normal` classes, so they cannot be joined.")
    normal, thresholds = next(iter(normals), None), []
    for number in range(len(members[0].classes)):
        own = [
            member.threshold_of(order[number])
            for member, order in pairs
            if number != normal or member.normal is not None
        ]
        given = [value for value in own if value is not None]
        thresholds.append(sum(given) / len(given) if given else None)
    kept = tuple(thresholds) if any(value is not None for value in thresholds) else ()
    return OutputSpec(members[0].classes, members[0].kind, thresholds=kept, normal=normal)


def close_calls(
    outputs: OutputSpec, probabilities: np.ndarray, novelty: np.ndarray, scale: float = 1.0
) -> np.ndarray:
    """A mask of the (rows, classes) scores whose answer bfloat16's rounding could have changed.

    `scale` is for smaller errors than those.
    """
    logs = np.log(np.maximum(probabilities, 1e-30))
    gaps = [] if outputs.several_labels else [np.diff(np.sort(logs)[:, -2:])]
    if outputs.thresholds or outputs.several_labels:
        needed = [outputs.threshold_of(number) or np.inf for number in range(logs.shape[1])]
        gaps.append(abs(logs - np.log(needed)))
    near_the_limit = abs(novelty - 1) < scale * _CLOSE_NOVELTY
    return (np.hstack(gaps) < scale * _CLOSE_LOGITS).any(1) | near_the_limit


class Result(NamedTuple):
    """One image's rows: each member's and then, if there are several, the ensemble's."""

    probabilities: np.ndarray  # (rows, classes)
    decisions: np.ndarray  # (rows, classes), true for each class that is answered
    novelty: np.ndarray  # (rows,)


@dataclass
class Cost:
    views: int = 0
    seconds: float = 0.0


class Ensemble:
    """One member or more, each under its protocol, with outputs in the first one's order."""

    def __init__(
        self,
        members: Sequence[Predictor],
        protocol: str | None = None,
        scales: Sequence[int] | None = None,
        precision: str = "auto",
    ) -> None:
        require_choice("precision", precision, ("auto", "float32", "bfloat16"))
        self.members, self._precision = members, precision
        self._orders = class_orders([(member.name, member.outputs) for member in members])
        self.outputs = joint_outputs([member.outputs for member in members], self._orders)
        self.protocols = [
            Protocol.parse(protocol or member.default_protocol.name, scales)
            if protocol or scales is not None
            else member.default_protocol
            for member in members
        ]
        pairs = list(zip(members, self.protocols, strict=True))
        self._sides = [decoding_side(m.spec, max(p.scales_for(m.spec))) for m, p in pairs]
        self._view_counts = [p.views_per_image(m.spec) for m, p in pairs]
        self.costs = [Cost() for _ in members]
        self.running = list(members)  # the same, in the precision that the last job used

    def _members_for(self, images: int) -> list[Predictor]:
        """The members in the precision for a job of this many images."""
        if self._precision == "bfloat16" or (self._precision == "auto" and self._is_long(images)):
            return [member.in_precision("bfloat16") for member in self.members]
        return list(self.members)

    def _is_long(self, images: int) -> bool:
        """Whether bfloat16 would save enough time to be worth its rounding."""
        if images < 2:
            return False
        pairs = zip(self.members, self._view_counts, strict=True)
        work = images * sum(member.bfloat16_multiplications() * views for member, views in pairs)
        many = images * max(self._view_counts) >= _MANY_CROPS
        return work >= _BFLOAT16_FROM_MULTIPLICATIONS or (
            many and work >= _MULTIPLICATIONS_OF_MANY_CROPS
        )

    def run(
        self, items: Sequence[Any], source_of: Callable[[Any], Any] = lambda item: item
    ) -> Iterator[Result | ImageError]:
        """For each image, in order, its result or its error."""
        for member in self.members:
            member.refresh()
        self.running = self._members_for(len(items))
        is_rounded = self.running != list(self.members)
        group = math.ceil(batch_size(self.members[0].spec) / self._view_counts[0])
        prepared = parallel_map(
            lambda item: self._views(source_of(item)), items, math.ceil(group / 2)
        )
        with progress("Predicting", len(items)) as advance:
            for images in chunks(prepared, group):
                usable = [views for views in images if not isinstance(views, ImageError)]
                results = self._results(self.running, usable)
                for views in images:
                    if isinstance(views, ImageError):
                        yield views
                        continue
                    result = next(results)
                    if (
                        is_rounded
                        and close_calls(self.outputs, result.probabilities, result.novelty).any()
                    ):
                        result = next(self._results(self.members, [views]))
                    for cost, own in zip(self.costs, views, strict=True):
                        cost.views += len(own)
                    yield result
                advance(len(images))

    def prepare(self, source: Any) -> list[Views]:
        """One image's views for each member. With `score`, this is `run` in two stages."""
        if isinstance(views := self._views(source), ImageError):
            raise views
        return views

    def score(self, images: list[list[Views]]) -> list[Result]:
        return list(self._results(self.members, images))

    def _views(self, source: Any) -> list[Views] | ImageError:
        decoded = cache(lambda side, white_level: decode(source, side, white_level).image)
        try:
            return [
                member.views(decoded(side, member.spec.white_level), protocol)
                for member, protocol, side in zip(
                    self.members, self.protocols, self._sides, strict=True
                )
            ]
        except ImageError as error:
            return ImageError(str(error))  # the original's traceback holds the pixels

    def _results(self, members: Sequence[Predictor], images: list[list[Views]]) -> Iterator[Result]:
        rows = []
        for index, (member, order) in enumerate(zip(members, self._orders, strict=True)):
            started = time.perf_counter()
            scores = member.score([views[index] for views in images])
            self.costs[index].seconds += time.perf_counter() - started
            decisions = member.outputs.decisions(*scores)
            rows.append((scores.probabilities[:, order], decisions[:, order], scores.novelty))
        if len(members) > 1:
            novelties = [row[2] for row, m in zip(rows, members, strict=True) if m.judges_novelty]
            novelty = np.mean(novelties or [rows[0][2]], 0)
            mean = Scores(np.mean([row[0] for row in rows], 0), novelty)
            rows.append((mean.probabilities, self.outputs.decisions(*mean), mean.novelty))
        probabilities, decisions, novelty = (np.stack(x, 1) for x in zip(*rows, strict=True))
        yield from map(Result, probabilities, decisions > 0, novelty[..., 0], strict=True)
