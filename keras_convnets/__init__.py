"""GoogLeNet and VGG, complete: the papers' networks, recipes and test protocols."""

import lazy_loader
import wrapt

__version__ = "0.4.0"

# The public names are in `__init__.pyi`. Each is imported on first use, so that a program that
# only runs an ONNX or TFLite file never loads TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


@wrapt.when_imported("keras")
def _prepare_keras(_keras: object) -> None:
    """`keras.saving.load_model` must know our layers, whichever package is imported first."""
    from keras_convnets.runtime.cpu import reuse_tensor_memory

    reuse_tensor_memory()
    import keras_convnets.models  # noqa: F401
