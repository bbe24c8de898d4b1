"""Adam and AdamW, with their lazy and exact treatment of sparse gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_sparse_ops._backends.updates import Rule
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._tables import exact
from tf_sparse_ops.optimizers._base import FusedOptimizer, register
from tf_sparse_ops.optimizers._family import betas
from tf_sparse_ops.optimizers._features.exact import USE_LAZY


def _arguments(optimizer: Optimizer, lr: tf.Tensor, step: tf.Tensor) -> dict[str, tf.Tensor]:
    shared = betas(optimizer)
    powers = {f"{name}_power": shared[name] ** step for name in ("beta1", "beta2")}
    return {"lr": lr, **powers, **shared}


class _FusedAdam(FusedOptimizer):
    _OPTIONS: ClassVar = {
        "sparse_mode": "lazy",
        "bias_correction": "global",
        **FusedOptimizer._OPTIONS,
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._check_mode()
        exact.ADAMS.add(self)

    def _check_mode(self) -> None:
        mode = self.sparse_mode
        if mode not in ("lazy", "exact"):
            raise ValueError(f'sparse_mode = {mode!r}, but it must be "lazy" or "exact".')
        if self.bias_correction not in ("global", "per_row"):
            raise ValueError(
                f'bias_correction = {self.bias_correction!r}, but it must be "global" or "per_row".'
            )
        if self.bias_correction == "per_row" and (mode == "exact" or self.amsgrad):
            raise ValueError('bias_correction="per_row" needs sparse_mode="lazy", and no amsgrad.')
        for option in ("amsgrad", "use_ema"):
            if mode == "exact" and getattr(self, option):
                raise ValueError(
                    f'sparse_mode="exact" cannot catch a row up under {option}. '
                    f"Turn that off, {USE_LAZY}"
                )

    def get_config(self) -> dict[str, Any]:
        """The arguments that make this optimizer."""
        return super().get_config() | {"sparse_mode": self.sparse_mode}

    def _row_slots(self) -> Mapping[str, str]:
        return {"row_count": "float64"} if self.bias_correction == "per_row" else {}

    def _slot_names(self) -> Sequence[str]:
        return ["momentum", "velocity", *self._row_slots(), *["velocity_hat"] * bool(self.amsgrad)]

    def _build_slots(self, variables: list[AnyVariable]) -> None:
        self._check_mode()
        if self._row_slots():
            keras.optimizers.Optimizer.build(self, variables)
            self.add_optimizer_variables(variables, self._slot_names())
        else:
            super()._build_slots(variables)

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        if self._row_slots():
            return Rule("AdamPerRow", {"lr": lr, **betas(self)})
        return Rule("AdamWithAmsgrad" if self.amsgrad else "Adam", _arguments(self, lr, step))


@register
class Adam(_FusedAdam, keras.optimizers.Adam):
    """`keras.optimizers.Adam`, fused, at the cost of the rows in a sparse gradient.

    >>> table = tf.Variable(tf.ones([3, 1]))
    >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([2]))
    >>> tso.optimizers.Adam(0.5).apply([gradient], [table])
    >>> table.numpy().round(3).ravel().tolist()
    [1.0, 1.0, 0.5]

    Args:
        sparse_mode: With "lazy", only the rows in a sparse gradient change. With "exact", a table
            of `tf_sparse_ops.layers.Embedding` trains as under dense Adam.
        bias_correction: "global" goes by the optimizer's step. "per_row" goes by the number of
            updates that a row has had, so a row's first step is as large whenever it comes.
        rounding: "stochastic", with which small steps still move a 16-bit variable, or "nearest".
        seed: That of stochastic rounding. None is the same as 0.
        track_changes: Whether `save_delta` writes only the rows that changed since the last delta.
        rate_factors: Maps regular expressions for weights' paths to multiples of the learning rate.
        **kwargs: The arguments of the Keras class, which may also come by position.
    """


@register
class AdamW(_FusedAdam, keras.optimizers.AdamW):
    """`keras.optimizers.AdamW`, with the `sparse_mode` of `Adam`. Lazy rows decay on use.

    >>> table = tf.Variable(tf.ones([2, 1]))
    >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([1]))
    >>> tso.optimizers.AdamW(0.5, weight_decay=0.5).apply([gradient], [table])
    >>> print(table.numpy().round(2).ravel())
    [1.   0.25]

    Args:
        sparse_mode: "lazy" or "exact", as for `Adam`.
        bias_correction: "global" or "per_row", as for `Adam`.
        rounding: "stochastic", with which small steps still move a 16-bit variable, or "nearest".
        seed: That of stochastic rounding. None is the same as 0.
        track_changes: Whether `save_delta` writes only the rows that changed since the last delta.
        rate_factors: Maps regular expressions for weights' paths to multiples of the learning rate.
        **kwargs: The arguments of the Keras class, which may also come by position.
    """


@register
class PartialRowwiseAdam(FusedOptimizer, keras.optimizers.Adam):
    """Lazy Adam with one second moment per row, which averages the row's mean squared gradient.

    It has about half of Adam's state. A row is one position along the first axis.

    >>> table = tf.Variable(tf.zeros([2, 2]))
    >>> gradient = tf.IndexedSlices(tf.constant([[1.0, 7.0]]), tf.constant([1]))
    >>> tso.optimizers.PartialRowwiseAdam(0.5).apply([gradient], [table])
    >>> print(table.numpy()[1].round(2))
    [-0.1 -0.7]

    Args:
        rounding: "stochastic", with which small steps still move a 16-bit variable, or "nearest".
        seed: That of stochastic rounding. None is the same as 0.
        track_changes: Whether `save_delta` writes only the rows that changed since the last delta.
        rate_factors: Maps regular expressions for weights' paths to multiples of the learning rate.
        **kwargs: The arguments of Keras's `Adam` but `amsgrad`, which may also come by position.
    """

    def _slot_names(self) -> Sequence[str]:
        if self.amsgrad:
            raise ValueError("PartialRowwiseAdam has no amsgrad.")
        return ["momentum", "velocity"]

    def _row_slots(self) -> Mapping[str, None]:
        return {"velocity": None}

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        return Rule("PartialRowwiseAdam", _arguments(self, lr, step))
