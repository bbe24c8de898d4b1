"""What an optimizer keeps about the variables that it trains."""

from __future__ import annotations

import dataclasses

import keras

from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._tables.keys import Keys
from tf_sparse_ops._tables.table import Table
from tf_sparse_ops._variables.pending import Work
from tf_sparse_ops.optimizers._accumulation import Accumulator
from tf_sparse_ops.optimizers._averages import Average, Clock
from tf_sparse_ops.optimizers._changes import Changes


@dataclasses.dataclass(eq=False)
class Trained:
    """A variable or fixed slice, with its state.

    Attributes:
        variable: The variable or slice.
        axis: The axis along which sparse gradients come.
        moves: Whether it is trained through a moving index set.
        slots: Its state, under the names that Keras gives it.
        initial: The value that each slot starts from.
        average: Keeps the slot "average" current.
        accumulator: Lists the rows of the slot "gradient_accumulator" that were touched.
        table: Its layer's table, if that takes part in this optimizer's updates.
        keys: The keys of that table, if it has any.
        renewal: Resets the average of a row that has a new key, before that is read.
        rounding_seed: That of its stochastic rounding, if it has any.
    """

    variable: AnyVariable
    axis: int = 0
    moves: bool = False
    slots: dict[str, keras.Variable] = dataclasses.field(default_factory=dict)
    initial: dict[str, float] = dataclasses.field(default_factory=dict)
    average: Average | None = None
    accumulator: Accumulator | None = None
    table: Table | None = None
    keys: Keys | None = None
    renewal: Work | None = None
    rounding_seed: int | None = None


@dataclasses.dataclass
class State:
    """All of that for one optimizer. Neither Keras nor TensorFlow tracks what is in here.

    Attributes:
        trained: Each variable's state, by its key.
        listed: What `build` was given.
        clock: Counts the steps of the moving averages, if there are any.
        changes: What has changed since the last delta, with `track_changes`.
        first_slot: How many variables the optimizer had before it was built.
        was_traced: Whether a step has been traced, after which its slots cannot be replaced.
    """

    trained: dict[str, Trained] = dataclasses.field(default_factory=dict)
    listed: list[AnyVariable] = dataclasses.field(default_factory=list)
    clock: Clock | None = None
    changes: Changes | None = None
    first_slot: int = 0
    was_traced: bool = False

    @property
    def targets(self) -> list[AnyVariable]:
        """The variables and fixed slices that state is kept for."""
        return [one.variable for one in self.trained.values()]

    @property
    def averages(self) -> list[Average]:
        """The moving averages."""
        return [one.average for one in self.trained.values() if one.average is not None]

    @property
    def accumulators(self) -> list[Accumulator]:
        """The sums of gradients."""
        return [one.accumulator for one in self.trained.values() if one.accumulator is not None]
