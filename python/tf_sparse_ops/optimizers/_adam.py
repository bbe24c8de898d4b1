"""Adam and AdamW, with their lazy and exact treatment of sparse gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_sparse_ops._backends.portable import twins
from tf_sparse_ops._backends.updates import Gradient, Rows, Rule
from tf_sparse_ops._tables.exact import ExactTable, table_of
from tf_sparse_ops.optimizers._base import FusedOptimizer, register
from tf_sparse_ops.optimizers._family import betas
from tf_sparse_ops.optimizers._trained import Trained

_USE_LAZY = 'or use sparse_mode="lazy".'


class _FusedAdam(FusedOptimizer):
    _own_arguments: ClassVar[dict[str, Any]] = {"sparse_mode": "lazy"}

    def __init__(self, *args: Any, sparse_mode: str = "lazy", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sparse_mode = sparse_mode
        self._check_mode()

    def _check_mode(self) -> None:
        mode = self.sparse_mode
        if mode not in ("lazy", "exact"):
            raise ValueError(f'sparse_mode = {mode!r}, but it must be "lazy" or "exact".')
        for option in ("amsgrad", "use_ema"):
            if mode == "exact" and getattr(self, option):
                raise ValueError(
                    f'sparse_mode="exact" cannot catch a row up under {option}. '
                    f"Turn that off, {_USE_LAZY}"
                )

    def get_config(self) -> dict[str, Any]:
        """The arguments that make this optimizer."""
        return {**super().get_config(), "sparse_mode": self.sparse_mode}

    def _slot_names(self) -> Sequence[str]:
        return ["momentum", "velocity"] + ["velocity_hat"] * bool(self.amsgrad)

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        shared = betas(self)
        powers = {f"{name}_power": shared[name] ** step for name in ("beta1", "beta2")}
        return Rule("AdamWithAmsgrad" if self.amsgrad else "Adam", {"lr": lr, **powers, **shared})

    def _table(self, variable: Any) -> ExactTable | None:
        return table_of(variable) if self.sparse_mode == "exact" else None

    def _settings(self) -> tuple[float, float, float]:
        settings = (self.beta_1, self.beta_2, self.epsilon)
        if any(tf.is_tensor(x) or callable(x) for x in settings):
            raise ValueError(
                f"Exact mode needs plain numbers for the betas and epsilon, {_USE_LAZY}"
            )
        return settings

    def _build(self, variables: list[Any]) -> None:
        self._check_mode()
        tables = {table: v for v in variables if (table := self._table(v))}
        for table in tables:
            table.check_can_attach()
            self._settings()
        super()._build(variables)
        for table, variable in tables.items():
            slots = self._find(variable).slots
            table.attach(self, slots["momentum"], slots["velocity"], self._settings())
        self._built_mode = self.sparse_mode

    def _check(
        self, trained: list[Trained], gradients: list[Gradient], variables: list[Any]
    ) -> list[Any]:
        checks = super()._check(trained, gradients, variables)
        self._check_mode()
        if self.sparse_mode != self._built_mode:
            raise ValueError(
                "sparse_mode cannot change once the optimizer is built. Make a new one."
            )
        if self.sparse_mode != "exact":
            return checks
        tables = [table for table in map(table_of, variables) if table is not None]
        if len(set(tables)) < len(tables):
            raise ValueError("In exact mode a table takes one gradient in a step, but got two.")
        for variable, gradient in zip(variables, gradients, strict=True):
            table, name = table_of(variable), getattr(variable, "_path", variable.name)
            if table is None and isinstance(gradient, Rows):
                raise ValueError(
                    f"{name} has a sparse gradient, but whatever reads it cannot bring its rows up "
                    f"to date. Look them up with tf_sparse_ops.layers.Embedding, {_USE_LAZY}"
                )
            if table is not None and not isinstance(gradient, Rows):
                raise ValueError(
                    f"{name} has a dense gradient, so something other than its layer reads the "
                    "whole table, such as a tied output head or a regularizer. Every row is "
                    'updated then, and sparse_mode="lazy" already equals dense Adam: use that.'
                )
            if table is not None:
                table.check_constraint()
                checks += table.check_owner(self, self._settings())
        return checks

    def _before_update(self, trained: Trained, gradient: Gradient, changed: Rows | None) -> None:
        table = self._table(trained.variable)
        if table is None:
            super()._before_update(trained, gradient, changed)
        else:
            table.begin_step(gradient)

    def _end_update(self, trained: Trained, rule: Rule, decay: tf.Tensor) -> None:
        table = self._table(trained.variable)
        if table is not None:
            lr, *powers = (rule.arguments[name] for name in ("lr", "beta1_power", "beta2_power"))
            table.end_step(twins.adam_step_size(lr, *powers), 1 - lr * decay)

    def finalize_variable_values(self, var_list: Any = None) -> None:
        """Ends training, as `fit` does: brings every exact table up to date, and applies averages.

        Training may go on afterwards.
        """
        for table in map(self._table, self._targets()):
            if table is not None:
                table.catch_up()
        super().finalize_variable_values(var_list)


@register
class Adam(_FusedAdam, keras.optimizers.Adam):
    """`keras.optimizers.Adam`, fused, at the cost of the rows in a sparse gradient.

    It takes Keras's arguments, and one more.

    Args:
        sparse_mode: With "lazy", only the rows in a sparse gradient change. With "exact", a table
            of `tf_sparse_ops.layers.Embedding` trains as under dense Adam.
    """


@register
class AdamW(_FusedAdam, keras.optimizers.AdamW):
    """`keras.optimizers.AdamW`, with the `sparse_mode` of `Adam`. Lazy rows decay on use."""
