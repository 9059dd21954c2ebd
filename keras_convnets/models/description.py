"""Reading from a Keras model what its input is and what its outputs mean."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_convnets.core.errors import UserError
from keras_convnets.core.outputs import Kind, OutputSpec
from keras_convnets.core.specs import Classes, ImageSpec
from keras_convnets.models.graph import (
    all_layers,
    layers_before,
    main_path,
    model_like,
    require_graph,
)
from keras_convnets.models.layers.inputs import Preprocessing
from keras_convnets.models.layers.scores import ClassNames, NamedOutput, naming_config

# By the class name of a layer or a `keras.ops` operation.
_ACTIVATION_CLASSES = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Sigmoid": "sigmoid"}
_KEEP_VALUES = layers.Dropout | layers.Identity | layers.Flatten | layers.Reshape | ClassNames
_REGRESSION_LOSSES = ("mean", "mse", "mae", "mape", "msle", "huber", "logcosh", "cosine", "poisson")


def preprocessing_of(model: keras.Model) -> Preprocessing:
    for layer in all_layers(model):
        if isinstance(layer, Preprocessing):
            return layer
    raise UserError(
        f"Model {model.name!r} does not say how to prepare its images. Use one that starts "
        "from a keras_convnets builder, such as VGG16(weights=FILE)."
    )


def image_spec(model: keras.Model) -> ImageSpec:
    require_graph(model)
    return preprocessing_of(model).spec.for_input(*model.inputs[0].shape[1:3])


@dataclass(frozen=True)
class Ending:
    """How a model's first output is made."""

    last: Any  # the last operation that changes the values
    activation: str | None  # that operation's: "linear" for a plain dense layer, None if unknown
    scorer: keras.Layer | None  # the last dense or convolutional layer
    named: NamedOutput | None  # the last layer with class names

    @property
    def gives_logits(self) -> bool | None:
        """Whether the outputs are logits, not probabilities; None if that cannot be told."""
        if isinstance(self.named, ClassNames):
            return self.named.from_logits
        if self.activation in ("linear", "log_softmax"):
            return True
        return False if self.activation in ("softmax", "sigmoid") else None


def _activation_of(layer: Any) -> str | None:
    if isinstance(layer, layers.Dense | layers.Activation | NamedOutput):
        return getattr(getattr(layer, "activation", None), "__name__", None)
    return _ACTIVATION_CLASSES.get(type(layer).__name__)


def _keeps_values(layer: Any) -> bool:
    is_cast = isinstance(layer, layers.Activation) and _activation_of(layer) == "linear"
    return is_cast or isinstance(layer, _KEEP_VALUES)


def ending_of(model: keras.Model) -> Ending:
    require_graph(model)
    path = list(layers_before(model.outputs[0]))
    last = next(layer for layer in path if not _keeps_values(layer))
    scorer = next((x for x in path if isinstance(x, layers.Dense | layers.Conv2D)), None)
    # Names further up describe another layer's scores, such as those of a nested classifier.
    ours = path[: path.index(last) + 1]
    if isinstance(last, layers.Activation | layers.Softmax):
        ours = path[: path.index(last) + 2]
    named = next((layer for layer in ours if isinstance(layer, NamedOutput)), None)
    return Ending(last, _activation_of(last), scorer, named)


def _loss_name(model: keras.Model) -> str:
    loss = keras.tree.flatten(model.loss)[0]
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return name.lower().replace("_", "")


def _kind_of(model: keras.Model, ending: Ending) -> Kind:
    """Logits are one class's, unless there is only one or the loss is a binary one."""
    width, loss = model.outputs[0].shape[-1], _loss_name(model)
    if ending.gives_logits is None:
        what = ending.activation or type(ending.last).__name__
        raise UserError(
            f"Cannot tell what the outputs of {model.name!r} mean: it ends in "
            f"{ending.last.name!r} ({what}). For a classifier, say so with "
            "kc.with_classes(model, names, from_logits=..., multi_label=...); for a network "
            "without a top, use extract_features."
        )
    if ending.activation in ("softmax", "log_softmax"):
        if width == 1:
            raise UserError(
                f"{model.name!r} ends in a softmax over one score, which is always 1. "
                'Use Dense(1, "sigmoid") or Dense(2, "softmax"), and train it again.'
            )
        return Kind.ONE_CLASS
    if ending.activation == "linear" and loss.startswith(_REGRESSION_LOSSES):
        raise UserError(
            f"{model.name!r} was compiled with a regression loss, so its outputs may not be "
            "class scores. If they are, say so with kc.with_classes(model, names, from_logits=...)."
        )
    if width == 1:
        return Kind.YES_OR_NO
    independent = ending.activation == "sigmoid" or loss.startswith(("binary", "bce"))
    return Kind.SEVERAL_LABELS if independent else Kind.ONE_CLASS


