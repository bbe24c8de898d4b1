"""The strategy under which Keras 3 trains on several workers."""

from __future__ import annotations

import os
import random
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends.workers import Workers
from tf_sparse_ops._private import trainer_names
from tf_sparse_ops._variables.shares import share_of

_OUR_CALLBACK = (
    "Use tso.callbacks.{0}. With it each worker writes its own part, and a checkpoint is either "
    "complete or not seen."
)


class MultiWorkerStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """`MultiWorkerMirroredStrategy`, under which `fit`, `evaluate` and `predict` work.

    Every worker runs the same program on the same data, and takes its part of each batch. Our
    optimizers then take the step that one process would take on the whole batch. Make the strategy
    before any other use of TensorFlow.

    >>> strategy = tso.distribute.MultiWorkerStrategy()  # doctest: +SKIP
    >>> issubclass(tso.distribute.MultiWorkerStrategy, tf.distribute.MultiWorkerMirroredStrategy)
    True

    Args:
        cluster_resolver: Tells where the workers are. By default, the variable `TF_CONFIG` does.
        communication_options: As in the stock class. Their timeout also holds for our collectives.
    """

    def __init__(
        self,
        cluster_resolver: tf.distribute.cluster_resolver.ClusterResolver | None = None,
        communication_options: tf.distribute.experimental.CommunicationOptions | None = None,
    ) -> None:
        super().__init__(cluster_resolver, communication_options)
        numbers = self.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        first, *others = map(int, self.experimental_local_results(numbers))
        device = tf.DeviceSpec.from_string(self.extended.worker_devices[0])
        each = 1 + len(others)
        self._workers = Workers(
            first // each,
            self.num_replicas_in_sync // each,
            each,
            device.replace(device_type="CPU", device_index=0).to_string(),
            getattr(communication_options, "timeout_seconds", None) or 0,
        )
        self._checked: weakref.WeakSet[keras.Model] = weakref.WeakSet()
        # Each worker takes its part of every batch, so all must shuffle the data alike.
        has_seed = trainer_names.has_global_seed()
        seed = self._workers.tell(None if has_seed else random.SystemRandom().getrandbits(31))[0]
        if seed is not None and self._workers.count > 1:
            tf.random.set_seed(seed)

    def experimental_distribute_dataset(self, dataset: Any, options: Any = None) -> Any:
        """As in the stock class. For `predict`, workers share each batch, to keep the order."""
        if trainer_names.is_predicting():
            by_batch = tf.data.Options()
            by_batch.experimental_distribute.auto_shard_policy = (
                tf.data.experimental.AutoShardPolicy.DATA
            )
            dataset = dataset.with_options(by_batch)
        return super().experimental_distribute_dataset(dataset, options)

    def reduce(self, reduce_op: Any, value: Any, axis: int | None = None) -> Any:
        """As in the stock class, but `value` may be a nest, and a scalar needs no axis."""
        if (model := trainer_names.model_that_wants_a_batch()) is not None:
            if model.steps_per_execution > 1 and self.num_replicas_in_sync > 1:
                raise ValueError(
                    "TensorFlow's collectives fail in the loop that Keras makes for "
                    f"steps_per_execution={model.steps_per_execution}. Compile with 1."
                )
            self._check_callbacks(model)
            return self.experimental_local_results(value)[0]  # Any will do; strings have no mean.

        def reduced(one: Any) -> tf.Tensor:
            is_scalar = tf.convert_to_tensor(self.experimental_local_results(one)[0]).shape == ()
            return super(MultiWorkerStrategy, self).reduce(
                reduce_op, one, None if is_scalar else axis
            )

        return tf.nest.map_structure(reduced, value)

    def gather(self, value: Any, axis: int) -> Any:
        """As in the stock class, but in the workers' order also when there are more than ten."""
        numbers, joined = self._workers.numbers, super().gather(value, axis)
        if numbers == sorted(numbers):
            return joined

        def in_order(own: Any, whole: tf.Tensor) -> tf.Tensor:
            parts = self.experimental_local_results(own)
            size = tf.add_n([tf.shape(part, tf.int64)[axis] for part in parts])
            blocks = tf.split(whole, self._workers.gather(size[None])[:, 0], axis, len(numbers))
            return tf.concat([blocks[place] for place in np.argsort(numbers)], axis)

        return tf.nest.map_structure(in_order, value, joined)

    def run(
        self, fn: Callable[..., Any], args: Any = (), kwargs: Any = None, options: Any = None
    ) -> Any:
        """As in the stock class. Before a model's first step, workers must be at the same one."""
        model = getattr(fn, "__self__", None)
        if isinstance(model, keras.Model) and fn == model.train_step and model not in self._checked:
            with tf.init_scope():
                steps = self._workers.tell(_steps_of(model))
            if len(set(steps)) > 1:
                raise ValueError(
                    f"The workers have loaded different checkpoints, from the steps {steps}. "
                    + _OUR_CALLBACK.format("BackupAndRestore")
                )
            self._checked.add(model)
        return super().run(fn, args, kwargs, options)

    def _check_callbacks(self, model: keras.Model) -> None:
        """Raises for a stock callback that would save a part of the model, or spoil its file."""
        paths = {}
        for callback in trainer_names.callbacks_of_fit() if self._workers.count > 1 else ():
            for kind, name in (("ModelCheckpoint", "filepath"), ("BackupAndRestore", "backup_dir")):
                is_ours = any(
                    c.__module__.startswith("tf_sparse_ops.") for c in type(callback).mro()
                )
                if isinstance(callback, getattr(keras.callbacks, kind)) and not is_ours:
                    paths[os.path.abspath(getattr(callback, name))] = kind
        everyone = self._workers.tell(paths)
        for path, kind in (pair for own in everyone for pair in own.items()):
            if any(map(share_of, model.weights)):
                problem = "save only one worker's rows of each table"
            elif sum(path in own for own in everyone) > 1:
                problem = f"have several workers write {path} at once"
            else:
                continue
            raise ValueError(f"Keras's {kind} would {problem}. {_OUR_CALLBACK.format(kind)}")


def _steps_of(model: keras.Model) -> int:
    return int(tf.convert_to_tensor(getattr(model.optimizer, "iterations", 0)))
