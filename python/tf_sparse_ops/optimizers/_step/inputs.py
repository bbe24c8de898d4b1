"""The gradients that a step is given, checked and brought into a form."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._backends import shape_checks
from tf_sparse_ops._backends.dtypes import arithmetic_type, is_trainable, to_reals
from tf_sparse_ops._gradients import forms, terms
from tf_sparse_ops._gradients.forms import Dense, Gradient, Rows
from tf_sparse_ops._gradients.stand_ins import sparse_form
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, TapeGradient
from tf_sparse_ops._variables import replicas
from tf_sparse_ops._variables.core import moving_of
from tf_sparse_ops._variables.shares import share_of
from tf_sparse_ops.optimizers._step.trained import Trained


@dataclasses.dataclass(eq=False)
class Input:
    """One variable of a step.

    Attributes:
        variable: The variable or slice that `apply` was given.
        given: The gradient that it was given for that.
        trained: The state. For a moving index set, this is that of its parent.
        gradient: The gradient for `trained.variable`, as the stages so far have left it.
    """

    variable: AnyVariable
    given: TapeGradient
    trained: Trained
    gradient: Gradient

    def checks(self) -> list[tf.Tensor]:
        """The ops that raise if the gradient cannot be computed, or turns out not to fit."""
        target = self.trained.variable
        return self.gradient.checks(target.shape, replicas.local(target).device)


def _checked_dense(gradient: TapeGradient, variable: AnyVariable) -> tf.Tensor:
    if isinstance(gradient, tf.SparseTensor):
        gradient = tf.sparse.to_dense(gradient)
    gradient = tf.convert_to_tensor(gradient, dtype_hint=tf.as_dtype(variable.dtype))
    if not gradient.shape.is_compatible_with(variable.shape):
        raise shape_checks.bad_input(
            f"The gradient has shape {gradient.shape}, but {variable.name} has shape "
            f"{tf.TensorShape(variable.shape)}."
        )
    return shape_checks.ensure(gradient, variable.shape)


def form_of(given: TapeGradient, variable: AnyVariable) -> Gradient:
    """The checked gradient for `target_of(variable)`. Complex numbers become pairs of reals."""
    gradient: Gradient
    moving, dtype = moving_of(variable), tf.as_dtype(variable.dtype)
    if not is_trainable(dtype):
        raise shape_checks.bad_input(
            f"{variable.name} has dtype {dtype.name}, which cannot be trained."
        )
    if moving is not None:
        shape, axis = tuple(variable.parent.shape), moving.axis
        gradient = Rows.along(axis, _checked_dense(given, variable), moving.ids(shape[axis]), shape)
    elif terms.is_dense(given):
        gradient = Dense(_checked_dense(given, variable))
    else:
        gradient = sparse_form(given, tuple(variable.shape))

    def convert(values: tf.Tensor) -> tf.Tensor:
        if values.dtype.is_complex and not dtype.is_complex:
            raise shape_checks.bad_input(f"{variable.name} is real, but its gradient is complex.")
        if dtype.is_complex:
            return to_reals(tf.cast(values, dtype))
        return values if values.dtype == dtype else tf.cast(values, arithmetic_type(dtype))

    return gradient.map(convert)


def summed_over_replicas(
    gradients: Sequence[Gradient], variables: Sequence[AnyVariable]
) -> list[Gradient]:
    """The gradient of a worker's share of a table has come from all workers already."""
    copied = {i: one for i, one in enumerate(gradients) if not share_of(variables[i])}
    sums = dict(zip(copied, forms.all_reduce(list(copied.values())), strict=True))
    return [sums.get(i, one) for i, one in enumerate(gradients)]


def repeated(inputs: Sequence[Input]) -> list[Input]:
    """Those inputs whose state another input has too."""
    uses = collections.Counter(one.trained for one in inputs)
    return [one for one in inputs if uses[one.trained] > 1]


def check_inputs(inputs: Sequence[Input], optimizer: Optimizer) -> None:
    """Raises for gradients that the state has no place for."""
    for one in repeated(inputs):
        if moving_of(one.variable):
            raise ValueError(
                f"{one.variable.name} is a moving index set, so no other may train the same parent "
                "in one step: rows in both would count twice. Join their indices."
            )
    for one in inputs:
        for name in optimizer._slot_names():
            one.trained.slot(name)
        ids = one.gradient.ids
        if ids is None and share_of(one.variable):
            raise ValueError(
                f"{one.variable.path} has a dense gradient, so something other than its layer "
                "reads it, such as a tied output head. That sees only this worker's rows. Leave "
                "the table out of the sharded collection."
            )
        if ids is not None and ids.axis and any(s.by_row for s in one.trained.slots.values()):
            raise ValueError(
                f"{type(optimizer).__name__} has state by row, so it takes ids only along axis 0, "
                f"but {one.variable.name} has them along axis {ids.axis}."
            )


def check_axis(one: Input, option: str) -> None:
    """Raises for ids along another axis than that for which `option` keeps a record of rows."""
    if one.gradient.ids is not None and one.gradient.ids.axis != one.trained.axis:
        raise ValueError(
            f"With {option}, {one.variable.name} takes ids only along axis {one.trained.axis}, "
            "which the optimizer was built for."
        )
