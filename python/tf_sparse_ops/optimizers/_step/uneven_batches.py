"""Makes each example count the same, where workers have unequal parts of a batch."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_ops._backends.workers import Workers
from tf_sparse_ops._private import trainer_names


def by_batch_size(loss: tf.Tensor) -> tf.Tensor:
    """Keras gives each replica's mean the same weight. This weighs it by its number of examples."""
    examples = trainer_names.examples_in_mean() if Workers.of().count > 1 else None
    if examples is None:
        return loss
    context, own = tf.distribute.get_replica_context(), tf.cast(examples, tf.float32)
    factor = own * context.num_replicas_in_sync / context.all_reduce("SUM", own)
    return loss * tf.cast(factor, loss.dtype)
