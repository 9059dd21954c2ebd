"""Low-rank factorisation of VGG's dense layers, which hold nine tenths of its weights."""

import math

import keras
import numpy as np
import tensorflow as tf

from keras_convnets.core.errors import UserError
from keras_convnets.core.parallel import chunks
from keras_convnets.inference.predictors.base import batch_size
from keras_convnets.models.description import image_spec, output_spec
from keras_convnets.models.graph import Call, layers_before, model_like
from keras_convnets.models.layers.backend import Tensor
from keras_convnets.models.layers.initializers import KernelInitializer
from keras_convnets.models.rewrites import apply_with, copy_layer, rewrite
from keras_convnets.runtime.runner import Output, Runner

_TINY = 1e-12
_LAYERS = ("fc1", "fc2")
# fc1's rank, as shares of its width. fc2 takes twice that, since its factors are far smaller.
_RANK_SHARES = (1 / 32, 1 / 16, 3 / 32, 1 / 8, 3 / 16, 1 / 4, 5 / 16, 3 / 8, 1 / 2, 5 / 8)
_SHARE_OF_ACTIVATIONS = 1 / 3  # in choosing the directions; the weights alone decide the rest


def expected_loss(original: np.ndarray, changed: np.ndarray) -> float:
    """The points of top-1 lost, by a rule fitted on VGG16. It needs no labels.

    Answers change in proportion to the error in the logits, which is the root of the KL divergence.
    Counting changed answers on a hundred images instead varies tenfold by sample.
    """
    ratios = np.maximum(original, _TINY) / np.maximum(changed, _TINY)
    return 20 * math.sqrt(max(0, np.sum(original * np.log(ratios), axis=1).mean()))


def _directions(kernel: np.ndarray, inputs: np.ndarray, channels: int) -> tf.Tensor:
    """The directions in which the layer's output varies, strongest first.

    A hundred images cannot give the covariance of 25,088 inputs. They do give that of a flattened
    map's channels, and that of its positions, whose product stands for it.
    """
    covariance = kernel.T @ kernel
    if channels < len(kernel):
        maps = (inputs - inputs.mean(0)).reshape(len(inputs), -1, channels)
        by_channel = np.tensordot(maps, maps, ((0, 1), (0, 1)))
        by_position = np.tensordot(maps, maps, ((0, 2), (0, 2)))
        weighted = np.tensordot(by_position, by_channel @ kernel.reshape(*maps.shape[1:], -1), 1)
        real = kernel.T @ weighted.reshape(kernel.shape)
        real *= np.trace(covariance) / max(np.trace(real), _TINY)
        covariance += _SHARE_OF_ACTIVATIONS * (real - covariance)
    return tf.constant(np.linalg.eigh(covariance)[1][:, ::-1])


def _factorised(
    model: keras.Model, directions: dict[str, tf.Tensor], means: dict[str, np.ndarray], rank: int
) -> keras.Model:
    def rule(call: Call) -> Tensor:
        layer = call.layer
        own_rank = 2 * rank if layer.name == "fc2" else rank
        if layer.name not in directions or (layer.name == "fc2" and 2 * own_rank >= layer.units):
            return copy_layer(call)
        # The strongest directions would otherwise take all of int8's range between the two factors.
        rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(own_rank, own_rank)))[0]
        basis, kernel = directions[layer.name][:, :own_rank] @ rotation, layer.kernel.value
        narrow = keras.layers.Dense(
            own_rank, kernel_initializer=KernelInitializer(), name=f"{layer.name}_low_rank"
        )
        # Centring on the average input keeps its answer exact, and suits int8's range too.
        average = means[layer.name][None] @ kernel
        x = apply_with(narrow, call, [kernel @ basis, -average @ basis])
        return copy_layer(Call(layer, (x,), {}), [tf.transpose(basis), layer.bias + average[0]])

    return rewrite(model, rule)


def compress(model: keras.Model, images: np.ndarray, budget: float) -> tuple[keras.Model, int]:
    """Return the model at the lowest rank that is within `budget`, and that rank."""
    dense = [x for x in model.layers if x.name in _LAYERS and isinstance(x, keras.layers.Dense)]
    if not dense:
        raise UserError(f"{model.name} has no wide dense layers, so there is nothing to compress.")
    feeders = {layer.name: next(layers_before(layer.input)).name for layer in dense}
    taps = Runner(model, list(feeders.values()), frozen=True)
    views = [*images, *images[:, :, ::-1]]
    batches = [taps(np.stack(batch)) for batch in chunks(views, batch_size(image_spec(model)))]
    inputs = {
        name: np.concatenate([batch[feeder] for batch in batches])
        for name, feeder in feeders.items()
    }
    means = {name: values.mean(0) for name, values in inputs.items()}
    directions = {}
    for layer in dense:
        feeder = model.get_layer(feeders[layer.name])  # a Flatten's input still has channels
        channels = (feeder if isinstance(feeder, keras.layers.Flatten) else layer).input.shape[-1]
        directions[layer.name] = _directions(layer.kernel.numpy(), inputs[layer.name], channels)
    head = model_like(model, dense[0].input, model.outputs[0])

    def probabilities(candidate: keras.Model) -> np.ndarray:
        runner = Runner(candidate, [Output.PROBABILITIES])
        yes = runner.on_tensors(tf.constant(inputs[dense[0].name]))[Output.PROBABILITIES].numpy()
        # Each of several labels is a choice of its own, between yes and no.
        return np.hstack([yes, 1 - yes]) if output_spec(model).several_labels else yes

    original = probabilities(head)
    for share in _RANK_SHARES:
        rank = max(1, round(share * dense[0].units))
        loss = expected_loss(original, probabilities(_factorised(head, directions, means, rank)))
        if loss <= budget:
            return _factorised(model, directions, means, rank), rank
    raise UserError(
        f"Even at rank {rank}, compression would cost about {loss:.2f} points of top-1, over the "
        f"budget of {budget:g}. Raise the budget, or export without compressing."
    )
