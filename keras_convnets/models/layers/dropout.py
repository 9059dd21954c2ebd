"""Dropout for several replicas."""

import keras

from keras_convnets.models.layers.backend import Tensor, register, replica_count, tf


@register
class ReplicaDropout(keras.layers.Dropout):
    """Dropout that draws another mask on each replica; Keras' own draws the same."""

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        if not (training and self.rate > 0 and replica_count() > 1):
            return super().call(x, training=training)
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        seed = tf.random.fold_in(self.seed_generator.next(), replica)
        return tf.nn.experimental.stateless_dropout(x, self.rate, seed)
