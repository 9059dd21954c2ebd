"""The head on every stage: many layers' maps, each pooled, side by side and standardised.

Shallow layers see texture and colour, which the last ones have learned to ignore. The features
are laid out so that the parts which are used on their own are at the end:

    | covariances | means and maxima of stage 1 | ... | means and maxima of the last stage |
"""

import keras
import numpy as np

from keras_convnets.core.architectures import STAGE_HEAD_PREFIX, Architecture
from keras_convnets.models.layers.backend import Tensor
from keras_convnets.models.layers.normalization import Standardize
from keras_convnets.models.layers.pooling import CovariancePool, MeanMaxPool

STANDARDIZED_LAYER = f"{STAGE_HEAD_PREFIX}standardized"


def is_part(layer_name: str) -> bool:
    return layer_name.startswith(STAGE_HEAD_PREFIX)


def pool_name(tap: str) -> str:
    return f"{STAGE_HEAD_PREFIX}{tap}_pool"


def covariance_name(tap: str) -> str:
    return f"{STAGE_HEAD_PREFIX}{tap}_covariance"


def pool_names(architecture: Architecture) -> dict[str, str]:
    """Each pooling layer, in the features' order, with the tap that it reads."""
    return {
        **{covariance_name(tap): tap for tap in architecture.covariances},
        **{pool_name(tap): tap for tap in architecture.taps},
    }


def pool_stages(body: keras.Model, architecture: Architecture) -> Tensor:
    """The (batch, features) embedding of a network's convolutional part."""
    pooled = []
    for name, tap in pool_names(architecture).items():
        maps = body.get_layer(tap).output
        if name == pool_name(tap):
            pooled.append(MeanMaxPool(name=name)(maps))
        else:
            rank = min(architecture.covariance_rank, maps.shape[-1] // 4)
            pooled.append(CovariancePool(rank, name=name)(maps))
    return Standardize(name=STANDARDIZED_LAYER)(pooled)


def set_projections(network: keras.Model, architecture: Architecture) -> None:
    """Project each covariance on the channel directions that the next layers read most.

    This beat both random directions and the data's own principal ones. It also depends on the
    weights alone, so an image's embedding can be kept when the data set changes.
    """
    for tap, readers in architecture.covariances.items():
        kernels = [network.get_layer(name).get_weights()[0] for name in readers]
        by_channel = np.hstack([np.moveaxis(k, 2, 0).reshape(k.shape[2], -1) for k in kernels])
        pool = network.get_layer(covariance_name(tap))
        strongest = np.linalg.eigh(by_channel @ by_channel.T)[1][:, -pool.rank :]
        # An eigenvector's sign is arbitrary, and must not depend on the machine.
        pool.projection.assign(strongest * np.where(strongest.sum(0) < 0, -1, 1))
