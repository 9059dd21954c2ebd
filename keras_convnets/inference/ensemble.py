"""Running one or more models over a stream of images."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from keras_convnets.console import progress
from keras_convnets.data.decoding import decode
from keras_convnets.data.examples import match_classes
from keras_convnets.data.geometry import decoding_side
from keras_convnets.data.parallel import chunks, parallel_map
from keras_convnets.errors import ImageError, UserError, require_choice
from keras_convnets.hardware import fastest_precision
from keras_convnets.inference.predictors import Predictor, batch_size
from keras_convnets.inference.protocols import Protocol
from keras_convnets.inference.views import Views
from keras_convnets.specs import Classes

# About 650 crops through VGG16. Below that, float32 takes seconds and is exact.
_BFLOAT16_FROM_MULTIPLICATIONS = 1e13
# bfloat16 moves logits by hundredths, so a lead this small is settled in float32.
_CLOSE_CALL_RATIO = math.exp(0.1)


def class_orders(members: Sequence[tuple[str, Classes]]) -> list[np.ndarray]:
    """For each named member, the indices that put its outputs in the first member's order."""
    first_name, first = members[0]
    orders = []
    for name, classes in members:
        if classes == first:
            orders.append(np.arange(len(first)))
            continue
        match_classes(classes.names, first, f"{first_name}, so it cannot join {name}")
        index = match_classes(first.names, classes, f"{name}, so it cannot join {first_name}")
        if not len(set(index.values())) == len(first) == len(classes):
            raise UserError(f"The classes of {name} and {first_name} do not match one to one.")
        orders.append(np.array([index[label] for label in first.names]))
    return orders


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
        self.members, self.classes, self.precision = members, members[0].classes, precision
        self._orders = class_orders([(member.name, member.classes) for member in members])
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

    def _settle_precision(self, images: int) -> None:
        if self.precision == "auto":
            work = np.dot(
                [float(member.multiplications) for member in self.members], self._view_counts
            )
            large = images * work >= _BFLOAT16_FROM_MULTIPLICATIONS
            self.precision = (
                "bfloat16" if large and fastest_precision() == "bfloat16" else "float32"
            )

    def run(
        self, items: Sequence[Any], source_of: Callable[[Any], Any] = lambda item: item
    ) -> Iterator[np.ndarray | ImageError]:
        """For each image, in order: a row of probabilities for each member, or its error."""
        self._settle_precision(len(items))
        quick = self.members
        if self.precision == "bfloat16":
            quick = [member.in_bfloat16() for member in self.members]
        group = math.ceil(batch_size(self.members[0].spec) / self._view_counts[0])
        prepared = parallel_map(
            lambda item: self._views(source_of(item)), items, math.ceil(group / 2)
        )
        with progress("Predicting", len(items)) as advance:
            for images in chunks(prepared, group):
                answers = self._answers(quick, [x for x in images if not isinstance(x, ImageError)])
                for views in images:
                    if isinstance(views, ImageError):
                        yield views
                        continue
                    rows = next(answers)
                    if quick != self.members and _is_close_call(rows):
                        rows = next(self._answers(self.members, [views]))
                    for cost, own in zip(self.costs, views, strict=True):
                        cost.views += len(own)
                    yield rows
                advance(len(images))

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

    def _answers(
        self, members: Sequence[Predictor], images: list[list[Views]]
    ) -> Iterator[np.ndarray]:
        by_member = []
        for index, member in enumerate(members):
            started = time.perf_counter()
            rows = member.probabilities([views[index] for views in images])
            by_member.append([row[self._orders[index]] for row in rows])
            self.costs[index].seconds += time.perf_counter() - started
        return map(np.stack, zip(*by_member, strict=True))


def _is_close_call(rows: np.ndarray) -> bool:
    ranked = np.sort(np.vstack([rows, rows.mean(0)]), axis=1)[:, -2:]
    return bool((ranked[:, -1] < _CLOSE_CALL_RATIO * ranked[:, 0]).any())
