"""The teacher's features, and the short vectors that join them with our own network's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import safetensors.numpy

from keras_convnets.data.bursts import sketch
from keras_convnets.data.images.image_set import Framing, PixelCache
from keras_convnets.data.images.survey import Checked
from keras_convnets.features import dinov2
from keras_convnets.features.blocks import Block
from keras_convnets.features.cache import EmbeddingCache
from keras_convnets.features.embedding import Embedder, FeatureStore
from keras_convnets.features.scaled import ScaledFeatures
from keras_convnets.features.views import View, ViewPlan
from keras_convnets.heads.ridge import in_chunks
from keras_convnets.heads.scaling import Segment
from keras_convnets.models.pretrained.catalog import TEACHER
from keras_convnets.models.pretrained.download import fetch
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runtime.batching import Forward
from keras_convnets.runtime.replicas import Replicas

_TEACHERS_WEIGHT = 1.5  # in a vector's squared length, beside 1 for our own network


def teacher_embedder(recipe: Recipe, white_level: int, replicas: Replicas) -> Embedder | None:
    """For one view of each image. The weights are fetched only if an image is not in the cache."""
    if recipe.teacher == "none":
        return None
    name, spec = TEACHER.network, replace(dinov2.SPEC, white_level=white_level)
    block = Block(layers={name: (2 * dinov2.WIDTH,)}, segments=[Segment(dinov2.WIDTH, 0.5)] * 2)
    plan = ViewPlan([View()], recipe.distortions, recipe.seed)

    def make_forward(_layers: list[str]) -> Forward:
        embed = dinov2.embedder(safetensors.numpy.load_file(fetch(TEACHER)), recipe.precision)
        return replicas.gathering(lambda images: {name: embed(images)})

    cache = EmbeddingCache(
        recipe.embedding_cache_gb, repr((TEACHER.digest, spec, recipe.precision))
    )
    store = FeatureStore({name: block}, plan, recipe.feature_memory_gb)
    return Embedder(store, make_forward, PixelCache(Framing(spec), 0), cache, replicas)


def joint_vectors(own: Embedder, teacher: Embedder | None, images: Sequence[Checked]) -> np.ndarray:
    """(images, features) of embedded images as they are, centred and scaled among themselves."""

    def shortened(store: FeatureStore) -> np.ndarray:
        features = ScaledFeatures.fit(store, images)
        return np.vstack([sketch(features[0, rows]) for rows in in_chunks(np.arange(len(images)))])

    if not teacher:
        return shortened(own.store)
    return np.hstack([shortened(own.store), _TEACHERS_WEIGHT**0.5 * shortened(teacher.store)])
