"""A builder's top: which head and classes were asked for, and how much of it the weights give."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

import keras

from keras_convnets.core.architectures import OUTPUT_LAYER, Architecture
from keras_convnets.core.errors import UserError, require_choice
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.core.specs import Classes
from keras_convnets.models import stage_head
from keras_convnets.models.layers.backend import Tensor
from keras_convnets.models.layers.initializers import KernelInitializer
from keras_convnets.models.layers.scores import ClassScores, naming_config
from keras_convnets.models.pretrained.weights import Weights

IMAGENET_CLASS_COUNT = 1000
# Fresh logits start near zero, so the first steps cannot blow up a deep net without batch norm.
_OUTPUT_VARIANCE_SCALE = 0.01


@dataclass(frozen=True)
class Top:
    architecture: Architecture
    head: str | None  # None for a network without a top
    classes: Classes
    activation: Any
    keeps_head: bool  # whether the head is the weights' own, so that none of it may go unused
    keeps_output: bool  # whether the output layer is theirs too
    spec: OutputSpec | None  # what the run that trained that output layer recorded about it

    @classmethod
    def resolve(
        cls,
        architecture: Architecture,
        weights: Weights | None,
        include_top: bool,
        head: str | None,
        classes: int | Sequence[str] | None,
        activation: Any,
        texture: bool | None = None,
    ) -> Self:
        require_choice("head", head, (None, *architecture.heads))
        if not callable(activation):
            choices = ("auto", "softmax", "sigmoid", "linear", None)
            require_choice("classifier_activation", activation, choices)
        own_head = weights.head(architecture) if weights else None
        keeps_head = bool(weights) and include_top and head in (None, own_head)
        head = head or own_head or next(iter(architecture.heads))
        if weights and own_head == "stages" and architecture.texture_covariance:
            own_texture = (
                stage_head.covariance_name(architecture.texture_covariance[0]) in weights.arrays
            )
            texture = own_texture if texture is None else texture
            keeps_head &= texture == own_texture
        architecture = architecture.with_texture(texture)

        known = weights.classes if weights else None
        wanted = _wanted_classes(classes, known)
        # A file that only numbers its classes takes the user's names for them.
        keeps_output = keeps_head and known in (wanted, Classes.named(range(len(wanted))))
        spec = weights.outputs if weights and keeps_output else None
        usual = "sigmoid" if len(wanted) == 1 or (spec and spec.several_labels) else "softmax"
        activation = usual if activation == "auto" else activation
        is_usual = activation in (usual, "linear", None)
        spec = replace(spec, classes=wanted) if spec and is_usual else None
        head = head if include_top else None
        return cls(architecture, head, wanted, activation, keeps_head, keeps_output, spec)

    def scores(self, x: Tensor, name: str = OUTPUT_LAYER) -> Tensor:
        """Apply the output layer or, under another name, an auxiliary one."""
        return ClassScores(
            len(self.classes),
            activation=self.activation,
            kernel_initializer=KernelInitializer(_OUTPUT_VARIANCE_SCALE),
            name=name,
            **naming_config(self.spec if self.spec and name == OUTPUT_LAYER else self.classes),
        )(x)

    def load(self, weights: Weights, network: keras.Model) -> None:
        """Fill the body, and whatever of the top the weights were meant to give."""
        names = [layer.name for layer in network.layers]
        auxiliary = [name for name in names if name.startswith("aux_")]
        fresh = [] if self.keeps_output and weights.fits(network, auxiliary) else auxiliary
        if not self.keeps_output:
            fresh.append(OUTPUT_LAYER)
        new_stage_head = self.head == "stages" and not self.keeps_head
        if new_stage_head:
            fresh += filter(stage_head.is_part, names)
        weights.load_into(network, fresh, whole_head=self.keeps_head)
        if new_stage_head:
            stage_head.set_projections(network, self.architecture)


def _wanted_classes(classes: int | Sequence[str] | None, known: Classes | None) -> Classes:
    if classes is None:
        return known or Classes.named(range(IMAGENET_CLASS_COUNT))
    if isinstance(classes, Integral):
        wanted = known if known and classes == len(known) else Classes.named(range(classes))
    elif isinstance(classes, str | Real):
        raise UserError(f"classes is a count or a list of names; got {classes!r}.")
    else:
        wanted = Classes.named(classes)
    if not wanted.names or len(set(wanted.names)) < len(wanted):
        raise UserError(f"classes needs one class or more, each named once; got {classes!r}.")
    return known if known and known.names == wanted.names else wanted
