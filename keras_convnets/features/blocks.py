"""The named blocks that an image's features come in. Each is cached and scaled on its own."""

from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf

from keras_convnets.core.architectures import Architecture
from keras_convnets.heads.scaling import Segment
from keras_convnets.models import stage_head

# The head on every stage reads these three, in this order.
COVARIANCES, EARLY_STAGES, LAST_STAGE = "covariances", "early stages", "last stage"
MAPS = "maps"  # what fine-tuning starts from

# Each statistic's share of an embedding's squared length, spread evenly over its layers.
_MEAN_SHARE, _MAX_SHARE, _COVARIANCE_SHARE = 0.28, 0.14, 0.58


@dataclass
class Block:
    """Some layers' outputs for one view of one image, joined along their last axis."""

    dtype: np.dtype = np.dtype(np.float16)  # noqa: RUF009 - pooled features are at most 1
    layers: dict[str, tuple[int, ...]] = field(default_factory=dict)  # with their shapes
    segments: list[Segment] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.layers.values())
        return *shapes[0][:-1], sum(shape[-1] for shape in shapes)


def pooled_blocks(model: keras.Model, architecture: Architecture) -> dict[str, Block]:
    """For a model that has the head on every stage."""
    blocks, taps = (
        {name: Block() for name in (COVARIANCES, EARLY_STAGES, LAST_STAGE)},
        architecture.taps,
    )
    for layer, tap in stage_head.pool_names(architecture).items():
        (width,) = model.get_layer(layer).output.shape[1:]
        if layer == stage_head.pool_name(tap):
            is_last = taps.index(tap) >= taps.index(architecture.novelty_from)
            block = blocks[LAST_STAGE if is_last else EARLY_STAGES]
            block.segments += [
                Segment(width // 2, x / len(taps)) for x in (_MEAN_SHARE, _MAX_SHARE)
            ]
        else:
            block = blocks[COVARIANCES]
            block.segments.append(Segment(width, _COVARIANCE_SHARE / len(architecture.covariances)))
        block.layers[layer] = (width,)
    return blocks


def map_block(model: keras.Model, layer: str, precision: str) -> Block:
    dtype = np.dtype(tf.as_dtype(precision).as_numpy_dtype)
    return Block(dtype, {layer: model.get_layer(layer).output.shape[1:]})
