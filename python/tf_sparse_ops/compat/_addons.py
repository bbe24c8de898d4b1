"""`tfa.optimizers.LazyAdam`."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_ops._backends.dtypes import float64
from tf_sparse_ops.compat._lazy_adam import lazy_adam

try:
    import tf_keras
except ImportError as error:
    raise ImportError(
        "tf_sparse_ops.compat.LazyAdam needs the tf_keras package, in TensorFlow's minor version. "
        "With Keras 3, use tf_sparse_ops.optimizers.Adam."
    ) from error


@tf_keras.utils.register_keras_serializable(package="tf_sparse_ops")
class LazyAdam(tf_keras.optimizers.legacy.Adam):
    """The legacy Adam of tf_keras that changes only the rows in a sparse gradient.

    Its arguments and checkpoints are those of TensorFlow Addons' `LazyAdam`.

    >>> table = tf.Variable(tf.ones([3, 1]))
    >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([2]))
    >>> _ = tso.compat.LazyAdam(0.5).apply_gradients([(gradient, table)])
    >>> table.numpy().round(3).ravel().tolist()
    [1.0, 1.0, 0.5]

    Args:
        learning_rate: A number or a schedule.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
        epsilon: What is added to the root of the second moment.
        amsgrad: Whether to divide by the largest second moment so far.
        name: The optimizer's name.
        **kwargs: The options of every legacy optimizer, such as `clipnorm`.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: Any = 1e-7,
        amsgrad: bool = False,
        name: str = "LazyAdam",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, name, **kwargs)

    def _resource_apply_sparse_duplicate_indices(
        self, grad: tf.Tensor, handle: tf.Variable, indices: tf.Tensor, **kwargs: Any
    ) -> Any:
        beta1, beta2 = (float64(self._get_hyper(name)) for name in ("beta_1", "beta_2"))
        step = float64(self.iterations) + 1
        return lazy_adam(
            handle,
            [self.get_slot(handle, name) for name in ["m", "v"] + ["vhat"] * bool(self.amsgrad)],
            grad,
            indices,
            beta1_power=beta1**step,
            beta2_power=beta2**step,
            lr=self._decayed_lr(beta1.dtype),
            beta1=beta1,
            beta2=beta2,
            epsilon=self.epsilon,
        )
