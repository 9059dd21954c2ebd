"""The networks by the names that the command line and recipes use."""

from collections.abc import Callable
from functools import partial

import keras

from keras_convnets.models import googlenet, vgg

BUILDERS: dict[str, Callable[..., keras.Model]] = {
    **{name: partial(googlenet.GoogLeNet, variant=v) for v, name in googlenet.NAMES.items()},
    **{
        name + suffix: partial(vgg.VGG, config, batch_norm=bool(suffix))
        for config, name in vgg.NAMES.items()
        for suffix in ("", "-bn")
    },
}


def is_vgg(network: str) -> bool:
    return network.startswith("vgg")


def last_stage_input(network: str) -> str:
    """The layer whose output feeds the last stage, which fine-tuning trains."""
    return "block4_pool" if is_vgg(network) else "pool4"
