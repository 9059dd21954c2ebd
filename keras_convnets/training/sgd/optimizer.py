"""SGD and AdamW as one fused kernel per variable, applied by each replica to its own copy.

Keras' optimisers clip before replicas' gradients are summed, decay SGD's weights outside its
momentum, and pass over each weight several times. This class still is one, so that callbacks
can read and set its `learning_rate`.
"""

from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_convnets.recipes.schema import Recipe

_ADAM_BETA2 = 0.999
_ADAM_EPSILON = 1e-8


class RecipeOptimizer(keras.optimizers.Optimizer):
    def __init__(self, recipe: Recipe, model: keras.Model) -> None:
        super().__init__(learning_rate=recipe.learning_rate, name=recipe.optimizer)
        self._recipe = recipe
        trained = model.trainable_weights
        self.build(trained)
        self._decays = [recipe.weight_decay if w.name == "kernel" else 0.0 for w in trained]
        self.targets = trained
        self.momenta = self._slots("momentum", True)
        self.squares = self._slots("square", recipe.optimizer == "adamw")
        self.averages = self._slots("average", bool(recipe.averaging))

    def _slots(self, name: str, needed: bool) -> list[keras.Variable]:
        return [self.add_variable_from_reference(weight, name) for weight in self.targets if needed]

    def step(self, gradients: Sequence[tf.Tensor], factor: tf.Tensor, number: tf.Tensor) -> None:
        """Apply gradients already summed over the replicas. Steps are numbered from 1."""
        recipe, rate = self._recipe, self.learning_rate * factor
        if recipe.optimizer == "sgd":  # the gradient of the papers' L2 penalty
            terms = zip(gradients, self._decays, self.targets, strict=True)
            gradients = [g + decay * weight.value if decay else g for g, decay, weight in terms]
        if recipe.clip_norm:
            gradients, _ = tf.clip_by_global_norm(gradients, recipe.clip_norm)
        for index, gradient in enumerate(gradients):
            self._update(index, gradient, rate, number)
        if self.averages:
            # A short memory at first, so that the average soon forgets the random start.
            kept = tf.minimum(recipe.averaging, (number - 1) / (number + 8))
            for average, weight in zip(self.averages, self.targets, strict=True):
                _subtract(average, 1 - kept, average.value - weight.value)

    def _update(self, index: int, gradient: tf.Tensor, rate: tf.Tensor, number: tf.Tensor) -> None:
        weight, momentum = self.targets[index], self._recipe.momentum
        if not self.squares:
            tf.raw_ops.ResourceApplyKerasMomentum(
                var=weight.handle,
                accum=self.momenta[index].handle,
                lr=rate,
                grad=gradient,
                momentum=momentum,
            )
            return
        if self._decays[index]:
            _subtract(weight, rate * self._decays[index], weight.value)
        tf.raw_ops.ResourceApplyAdam(
            var=weight.handle,
            m=self.momenta[index].handle,
            v=self.squares[index].handle,
            beta1_power=momentum**number,
            beta2_power=_ADAM_BETA2**number,
            lr=rate,
            beta1=momentum,
            beta2=_ADAM_BETA2,
            epsilon=_ADAM_EPSILON,
            grad=gradient,
        )

    def swap_averages(self) -> None:
        for average, weight in zip(self.averages, self.targets, strict=False):
            averaged = average.numpy()
            average.assign(weight.numpy())
            weight.assign(averaged)


def _subtract(variable: keras.Variable, factor: tf.Tensor, delta: tf.Tensor) -> None:
    tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=factor, delta=delta)
