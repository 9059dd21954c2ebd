"""What all our layers need to know about Keras' back end."""

from collections.abc import Callable
from typing import Any

import keras

from keras_convnets.core.errors import UserError

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
if ON_TENSORFLOW:
    import tensorflow as tf
else:
    tf = None

Tensor = Any  # a symbolic or back-end tensor
Shape = tuple[int | None, ...]
Convolve = Callable[..., Tensor]  # as `ops.conv`; the runtime may pass a quicker one

register = keras.saving.register_keras_serializable(package="keras_convnets")


def require_tensorflow() -> None:
    if not ON_TENSORFLOW:
        raise UserError(
            "Only the builders and rewrites run on other Keras back ends. For training, "
            "prediction and export, set KERAS_BACKEND=tensorflow."
        )


def replica_count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync if ON_TENSORFLOW else 1
