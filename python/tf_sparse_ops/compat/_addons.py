"""`tfa.optimizers.LazyAdam`."""

from __future__ import annotations

from typing import Any

from tf_sparse_ops._backends.views import float64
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
        self, grad: Any, handle: Any, indices: Any, **kwargs: Any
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
