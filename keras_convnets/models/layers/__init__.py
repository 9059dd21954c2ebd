"""The custom layers that saved models refer to.

Their registered names and config keys are part of the saved format. Importing this package
registers them all.
"""

from keras_convnets.models.layers import (
    dropout,
    initializers,
    inputs,
    normalization,
    pooling,
    scores,
)

__all__ = ["dropout", "initializers", "inputs", "normalization", "pooling", "scores"]
