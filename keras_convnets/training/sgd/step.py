"""The distributed training step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_convnets.models.auxiliary import head_weights
from keras_convnets.models.graph import walk
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runtime.kernels import run_for_training
from keras_convnets.runtime.onednn import borrowed_kernels
from keras_convnets.runtime.replicas import Replicas
from keras_convnets.runtime.runner import pixels_as_floats
from keras_convnets.runtime.stalls import with_min_batch
from keras_convnets.training.sgd.objective import Batch, Objective, mixed
from keras_convnets.training.sgd.optimizer import RecipeOptimizer


class StepResult(NamedTuple):
    loss: float
    accuracy: float
    applied: bool  # false when float16 gradients overflowed


class Stepper:
    def __init__(
        self, model: keras.Model, objective: Objective, recipe: Recipe, replicas: Replicas
    ) -> None:
        self._model, self._objective = model, objective
        self._recipe, self._replicas = recipe, replicas
        with replicas.strategy.scope():
            self.optimizer = RecipeOptimizer(recipe, model)
        # XLA is slower on CPUs, and cannot hold batch norm's sums across replicas.
        self._compiled = recipe.xla and replicas.is_one_gpu
        self._sums = (
            tf.function(self._batch_sums, jit_compile=True) if self._compiled else self._batch_sums
        )
        self._accumulate_everywhere = self._on_replicas(self._accumulate)
        self._finish_everywhere = self._on_replicas(self._finish)
        self._observe_everywhere = self._on_replicas(self._observe)
        self._norms = [x for x in model.layers if isinstance(x, keras.layers.BatchNormalization)]

    def _on_replicas(self, function: Any) -> Any:
        # Converting Keras' Python control flow would only lengthen the first step.
        plain = tf.autograph.experimental.do_not_convert(lambda *args: function(*args))

        def run(*args: Any) -> Any:
            return self._replicas.strategy.run(plain, args)

        return tf.function(run if self._compiled else borrowed_kernels()(run), autograph=False)

    def variables(self) -> dict[str, keras.Variable]:
        """Every variable that a resumed run needs, dropout's seeds included."""
        owners = [*self._model.layers, self.optimizer]
        return {f"{o.name}/{i}": v for o in owners for i, v in enumerate(o.variables)}

    def step(
        self, passes: Sequence[Sequence[Batch]], factor: float, number: int, loss_scale: float
    ) -> StepResult:
        """One update, from each accumulation step's batches. `factor` multiplies the rate."""
        scalars = tf.constant([loss_scale, factor, number], tf.float32)
        sums = None
        for batches in passes[:-1]:
            sums = self._accumulate_everywhere(self._replicas.distribute(batches), sums, scalars)
        result = self._finish_everywhere(self._replicas.distribute(passes[-1]), sums, scalars)
        first, *_ = self._replicas.strategy.experimental_local_results(result)
        loss, accuracy, applied = first.numpy()
        return StepResult(float(loss), float(accuracy), bool(applied))

    def _batch_sums(self, batch: Batch, loss_scale: tf.Tensor) -> list[tf.Tensor]:
        """This batch's share of the step's loss, accuracy and gradients."""
        size = self._recipe.batch_size
        batch = mixed(batch) if self._recipe.mixup else batch
        with tf.GradientTape() as tape:
            inputs = tf.nest.map_structure(pixels_as_floats, batch.inputs)
            outputs = with_min_batch(lambda x: walk(self._model, x, run_for_training), inputs)
            heads = tf.nest.flatten(outputs)
            losses = self._objective.training_losses(
                heads, head_weights(self._model), batch.targets
            )
            loss = tf.reduce_sum(losses) / size
        variables = [weight.value for weight in self._model.trainable_weights]
        gradients = tape.gradient(loss, variables, output_gradients=loss_scale)
        right = tf.reduce_sum(self._objective.hits(heads[0], batch.targets))
        return [loss, right / size, *gradients]

    def _accumulate(
        self, batch: Batch, sums: list[tf.Tensor] | None, scalars: tf.Tensor
    ) -> list[tf.Tensor]:
        new = self._sums(batch, scalars[0])
        return new if sums is None else [a + b for a, b in zip(sums, new, strict=True)]

    def _finish(self, batch: Batch, sums: list[tf.Tensor] | None, scalars: tf.Tensor) -> tf.Tensor:
        loss_scale, factor, number = tf.unstack(scalars)
        sums = self._accumulate(batch, sums, scalars)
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

    def _observe(self, batch: Batch) -> None:
        """Set the moving statistics to this batch's."""
        momenta = [norm.momentum for norm in self._norms]
        for norm in self._norms:
            norm.momentum = 0.0
        with_min_batch(lambda x: self._model(x, training=True), batch.inputs)
        for norm, momentum in zip(self._norms, momenta, strict=True):
            norm.momentum = momentum

    @contextmanager
    def averaged(self, batches: Iterable[Sequence[Sequence[Batch]]]) -> Iterator[None]:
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
