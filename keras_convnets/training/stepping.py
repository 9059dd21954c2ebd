"""The objective and the distributed training step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_convnets.models.auxiliary import head_weights
from keras_convnets.training.batches import Part
from keras_convnets.training.optimizer import RecipeOptimizer
from keras_convnets.training.recipe import Recipe
from keras_convnets.training.replicas import Replicas


class StepResult(NamedTuple):
    loss: float
    accuracy: float
    applied: bool  # false when float16 gradients overflowed


class Stepper:
    def __init__(self, model: keras.Model, recipe: Recipe, replicas: Replicas) -> None:
        self._model, self._recipe, self._replicas = model, recipe, replicas
        with replicas.strategy.scope():
            self.optimizer = RecipeOptimizer(recipe, model)
        # XLA is slower on CPUs, and cannot hold batch norm's sums across replicas.
        compiled = recipe.xla and replicas.is_one_gpu
        self._sums = tf.function(self._part_sums, jit_compile=True) if compiled else self._part_sums
        self._accumulate_everywhere = self._on_replicas(self._accumulate)
        self._finish_everywhere = self._on_replicas(self._finish)
        self._observe_everywhere = self._on_replicas(self._observe)
        self._norms = [x for x in model.layers if isinstance(x, keras.layers.BatchNormalization)]

    def _on_replicas(self, function: Any) -> Any:
        # Converting Keras' Python control flow would only lengthen the first step.
        plain = tf.autograph.experimental.do_not_convert(lambda *args: function(*args))
        return tf.function(lambda *args: self._replicas.strategy.run(plain, args), autograph=False)

    def state(self) -> dict[str, keras.Variable]:
        """Every variable that a resumed run needs, dropout's seeds included."""
        owners = [*self._model.layers, self.optimizer]
        return {f"{o.name}/{i}": v for o in owners for i, v in enumerate(o.variables)}

    def step(
        self, batch: Sequence[Sequence[Part]], factor: float, number: int, loss_scale: float
    ) -> StepResult:
        """One update, from each accumulation step's parts."""
        scalars = tf.constant([loss_scale, factor, number], tf.float32)
        sums = None
        for parts in batch[:-1]:
            sums = self._accumulate_everywhere(self._replicas.distribute(parts), sums, scalars)
        result = self._finish_everywhere(self._replicas.distribute(batch[-1]), sums, scalars)
        loss, accuracy, applied = self._replicas.strategy.experimental_local_results(result)[
            0
        ].numpy()
        return StepResult(float(loss), float(accuracy), bool(applied))

    def _part_sums(self, part: Part, loss_scale: tf.Tensor) -> list[tf.Tensor]:
        """This part's share of the batch's loss, accuracy and gradients."""
        recipe, classes = self._recipe, self._model.outputs[0].shape[-1]
        inputs, targets = part.inputs, tf.one_hot(part.labels, classes)
        if recipe.mixup:
            inputs, targets = (_mixed(x, part.own_share) for x in (inputs, targets))
        smoothed = targets * (1 - recipe.label_smoothing) + recipe.label_smoothing / classes
        with tf.GradientTape() as tape:
            heads = tf.nest.flatten(self._model(inputs, training=True))
            loss = tf.add_n(
                [
                    -weight
                    / recipe.batch_size
                    * tf.reduce_sum(smoothed * tf.nn.log_softmax(logits))
                    for weight, logits in zip(head_weights(self._model), heads, strict=True)
                ]
            )
        variables = [weight.value for weight in self._model.trainable_weights]
        gradients = tape.gradient(loss, variables, output_gradients=loss_scale)
        right = tf.reduce_sum(targets * tf.one_hot(tf.argmax(heads[0], 1), classes))
        return [loss, right / recipe.batch_size, *gradients]

    def _accumulate(
        self, part: Part, sums: list[tf.Tensor] | None, scalars: tf.Tensor
    ) -> list[tf.Tensor]:
        new = self._sums(part, scalars[0])
        return new if sums is None else [a + b for a, b in zip(sums, new, strict=True)]

    def _finish(self, part: Part, sums: list[tf.Tensor] | None, scalars: tf.Tensor) -> tf.Tensor:
        loss_scale, factor, number = tf.unstack(scalars)
        sums = self._accumulate(part, sums, scalars)
        if self._replicas.count > 1:
            sums = tf.distribute.get_replica_context().all_reduce("sum", sums)
        loss, accuracy, *gradients = sums
        applied = True
        if self._recipe.precision == "float16":
            gradients = [gradient / loss_scale for gradient in gradients]
            applied = tf.math.is_finite(tf.linalg.global_norm(gradients))
            tf.cond(applied, lambda: self.optimizer.step(gradients, factor, number), lambda: None)
        else:
            self.optimizer.step(gradients, factor, number)
        return tf.stack([loss, accuracy, tf.cast(applied, tf.float32)])

    def _observe(self, part: Part) -> None:
        """Set the moving statistics to this batch's."""
        momenta = [norm.momentum for norm in self._norms]
        for norm in self._norms:
            norm.momentum = 0.0
        self._model(part.inputs, training=True)
        for norm, momentum in zip(self._norms, momenta, strict=True):
            norm.momentum = momentum

    @contextmanager
    def averaged(self, batches: Iterable[Sequence[Sequence[Part]]]) -> Iterator[None]:
        """Put the Polyak average in place, with batch-norm statistics measured for it."""
        if not self._recipe.averaging:
            yield
            return
        others = [(variable, variable.numpy()) for variable in self._model.non_trainable_variables]
        self.optimizer.swap_averages()
        statistics = [v for norm in self._norms for v in (norm.moving_mean, norm.moving_variance)]
        seen = []
        for batch in batches if statistics else ():
            self._observe_everywhere(self._replicas.distribute(batch[0]))
            seen.append([variable.numpy() for variable in statistics])
        for variable, *values in zip(statistics, *seen, strict=True):
            variable.assign(np.mean(values, axis=0))
        yield
        self.optimizer.swap_averages()
        for variable, value in others:
            variable.assign(value)


def _mixed(x: tf.Tensor, own_share: tf.Tensor) -> tf.Tensor:
    x = tf.cast(x, tf.float32)
    own_share = tf.reshape(own_share, [-1] + [1] * (x.shape.rank - 1))
    return own_share * x + (1 - own_share) * tf.roll(x, 1, axis=0)
