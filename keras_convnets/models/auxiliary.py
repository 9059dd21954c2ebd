"""A model with auxiliary heads that trains on plain (image, label) data."""

from typing import Any

import keras

from keras_convnets.models.layers.backend import Tensor, register

AUX_LOSS_WEIGHT = 0.3


def head_weights(model: keras.Model) -> list[float]:
    return [1.0] + [AUX_LOSS_WEIGHT] * (len(model.outputs) - 1)


def _for_one_output(metrics: Any) -> bool:
    return isinstance(metrics, list | tuple) and not any(map(keras.tree.is_nested, metrics))


@register
class AuxiliaryModel(keras.Model):
    """Gives one loss and one set of labels to every head, and a flat metric list to the first.

    Losses, weights, metrics and labels given per output work as in any Keras model.
    """

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        **options: Any,
    ) -> None:
        if loss is not None and not keras.tree.is_nested(loss):
            loss = [loss] * len(self.outputs)
        if loss_weights is None:
            loss_weights = head_weights(self)
            if isinstance(loss, dict):
                by_name = dict(zip(self.output_names, loss_weights, strict=True))
                loss_weights = {name: by_name[name] for name in loss}
        metrics, weighted_metrics = (
            {self.output_names[0]: list(given)} if _for_one_output(given) else given
            for given in (metrics, weighted_metrics)
        )
        super().compile(optimizer, loss, loss_weights, metrics, weighted_metrics, **options)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Keras leaves a loaded model uncompiled if its class has a `compile` of its own."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def _per_head(self, value: Tensor) -> Any:
        if isinstance(value, dict):
            return [value.get(name) for name in self.output_names]
        return (
            value if value is None or keras.tree.is_nested(value) else [value] * len(self.outputs)
        )

    def compute_loss(
        self,
        x: Tensor = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        labels, weights = self._per_head(y), self._per_head(sample_weight)
        return super().compute_loss(x, labels, y_pred, weights, training)

    def compute_metrics(
        self, x: Tensor, y: Tensor, y_pred: Tensor, sample_weight: Tensor = None
    ) -> dict[str, Tensor]:
        return super().compute_metrics(x, self._per_head(y), y_pred, self._per_head(sample_weight))

    def get_metrics_result(self) -> dict[str, Tensor]:
        """Also report `predictions_accuracy` as `accuracy`, the name that callbacks watch."""
        results = super().get_metrics_result()
        prefix = f"{self.output_names[0]}_"
        plain = {name.removeprefix(prefix): value for name, value in results.items()}
        return {**plain, **results}
