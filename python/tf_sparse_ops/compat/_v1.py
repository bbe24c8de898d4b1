"""`tf.contrib.opt.LazyAdamOptimizer`."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_ops.compat._lazy_adam import lazy_adam


class LazyAdamOptimizer(tf.compat.v1.train.AdamOptimizer):
    """`tf.compat.v1.train.AdamOptimizer` that changes only the rows in a sparse gradient.

    Its arguments and checkpoints are those of `tf.contrib.opt.LazyAdamOptimizer`.

    >>> table = tf.Variable(tf.ones([3, 1]))
    >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([2]))
    >>> _ = tso.compat.LazyAdamOptimizer(0.5).apply_gradients([(gradient, table)])
    >>> table.numpy().round(3).ravel().tolist()
    [1.0, 1.0, 0.5]

    Args:
        learning_rate: A number or a tensor.
        beta1: The decay of the first moment.
        beta2: The decay of the second moment.
        epsilon: What is added to the root of the second moment.
        use_locking: Has no effect on a sparse update, which always locks.
        name: The prefix of the names of its ops and slots.
    """

    def _resource_apply_sparse_duplicate_indices(
        self, grad: tf.Tensor, handle: tf.Variable, indices: tf.Tensor
    ) -> Any:
        beta1_power, beta2_power = self._get_beta_accumulators()
        return lazy_adam(
            handle,
            [self.get_slot(handle, name) for name in ("m", "v")],
            grad,
            indices,
            beta1_power=beta1_power,
            beta2_power=beta2_power,
            lr=self._lr_t,
            beta1=self._beta1_t,
            beta2=self._beta2_t,
            epsilon=self._epsilon_t,
        )

    def _apply_sparse(self, grad: Any, var: Any) -> Any:
        raise TypeError(
            f"{var.name} is a ref variable, but LazyAdamOptimizer needs a resource variable. "
            "Make it with use_resource=True, or call tf.compat.v1.enable_resource_variables()."
        )
