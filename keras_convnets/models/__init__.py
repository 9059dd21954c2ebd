"""The networks, as flat functional Keras models."""

# These register with Keras every class that a saved model may name.
from . import auxiliary  # noqa: F401
from .layers import dropout, initializers, inputs, normalization, pooling, scores  # noqa: F401
