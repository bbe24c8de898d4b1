"""A variable that an optimizer trains, with its slots."""

from __future__ import annotations

import dataclasses
import re

import keras
import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends.dtypes import arithmetic_type, real_shape, widen
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, Value
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops._variables.core import moving_of


def target_of(variable: AnyVariable) -> AnyVariable:
    """What state is kept for. For a moving index set that is its parent."""
    return variable.parent if moving_of(variable) else variable


def target_id(variable: AnyVariable) -> str:
    """What the state of `variable` is found by."""
    return tf_names.unique_id(target_of(variable))


def slot_prefix(variable: AnyVariable) -> str:
    """What the names of the slots of `variable` start with."""
    return re.sub("[/:]", "_", getattr(variable, "path", None) or variable.name)


@dataclasses.dataclass
class Slot:
    """State that belongs to the elements or rows of a variable, and follows them wherever they go.

    Attributes:
        variable: The state.
        initial: Its value for what was never trained. None stands for the weight's own values.
        by_row: Whether it has one number for each row, and not one for each element.
    """

    variable: keras.Variable
    initial: Value | None
    by_row: bool = False

    def fresh(self, weights: tf.Tensor) -> tf.Tensor:
        """The state of `weights` that were never trained. Complex ones come as pairs of reals."""
        if self.initial is None:
            return tf.cast(widen(weights), self.variable.dtype)
        initial = tf.convert_to_tensor(self.initial, self.variable.dtype)
        return tf.broadcast_to(initial, tf.shape(weights)[: 1 if self.by_row else None])


@dataclasses.dataclass(eq=False)
class Trained:
    """A variable or fixed slice, with its state.

    Attributes:
        variable: The variable or slice.
        axis: The axis along which sparse gradients come.
        slots: Its state, by name.
        owners: The objects whose deferred work the step does itself, so that its writes skip it.
        rounding_seed: That of its stochastic rounding, if it has any.
    """

    variable: AnyVariable
    axis: int = 0
    slots: dict[str, Slot] = dataclasses.field(default_factory=dict)
    owners: list[object] = dataclasses.field(default_factory=list)
    rounding_seed: int | None = None

    def add_slot(
        self,
        optimizer: Optimizer,
        name: str,
        initializer: str | keras.Initializer = "zeros",
        *,
        by_row: bool = False,
        dtype: str | None = None,
    ) -> keras.Variable:
        """Adds a slot to the variables of `optimizer`. That of a 16-bit variable is float32."""
        shape = tuple(self.variable.shape)[:1] if by_row else real_shape(self.variable)
        dtype = dtype or arithmetic_type(self.variable.dtype).name
        with replicas.beside(self.variable):
            full_name = f"{slot_prefix(self.variable)}_{name}"
            variable = optimizer.add_variable(shape, initializer, dtype, name=full_name)
            initial = tf.get_static_value(keras.initializers.get(initializer)((), dtype=dtype)) or 0
        self.slots[name] = Slot(variable, initial, by_row)
        return variable

    def slot(self, name: str) -> keras.Variable:
        """The variable of a slot. It is missing if its option was turned on after `build`."""
        if name not in self.slots:
            raise ValueError(
                f"The optimizer's options now need a slot {name!r} for {label(self.variable)}, "
                "but they did not when it was built. Make a new optimizer."
            )
        return self.slots[name].variable

    def reset(self, rows: Ids) -> None:
        """Gives some rows fresh values in every slot."""
        for replica in replicas.each(self.variable):
            view = access.for_reading(self.variable, rows, replica=replica)
            weights = _backends.read(view.as_reals().at(rows))
            for slot in self.slots.values():
                fresh = slot.fresh(weights)
                access.write(slot.variable, fresh, rows, replica=replica, by=self.owners)
