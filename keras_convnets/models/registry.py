"""The networks' builders, by the names that the command line and recipes use."""

from collections.abc import Callable
from functools import partial

import keras

from keras_convnets.core.architectures import ARCHITECTURES
from keras_convnets.models.googlenet import GoogLeNet
from keras_convnets.models.vgg import VGG

_FAMILIES: dict[str, Callable[..., keras.Model]] = {"googlenet": GoogLeNet, "vgg": VGG}

BUILDERS: dict[str, Callable[..., keras.Model]] = {
    name: partial(_FAMILIES[network.family], **network.options)
    for name, network in ARCHITECTURES.items()
}