def _two_classes(classes: Classes) -> Classes:
    """The no and the yes of a single score."""
    if len(classes) != 1:
        return classes
    if classes.names == ("0",):
        return Classes.named(range(2))
    return Classes.named(*([f"not {text}", text] for (text,) in (classes.names, classes.labels)))


def output_spec(model: keras.Model) -> OutputSpec:
    """The model's own record, or else what its last layers show. Unnamed classes are numbered."""
    ending = ending_of(model)
    if ending.named is not None and ending.named.spec:
        return ending.named.spec
    kind = _kind_of(model, ending)
    numbered = Classes.named(range(model.outputs[0].shape[-1]))
    classes = numbered if ending.named is None else ending.named.classes
    return OutputSpec(_two_classes(classes) if kind is Kind.YES_OR_NO else classes, kind)


def model_digest(model: keras.Model) -> str:
    """A name for all that the probabilities depend on: weights, temperature and preprocessing."""
    spec, temperature = image_spec(model), output_spec(model).temperature
    settings = np.array([*spec.mean, *spec.std, *spec.crop, spec.white_level, temperature], "<f4")
    digest = hashlib.sha256(settings.tobytes())
    for layer in sorted(all_layers(main_path(model)), key=lambda layer: layer.name):
        for weight in layer.weights:
            digest.update(weight.numpy().tobytes())
    return digest.hexdigest()[:16]


def class_names(model: keras.Model) -> list[str]:
    """The model's class names, in the order of its probabilities."""
    return list(output_spec(model).classes.names)


def with_classes(
    model: keras.Model,
    classes: Sequence[str],
    *,
    from_logits: bool | None = None,
    multi_label: bool | None = None,
) -> keras.Model:
    """Return a model with the same weights and outputs, whose classes have these names.

    The names survive `model.save()`. The two options are needed only where the model's last
    layers do not show them.

    Args:
        model: A classifier on one of our networks.
        classes: A name for each output. For a single output, the names for no and for yes.
        from_logits: Whether the outputs are logits, not probabilities.
        multi_label: Whether each output is a label of its own, so that several can be true.
    """
    ending, width = ending_of(model), model.outputs[0].shape[-1]
    named = Classes.named(classes)
    named = _two_classes(named) if width == 1 else named
    if isinstance(classes, str) or not len(set(named.names)) == len(named) == max(2, width):
        raise UserError(f"{model.name!r} needs {max(2, width)} different names; got {classes!r}.")
    if from_logits is None:
        spec, from_logits = replace(output_spec(model), classes=named), ending.gives_logits
    elif ending.activation in ("softmax", "sigmoid") and from_logits:
        raise UserError(f"{model.name!r} ends in a {ending.activation}, not in logits.")
    elif width == 1:
        spec = OutputSpec(named, Kind.YES_OR_NO)
    else:
        is_sigmoid = ending.activation == "sigmoid"
        spec = OutputSpec(named, Kind.SEVERAL_LABELS if is_sigmoid else Kind.ONE_CLASS)
    if multi_label is not None and width > 1 and multi_label != spec.several_labels:
        if ending.activation in ("softmax", "sigmoid"):
            raise UserError(f"multi_label={multi_label} does not fit a final {ending.activation}.")
        spec = OutputSpec(named, Kind.SEVERAL_LABELS if multi_label else Kind.ONE_CLASS)
    layer = ClassNames(bool(from_logits), **naming_config(spec))
    return model_like(model, model.inputs[0], layer(model.outputs[0]))
