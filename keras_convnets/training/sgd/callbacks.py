"""Users' Keras callbacks, which expect to be called by `Model.fit`."""

from collections.abc import Sequence

import keras
import numpy as np

from keras_convnets.models.graph import main_path

KerasCallbacks = Sequence[keras.callbacks.Callback]


class Callbacks(keras.callbacks.CallbackList):
    def __init__(
        self,
        callbacks: KerasCallbacks,
        inference_model: keras.Model,
        optimizer: keras.optimizers.Optimizer,
        epochs: int,
        steps: int,
    ) -> None:
        # A second wrapper around the same layers, so that the optimiser stays out of our file.
        model = main_path(inference_model)
        model.optimizer, model.stop_training = optimizer, False
        super().__init__(list(callbacks), model=model, epochs=epochs, steps=steps, verbose=0)

    @property
    def want_to_stop(self) -> bool:
        return bool(self.model.stop_training)

    def finish(self, logs: dict[str, float]) -> bool:
        """End the training. Return whether a callback has chosen the model's final weights."""
        before = self.model.get_weights() if self.callbacks else []
        self.on_train_end(logs)
        restores = any(
            getattr(c, "restore_best_weights", False) and c.best_weights for c in self.callbacks
        )
        return restores or not all(map(np.array_equal, before, self.model.weights, strict=False))
