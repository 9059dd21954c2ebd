"""Choosing a `tf.distribute` strategy, and moving arrays to and from its replicas."""

import json
import os
import zlib
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_convnets.core.errors import UserError
from keras_convnets.core.parallel import thread_count
from keras_convnets.models.layers.backend import require_tensorflow
from keras_convnets.runtime.hardware import take_gpu_memory_as_needed
from keras_convnets.runtime.onednn import borrowed_kernels
from keras_convnets.runtime.signals import reclaim_sigterm


def choose_strategy(
    devices: int | None = None, strategy: tf.distribute.Strategy | None = None
) -> tf.distribute.Strategy:
    """The user's strategy; else all workers in TF_CONFIG; else this machine's GPUs, or its CPU."""
    require_tensorflow()
    if strategy is not None:
        if devices is not None:
            raise UserError("Pass either devices or strategy, not both.")
        return strategy
    if devices is not None and devices < 1:
        raise UserError(f"devices must be 1 or more; got {devices}.")
    take_gpu_memory_as_needed()
    if _cluster_size() > 1:
        return _multi_worker_strategy(devices)
    return _mirrored_strategy(tuple(_local_devices(devices)))


@cache  # a second strategy would reuse the first one's collective keys, for other shapes
def _mirrored_strategy(devices: tuple[str, ...]) -> tf.distribute.Strategy:
    return tf.distribute.MirroredStrategy(devices)


def _cluster_size() -> int:
    try:
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
        return sum(map(len, cluster.values()))
    except (ValueError, AttributeError, TypeError) as error:
        raise UserError(f"TF_CONFIG is not a JSON cluster description: {error}") from error


@cache  # a process can join its cluster only once
def _multi_worker_strategy(devices: int | None) -> tf.distribute.Strategy:
    if devices not in (None, 1) or (devices and tf.config.get_visible_devices("GPU")):
        raise UserError("With TF_CONFIG, choose each worker's GPUs with CUDA_VISIBLE_DEVICES.")
    try:
        return tf.distribute.MultiWorkerMirroredStrategy()
    except RuntimeError as error:
        raise UserError(
            "TensorFlow has already started, so it cannot join the cluster. Create "
            "tf.distribute.MultiWorkerMirroredStrategy() first, and pass it as strategy."
        ) from error


def _local_devices(count: int | None) -> list[str]:
    gpus = tf.config.get_visible_devices("GPU")
    if gpus:
        names = [device.name for device in tf.config.list_logical_devices("GPU")]
        if count and count > len(names):
            raise UserError(f"{count} devices were asked for, but there are {len(names)} GPUs.")
        return names[:count]
    cpu, count = tf.config.list_physical_devices("CPU")[0], count or 1
    if count > len(tf.config.get_logical_device_configuration(cpu) or [cpu]):
        try:
            tf.config.set_logical_device_configuration(
                cpu, [tf.config.LogicalDeviceConfiguration()] * count
            )
        except RuntimeError as error:
            raise UserError(
                f"TensorFlow has already started with fewer than {count} CPU devices. "
                "Train before building or loading any model, or in a new process."
            ) from error
    return [f"/cpu:{index}" for index in range(count)]


class Replicas:
    """This process's view of a strategy."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        supported = (
            tf.distribute.MirroredStrategy,
            tf.distribute.MultiWorkerMirroredStrategy,
            tf.distribute.OneDeviceStrategy,
        )
        if not (isinstance(strategy, supported) or strategy.num_replicas_in_sync == 1):
            raise UserError(
                f"{type(strategy).__name__} is not supported. Use MirroredStrategy, "
                "MultiWorkerMirroredStrategy or OneDeviceStrategy."
            )
        self.strategy = strategy
        self.count: int = strategy.num_replicas_in_sync
        own = strategy.experimental_local_results(self._distribute(lambda replica: replica))
        self.local_ids = [int(replica) for replica in own]
        self.has_remote = len(self.local_ids) < self.count
        self.input_threads = thread_count(len(self.local_ids))
        if self.has_remote:
            reclaim_sigterm()

    @cached_property
    def is_one_gpu(self) -> bool:
        with self.strategy.scope():
            return self.count == 1 and "GPU" in tf.Variable(0.0).device

    def _distribute(self, value_of: Callable[[int], Any]) -> Any:
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: value_of(context.replica_id_in_sync_group)
        )

    def local_parts(self, items: Sequence[Any]) -> list[Sequence[Any]]:
        """This process's replicas' equal shares of a global batch."""
        size = len(items) // self.count
        return [items[replica * size : (replica + 1) * size] for replica in self.local_ids]

    def distribute(self, parts: Sequence[Any]) -> Any:
        """One value, or tuple of values, for each local replica."""
        by_id = dict(zip(self.local_ids, parts, strict=True))
        return self._distribute(lambda replica: tf.nest.map_structure(tf.constant, by_id[replica]))

    def gathering(self, function: Callable[[Any], Any]) -> Callable[[Sequence[Any]], Any]:
        """Run a function that gives a dict on local parts. Every worker gets the whole batch's."""
        plain = tf.autograph.experimental.do_not_convert(lambda inputs: function(inputs))

        @tf.function(autograph=False)
        @borrowed_kernels()
        def run(inputs: Any) -> Any:
            outputs = self.strategy.run(plain, (inputs,))
            return {name: self.strategy.gather(y, axis=0) for name, y in outputs.items()}

        return lambda parts: tf.nest.map_structure(np.asarray, run(self.distribute(parts)))

    def describe(self) -> str:
        kind = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
        return f"the {kind}" if self.count == 1 else f"{self.count} {kind} replicas"

    def gather(self, value: ArrayLike) -> np.ndarray:
        """Every worker's value, stacked once for each of its replicas. This waits for them all."""
        own = np.asarray(value)[None]
        if not self.has_remote:
            return own
        return self._gather(self.distribute([own] * len(self.local_ids))).numpy()

    def barrier(self) -> None:
        self.gather(0)

    def on_chief[T](self, action: Callable[[], T]) -> T | None:
        """Do something, such as writing files, on one worker only, while the others wait."""
        result = action() if 0 in self.local_ids else None
        self.barrier()
        return result

    def chiefs_choice(self, choice: bool) -> bool:
        """Workers may round differently, and must take the same branch."""
        return bool(self.gather(int(choice))[0])

    def require_agreement(self, state: str, what: str) -> None:
        if len(set(self.gather(zlib.crc32(state.encode())))) > 1:
            raise UserError(f"The workers have different {what}.")

    @cached_property
    def _gather(self) -> Callable[[Any], tf.Tensor]:
        return tf.function(lambda values: self.strategy.gather(values, axis=0), autograph=False)
