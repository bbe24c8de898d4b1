"""What an optimizer keeps for each variable that it trains."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras

from tf_sparse_ops.optimizers._accumulation import Accumulator
from tf_sparse_ops.optimizers._averages import Average


@dataclasses.dataclass(eq=False)
class Trained:
    """A variable or fixed slice, with its state.

    Attributes:
        variable: The variable or slice.
        axis: The axis along which sparse gradients come.
        moves: Whether it is trained through a moving index set.
        slots: Its state, under the names that Keras gives it.
        average: Keeps the slot "average" current.
        accumulator: Lists the rows of the slot "gradient_accumulator" that were touched.
    """

    variable: Any
    axis: int = 0
    moves: bool = False
    slots: dict[str, keras.Variable] = dataclasses.field(default_factory=dict)
    average: Average | None = None
    accumulator: Accumulator | None = None
