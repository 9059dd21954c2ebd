"""The custom layers that saved models refer to.

Their registered names and config keys are part of the saved format. Importing this package
registers them all.
"""

from . import dropout, initializers, inputs, normalization, pooling, scores  # noqa: F401
