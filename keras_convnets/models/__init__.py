"""The networks, as flat functional Keras models."""

# This registers with Keras every class that a saved model may name.
from keras_convnets.models import auxiliary, layers  # noqa: F401
