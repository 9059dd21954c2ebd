"""One recipe on one data set: what every way of fitting starts from, and what it ends with."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from keras_convnets.core.outputs import Kind, OutputSpec
from keras_convnets.core.specs import Classes
from keras_convnets.data.examples import DataSet
from keras_convnets.data.training_set import TrainingSet
from keras_convnets.models.pretrained.catalog import imagenet_classes
from keras_convnets.recipes.schema import Recipe, weights_path
from keras_convnets.runs.provenance import inherited_digests
from keras_convnets.runs.scores import RunScores
from keras_convnets.runtime.replicas import Replicas
from keras_convnets.training.framing import framing_for
from keras_convnets.training.network import Network


def prepare(
    dataset: DataSet, recipe: Recipe, class_order: Sequence[str] | None = None
) -> TrainingSet:
    return TrainingSet(dataset, framing_for(recipe), recipe.cache_gb, recipe.group, class_order)


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # sized for the data, and with the input's final shape
    data: TrainingSet
    replicas: Replicas
    network: Network

    @classmethod
    def start(
        cls, recipe: Recipe, data: TrainingSet, replicas: Replicas, run_id: str | None = None
    ) -> "Job":
        sized = recipe.sized_for(len(data.train)).model_copy(update={"image_size": data.spec.crop})
        readable = dict(zip(imagenet_classes().names, imagenet_classes().labels, strict=True))
        names = data.classes.names
        classes = Classes.named(names, [readable.get(name, name) for name in names])
        kind = Kind.SEVERAL_LABELS if data.dataset.several_labels else Kind.ONE_CLASS
        outputs = OutputSpec(classes, kind, run_id=run_id)
        return cls(sized, data, replicas, Network(sized, outputs, data.spec, replicas))

    @cached_property
    def inherited(self) -> np.ndarray:
        """The digests of the images that the starting weights have learned from."""
        images = [*self.data.train.images, *self.data.validation.images]
        return inherited_digests(weights_path(self.recipe.init_from or self.recipe.weights), images)


class Outcome(NamedTuple):
    """Goes with the weights that are then in `job.network.inference_model`."""

    title: str  # which weights those are
    outputs: OutputSpec  # with the temperature and the summary of the training images
    scores: RunScores
    notes: Sequence[str] = ()
