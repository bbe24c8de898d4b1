"""Adam and AdamW, with their lazy and exact treatment of sparse gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._backends.updates import Rule
from tf_sparse_ops._gradients.forms import Gradient
from tf_sparse_ops._private import costs
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, TapeGradient
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._tables.exact import ExactTable
from tf_sparse_ops._tables.table import table_of
from tf_sparse_ops._variables.core import SliceCore, weight_of
from tf_sparse_ops.optimizers._base import FusedOptimizer, register
from tf_sparse_ops.optimizers._family import betas
from tf_sparse_ops.optimizers._state import Trained

_USE_LAZY = 'or use sparse_mode="lazy".'
_DENSE_SLICE = costs.Cost(
    "In exact mode a slice takes a dense step.", f"Train the whole table, {_USE_LAZY}"
)


def _exact_table(variable: AnyVariable) -> ExactTable | None:
    table = table_of(variable)
    return table if isinstance(table, ExactTable) else None


def _arguments(optimizer: Optimizer, lr: tf.Tensor, step: tf.Tensor) -> dict[str, tf.Tensor]:
    shared = betas(optimizer)
    powers = {f"{name}_power": shared[name] ** step for name in ("beta1", "beta2")}
    return {"lr": lr, **powers, **shared}


class _FusedAdam(FusedOptimizer):
    def __init__(
        self, *args: Any, sparse_mode: str = "lazy", bias_correction: str = "global", **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.sparse_mode, self.bias_correction = sparse_mode, bias_correction
        self._check_mode()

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
                    f"Turn that off, {_USE_LAZY}"
                )

    def get_config(self) -> dict[str, Any]:
        """The arguments that make this optimizer."""
        own = {"bias_correction": self.bias_correction} if self._row_slot() else {}
        return super().get_config() | {"sparse_mode": self.sparse_mode} | own

    def _row_slot(self) -> tuple[str, str] | None:
        return ("row_count", "float64") if self.bias_correction == "per_row" else None

    def _slot_names(self) -> Sequence[str]:
        third = ["row_count"] if self._row_slot() else ["velocity_hat"] * bool(self.amsgrad)
        return ["momentum", "velocity", *third]

    def _build_slots(self, variables: list[AnyVariable]) -> None:
        if not self._row_slot():
            super()._build_slots(variables)
            return
        keras.optimizers.Optimizer.build(self, variables)
        self.add_optimizer_variables(variables, self._slot_names())

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        if self._row_slot():
            return Rule("AdamPerRow", {"lr": lr, **betas(self)})
        return Rule("AdamWithAmsgrad" if self.amsgrad else "Adam", _arguments(self, lr, step))

    def _settings(self) -> tuple[float, float, float]:
        settings = (self.beta_1, self.beta_2, self.epsilon)
        if any(tf.is_tensor(x) or callable(x) for x in settings):
            raise ValueError(
                f"Exact mode needs plain numbers for the betas and epsilon, {_USE_LAZY}"
            )
        return settings

    def _prepare(self, given: TapeGradient, variable: AnyVariable) -> Gradient:
        is_sparse = isinstance(variable, SliceCore) and variable._selection.sparse_gradient
        if self.sparse_mode == "exact" and is_sparse and isinstance(given, tf.IndexedSlices):
            if math.prod(variable.shape) >= costs.LARGE:
                costs.report(weight_of(variable), _DENSE_SLICE)
            given = tf.convert_to_tensor(given)
        return super()._prepare(given, variable)

    def _build(self, variables: list[AnyVariable]) -> None:
        self._check_mode()
        tables = {
            table: v
            for v in variables
            if self.sparse_mode == "exact" and (table := _exact_table(v))
        }
        for table in tables:
            table.check_can_attach()
            self._settings()
        super()._build(variables)
        for table, variable in tables.items():
            trained = self._find(variable)
            slots, trained.table = trained.slots, table
            moments = slots["momentum"], slots["velocity"]
            table.attach(self, *moments, self._settings(), trained.rounding_seed)
        self._built_modes = f"{self.sparse_mode} {self.bias_correction}"

    def _check(
        self, trained: list[Trained], gradients: list[Gradient], variables: list[AnyVariable]
    ) -> list[tf.Operation]:
        checks = super()._check(trained, gradients, variables)
        self._check_mode()
        if f"{self.sparse_mode} {self.bias_correction}" != self._built_modes:
            raise ValueError(
                "bias_correction and sparse_mode cannot change once the optimizer is built."
            )
        if self.sparse_mode != "exact":
            return checks
        tables = [table for table in map(_exact_table, variables) if table is not None]
        if len(set(tables)) < len(tables):
            raise ValueError("In exact mode a table takes one gradient in a step, but got two.")
        for variable, gradient in zip(variables, gradients, strict=True):
            table, name = _exact_table(variable), label(variable)
            if table is None and gradient.ids is not None:
                raise ValueError(
                    f"{name} has a sparse gradient, but whatever reads it cannot bring its rows up "
                    f"to date. Look them up with tf_sparse_ops.layers.Embedding, {_USE_LAZY}"
                )
            if table is not None and gradient.ids is None:
                raise ValueError(
                    f"{name} has a dense gradient, so something other than its layer reads the "
                    "whole table, such as a tied output head or a regularizer. Every row is "
                    'updated then, and sparse_mode="lazy" already equals dense Adam: use that.'
                )
            if table is not None:
                table.check_constraint()
                checks += table.check_owner(self, self._settings())
        return checks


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
        **kwargs: The arguments of Keras's `Adam` but `amsgrad`, which may also come by position.
    """

    def _slot_names(self) -> Sequence[str]:
        if self.amsgrad:
            raise ValueError("PartialRowwiseAdam has no amsgrad.")
        return ["momentum", "velocity"]

    def _row_slot(self) -> tuple[str, None]:
        return "velocity", None

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        return Rule("PartialRowwiseAdam", _arguments(self, lr, step))
